//! Sixteen lanes of f32 or i32, on whatever registers the CPU has.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod column;
#[cfg(target_arch = "aarch64")]
mod i8mm;
#[cfg(target_arch = "aarch64")]
mod neon;
mod output;
mod portable;

pub use column::Column;
pub use jitllm_sys::mapping::prefetch;
pub use output::{OutputTile, SharedOutput};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {amx::Amx, amx::Tiles, avx2::Avx2, avx512::Avx512};
#[cfg(target_arch = "aarch64")]
pub use {i8mm::I8mm, neon::Neon};

use crate::LANES;

/// 1.5 × 2²³. Floats near it are one apart, so adding a small integer to its bits adds that integer
/// to its value: a conversion between the two that costs no instruction.
pub const MAGIC: f32 = 12_582_912.0;

/// Starts on a cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// A computation to be compiled once for each instruction set.
pub trait Kernel {
    type Output;

    /// Implementations, and all they call, must be `#[inline(always)]`: only code inlined into
    /// [`Simd::enter`] may use the instruction set.
    fn run<S: Simd>(self, s: S) -> Self::Output;
}

/// Holding a value of an implementing type proves that the CPU has its instructions.
pub trait Simd: Copy {
    type F: Copy;
    type I: Copy;
    /// A running sum of byte products.
    type Dot: Copy;

    /// How many vectors of sums fit in registers beside their operands.
    const ACCUMULATORS: usize;
    /// The most tokens in one tile of a quantised product.
    const QUANT_TOKENS: usize;
    /// Up to this many tokens, a quantised product reads several panels at once.
    const INTERLEAVED_TOKENS: usize = 0;
    /// Whether a prompt's tile has room for two panels, which then share each broadcast.
    const PAIRS_PANELS: bool = false;
    /// Whether [`Simd::dot`] reads its unsigned bytes as signed ones, and so wants them below 128.
    const SIGNED_CODES: bool = false;

    /// Runs a kernel in a function of its own, compiled for this instruction set.
    fn enter<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &[f32; LANES]) -> Self::F;
    fn load_f16(self, from: &[u8; 32]) -> Self::F;
    fn load_bf16(self, from: &[u8; 32]) -> Self::F;
    fn load_i8(self, from: &[u8; 16]) -> Self::F;
    fn to_array(self, a: Self::F) -> [f32; LANES];
    fn to_f16(self, a: Self::F) -> [[u8; 2]; LANES];

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Exchanges each lane `i` with lane `i ^ DISTANCE`, for a distance of 1, 2, 4 or 8.
    fn swap<const DISTANCE: usize>(self, a: Self::F) -> Self::F;

    fn splat_int(self, value: i32) -> Self::I;
    fn load_line(self, from: &[u8; 64]) -> Self::I;
    fn to_line(self, a: Self::I) -> [u8; 64];
    /// Lanes must be within the range of i8.
    fn to_i8(self, a: Self::I) -> [u8; LANES];
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    /// Replaces each byte, which must be below 16, with that entry of the table.
    fn look_up(self, table: &[u8; 16], a: Self::I) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn to_bits(self, a: Self::F) -> Self::I;
    fn of_bits(self, a: Self::I) -> Self::F;

    fn dot_begin(self, start: i32) -> Self::Dot;
    /// Adds to each lane the products of its four unsigned bytes with four signed bytes.
    /// Between carries, the sums of the first two and of the last two products must fit in i16.
    fn dot(self, sum: Self::Dot, unsigned: Self::I, signed: i32) -> Self::Dot;
    fn dot_carry(self, sum: Self::Dot) -> Self::Dot;
    /// `start` is given again, so that a tier can add it at whichever end costs it less.
    fn dot_end(self, sum: Self::Dot, start: i32) -> Self::I;

    #[inline(always)]
    fn abs(self, a: Self::F) -> Self::F {
        self.of_bits(self.and(self.to_bits(a), self.splat_int(i32::MAX)))
    }

    #[inline(always)]
    fn sum(self, a: Self::F) -> f32 {
        let a = self.add(a, self.swap::<8>(a));
        let a = self.add(a, self.swap::<4>(a));
        let a = self.add(a, self.swap::<2>(a));
        self.to_array(self.add(a, self.swap::<1>(a)))[0]
    }

    #[inline(always)]
    fn largest(self, a: Self::F) -> f32 {
        let a = self.max(a, self.swap::<8>(a));
        let a = self.max(a, self.swap::<4>(a));
        let a = self.max(a, self.swap::<2>(a));
        self.to_array(self.max(a, self.swap::<1>(a)))[0]
    }

    /// eˣ, to a few units in the last place. `x` is clamped to ±60, which keeps products of the
    /// result clear of subnormals and their slow paths.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
        let x = self.min(self.splat(60.0), self.max(self.splat(-60.0), x));
        let rounded = self.fma(x, self.splat(std::f32::consts::LOG2_E), self.splat(MAGIC));
        let n = self.sub(rounded, self.splat(MAGIC));
        let r = self.fma(
            n,
            self.splat(-LN_2_LOW),
            self.fma(n, self.splat(-LN_2_HIGH), x),
        );
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.fma(series, r, self.splat(coefficient));
        }
        let two_to_n = self.add_int(
            self.shift_left(self.to_bits(rounded), 23),
            self.splat_int(127 << 23),
        );
        self.mul(series, self.of_bits(two_to_n))
    }
}

/// Of sixteen signed bytes. Left to itself, the compiler may take them out of x86's register one by
/// one.
#[inline(always)]
pub fn sum_bytes(bytes: [u8; LANES]) -> i32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64, and the load reads exactly the array.
    unsafe {
        use std::arch::x86_64::*;
        let unsigned = _mm_xor_si128(_mm_loadu_si128(bytes.as_ptr().cast()), _mm_set1_epi8(-128));
        let halves = _mm_sad_epu8(unsigned, _mm_setzero_si128());
        _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_srli_si128::<8>(halves))) - 128 * LANES as i32
    }
    #[cfg(not(target_arch = "x86_64"))]
    bytes.iter().map(|byte| i32::from(*byte as i8)).sum()
}

/// Defines [`Simd`] methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) -> $out {
            // SAFETY: `self` proves that the CPU has these instructions. Loads are unaligned, and
            // read exactly the array they are given; transmutes are between plain data of one size.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Evaluates `$body` with `$name` as a constant equal to `$value`, which must be one of those
/// listed.
macro_rules! with_const {
    ($name:ident = $value:expr, [$($case:literal)*], $body:expr) => {
        match $value {
            $($case => {
                const $name: usize = $case;
                $body
            })*
            other => unreachable!("no kernel for a tile of {other}"),
        }
    };
}
pub(crate) use with_const;
