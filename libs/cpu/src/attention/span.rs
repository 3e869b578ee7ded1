//! Attention of a few query rows over spans of one KV head.
//!
//! A span is a fixed range of absolute positions. Each gets a softmax of its own, and a row merges
//! its spans in order. So it makes no difference whether one task takes them all or several share
//! them.

use std::marker::PhantomData;
use std::ops::Range;

use jitllm_model::{BLOCK_TOKENS, KvShape, KvType, MAX_CACHED_HEAD_SIZE, STRIP};

use super::cache::{ByteStrip, F16Strip, HeadBlock, HeadBlocks, HeadCache, Strip};
use crate::LANES;
use crate::simd::{Kernel, Simd, prefetch};

/// The most query rows in one tile, on any tier.
pub(super) const MAX_TILE_ROWS: usize = 12;
pub(super) const SPAN: usize = 256;
pub(super) const MAX_HEAD_SIZE: usize = MAX_CACHED_HEAD_SIZE;

/// A row's softmax so far: the weighted values, then the largest score and the sum of the weights.
pub(super) fn partial_len(shape: KvShape) -> usize {
    shape.value_slabs() * STRIP + 2
}

/// Folds a later partial into an earlier one.
#[inline(always)]
pub(super) fn merge<S: Simd>(s: S, sum: &mut [f32], next: &[f32]) {
    let [values @ .., top, weight] = sum else {
        return;
    };
    let [next_values @ .., next_top, next_weight] = next else {
        return;
    };
    let new_top = top.max(*next_top);
    let keep = s.to_array(s.exp(s.splat(*top - new_top)))[0];
    let take = s.to_array(s.exp(s.splat(next_top - new_top)))[0];
    for (value, next) in values.iter_mut().zip(next_values) {
        *value = *value * keep + next * take;
    }
    *top = new_top;
    *weight = *weight * keep + next_weight * take;
}

pub(super) struct Attend<'a, const R: usize> {
    pub cache: HeadCache<'a>,
    pub queries: [&'a [f32]; R],
    /// The positions that each row sees. Neither end falls from one row to the next.
    pub seen: [Range<usize>; R],
    pub scale: f32,
    /// Some row sees a part of each.
    pub spans: Range<usize>,
    /// What this thread will probably attend to afterwards.
    pub then: Option<HeadBlocks<'a>>,
    /// A partial for each row.
    pub out: &'a mut [f32],
    pub scratch: &'a mut Scratch,
}

/// Room for a span's scores, a query or a partial. An odd number of cache lines keeps rows in
/// different sets.
type Row = [f32; MAX_HEAD_SIZE + LANES];

/// One thread's buffers. Rows at a constant distance cost the inner loop one address register.
#[repr(C, align(64))]
pub(super) struct Scratch {
    queries: [Row; MAX_TILE_ROWS],
    scores: [Row; MAX_TILE_ROWS],
    /// The scores times the scales of one slab of values.
    scaled: [Row; MAX_TILE_ROWS],
    partials: [Row; MAX_TILE_ROWS],
}

impl Default for Scratch {
    fn default() -> Self {
        let rows = [[0.0; MAX_HEAD_SIZE + LANES]; MAX_TILE_ROWS];
        Self {
            queries: rows,
            scores: rows,
            scaled: rows,
            partials: rows,
        }
    }
}

impl<const R: usize> Kernel for Attend<'_, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.cache.shape.kv_type {
            KvType::F16 => s.enter(Typed::<F16Strip, R>(self, PhantomData)),
            KvType::Q8_0 => s.enter(Typed::<ByteStrip, R>(self, PhantomData)),
        }
    }
}

struct Typed<'a, E, const R: usize>(Attend<'a, R>, PhantomData<E>);

impl<E: Strip, const R: usize> Kernel for Typed<'_, E, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Both halves of a strip at once where the registers allow, and else one after the other.
        if const { 2 * R < S::ACCUMULATORS || S::ACCUMULATORS >= 2 * MAX_TILE_ROWS } {
            self.0.attend::<S, E, 2>(s);
        } else if const { R <= S::ACCUMULATORS } {
            self.0.attend::<S, E, 1>(s);
        } else {
            unreachable!();
        }
    }
}

/// The part of a span that some row of a tile sees.
pub(super) struct Span {
    /// Its first position.
    start: usize,
    /// The positions up to the last that is seen.
    len: usize,
    /// Counted within the span.
    blocks: Range<usize>,
}

impl Span {
    /// What no row sees adds exact zeros, so skipping it changes no bit.
    #[inline(always)]
    pub fn new(index: usize, seen: Range<usize>) -> Self {
        let start = index * SPAN;
        let len = (seen.end - start).min(SPAN);
        let skipped = seen.start.saturating_sub(start) / BLOCK_TOKENS;
        Self {
            start,
            len,
            blocks: skipped..len.div_ceil(BLOCK_TOKENS),
        }
    }

    #[inline(always)]
    pub fn of<'a>(&self, cache: HeadCache<'a>) -> HeadBlocks<'a> {
        let first = self.start / BLOCK_TOKENS;
        HeadBlocks {
            cache,
            blocks: first + self.blocks.start..first + self.blocks.end,
        }
    }
}

impl<'a, const R: usize> Attend<'a, R> {
    #[inline(always)]
    fn attend<S: Simd, E: Strip, const V: usize>(mut self, s: S) {
        let len = partial_len(self.cache.shape);
        for (row, query) in self.scratch.queries.iter_mut().zip(self.queries) {
            for (scaled, value) in row.iter_mut().zip(query) {
                *scaled = value * self.scale;
            }
            row[query.len()..query.len().next_multiple_of(LANES)].fill(0.0);
        }
        let seen = self.seen[0].start..self.seen[R - 1].end;
        let spans = self.spans.clone();
        if spans.is_empty() {
            for out in self.out.chunks_exact_mut(len) {
                out.fill(0.0);
                out[len - 2] = f32::MIN;
            }
        }
        for index in spans.clone() {
            let span = Span::new(index, seen.clone());
            let start = span.start;
            // Values are prefetched during the keys, and the next span's keys during the values.
            let ahead = if index + 1 < spans.end {
                Span::new(index + 1, seen.clone()).of(self.cache)
            } else {
                self.then.take().unwrap_or(span.of(self.cache))
            };
            for block in span.blocks.clone() {
                match self.cache.shape.latent_size {
                    None => self.score_keys::<S, E, V>(s, &span, block),
                    Some(_) => self.score_latents::<S, E, V>(s, &span, block),
                }
            }
            for (r, own) in self.seen.iter().enumerate() {
                let within = |position: usize| position.saturating_sub(start).min(SPAN);
                let seen = within(own.start)..within(own.end);
                let totals = softmax(s, &mut self.scratch.scores[r], seen, span.len);
                self.scratch.partials[r][len - 2..len].copy_from_slice(&totals);
            }
            for slab in 0..self.cache.shape.value_slabs() {
                self.sum_values::<S, E, V>(s, &span, slab, &ahead);
            }
            for (r, out) in self.out.chunks_exact_mut(len).enumerate() {
                let partial = &self.scratch.partials[r][..len];
                if index == spans.start {
                    out.copy_from_slice(partial);
                } else if self.seen[r].end > start {
                    merge(s, out, partial);
                }
            }
        }
    }

    #[inline(always)]
    fn block<E: Strip>(&self, span: &Span, block: usize) -> HeadBlock<'a, E> {
        self.cache.block(span.start / BLOCK_TOKENS + block)
    }

    /// Writes each row's scores for one block.
    #[inline(always)]
    fn score_keys<S: Simd, E: Strip, const V: usize>(&mut self, s: S, span: &Span, block: usize) {
        let own = self.block::<E>(span, block);
        let Scratch {
            queries, scores, ..
        } = self.scratch;
        let dims_at_once = if E::IS_SCALED { STRIP } else { MAX_HEAD_SIZE };
        for half in (0..2).step_by(V) {
            for (slab, keys) in own.keys().chunks(dims_at_once).enumerate() {
                let dim = slab * dims_at_once;
                let next = own.values(0).as_ptr().wrapping_add(dim);
                let sums = add_strips(s, [[s.splat(0.0); V]; R], queries, dim, keys, half, next);
                for (scores, sums) in scores.iter_mut().zip(sums) {
                    for (v, mut sum) in sums.into_iter().enumerate() {
                        let out = &mut scores.as_chunks_mut().0[2 * block + half + v];
                        if E::IS_SCALED {
                            let earlier = if slab == 0 { s.splat(0.0) } else { s.load(out) };
                            sum = s.fma(sum, own.scales[slab].load(s, half + v), earlier);
                        }
                        *out = s.to_array(sum);
                    }
                }
            }
        }
    }

    /// The same for latent attention, whose keys lie in the form of values. It takes `V` tokens at
    /// a time, with a lane for each sixteenth dimension.
    #[inline(always)]
    fn score_latents<S: Simd, E: Strip, const V: usize>(
        &mut self,
        s: S,
        span: &Span,
        block: usize,
    ) {
        let own = self.block::<E>(span, block);
        let next = self.block::<E>(span, (block + 1).min(span.blocks.end - 1));
        let next = next.strips.as_ptr();
        let Scratch {
            queries,
            scores,
            scaled: [scales, ..],
            ..
        } = self.scratch;
        for (out, slab) in scales.as_chunks_mut().0.chunks_mut(2).zip(own.scales) {
            out[0] = s.to_array(slab.load(s, 0));
            out[1] = s.to_array(slab.load(s, 1));
        }
        let vectors = self.cache.shape.head_size.div_ceil(LANES);
        assert!(vectors <= MAX_HEAD_SIZE / LANES);
        let first = block * BLOCK_TOKENS;
        for token in (0..(span.len - first).min(BLOCK_TOKENS)).step_by(V) {
            let mut sums = [[s.splat(0.0); V]; R];
            for vector in 0..vectors {
                let at = vector / 2 * BLOCK_TOKENS + token;
                prefetch(next.wrapping_add(at + vector % V).cast());
                let mut keys = [s.splat(0.0); V];
                for (v, strip) in own.strips[at..][..V].iter().enumerate() {
                    keys[v] = strip.load(s, vector);
                    if E::IS_SCALED {
                        keys[v] = s.mul(keys[v], s.splat(scales[at + v]));
                    }
                }
                for r in 0..R {
                    let query = s.load(&queries[r].as_chunks().0[vector]);
                    for v in 0..V {
                        sums[r][v] = s.fma(keys[v], query, sums[r][v]);
                    }
                }
            }
            for (scores, sums) in scores.iter_mut().zip(sums) {
                for (v, sum) in sums.into_iter().enumerate() {
                    scores[first + token + v] = s.sum(sum);
                }
            }
        }
    }

    /// Writes each row's weighted sum of one slab of the values.
    #[inline(always)]
    fn sum_values<S: Simd, E: Strip, const V: usize>(
        &mut self,
        s: S,
        span: &Span,
        slab: usize,
        ahead: &HeadBlocks,
    ) {
        if E::IS_SCALED {
            self.scale_weights::<S, E>(s, span, slab);
        }
        // The positions that only the later rows see.
        let late = self.seen[0].end.saturating_sub(span.start).min(span.len)..span.len;
        for half in (0..2).step_by(V) {
            let Scratch { scores, scaled, .. } = &*self.scratch;
            let weights = if E::IS_SCALED { scaled } else { scores };
            let mut sums = [[s.splat(0.0); V]; R];
            for block in span.blocks.clone() {
                let first = block * BLOCK_TOKENS;
                let filled = late.start.saturating_sub(first).min(BLOCK_TOKENS);
                let values = &self.block::<E>(span, block).values(slab)[..filled];
                let next = ahead.nth::<E>(block - span.blocks.start);
                if let Some(scales) = next.scales.chunks(2).nth(slab) {
                    scales.iter().for_each(|line| prefetch(line.as_ptr()));
                }
                let next = next.strips.as_ptr().wrapping_add(slab * STRIP);
                sums = add_strips(s, sums, weights, first, values, half, next);
            }
            // A weight of zero would not keep a later token's NaN out of a prefix that others may
            // reuse.
            for at in late.clone() {
                let values = self.block::<E>(span, at / BLOCK_TOKENS).values(slab);
                for r in 0..R {
                    if span.start + at < self.seen[r].end {
                        for (v, sum) in sums[r].iter_mut().enumerate() {
                            let lanes = values[at % BLOCK_TOKENS].load(s, half + v);
                            *sum = s.fma(lanes, s.splat(weights[r][at]), *sum);
                        }
                    }
                }
            }
            for (partial, sums) in self.scratch.partials.iter_mut().zip(sums) {
                for (v, sum) in sums.into_iter().enumerate() {
                    partial.as_chunks_mut().0[2 * slab + half + v] = s.to_array(sum);
                }
            }
        }
    }

    /// Scaling each position's weight costs a thirty-second of scaling its values.
    #[inline(always)]
    fn scale_weights<S: Simd, E: Strip>(&mut self, s: S, span: &Span, slab: usize) {
        for block in span.blocks.clone() {
            let scales = self.block::<E>(span, block).value_scales(slab);
            let Scratch { scores, scaled, .. } = self.scratch;
            for half in 0..2 {
                let scales = scales.load(s, half);
                for r in 0..R {
                    let weights = s.load(&scores[r].as_chunks().0[2 * block + half]);
                    scaled[r].as_chunks_mut().0[2 * block + half] =
                        s.to_array(s.mul(weights, scales));
                }
            }
        }
    }
}

/// Adds `factors[r][first + k] * strips[k]` to row `r`'s sums, for each `k` in order, and
/// prefetches as many strips from `next` on.
#[inline(always)]
fn add_strips<S: Simd, E: Strip, const R: usize, const V: usize>(
    s: S,
    mut sums: [[S::F; V]; R],
    factors: &[Row; MAX_TILE_ROWS],
    first: usize,
    strips: &[E],
    half: usize,
    next: *const E,
) -> [[S::F; V]; R] {
    assert!(first <= MAX_HEAD_SIZE && strips.len() <= MAX_HEAD_SIZE - first);
    for (k, strip) in strips.iter().enumerate() {
        prefetch(next.wrapping_add(k).cast());
        let mut lanes = [s.splat(0.0); V];
        for (v, lanes) in lanes.iter_mut().enumerate() {
            *lanes = strip.load(s, half + v);
        }
        for r in 0..R {
            let factor = s.splat(factors[r][first + k]);
            for v in 0..V {
                sums[r][v] = s.fma(lanes[v], factor, sums[r][v]);
            }
        }
    }
    sums
}

/// Turns the `seen` scores into weights and zeroes the rest up to `count`.
/// Returns the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(s: S, scores: &mut Row, seen: Range<usize>, count: usize) -> [f32; 2] {
    let padded = if seen.is_empty() {
        0
    } else {
        seen.end.next_multiple_of(LANES)
    };
    scores[..seen.start].fill(f32::MIN);
    scores[seen.end.min(padded)..padded].fill(f32::MIN);
    let vectors = scores[..padded].as_chunks_mut::<LANES>().0;
    let mut top = s.splat(f32::MIN);
    for vector in vectors.iter() {
        top = s.max(top, s.load(vector));
    }
    let top = s.largest(top);
    // The padding adds e⁻⁶⁰ to a sum of at least one, which is nothing.
    let mut total = s.splat(0.0);
    for vector in vectors {
        let weights = s.exp(s.sub(s.load(vector), s.splat(top)));
        total = s.add(total, weights);
        *vector = s.to_array(weights);
    }
    scores[..seen.start].fill(0.0);
    scores[seen.end..count].fill(0.0);
    [top, s.sum(total)]
}
