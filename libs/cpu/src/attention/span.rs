//! Attention of a few query rows over spans of one KV head.
//!
//! A span is a fixed range of absolute positions. Each gets a softmax of its own, and a row merges
//! its spans in order. So it makes no difference whether one task takes them all or several share
//! them.

use std::ops::Range;

use jitllm_model::{BLOCK_TOKENS, KvShape, MAX_CACHED_HEAD_SIZE, STRIP};

use super::store::Strip;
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

/// One KV head of one layer of one sequence.
#[derive(Clone, Copy)]
pub(super) struct HeadCache<'a> {
    pub shape: KvShape,
    pub memory: &'a [Strip],
    pub table: &'a [u32],
    pub block_strips: usize,
    /// Strips from the start of a block to this head.
    pub offset: usize,
}

impl<'a> HeadCache<'a> {
    #[inline(always)]
    fn strips(self, block: usize, skip: usize, count: usize) -> &'a [Strip] {
        &self.memory[self.table[block] as usize * self.block_strips + self.offset + skip..][..count]
    }

    #[inline(always)]
    fn keys(self, block: usize) -> &'a [Strip] {
        self.strips(block, 0, self.shape.key_strips())
    }

    /// All of the head's strips.
    #[inline(always)]
    fn whole(self, block: usize) -> &'a [Strip] {
        self.strips(block, 0, self.shape.head_strips())
    }

    #[inline(always)]
    fn values(self, block: usize, slab: usize) -> &'a [Strip] {
        self.strips(
            block,
            self.shape.key_strips() + slab * BLOCK_TOKENS,
            BLOCK_TOKENS,
        )
    }
}

pub(super) struct Attend<'a, const R: usize> {
    pub cache: HeadCache<'a>,
    pub queries: [&'a [f32]; R],
    /// The position after the last that each row sees, in rising order, and the most that a row
    /// sees.
    pub visible: [usize; R],
    pub window: usize,
    pub scale: f32,
    pub spans: Range<usize>,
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
    partials: [Row; MAX_TILE_ROWS],
}

impl Default for Scratch {
    fn default() -> Self {
        let rows = [[0.0; MAX_HEAD_SIZE + LANES]; MAX_TILE_ROWS];
        Self {
            queries: rows,
            scores: rows,
            partials: rows,
        }
    }
}

impl<const R: usize> Kernel for Attend<'_, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Both halves of a strip at once where the registers allow, and else one after the other.
        if 2 * R < S::ACCUMULATORS || S::ACCUMULATORS >= 2 * MAX_TILE_ROWS {
            self.attend::<S, 2>(s);
        } else if R <= S::ACCUMULATORS {
            self.attend::<S, 1>(s);
        } else {
            unreachable!();
        }
    }
}

impl<const R: usize> Attend<'_, R> {
    #[inline(always)]
    fn attend<S: Simd, const V: usize>(self, s: S) {
        let Self {
            cache,
            queries,
            visible,
            window,
            scale,
            spans,
            out,
            scratch,
        } = self;
        let len = partial_len(cache.shape);
        let slabs = cache.shape.value_slabs();
        for (row, query) in scratch.queries.iter_mut().zip(queries) {
            for (scaled, value) in row.iter_mut().zip(query) {
                *scaled = value * scale;
            }
            row[query.len()..query.len().next_multiple_of(LANES)].fill(0.0);
        }
        let Scratch {
            queries,
            scores,
            partials,
        } = scratch;
        let last_block = (visible[R - 1] - 1) / BLOCK_TOKENS;
        // What a row does not see adds exact zeros, so skipping it where no row does changes no
        // bit.
        let start = visible[0].saturating_sub(window);
        let spans = spans.start.max(start / SPAN)..spans.end;
        if spans.is_empty() {
            for out in out.chunks_exact_mut(len) {
                out.fill(0.0);
                out[len - 2] = f32::MIN;
            }
        }
        for span in spans.clone() {
            let skipped = start.saturating_sub(span * SPAN) / BLOCK_TOKENS;
            let count = (visible[R - 1] - span * SPAN).min(SPAN);
            let first_block = span * SPAN / BLOCK_TOKENS;
            let blocks = count.div_ceil(BLOCK_TOKENS);
            for block in skipped..blocks {
                if cache.shape.latent_size.is_some() {
                    let tokens = (count - block * BLOCK_TOKENS).min(BLOCK_TOKENS);
                    let latents = Latents {
                        slabs: cache.whole(first_block + block),
                        next: cache.whole((first_block + block + 1).min(last_block)),
                        vectors: cache.shape.head_size.div_ceil(LANES),
                    };
                    latents.score::<S, R, V>(s, queries, tokens, block * BLOCK_TOKENS, scores);
                    continue;
                }
                let keys = cache.keys(first_block + block);
                // Values are fetched during the keys, and the next span's keys during the values.
                // Nothing has fetched the first span's keys, so they stay one block ahead of
                // themselves.
                let values = cache.values(first_block + block, 0);
                let next = [
                    values,
                    if span == 0 {
                        cache.keys((block + 1).min(last_block))
                    } else {
                        values
                    },
                ];
                for half in (0..2).step_by(V) {
                    let sums = add_strips(s, [[s.splat(0.0); V]; R], queries, 0, keys, half, next);
                    for (scores, sums) in scores.iter_mut().zip(sums) {
                        for (v, sum) in sums.into_iter().enumerate() {
                            scores.as_chunks_mut().0[2 * block + half + v] = s.to_array(sum);
                        }
                    }
                }
            }
            for r in 0..R {
                let within = |position: usize| position.saturating_sub(span * SPAN).min(SPAN);
                let hidden = within(visible[r].saturating_sub(window));
                let seen = within(visible[r]);
                [partials[r][len - 2], partials[r][len - 1]] =
                    softmax(s, &mut scores[r], hidden..seen, count);
            }
            // The positions that only the later rows see.
            let late = visible[0].saturating_sub(span * SPAN).min(count)..count;
            for slab in 0..slabs {
                for half in (0..2).step_by(V) {
                    let mut sums = [[s.splat(0.0); V]; R];
                    for block in skipped..blocks {
                        let filled = late
                            .start
                            .saturating_sub(block * BLOCK_TOKENS)
                            .min(BLOCK_TOKENS);
                        let keys = cache
                            .whole((first_block + SPAN / BLOCK_TOKENS + block).min(last_block));
                        let next = [&keys[slab * BLOCK_TOKENS..]];
                        sums = add_strips(
                            s,
                            sums,
                            scores,
                            block * BLOCK_TOKENS,
                            &cache.values(first_block + block, slab)[..filled],
                            half,
                            next,
                        );
                    }
                    // A weight of zero would not keep a later token's NaN out of a prefix that
                    // others may reuse.
                    for at in late.clone() {
                        let strip =
                            &cache.values(first_block + at / BLOCK_TOKENS, slab)[at % BLOCK_TOKENS];
                        for r in 0..R {
                            if span * SPAN + at < visible[r] {
                                for (v, sum) in sums[r].iter_mut().enumerate() {
                                    let lanes = s.load_f16(&strip.as_chunks().0[(half + v) % 2]);
                                    *sum = s.fma(lanes, s.splat(scores[r][at]), *sum);
                                }
                            }
                        }
                    }
                    for (partial, sums) in partials.iter_mut().zip(sums) {
                        for (v, sum) in sums.into_iter().enumerate() {
                            partial.as_chunks_mut().0[2 * slab + half + v] = s.to_array(sum);
                        }
                    }
                }
            }
            for (r, out) in out.chunks_exact_mut(len).enumerate() {
                if span == spans.start {
                    out.copy_from_slice(&partials[r][..len]);
                } else if visible[r] > span * SPAN {
                    merge(s, out, &partials[r][..len]);
                }
            }
        }
    }
}

/// A block of latent attention, whose keys lie in the form of values.
struct Latents<'a> {
    slabs: &'a [Strip],
    /// The block to prefetch.
    next: &'a [Strip],
    /// The vectors in a key.
    vectors: usize,
}

impl Latents<'_> {
    /// Writes each row's scores for the block's first `tokens`, from `first` on. It takes `V`
    /// tokens at a time, with a lane for each sixteenth dimension.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const V: usize>(
        &self,
        s: S,
        queries: &[Row; MAX_TILE_ROWS],
        tokens: usize,
        first: usize,
        scores: &mut [Row; MAX_TILE_ROWS],
    ) {
        assert!(self.vectors <= MAX_HEAD_SIZE / LANES);
        for token in (0..tokens).step_by(V) {
            let mut sums = [[s.splat(0.0); V]; R];
            for vector in 0..self.vectors {
                let at = vector / 2 * BLOCK_TOKENS + token;
                prefetch(self.next.as_ptr().wrapping_add(at + vector % V).cast());
                let mut keys = [s.splat(0.0); V];
                for (key, strip) in keys.iter_mut().zip(&self.slabs[at..][..V]) {
                    *key = s.load_f16(&strip.as_chunks().0[vector % 2]);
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
}

/// Adds `factors[r][first + k] * strips[k]` to row `r`'s sums, for each `k` in order, and
/// prefetches `next`.
#[inline(always)]
fn add_strips<S: Simd, const R: usize, const V: usize, const N: usize>(
    s: S,
    mut sums: [[S::F; V]; R],
    factors: &[Row; MAX_TILE_ROWS],
    first: usize,
    strips: &[Strip],
    half: usize,
    next: [&[Strip]; N],
) -> [[S::F; V]; R] {
    assert!(first <= SPAN && strips.len() <= MAX_HEAD_SIZE - first);
    for (k, strip) in strips.iter().enumerate() {
        for next in next {
            prefetch(next.as_ptr().wrapping_add(k).cast());
        }
        let mut lanes = [s.splat(0.0); V];
        for (v, lanes) in lanes.iter_mut().enumerate() {
            *lanes = s.load_f16(&strip.as_chunks().0[(half + v) % 2]);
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
