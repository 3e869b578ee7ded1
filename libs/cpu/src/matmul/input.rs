//! Activations, prepared for multiplication.

use jitllm_container::WeightType;
use jitllm_container::layout::RUN_LEN;
use jitllm_sys::pool::Pool;

use crate::simd::{Kernel, MAGIC, Simd};
use crate::{Cpu, LANES, Rows};

/// Thirty-two activations of one token as bytes, with all that any weight type needs to know about them.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Run {
    /// Four signed bytes each. Neighbours add up to at most 128 in magnitude, so that two products
    /// with full unsigned bytes fit in i16, and Q8_0 needs no sign handling on AVX2.
    pub quads: [i32; 8],
    pub scale: f32,
    /// Minus the sum of the activations, for types with a minimum.
    pub negated_sum: f32,
    /// Where a sum of products starts, for weights stored plus 8, plus 16 and plus 128:
    /// the bits of [`MAGIC`], less that offset times the sum of the bytes.
    pub start_8: i32,
    pub start_16: i32,
    pub start_128: i32,
    /// The same for each half of the run, for weights stored plus 32.
    pub half_start_32: [i32; 2],
}

/// The left side of a product: a row for each token, as floats and, where weights are quantised, as bytes.
pub struct Input {
    floats: Rows,
    runs: Vec<Run>,
    cols: usize,
    quantised: bool,
}

impl Input {
    /// Room for `tokens` rows of up to `cols` values.
    pub fn new(tokens: usize, cols: usize) -> Self {
        let mut runs = Vec::new();
        runs.reserve_exact(tokens * run_stride(cols));
        Self { floats: Rows::new(tokens, cols), runs, cols, quantised: false }
    }

    pub fn bytes(tokens: usize, cols: usize) -> usize {
        Rows::bytes(tokens, cols) + tokens * run_stride(cols) * size_of::<Run>()
    }

    /// Makes one row of `cols` values from each item, for weights of the given types.
    pub fn fill<I: ExactSizeIterator + Send>(
        &mut self,
        (cpu, pool): (Cpu, &mut Pool),
        cols: usize,
        mut types: impl Iterator<Item = WeightType>,
        items: I,
        make_row: impl Fn(I::Item, &mut [f32]) + Sync,
    ) {
        let quantised = types.any(WeightType::is_quantised);
        let rows = self.reshape(items.len(), cols, quantised);
        pool.for_each(items.zip(rows), |(item, (floats, runs)), _| {
            make_row(item, &mut floats[..cols]);
            if quantised {
                cpu.run(Quantise { floats: &floats[..cols], runs });
            }
        });
    }

    /// Copies the given rows of `from`, which was filled for these types too.
    pub fn select(
        &mut self,
        pool: &mut Pool,
        from: &Self,
        mut types: impl Iterator<Item = WeightType>,
        tokens: &[usize],
    ) {
        let needs_floats = types.any(|ty| !ty.is_quantised());
        let rows = self.reshape(tokens.len(), from.cols, from.quantised);
        pool.for_each(tokens.iter().zip(rows), |(&token, (floats, runs)), _| {
            if needs_floats {
                floats[..from.cols].copy_from_slice(from.floats(token));
            }
            if from.quantised {
                runs.copy_from_slice(from.runs(token));
            }
        });
    }

    fn reshape(
        &mut self,
        tokens: usize,
        cols: usize,
        quantised: bool,
    ) -> impl ExactSizeIterator<Item = (&mut [f32], &mut [Run])> {
        (self.cols, self.quantised) = (cols, quantised);
        self.floats.set_width(cols);
        if self.runs.len() < tokens * run_stride(cols) {
            self.runs.resize(tokens * run_stride(cols), Run::default());
        }
        self.floats.first_mut(tokens).zip(self.runs.chunks_exact_mut(run_stride(cols)))
    }

    pub(super) fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub(super) fn floats(&self, token: usize) -> &[f32] {
        &self.floats.row(token)[..self.cols]
    }

    /// A token's runs, followed by at least enough zero runs to complete a group.
    #[inline(always)]
    pub(super) fn runs(&self, token: usize) -> &[Run] {
        assert!(self.quantised);
        &self.runs[token * run_stride(self.cols)..][..run_stride(self.cols)]
    }
}

/// Whole pairs of runs, and one more so that tokens fall into different cache sets.
#[inline(always)]
fn run_stride(cols: usize) -> usize {
    cols.div_ceil(2 * RUN_LEN) * 2 + 1
}

struct Quantise<'a> {
    floats: &'a [f32],
    runs: &'a mut [Run],
}

impl Kernel for Quantise<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let magic = MAGIC.to_bits() as i32;
        let halves = self.floats.as_chunks::<LANES>().0.as_chunks::<2>().0;
        let (runs, padding) = self.runs.split_at_mut(halves.len());
        // The scales come first, for the whole row, so that their long chains of latency overlap.
        for (run, [low, high]) in runs.iter_mut().zip(halves) {
            run.scale = s.largest(s.max(reach(s, s.load(low)), reach(s, s.load(high)))) * (1.0 / 127.0);
        }
        for (run, halves) in runs.iter_mut().zip(halves) {
            let inverse = s.splat(if run.scale > 1e-30 { 1.0 / run.scale } else { 0.0 });
            let mut sums = [0; 2];
            for half in 0..2 {
                let rounded = s.fma(s.load(&halves[half]), inverse, s.splat(MAGIC));
                let bytes = s.to_i8(s.add_int(s.to_bits(rounded), s.splat_int(-magic)));
                for (quad, bytes) in run.quads[4 * half..].iter_mut().zip(bytes.as_chunks().0) {
                    *quad = i32::from_le_bytes(*bytes);
                }
                // Summed as unsigned bytes, which is one instruction.
                sums[half] =
                    bytes.iter().map(|byte| i32::from(byte ^ 0x80)).sum::<i32>() - 128 * LANES as i32;
            }
            let sum = sums[0] + sums[1];
            run.negated_sum = -sum as f32 * run.scale;
            (run.start_8, run.start_16, run.start_128) =
                (magic - 8 * sum, magic - 16 * sum, magic - 128 * sum);
            run.half_start_32 = [magic - 32 * sums[0], magic - 32 * sums[1]];
        }
        padding.fill(Run::default());
    }
}

/// The magnitude of each value or of its sum with its neighbour, whichever is larger.
#[inline(always)]
fn reach<S: Simd>(s: S, x: S::F) -> S::F {
    s.max(s.abs(x), s.abs(s.add(x, s.swap::<1>(x))))
}
