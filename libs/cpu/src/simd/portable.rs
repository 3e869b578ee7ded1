//! Plain Rust: the reference for the other tiers, and what every other CPU runs.

use std::array::from_fn;

use half::f16;

use super::{Kernel, LANES, Simd};

type F = [f32; LANES];
type I = [i32; LANES];

#[derive(Clone, Copy)]
pub struct Portable;

/// Defines methods by the value of lane `i`.
macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty = |$i:pat_param| $lane:expr;)*) => {$(
        #[inline]
        fn $name(self, $($arg: $ty),*) -> $out {
            from_fn(|$i| $lane)
        }
    )*};
}

impl Simd for Portable {
    type F = F;
    type I = I;
    type Dot = I;

    const ACCUMULATORS: usize = 2;
    const QUANT_TOKENS: usize = 2;

    #[inline(never)]
    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    #[inline]
    fn swap<const DISTANCE: usize>(self, a: F) -> F {
        from_fn(|i| a[i ^ DISTANCE])
    }

    lanewise! {
        fn splat(value: f32) -> F = |_| value;
        fn load(from: &F) -> F = |i| from[i];
        fn load_f16(from: &[u8; 32]) -> F = |i| f16::from_le_bytes([from[2 * i], from[2 * i + 1]]).to_f32();
        fn load_bf16(from: &[u8; 32]) -> F = |i| f32::from_le_bytes([0, 0, from[2 * i], from[2 * i + 1]]);
        fn load_i8(from: &[u8; 16]) -> F = |i| f32::from(from[i] as i8);
        fn to_array(a: F) -> F = |i| a[i];
        fn to_f16(a: F) -> [[u8; 2]; LANES] = |i| f16::from_f32(a[i]).to_le_bytes();

        fn add(a: F, b: F) -> F = |i| a[i] + b[i];
        fn sub(a: F, b: F) -> F = |i| a[i] - b[i];
        fn mul(a: F, b: F) -> F = |i| a[i] * b[i];
        fn div(a: F, b: F) -> F = |i| a[i] / b[i];
        fn fma(a: F, b: F, c: F) -> F = |i| fused(a[i], b[i], c[i]);
        fn max(a: F, b: F) -> F = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: F, b: F) -> F = |i| if a[i] < b[i] { a[i] } else { b[i] };

        fn splat_int(value: i32) -> I = |_| value;
        fn load_line(from: &[u8; 64]) -> I = |i| i32::from_le_bytes(from.as_chunks().0[i]);
        fn to_line(a: I) -> [u8; 64] = |i| a[i / 4].to_le_bytes()[i % 4];
        fn to_i8(a: I) -> [u8; LANES] = |i| a[i] as u8;
        fn add_int(a: I, b: I) -> I = |i| a[i].wrapping_add(b[i]);
        fn and(a: I, b: I) -> I = |i| a[i] & b[i];
        fn xor(a: I, b: I) -> I = |i| a[i] ^ b[i];
        fn or(a: I, b: I) -> I = |i| a[i] | b[i];
        fn shift_left(a: I, bits: i32) -> I = |i| a[i] << bits;
        fn shift_right(a: I, bits: i32) -> I = |i| (a[i] as u32 >> bits) as i32;
        fn look_up(table: &[u8; 16], a: I) -> I =
            |i| i32::from_le_bytes(a[i].to_le_bytes().map(|byte| table[usize::from(byte & 15)]));
        fn to_float(a: I) -> F = |i| a[i] as f32;
        fn to_bits(a: F) -> I = |i| a[i].to_bits() as i32;
        fn of_bits(a: I) -> F = |i| f32::from_bits(a[i] as u32);

        fn dot_begin(start: i32) -> I = |_| start;
        fn dot(sum: I, unsigned: I, signed: i32) -> I = |i| sum[i].wrapping_add(byte_products(unsigned[i], signed));
        fn dot_carry(sum: I) -> I = |i| sum[i];
        fn dot_end(sum: I, _start: i32) -> I = |i| sum[i];
    }
}

#[inline(always)]
fn byte_products(unsigned: i32, signed: i32) -> i32 {
    let product =
        |byte: i32| (unsigned >> (8 * byte) & 255) * i32::from((signed >> (8 * byte)) as i8);
    product(0) + product(1) + product(2) + product(3)
}

/// An x86 that runs this tier has no FMA, and the library's is far too slow. In f64 the product is
/// exact, and rounding the sum twice changes about one result in 2²⁹.
#[inline(always)]
fn fused(a: f32, b: f32, c: f32) -> f32 {
    if cfg!(target_arch = "x86_64") {
        (f64::from(a) * f64::from(b) + f64::from(c)) as f32
    } else {
        a.mul_add(b, c)
    }
}
