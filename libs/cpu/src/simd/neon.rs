//! Arm's NEON with `sdot`: a vector is four registers.
//!
//! Rust has no stable intrinsic for `sdot`, so that and the conversions of f16 are assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{Kernel, LANES, Simd, intrinsics};

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Evaluates an expression for each of the four registers.
macro_rules! quarters {
    (|$q:ident| $value:expr) => {
        quarters!(|$q| $value, 0 1 2 3)
    };
    (|$q:ident| $value:expr, $($index:literal)*) => {
        [$({
            let $q: usize = $index;
            $value
        }),*]
    };
}
pub(super) use quarters;

impl Simd for Neon {
    type F = F;
    type I = I;
    type Dot = I;

    const ACCUMULATORS: usize = 6;
    const QUANT_TOKENS: usize = 4;
    const SIGNED_CODES: bool = true;

    #[inline(never)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, a: F) -> F {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            quarters!(|q| match DISTANCE {
                1 => vrev64q_f32(a[q]),
                2 => vextq_f32::<2>(a[q], a[q]),
                _ => a[q ^ (DISTANCE / 4)],
            })
        }
    }

    #[inline(always)]
    fn dot_carry(self, sum: I) -> I {
        sum
    }

    #[inline(always)]
    fn dot_end(self, sum: I, _: i32) -> I {
        sum
    }

    intrinsics! {
        fn splat(value: f32) -> F = [vdupq_n_f32(value); 4];
        fn load(from: &[f32; LANES]) -> F = quarters!(|q| vld1q_f32(from.as_ptr().add(4 * q)));
        fn load_f16(from: &[u8; 32]) -> F = quarters!(|q| {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) vld1_u8(from.as_ptr().add(8 * q)),
                options(pure, nomem, nostack));
            wide
        });
        fn load_bf16(from: &[u8; 32]) -> F = quarters!(|q| vreinterpretq_f32_u32(vshll_n_u16::<16>(
            vreinterpret_u16_u8(vld1_u8(from.as_ptr().add(8 * q))),
        )));
        fn load_i8(from: &[u8; 16]) -> F = {
            let bytes = vld1q_s8(from.as_ptr().cast());
            let [low, high] = [vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)];
            let words = [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)];
            quarters!(|q| vcvtq_f32_s32(words[q]))
        };
        fn to_array(a: F) -> [f32; LANES] = transmute::<F, [f32; LANES]>(a);
        fn to_f16(a: F) -> [[u8; 2]; LANES] = transmute::<[uint8x8_t; 4], [[u8; 2]; LANES]>(quarters!(|q| {
            let narrow;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) a[q], options(pure, nomem, nostack));
            narrow
        }));

        fn add(a: F, b: F) -> F = quarters!(|q| vaddq_f32(a[q], b[q]));
        fn sub(a: F, b: F) -> F = quarters!(|q| vsubq_f32(a[q], b[q]));
        fn mul(a: F, b: F) -> F = quarters!(|q| vmulq_f32(a[q], b[q]));
        fn div(a: F, b: F) -> F = quarters!(|q| vdivq_f32(a[q], b[q]));
        fn fma(a: F, b: F, c: F) -> F = quarters!(|q| vfmaq_f32(c[q], a[q], b[q]));
        // `fmax` and `fmin` treat NaN and the two zeros otherwise than x86 does.
        fn max(a: F, b: F) -> F = quarters!(|q| vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q]));
        fn min(a: F, b: F) -> F = quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q]));

        fn splat_int(value: i32) -> I = [vdupq_n_s32(value); 4];
        fn load_line(from: &[u8; 64]) -> I = quarters!(|q| vreinterpretq_s32_u8(vld1q_u8(from.as_ptr().add(16 * q))));
        fn to_line(a: I) -> [u8; 64] = transmute::<I, [u8; 64]>(a);
        fn to_i8(a: I) -> [u8; LANES] = {
            let low = vmovn_high_s32(vmovn_s32(a[0]), a[1]);
            let high = vmovn_high_s32(vmovn_s32(a[2]), a[3]);
            transmute::<int8x16_t, [u8; LANES]>(vmovn_high_s16(vmovn_s16(low), high))
        };
        fn add_int(a: I, b: I) -> I = quarters!(|q| vaddq_s32(a[q], b[q]));
        fn and(a: I, b: I) -> I = quarters!(|q| vandq_s32(a[q], b[q]));
        fn xor(a: I, b: I) -> I = quarters!(|q| veorq_s32(a[q], b[q]));
        fn or(a: I, b: I) -> I = quarters!(|q| vorrq_s32(a[q], b[q]));
        fn shift_left(a: I, bits: i32) -> I = quarters!(|q| vshlq_s32(a[q], vdupq_n_s32(bits)));
        fn shift_right(a: I, bits: i32) -> I =
            quarters!(|q| vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a[q]), vdupq_n_s32(-bits))));
        fn look_up(table: &[u8; 16], a: I) -> I =
            quarters!(|q| vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(a[q]))));
        fn to_float(a: I) -> F = quarters!(|q| vcvtq_f32_s32(a[q]));
        fn to_bits(a: F) -> I = quarters!(|q| vreinterpretq_s32_f32(a[q]));
        fn of_bits(a: I) -> F = quarters!(|q| vreinterpretq_f32_s32(a[q]));

        fn dot_begin(start: i32) -> I = [vdupq_n_s32(start); 4];
        fn dot(sum: I, unsigned: I, signed: i32) -> I = {
            // One block for all four, which keeps the compiler from reordering them into spills.
            let mut sum = sum;
            asm!(
                ".arch_extension dotprod",
                "sdot {0:v}.4s, {4:v}.16b, {x:v}.4b[0]",
                "sdot {1:v}.4s, {5:v}.16b, {x:v}.4b[0]",
                "sdot {2:v}.4s, {6:v}.16b, {x:v}.4b[0]",
                "sdot {3:v}.4s, {7:v}.16b, {x:v}.4b[0]",
                inout(vreg) sum[0], inout(vreg) sum[1], inout(vreg) sum[2], inout(vreg) sum[3],
                in(vreg) unsigned[0], in(vreg) unsigned[1], in(vreg) unsigned[2], in(vreg) unsigned[3],
                x = in(vreg) signed,
                options(nostack, preserves_flags),
            );
            sum
        };
    }
}
