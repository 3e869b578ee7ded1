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

/// `a * b + c`, rounded once. An x86 that runs this tier has no FMA, and the library's is too slow.
///
/// The product is exact in f64, but rounding the sum to f64 and then to f32 could cross a tie. So
/// an inexact sum is replaced by its neighbour whose last bit is odd, which is never a tie for an
/// f32.
#[inline(always)]
fn fused(a: f32, b: f32, c: f32) -> f32 {
    if !cfg!(target_arch = "x86_64") {
        return a.mul_add(b, c);
    }
    let product = f64::from(a) * f64::from(b);
    let addend = f64::from(c);
    let sum = product + addend;
    // What the sum lost, exactly. It is NaN if the sum is not finite, and then neither test holds.
    let added = sum - product;
    let error = (product - (sum - added)) + (addend - added);
    let is_inexact = error.abs() > 0.0;
    let was_rounded_outwards = error * sum < 0.0;
    let truncated = sum.to_bits() - u64::from(was_rounded_outwards);
    f64::from_bits(truncated | u64::from(is_inexact)) as f32
}

#[cfg(test)]
mod tests {
    use super::fused;

    fn check(a: f32, b: f32, c: f32) {
        let found = fused(a, b, c);
        let expected = a.mul_add(b, c);
        assert!(
            found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
            "{a:e} * {b:e} + {c:e} gives {found:e}, not {expected:e}"
        );
    }

    #[test]
    fn a_sum_just_beside_a_tie_is_rounded_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut rounded_twice = 0;
        for _ in 0..10_000 {
            // The product falls short of half a step of `c` by far less than an f64 resolves.
            let c = (1.0 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
            let a = (1.0 + f32::EPSILON) * if rng.bool() { 1.0 } else { -1.0 };
            let b = (1.0 - f32::EPSILON) * f32::EPSILON / 2.0;
            check(a, b, c);
            let naive = (f64::from(a) * f64::from(b) + f64::from(c)) as f32;
            rounded_twice += usize::from(naive != a.mul_add(b, c));
        }
        assert!(
            rounded_twice > 1000,
            "these cases do not tell the two apart"
        );
    }

    #[test]
    fn any_bits_give_what_the_instruction_gives() {
        let mut rng = fastrand::Rng::with_seed(2);
        let special = [
            0.0,
            -0.0,
            1.0,
            f32::MIN_POSITIVE,
            1e-45,
            f32::MAX,
            f32::INFINITY,
            f32::NAN,
        ];
        for _ in 0..1_000_000 {
            let [a, b, c] = [(); 3].map(|()| match special.get(rng.usize(..40)) {
                Some(value) => *value,
                None => f32::from_bits(rng.u32(..)),
            });
            check(a, b, c);
        }
    }
}
