//! Attention over paged keys and values, one algorithm for prompts and for decoding.

mod page;
mod span;

use std::array::from_fn;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use jitllm_sys::pool::Pool;
pub use page::{KvShape, PAGE_TOKENS};
use span::{Attend, HeadCache, MAX_HEAD_SIZE, SPAN, Scratch, merge, partial_len};

use crate::simd::{Kernel, Simd, with_const};
use crate::{Cpu, Rows};

/// With fewer tiles than this for each thread, the tiles' spans become tasks of their own.
const TILES_PER_THREAD: usize = 8;
/// The most query rows in one tile, on any tier.
const MAX_TILE_ROWS: usize = 12;

/// Consecutive tokens of one sequence within a step.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    /// The position of the first token.
    pub position: usize,
    pub len: usize,
    /// The sequence's pages, up to the one that holds the last token.
    pub pages: &'a [u32],
}

impl Chunk<'_> {
    /// The position after the last that one of its tokens sees.
    fn end_for(&self, token: usize, looks_ahead: bool) -> usize {
        self.position + if looks_ahead { self.len } else { token + 1 }
    }
}

/// A tile of one KV head's query rows, over some spans. Row `r` is head `r % group` of token `r / group`.
struct Task {
    chunk: usize,
    first_token: usize,
    kv_head: usize,
    rows: Range<usize>,
    spans: Range<usize>,
}

/// Where a token's partials are, counted in partials.
struct Place {
    first: usize,
    /// The distances to the same row of the next part, and of the next KV head.
    part_stride: usize,
    head_stride: usize,
    parts: usize,
}

/// The plan and the results of one step's attention.
pub struct Attention {
    cpu: Cpu,
    shape: KvShape,
    /// Query heads for each KV head.
    group: usize,
    scale: f32,
    /// Whether tokens see the later ones of their chunk too.
    pub looks_ahead: bool,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
    tasks: Vec<Task>,
    places: Vec<Place>,
    partials: Vec<f32>,
}

impl Attention {
    pub fn new(cpu: Cpu, shape: KvShape, heads: usize, scale: f32, threads: usize) -> Self {
        assert!(shape.head_size <= MAX_HEAD_SIZE);
        let group = heads / shape.kv_heads;
        let scratch = (0..threads).map(|_| Mutex::default()).collect();
        Self {
            cpu,
            shape,
            group,
            scale,
            looks_ahead: false,
            scratch,
            tasks: Vec::new(),
            places: Vec::new(),
            partials: Vec::new(),
        }
    }

    /// The most memory that steps of `tokens` tokens within `context` positions use.
    pub fn bytes(
        shape: KvShape,
        heads: usize,
        threads: usize,
        tokens: usize,
        context: usize,
    ) -> usize {
        let shared_rows = threads * TILES_PER_THREAD * MAX_TILE_ROWS * context.div_ceil(SPAN);
        (tokens * heads).max(shared_rows) * partial_len(shape) * 4 + threads * size_of::<Scratch>()
    }

    /// For pages that hold only so many layers.
    pub fn set_layers(&mut self, layers: usize) {
        self.shape.layers = layers;
    }

    /// Plans a step, once for all its layers.
    pub fn plan(&mut self, chunks: &[Chunk]) {
        let group = self.group;
        let looks_ahead = self.looks_ahead;
        let most = self.cpu.run(TileRows);
        let tiles: usize = chunks
            .iter()
            .map(|chunk| (chunk.len * group).div_ceil(most) * self.shape.kv_heads)
            .sum();
        let share_spans = self.scratch.len() > 1 && tiles < self.scratch.len() * TILES_PER_THREAD;
        self.tasks.clear();
        self.places.clear();
        let mut used = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            let rows = chunk.len * group;
            let first_token = self.places.len();
            let spans_of = |token: usize| chunk.end_for(token, looks_ahead).div_ceil(SPAN);
            let parts = if share_spans {
                spans_of(chunk.len - 1)
            } else {
                1
            };
            let width = rows.div_ceil(rows.div_ceil(most));
            for (kv_head, part) in
                (0..self.shape.kv_heads).flat_map(|head| (0..parts).map(move |part| (head, part)))
            {
                for start in (0..rows).step_by(width) {
                    let rows = start..rows.min(start + width);
                    let end = spans_of((rows.end - 1) / group);
                    let spans = if share_spans {
                        part..end.min(part + 1)
                    } else {
                        0..end
                    };
                    self.tasks.push(Task {
                        chunk: index,
                        first_token,
                        kv_head,
                        rows,
                        spans,
                    });
                }
            }
            self.places.extend((0..chunk.len).map(|token| Place {
                first: used + token * group,
                part_stride: rows,
                head_stride: parts * rows,
                parts: parts.min(spans_of(token)),
            }));
            used += self.shape.kv_heads * parts * rows;
        }
        let needed = used * partial_len(self.shape);
        if self.partials.len() < needed {
            self.partials.reserve_exact(needed - self.partials.len());
            self.partials.resize(needed, 0.0);
        }
    }

    /// Attends for one layer. The planned chunks' own keys and values must already be in `cache`.
    /// Each token's queries are at the start of its row. A `window` hides all but so many of the last positions.
    pub fn run(
        &mut self,
        pool: &mut Pool,
        chunks: &[Chunk],
        cache: &[u8],
        (layer, window): (usize, Option<usize>),
        queries: &Rows,
    ) {
        let Self {
            cpu,
            shape,
            group,
            scale,
            looks_ahead,
            ..
        } = *self;
        let mut rest = &mut self.partials[..];
        let tasks = self.tasks.iter().map(|task| {
            (
                task,
                rest.split_off_mut(..task.rows.len() * partial_len(shape))
                    .unwrap_or_default(),
            )
        });
        pool.for_each(tasks, |(task, out), thread| {
            let scratch = &mut *self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
            let chunk = chunks[task.chunk];
            let offset = (layer * shape.kv_heads + task.kv_head) * shape.head_strips();
            let cache = HeadCache { shape, memory: cache.as_chunks().0, pages: chunk.pages, offset };
            let query = |r: usize| {
                let row = task.rows.start + r;
                let head = task.kv_head * group + row % group;
                &queries.row(task.first_token + row / group)[head * shape.head_size..][..shape.head_size]
            };
            let visible = |r: usize| chunk.end_for((task.rows.start + r) / group, looks_ahead);
            let spans = task.spans.clone();
            let window = window.unwrap_or(usize::MAX);
            with_const!(R = task.rows.len(), [1 2 3 4 5 6 7 8 9 10 11 12], {
                cpu.run(Attend::<R> { cache, queries: from_fn(query), visible: from_fn(visible), window, scale, spans, out, scratch });
            });
        });
    }

    /// Writes the result for a token of the step, all heads side by side.
    pub fn read(&self, token: usize, out: &mut [f32]) {
        self.cpu.run(Read {
            attention: self,
            place: &self.places[token],
            out,
        });
    }
}

struct TileRows;

impl Kernel for TileRows {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> usize {
        S::ACCUMULATORS.min(MAX_TILE_ROWS)
    }
}

struct Read<'a> {
    attention: &'a Attention,
    place: &'a Place,
    out: &'a mut [f32],
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let &Attention {
            shape,
            group,
            ref partials,
            ..
        } = self.attention;
        let place = self.place;
        let len = partial_len(shape);
        let mut merged = [0.0; MAX_HEAD_SIZE + 2];
        for (head, out) in self.out.chunks_exact_mut(shape.head_size).enumerate() {
            let first = place.first + head / group * place.head_stride + head % group;
            let mut sum = &partials[first * len..][..len];
            if place.parts > 1 {
                merged[..len].copy_from_slice(sum);
                for part in 1..place.parts {
                    merge(
                        s,
                        &mut merged[..len],
                        &partials[(first + part * place.part_stride) * len..][..len],
                    );
                }
                sum = &merged[..len];
            }
            let inverse = 1.0 / sum[len - 1];
            for (out, value) in out.iter_mut().zip(sum) {
                *out = value * inverse;
            }
        }
    }
}
