//! Rounds a token's activations to bytes, with a scale for each 32.

use jitllm_container::WeightType;

use crate::LANES;
use crate::simd::{Kernel, MAGIC, Simd, sum_bytes};

const MANTISSA: i32 = (1 << 23) - 1;
/// Smaller scales, and those far below their row's largest, would lead to slow subnormals.
const LEAST_SCALE: f32 = 1e-18;
const LEAST_RATIO: f32 = 1e-12;

/// Thirty-two activations of one token as bytes, with all that any weight type needs to know about
/// them.
#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(C, align(64))]
pub(super) struct Run {
    /// Four signed bytes each. For weights of a whole byte, neighbours add up to at most 128 in
    /// magnitude, so that two products with full unsigned bytes fit in i16, and AVX2 needs no
    /// handling of signs.
    pub quads: [i32; 8],
    /// In its token's units. For K-quants, it is a power of two.
    pub scale: f32,
    /// Minus the sum of the activations, in the same units, for types with a minimum.
    pub negated_sum: f32,
    /// Where a sum of products starts, for weights stored plus 8, plus 16 and plus 128:
    /// the bits of [`MAGIC`], less that offset times the sum of the bytes.
    pub start_8: i32,
    pub start_16: i32,
    pub start_128: i32,
    /// For K-quants: [`MAGIC`] times the scale. A sum that starts from its bits is scaled for free.
    pub scaled_magic: f32,
    /// Those bits less 32 times the sum of each half's bytes, for weights stored plus 32.
    pub half_start_32: [i32; 2],
}

/// Whether a weight type wants each run's scale to be a power of two.
pub(super) const fn wants_powers_of_two(ty: WeightType) -> bool {
    use WeightType::*;
    matches!(ty, Q2_K | Q3_K | Q4_K | Q5_K | Q6_K)
}

pub(super) struct Quantise<'a> {
    pub floats: &'a [f32],
    /// Those after the floats become zeros, and the last one's scale becomes the token's unit.
    pub runs: &'a mut [Run],
    /// Whether the sums of neighbours must fit too.
    pub paired: bool,
    pub powers_of_two: bool,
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
            let low = s.load(low);
            let high = s.load(high);
            let mut reach = s.max(s.abs(low), s.abs(high));
            if self.paired {
                let low = s.add(low, s.swap::<1>(low));
                let high = s.add(high, s.swap::<1>(high));
                reach = s.max(reach, s.max(s.abs(low), s.abs(high)));
            }
            run.scale = s.largest(reach) / 127.0;
        }
        let unit = if self.powers_of_two {
            round_scales_up(s, runs)
        } else {
            1.0
        };
        for (run, halves) in runs.iter_mut().zip(halves) {
            let scale = run.scale * unit;
            let inverse = s.splat(if scale > 1e-30 { 1.0 / scale } else { 0.0 });
            let mut sums = [0; 2];
            for half in 0..2 {
                let rounded = s.fma(s.load(&halves[half]), inverse, s.splat(MAGIC));
                let bytes = s.to_i8(s.add_int(s.to_bits(rounded), s.splat_int(-magic)));
                for (quad, bytes) in run.quads[4 * half..].iter_mut().zip(bytes.as_chunks().0) {
                    *quad = i32::from_le_bytes(*bytes);
                }
                sums[half] = sum_bytes(bytes);
            }
            let sum = sums[0] + sums[1];
            run.negated_sum = -sum as f32 * run.scale;
            run.start_8 = magic - 8 * sum;
            run.start_16 = magic - 16 * sum;
            run.start_128 = magic - 128 * sum;
            run.scaled_magic = MAGIC * run.scale;
            let start = run.scaled_magic.to_bits() as i32;
            run.half_start_32 = sums.map(|sum| start.wrapping_sub(32 * sum));
        }
        padding.fill(Run::default());
        if let Some(last) = padding.last_mut() {
            last.scale = unit;
        }
    }
}

/// Rounds each scale up to a power of two times one unit, which it returns and takes out of them.
///
/// Each lane tries another mantissa for the unit, and the one that leaves the least noise wins. One
/// scale for 256 values would save as many instructions, but an outlier then coarsens them all.
#[inline(always)]
fn round_scales_up<S: Simd>(s: S, runs: &mut [Run]) -> f32 {
    // By their bits, so that a NaN wins and reaches the results.
    let largest = runs.iter().map(|run| run.scale.abs().to_bits()).max();
    let largest = f32::from_bits(largest.unwrap_or(0));
    if !largest.is_finite() {
        return largest;
    }
    let least = LEAST_SCALE.max(largest * LEAST_RATIO);
    let mantissas: [i32; LANES] = std::array::from_fn(|lane| (lane as i32) << 19);
    let tried = s.load_line(&bytemuck::must_cast(mantissas));
    let raise = s.load_line(&bytemuck::must_cast(mantissas.map(|own| MANTISSA - own)));
    let mut noise = s.splat(0.0);
    for run in runs.iter_mut() {
        run.scale = run.scale.max(least);
        let raised = s.add_int(s.to_bits(s.splat(run.scale)), raise);
        let scales = s.of_bits(s.or(s.and(raised, s.splat_int(!MANTISSA)), tried));
        noise = s.fma(scales, scales, noise);
    }
    let noise = s.to_array(noise).map(f32::to_bits);
    let best = (0..LANES).min_by_key(|lane| noise[*lane]);
    let mantissa = mantissas[best.unwrap_or(0)];
    let exponent = |scale: f32| (scale.to_bits() as i32 + MANTISSA - mantissa) & !MANTISSA;
    let top = exponent(largest.max(least));
    for run in runs {
        run.scale = f32::from_bits(
            1f32.to_bits()
                .wrapping_add_signed(exponent(run.scale) - top),
        );
    }
    f32::from_bits((top | mantissa) as u32)
}
