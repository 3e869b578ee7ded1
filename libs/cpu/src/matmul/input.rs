//! Activations, prepared for multiplication.

use std::sync::{Mutex, PoisonError};

use jitllm_container::WeightType;
use jitllm_container::layout::RUN_LEN;
use jitllm_model::{Limits, RowShape};
use jitllm_sys::pool::Pool;

use super::quantise::{Quantise, Run, wants_powers_of_two};
use crate::simd::Aligned;
use crate::vector::clip;
use crate::{Cpu, LANES, Rows};

/// A tile may read this many rows past the last token.
const SPARE_ROWS: usize = 16;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

/// The forms in which some weight types want their activations.
#[derive(Clone, Copy, Default)]
struct InputForms {
    floats: bool,
    bytes: bool,
    /// See [`Run::quads`].
    paired: bool,
    powers_of_two: bool,
}

impl InputForms {
    fn of(types: impl Iterator<Item = WeightType>) -> Self {
        types.fold(Self::default(), |needs, ty| Self {
            floats: needs.floats || !ty.is_quantised(),
            bytes: needs.bytes || ty.is_quantised(),
            paired: needs.paired || ty == WeightType::Q8_0 || ty.has_levels(),
            powers_of_two: needs.powers_of_two || wants_powers_of_two(ty),
        })
    }
}

/// The left side of a product: a row for each token, as floats and, where weights are quantised, as
/// bytes.
pub struct Input {
    floats: Rows,
    runs: Vec<Run>,
    /// A row for each thread.
    staging: Vec<Aligned<Mutex<Vec<Line>>>>,
    cols: usize,
    quantised: bool,
    /// What [`Self::fill`] clips each value to.
    pub limits: Option<Limits>,
}

impl Input {
    /// Room for `tokens` rows of up to `cols` values.
    pub fn new(tokens: usize, cols: usize) -> Self {
        Self::for_shapes(&[RowShape {
            rows: tokens,
            width: cols,
        }])
    }

    /// Room for any one of these.
    pub fn for_shapes(shapes: &[RowShape]) -> Self {
        let run_count = |shape: &RowShape| (shape.rows + SPARE_ROWS) * run_stride(shape.width);
        let mut runs = Vec::new();
        runs.reserve_exact(shapes.iter().map(run_count).max().unwrap_or(0));
        let largest = Rows::largest(shapes);
        Self {
            floats: Rows::new(largest.rows, largest.width),
            runs,
            staging: Vec::new(),
            cols: largest.width,
            quantised: false,
            limits: None,
        }
    }

    #[cfg(test)]
    pub(crate) fn allocated_bytes(&self) -> usize {
        self.floats.allocated_bytes() + self.runs.capacity() * size_of::<Run>()
    }

    /// Makes one row of `cols` values from each item, for weights of the given types.
    pub fn fill<I: ExactSizeIterator<Item: Send>>(
        &mut self,
        (cpu, pool): (Cpu, &mut Pool),
        cols: usize,
        types: impl Iterator<Item = WeightType>,
        items: I,
        make_row: impl Fn(I::Item, &mut [f32]) + Sync,
    ) {
        let needs = InputForms::of(types);
        self.staging.resize_with(pool.threads(), Aligned::default);
        let limits = self.limits;
        let staging = std::mem::take(&mut self.staging);
        let rows = self.reshape(items.len(), cols, needs.bytes);
        pool.for_each(items.zip(rows), |(item, (floats, runs)), thread| {
            // Floats that no weights need stay in a row that is already in this core's cache.
            let mut staging = staging[thread]
                .0
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let floats = if needs.floats {
                &mut floats[..cols]
            } else {
                let vectors = cols.div_ceil(LANES).max(staging.len());
                staging.resize(vectors, Line([0.0; LANES]));
                &mut bytemuck::must_cast_slice_mut(&mut staging)[..cols]
            };
            make_row(item, floats);
            if let Some(limits) = limits {
                clip(floats, limits);
            }
            if needs.bytes {
                cpu.run(Quantise {
                    floats,
                    runs,
                    paired: needs.paired,
                    powers_of_two: needs.powers_of_two,
                });
            }
        });
        self.staging = staging;
    }

    /// Copies the given rows of `from`, which was filled for these types too.
    pub fn select(
        &mut self,
        pool: &mut Pool,
        from: &Self,
        types: impl Iterator<Item = WeightType>,
        tokens: &[usize],
    ) {
        let needs_floats = InputForms::of(types).floats;
        let rows = self.reshape(tokens.len(), from.cols, from.quantised);
        pool.for_each(tokens.iter().zip(rows), |(&token, (floats, runs)), _| {
            if needs_floats {
                floats[..from.cols].copy_from_slice(from.floats(token));
            }
            if from.quantised {
                runs.copy_from_slice(from.runs_from(token, 1).0);
            }
        });
    }

    fn reshape(
        &mut self,
        tokens: usize,
        cols: usize,
        quantised: bool,
    ) -> impl ExactSizeIterator<Item = (&mut [f32], &mut [Run])> {
        self.cols = cols;
        self.quantised = quantised;
        self.floats.set_width(cols);
        if self.runs.len() < (tokens + SPARE_ROWS) * run_stride(cols) {
            self.runs
                .resize((tokens + SPARE_ROWS) * run_stride(cols), Run::default());
        }
        self.floats
            .first_mut(tokens)
            .zip(self.runs.chunks_exact_mut(run_stride(cols)))
    }

    pub(super) fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub(super) fn floats(&self, token: usize) -> &[f32] {
        &self.floats.row(token)[..self.cols]
    }

    /// What a token's sums of quantised products are finally multiplied by.
    #[inline(always)]
    pub(super) fn unit(&self, token: usize) -> f32 {
        self.runs[(token + 1) * run_stride(self.cols) - 1].scale
    }

    /// The runs of `count` tokens, each followed by zero runs to complete its last group, and how
    /// many runs apart the tokens are.
    #[inline(always)]
    pub(super) fn runs_from(&self, token: usize, count: usize) -> (&[Run], usize) {
        assert!(self.quantised);
        let stride = run_stride(self.cols);
        (&self.runs[token * stride..][..count * stride], stride)
    }
}

/// Runs in a row of weights, which is stored in whole pairs of them.
#[inline(always)]
pub(super) fn run_count(cols: usize) -> usize {
    cols.div_ceil(2 * RUN_LEN) * 2
}

/// One run more than a row has, so that tokens fall into different cache sets. Its scale is the
/// token's unit.
#[inline(always)]
fn run_stride(cols: usize) -> usize {
    run_count(cols) + 1
}
