//! Attention over paged keys and values, with one algorithm for prompts and for decoding.

mod cache;
mod partials;
mod span;
mod store;

use std::array::from_fn;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use cache::HeadCache;
use jitllm_model::{AttentionSpec, Chunk, KvShape, Reach};
use jitllm_sys::pool::Pool;
use partials::{MergeWave, Read, TokenPartials};
use span::{Attend, MAX_HEAD_SIZE, MAX_TILE_ROWS, SPAN, Scratch, Span, partial_len};

use crate::simd::{Kernel, Simd, with_const};
use crate::{Cpu, Rows};

/// With fewer tiles than this for each thread, the tiles' spans become tasks of their own.
const TILES_PER_THREAD: usize = 8;
/// The most query rows that this leaves for each thread.
const SPLIT_ROWS_PER_THREAD: usize = TILES_PER_THREAD * MAX_TILE_ROWS;
/// Spans that are tasks of their own are taken in waves of at least this many, so that the room for
/// their results does not grow with the context.
const WAVE_SPANS: usize = 8;

/// Where one layer's keys and values are.
#[derive(Clone, Copy)]
pub struct LayerCache<'a> {
    /// All KV blocks, end to end.
    pub memory: &'a [u8],
    pub block_bytes: usize,
    /// Of the layer within a block.
    pub offset: usize,
    /// Which of a chunk's block tables is the layer's.
    pub group: usize,
}

/// All that the division of the work depends on, so layers that agree in it share one plan.
#[derive(Clone, Copy, PartialEq)]
struct Geometry {
    shape: KvShape,
    heads_per_kv_head: usize,
    reach: Reach,
}

/// A tile of one KV head's query rows, over some spans. A chunk has a query row for each token
/// and each head that shares the KV head, with a token's heads next to each other.
struct Task {
    chunk: usize,
    first_token: usize,
    kv_head: usize,
    rows: Range<usize>,
    /// Those of the first wave.
    spans: Range<usize>,
}

/// The plan and the results of one step's attention.
pub struct Attention {
    cpu: Cpu,
    /// What the tasks were planned for, in this step.
    planned: Option<Geometry>,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
    tasks: Vec<Task>,
    tokens: Vec<TokenPartials>,
    partials: Vec<f32>,
    /// The spans in a wave, and the number of waves.
    wave_spans: usize,
    waves: usize,
    /// Whether some row's spans are in several tasks.
    needs_merging: bool,
    /// If so: for each token and head, the partial of the waves so far.
    merged: Vec<f32>,
}

impl Attention {
    pub fn new(cpu: Cpu, threads: usize) -> Self {
        Self {
            cpu,
            planned: None,
            scratch: (0..threads).map(|_| Mutex::default()).collect(),
            tasks: Vec::new(),
            tokens: Vec::new(),
            partials: Vec::new(),
            wave_spans: 0,
            waves: 0,
            needs_merging: false,
            merged: Vec::new(),
        }
    }

    /// The most memory that steps of `tokens` tokens within `context` positions use.
    #[cfg(test)]
    pub(crate) fn most_bytes(
        spec: &AttentionSpec,
        threads: usize,
        tokens: usize,
        context: usize,
    ) -> usize {
        let merged_rows = threads * SPLIT_ROWS_PER_THREAD;
        let span_rows = merged_rows * context.div_ceil(SPAN).min(WAVE_SPANS);
        let rows = (tokens * spec.heads).max(span_rows) + merged_rows;
        4 * rows * partial_len(spec.kv_shape()) + threads * size_of::<Scratch>()
    }

    /// Call this whenever the chunks have changed.
    pub fn begin_step(&mut self) {
        self.planned = None;
    }

    fn plan(&mut self, chunks: &[Chunk], geometry: Geometry) {
        let Geometry {
            shape,
            heads_per_kv_head,
            ..
        } = geometry;
        let most_rows = self.cpu.run(TileRows);
        let tiles_of = |chunk: &Chunk| (chunk.len * heads_per_kv_head).div_ceil(most_rows);
        let tiles = shape.kv_heads * chunks.iter().map(tiles_of).sum::<usize>();
        let threads = self.scratch.len();
        let splits_spans = threads > 1 && tiles < threads * TILES_PER_THREAD;
        let all_rows = shape.kv_heads
            * heads_per_kv_head
            * chunks.iter().map(|chunk| chunk.len).sum::<usize>();
        self.wave_spans = threads * SPLIT_ROWS_PER_THREAD * WAVE_SPANS / all_rows.max(1);
        self.waves = 1;
        self.tasks.clear();
        self.tokens.clear();
        let mut used = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            let rows = chunk.len * heads_per_kv_head;
            let first_token = self.tokens.len();
            let spans_of = |token: usize| geometry.reach.seen(chunk, token).end.div_ceil(SPAN);
            let mut parts = 1;
            if splits_spans {
                let spans = spans_of(chunk.len - 1);
                parts = spans.min(self.wave_spans);
                self.waves = self.waves.max(spans.div_ceil(self.wave_spans));
            }
            let tile_rows = rows.div_ceil(tiles_of(chunk));
            for part in 0..parts {
                for kv_head in 0..shape.kv_heads {
                    for start in (0..rows).step_by(tile_rows) {
                        let rows = start..rows.min(start + tile_rows);
                        let end = spans_of((rows.end - 1) / heads_per_kv_head);
                        let spans = if splits_spans { part..part + 1 } else { 0..end };
                        self.tasks.push(Task {
                            chunk: index,
                            first_token,
                            kv_head,
                            rows,
                            spans,
                        });
                    }
                }
            }
            self.tokens
                .extend((0..chunk.len).map(|token| TokenPartials {
                    first: used + token * heads_per_kv_head,
                    part_stride: shape.kv_heads * rows,
                    head_stride: rows,
                    parts: if splits_spans { spans_of(token) } else { 1 },
                }));
            used += shape.kv_heads * parts * rows;
        }
        grow(&mut self.partials, used * partial_len(shape));
        self.needs_merging = self.tokens.iter().any(|token| token.parts > 1);
        if self.needs_merging {
            grow(&mut self.merged, all_rows * partial_len(shape));
        }
        self.planned = Some(geometry);
    }

    /// Attends for one layer. The chunks' own keys and values must already be in the cache, and
    /// each token's queries at the start of its row.
    pub fn run(
        &mut self,
        pool: &mut Pool,
        chunks: &[Chunk],
        spec: &AttentionSpec,
        cache: LayerCache,
        queries: &Rows,
    ) {
        let shape = spec.kv_shape();
        assert!(shape.head_size <= MAX_HEAD_SIZE);
        let heads_per_kv_head = spec.heads_per_kv_head();
        let geometry = Geometry {
            shape,
            heads_per_kv_head,
            reach: spec.reach(),
        };
        if self.planned != Some(geometry) {
            self.plan(chunks, geometry);
        }
        for wave in 0..self.waves {
            self.run_wave(pool, wave, chunks, spec, cache, queries);
            if self.needs_merging {
                self.merge_wave(pool, wave, geometry);
            }
        }
    }

    fn merge_wave(&mut self, pool: &mut Pool, wave: usize, geometry: Geometry) {
        let heads = geometry.shape.kv_heads * geometry.heads_per_kv_head;
        let sums = self.merged.chunks_exact_mut(partial_len(geometry.shape));
        pool.for_each(
            sums.take(self.tokens.len() * heads).enumerate(),
            |(row, sum), _| {
                let token = &self.tokens[row / heads];
                let parts = token.parts.saturating_sub(wave * self.wave_spans);
                let parts = token.parts_of(
                    &self.partials,
                    geometry,
                    row % heads,
                    parts.min(self.wave_spans),
                );
                self.cpu.run(MergeWave {
                    parts,
                    is_first: wave == 0,
                    sum,
                });
            },
        );
    }

    fn run_wave(
        &mut self,
        pool: &mut Pool,
        wave: usize,
        chunks: &[Chunk],
        spec: &AttentionSpec,
        cache: LayerCache,
        queries: &Rows,
    ) {
        let Some(geometry) = self.planned else { return };
        let Geometry {
            shape,
            heads_per_kv_head,
            ..
        } = geometry;
        let skipped = wave * self.wave_spans;
        let head_cache = |task: &Task| HeadCache {
            shape,
            memory: cache.memory,
            table: &chunks[task.chunk].tables[cache.group],
            block_bytes: cache.block_bytes,
            offset: cache.offset + task.kv_head * shape.head_bytes(),
        };
        // The positions that some row of a task sees, and its spans of this wave among them.
        let reach = |task: &Task| {
            let of_row = |row| {
                geometry
                    .reach
                    .seen(&chunks[task.chunk], row / heads_per_kv_head)
            };
            let seen = of_row(task.rows.start).start..of_row(task.rows.end - 1).end;
            let first = (task.spans.start + skipped).max(seen.start / SPAN);
            let end = (task.spans.end + skipped).min(seen.end.div_ceil(SPAN));
            (seen, first..end)
        };
        let mut rest = &mut self.partials[..];
        let tasks = self.tasks.iter().enumerate().map(|(index, task)| {
            let out = rest.split_off_mut(..task.rows.len() * partial_len(shape));
            (task, self.tasks.get(index + 1), out.unwrap_or_default())
        });
        pool.for_each(tasks, |(task, next, out), thread| {
            let mut scratch = self.scratch[thread]
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let chunk = &chunks[task.chunk];
            let then = next.and_then(|next| {
                let (seen, mut spans) = reach(next);
                Some(Span::new(spans.next()?, seen).of(head_cache(next)))
            });
            let token_of = |r: usize| (task.rows.start + r) / heads_per_kv_head;
            let query = |r: usize| {
                let head =
                    task.kv_head * heads_per_kv_head + (task.rows.start + r) % heads_per_kv_head;
                let row = queries.row(task.first_token + token_of(r));
                &row[head * shape.head_size..][..shape.head_size]
            };
            with_const!(R = task.rows.len(), [1 2 3 4 5 6 7 8 9 10 11 12], {
                self.cpu.run(Attend::<R> {
                    cache: head_cache(task),
                    queries: from_fn(query),
                    seen: from_fn(|r| geometry.reach.seen(chunk, token_of(r))),
                    scale: spec.scale,
                    spans: reach(task).1,
                    then,
                    out,
                    scratch: &mut scratch,
                });
            });
        });
    }

    /// Writes the last run's result for a token of the step, with all heads side by side.
    pub fn read(&self, token: usize, sinks: Option<&[f32]>, out: &mut [f32]) {
        let Some(geometry) = self.planned else { return };
        let heads = geometry.shape.kv_heads * geometry.heads_per_kv_head;
        let merged = TokenPartials {
            first: token * heads,
            part_stride: 0,
            head_stride: geometry.heads_per_kv_head,
            parts: 1,
        };
        let (partials, token) = match self.needs_merging {
            true => (&self.merged, &merged),
            false => (&self.partials, &self.tokens[token]),
        };
        self.cpu.run(Read {
            geometry,
            partials,
            token,
            sinks,
            out,
        });
    }
}

/// Takes no more memory than it must, since that is planned.
fn grow(floats: &mut Vec<f32>, len: usize) {
    if floats.len() < len {
        floats.reserve_exact(len - floats.len());
        floats.resize(len, 0.0);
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
