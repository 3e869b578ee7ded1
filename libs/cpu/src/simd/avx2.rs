//! AVX2 with FMA and F16C: a vector is a pair of registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernel, LANES, Simd, intrinsics};

type F = [__m256; 2];
type I = [__m256i; 2];

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Products gather in i16, where adding costs no multiply, and are widened only at a carry.
#[derive(Clone, Copy)]
pub struct Dot {
    narrow: I,
    wide: I,
}

/// Evaluates an expression for half 0 and half 1.
macro_rules! halves {
    (|$h:ident| $value:expr) => {
        [
            {
                let $h: usize = 0;
                $value
            },
            {
                let $h: usize = 1;
                $value
            },
        ]
    };
}

impl Simd for Avx2 {
    type F = F;
    type I = I;
    type Dot = Dot;

    const ACCUMULATORS: usize = 6;
    const QUANT_TOKENS: usize = 4;
    const INTERLEAVED_TOKENS: usize = 2;

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<K: Kernel>(s: Avx2, kernel: K) -> K::Output {
            kernel.run(s)
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(self, kernel) }
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, a: F) -> F {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            halves!(|h| match DISTANCE {
                1 => _mm256_permute_ps::<0b10_11_00_01>(a[h]),
                2 => _mm256_permute_ps::<0b01_00_11_10>(a[h]),
                4 => _mm256_permute2f128_ps::<1>(a[h], a[h]),
                _ => a[1 - h],
            })
        }
    }

    intrinsics! {
        fn splat(value: f32) -> F = [_mm256_set1_ps(value); 2];
        fn load(from: &[f32; LANES]) -> F = halves!(|h| _mm256_loadu_ps(from.as_ptr().add(8 * h)));
        fn load_f16(from: &[u8; 32]) -> F =
            halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().add(16 * h).cast())));
        fn load_bf16(from: &[u8; 32]) -> F = halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(
            _mm256_cvtepu16_epi32(_mm_loadu_si128(from.as_ptr().add(16 * h).cast())),
        )));
        fn load_i8(from: &[u8; 16]) -> F =
            halves!(|h| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.as_ptr().add(8 * h).cast()))));
        fn to_array(a: F) -> [f32; LANES] = transmute::<F, [f32; LANES]>(a);
        fn to_f16(a: F) -> [[u8; 2]; LANES] = transmute::<[__m128i; 2], [[u8; 2]; LANES]>(
            halves!(|h| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[h])),
        );

        fn add(a: F, b: F) -> F = halves!(|h| _mm256_add_ps(a[h], b[h]));
        fn sub(a: F, b: F) -> F = halves!(|h| _mm256_sub_ps(a[h], b[h]));
        fn mul(a: F, b: F) -> F = halves!(|h| _mm256_mul_ps(a[h], b[h]));
        fn div(a: F, b: F) -> F = halves!(|h| _mm256_div_ps(a[h], b[h]));
        fn fma(a: F, b: F, c: F) -> F = halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h]));
        fn max(a: F, b: F) -> F = halves!(|h| _mm256_max_ps(a[h], b[h]));
        fn min(a: F, b: F) -> F = halves!(|h| _mm256_min_ps(a[h], b[h]));

        fn splat_int(value: i32) -> I = [_mm256_set1_epi32(value); 2];
        fn load_line(from: &[u8; 64]) -> I = halves!(|h| _mm256_loadu_si256(from.as_ptr().add(32 * h).cast()));
        fn to_line(a: I) -> [u8; 64] = transmute::<I, [u8; 64]>(a);
        fn to_i8(a: I) -> [u8; LANES] = {
            let words = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(a[0], a[1]));
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            transmute::<__m128i, [u8; LANES]>(bytes)
        };
        fn add_int(a: I, b: I) -> I = halves!(|h| _mm256_add_epi32(a[h], b[h]));
        fn and(a: I, b: I) -> I = halves!(|h| _mm256_and_si256(a[h], b[h]));
        fn xor(a: I, b: I) -> I = halves!(|h| _mm256_xor_si256(a[h], b[h]));
        fn or(a: I, b: I) -> I = halves!(|h| _mm256_or_si256(a[h], b[h]));
        fn shift_left(a: I, bits: i32) -> I = halves!(|h| _mm256_sllv_epi32(a[h], _mm256_set1_epi32(bits)));
        fn shift_right(a: I, bits: i32) -> I = halves!(|h| _mm256_srlv_epi32(a[h], _mm256_set1_epi32(bits)));
        fn look_up(table: &[u8; 16], a: I) -> I =
            halves!(|h| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), a[h]));
        fn to_float(a: I) -> F = halves!(|h| _mm256_cvtepi32_ps(a[h]));
        fn to_bits(a: F) -> I = halves!(|h| _mm256_castps_si256(a[h]));
        fn of_bits(a: I) -> F = halves!(|h| _mm256_castsi256_ps(a[h]));

        fn dot_begin(_start: i32) -> Dot =
            Dot { narrow: [_mm256_setzero_si256(); 2], wide: [_mm256_setzero_si256(); 2] };
        fn dot(sum: Dot, unsigned: I, signed: i32) -> Dot = {
            let signed = _mm256_set1_epi32(signed);
            let narrow = halves!(|h| _mm256_add_epi16(sum.narrow[h], _mm256_maddubs_epi16(unsigned[h], signed)));
            Dot { narrow: pin_in_registers(narrow), wide: sum.wide }
        };
        fn dot_carry(sum: Dot) -> Dot = Dot { narrow: [_mm256_setzero_si256(); 2], wide: pin_in_registers(widen(sum)) };
        fn dot_end(sum: Dot, start: i32) -> I = halves!(|h| _mm256_add_epi32(widen(sum)[h], _mm256_set1_epi32(start)));
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen(sum: Dot) -> I {
    halves!(|h| _mm256_add_epi32(
        sum.wide[h],
        _mm256_madd_epi16(sum.narrow[h], _mm256_set1_epi16(1))
    ))
}

/// Makes the compiler compute a value here. Left alone, it reorders the sums and spills half of
/// them.
#[inline]
#[target_feature(enable = "avx2")]
fn pin_in_registers([mut low, mut high]: I) -> I {
    // SAFETY: the assembly is empty.
    unsafe {
        asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nostack, preserves_flags))
    };
    [low, high]
}
