//! AVX-512 with VNNI: a vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernel, LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;
    type Dot = __m512i;

    const ACCUMULATORS: usize = 24;
    const QUANT_TOKENS: usize = 8;
    const PAIRS_PANELS: bool = true;

    #[inline(always)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn compiled<K: Kernel>(s: Avx512, kernel: K) -> K::Output {
            kernel.run(s)
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(self, kernel) }
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, a: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            match DISTANCE {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }
    }

    #[inline(always)]
    fn dot_carry(self, sum: __m512i) -> __m512i {
        sum
    }

    #[inline(always)]
    fn dot_end(self, sum: __m512i, _: i32) -> __m512i {
        sum
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(from: &[f32; LANES]) -> __m512 = _mm512_loadu_ps(from.as_ptr());
        fn load_f16(from: &[u8; 32]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast()));
        fn load_bf16(from: &[u8; 32]) -> __m512 = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(
            _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.as_ptr().cast())),
        ));
        fn load_i8(from: &[u8; 16]) -> __m512 =
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast())));
        fn to_array(a: __m512) -> [f32; LANES] = transmute::<__m512, [f32; LANES]>(a);
        fn to_f16(a: __m512) -> [[u8; 2]; LANES] =
            transmute::<__m256i, [[u8; 2]; LANES]>(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));

        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);

        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn load_line(from: &[u8; 64]) -> __m512i = _mm512_loadu_si512(from.as_ptr().cast());
        fn to_line(a: __m512i) -> [u8; 64] = transmute::<__m512i, [u8; 64]>(a);
        fn to_i8(a: __m512i) -> [u8; LANES] = transmute::<__m128i, [u8; LANES]>(_mm512_cvtepi32_epi8(a));
        fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn shift_left(a: __m512i, bits: i32) -> __m512i = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits));
        fn shift_right(a: __m512i, bits: i32) -> __m512i = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits));
        fn look_up(table: &[u8; 16], a: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a);
        fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn to_bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn of_bits(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);

        fn dot_begin(start: i32) -> __m512i = _mm512_set1_epi32(start);
        fn dot(sum: __m512i, unsigned: __m512i, signed: i32) -> __m512i =
            _mm512_dpbusd_epi32(sum, unsigned, _mm512_set1_epi32(signed));
    }
}
