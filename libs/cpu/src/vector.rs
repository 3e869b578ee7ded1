//! Kernels on one row of activations.

use jitllm_model::Activation;

use crate::simd::{Kernel, Simd, prefetch};
use crate::{Cpu, LANES};

/// Loads up to sixteen values, and fills the other lanes with `padding`.
#[inline(always)]
pub(crate) fn load_padded<S: Simd>(s: S, values: &[f32], padding: f32) -> S::F {
    if let Some(whole) = values.first_chunk() {
        return s.load(whole);
    }
    let mut lanes = [padding; LANES];
    lanes[..values.len()].copy_from_slice(values);
    s.load(&lanes)
}

/// A prompt's products leave their results in the last-level cache, and a loop with this much
/// arithmetic does not look far enough ahead to hide that.
#[inline(always)]
fn prefetch_row(values: &[f32]) {
    prefetch(values.as_ptr().wrapping_add(64 * LANES).cast());
}

#[inline(always)]
fn store_some<S: Simd>(s: S, vector: S::F, out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = s.to_array(vector),
        None => out.copy_from_slice(&s.to_array(vector)[..out.len()]),
    }
}

/// Defines a method of [`Cpu`] whose body is compiled for each instruction set.
macro_rules! kernel {
    ($(#[$doc:meta])* fn $name:ident($s:ident, $($arg:ident: $ty:ty),*) -> $out:ty $body:block) => {
        impl Cpu {
            $(#[$doc])*
            pub fn $name<'a>(self, $($arg: $ty),*) -> $out {
                struct Arguments<'a> { $($arg: $ty),* }
                impl Kernel for Arguments<'_> {
                    type Output = $out;
                    #[inline(always)]
                    fn run<S: Simd>(self, $s: S) -> $out {
                        let Self { $($arg),* } = self;
                        $body
                    }
                }
                self.run(Arguments { $($arg),* })
            }
        }
    };
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, x: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for values in x.chunks(LANES) {
        let values = load_padded(s, values, 0.0);
        squares = s.fma(values, values, squares);
    }
    1.0 / (s.sum(squares) / x.len() as f32 + epsilon).sqrt()
}

kernel! {
    /// Writes `x`, scaled to a root mean square of one, times `weights`.
    fn rms_norm(s, x: &'a [f32], weights: &'a [f32], epsilon: f32, out: &'a mut [f32]) -> () {
        let scale = inverse_rms(s, &x[..weights.len()], epsilon);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weights) {
            *out = x * scale * weight;
        }
    }
}

kernel! {
    /// The same in place, for each `weights.len()` of the values.
    fn rms_norm_each(s, values: &'a mut [f32], weights: &'a [f32], epsilon: f32) -> () {
        for x in values.chunks_exact_mut(weights.len()) {
            let scale = inverse_rms(s, x, epsilon);
            for (x, weight) in x.iter_mut().zip(weights) {
                *x = *x * scale * weight;
            }
        }
    }
}

kernel! {
    /// The same with one `weight` for each `len` of the values.
    fn rms_scale_each(s, values: &'a mut [f32], len: usize, weight: f32, epsilon: f32) -> () {
        for x in values.chunks_exact_mut(len) {
            let scale = inverse_rms(s, x, epsilon) * weight;
            for x in x {
                *x *= scale;
            }
        }
    }
}

kernel! {
    /// Multiplies each value by the sigmoid of its gate, or if `is_silu` by the gate's SiLU.
    fn gate(s, values: &'a mut [f32], gates: &'a [f32], is_silu: bool) -> () {
        let one = s.splat(1.0);
        for (values, gates) in values.chunks_mut(LANES).zip(gates.chunks(LANES)) {
            let gates = load_padded(s, gates, 0.0);
            let above = if is_silu { gates } else { one };
            let factors = s.div(above, s.add(one, s.exp(s.sub(s.splat(0.0), gates))));
            store_some(s, s.mul(load_padded(s, values, 0.0), factors), values);
        }
    }
}

kernel! {
    /// `x = cap * tanh(x / cap)`. A value that is not finite becomes NaN, so that it is noticed.
    fn soft_cap(s, values: &'a mut [f32], cap: f32) -> () {
        for values in values.chunks_mut(LANES) {
            let x = load_padded(s, values, 0.0);
            let growth = s.add(s.exp(s.mul(x, s.splat(2.0 / cap))), s.splat(1.0));
            let capped = s.sub(s.splat(cap), s.div(s.splat(2.0 * cap), growth));
            store_some(s, s.fma(x, s.splat(0.0), capped), values);
        }
    }
}

kernel! {
    /// Subtracts their mean from the values.
    fn centre(s, x: &'a mut [f32]) -> () {
        let mut sum = s.splat(0.0);
        for values in x.chunks(LANES) {
            sum = s.add(sum, load_padded(s, values, 0.0));
        }
        let mean = s.sum(sum) / x.len() as f32;
        for x in x {
            *x -= mean;
        }
    }
}

kernel! {
    fn scale(_s, values: &'a mut [f32], factor: f32) -> () {
        for value in values {
            *value *= factor;
        }
    }
}

kernel! {
    /// `sum += scale * x`
    fn add_scaled(_s, sum: &'a mut [f32], x: &'a [f32], scale: f32) -> () {
        for (sum, x) in sum.iter_mut().zip(x) {
            *sum += scale * x;
        }
    }
}

#[inline(always)]
pub(crate) fn activated<S: Simd>(s: S, activation: Activation, x: S::F) -> S::F {
    let zero = s.splat(0.0);
    let one = s.splat(1.0);
    match activation {
        Activation::Identity => x,
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = s.min(s.splat(limit), x);
            s.div(x, s.add(one, s.exp(s.mul(x, s.splat(-alpha)))))
        }
        Activation::Silu => s.div(x, s.add(one, s.exp(s.sub(zero, x)))),
        // (1 + tanh u) / 2 is the logistic function of 2u.
        Activation::GeluTanh => {
            let exponent = s.mul(
                x,
                s.fma(s.mul(x, x), s.splat(-0.071_354_816), s.splat(-1.595_769_2)),
            );
            s.div(x, s.add(one, s.exp(exponent)))
        }
        // The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun.
        Activation::Gelu => {
            let size = s.abs(x);
            let mut series = zero;
            let t = s.div(one, s.fma(size, s.splat(0.231_641_9), one));
            for coefficient in [
                1.330_274_5,
                -1.821_255_9,
                1.781_477_9,
                -0.356_563_78,
                0.319_381_54,
            ] {
                series = s.mul(s.add(series, s.splat(coefficient)), t);
            }
            let density = s.mul(
                s.exp(s.mul(s.mul(x, x), s.splat(-0.5))),
                s.splat(0.398_942_3),
            );
            s.sub(s.max(zero, x), s.mul(size, s.mul(density, series)))
        }
    }
}

kernel! {
    /// `out = activation(x)`, times `factors` if there are any.
    fn activate(s, activation: Activation, x: &'a [f32], factors: Option<&'a [f32]>, out: &'a mut [f32]) -> () {
        for (index, (out, x)) in out.chunks_mut(LANES).zip(x.chunks(LANES)).enumerate() {
            prefetch_row(x);
            let mut values = activated(s, activation, load_padded(s, x, 0.0));
            if let Some(factors) = factors {
                prefetch_row(&factors[index * LANES..]);
                let mut factors = load_padded(s, &factors[index * LANES..], 0.0);
                if let Activation::ClampedSwiglu { limit, .. } = activation {
                    factors = s.min(s.splat(limit), s.max(s.splat(-limit), factors));
                    factors = s.add(factors, s.splat(1.0));
                }
                values = s.mul(values, factors);
            }
            store_some(s, values, out);
        }
    }
}

kernel! {
    /// Rotates `cos.len()` values of each head, from `start` on. The tables have an entry for each,
    /// and the sine is negated for the first of a pair. Partners are neighbours if `adjacent`, or
    /// else half apart.
    fn rotate(s, heads: &'a mut [f32], head_size: usize, start: usize, cos: &'a [f32], sin: &'a [f32], adjacent: bool) -> () {
        for head in heads.chunks_exact_mut(head_size) {
            let head = &mut head[start..][..cos.len()];
            if adjacent {
                for ((out, cos), sin) in head.chunks_mut(LANES).zip(cos.chunks(LANES)).zip(sin.chunks(LANES)) {
                    prefetch_row(out);
                    let x = load_padded(s, out, 0.0);
                    let turned = s.mul(s.swap::<1>(x), load_padded(s, sin, 0.0));
                    store_some(s, s.add(s.mul(x, load_padded(s, cos, 0.0)), turned), out);
                }
            } else {
                let (first, second) = head.split_at_mut(cos.len() / 2);
                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                    let rotated = *a * cos + *b * sin;
                    *b = *b * cos - *a * sin;
                    *a = rotated;
                }
            }
        }
    }
}

kernel! {
    /// The largest value, or NaN if any value is not finite.
    fn max_finite(s, values: &'a [f32]) -> f32 {
        let mut largest = s.splat(f32::MIN);
        let mut poison = s.splat(0.0);
        for values in values.chunks(LANES) {
            let values = load_padded(s, values, f32::MIN);
            largest = s.max(largest, values);
            poison = s.fma(values, s.splat(0.0), poison);
        }
        s.largest(largest) + s.sum(poison)
    }
}

kernel! {
    /// Writes `exp((x - shift) * scale)` for each value, and returns the sum.
    fn exp_sum(s, values: &'a [f32], shift: f32, scale: f32, out: &'a mut [f32]) -> f32 {
        let mut sum = s.splat(0.0);
        for (out, values) in out.chunks_mut(LANES).zip(values.chunks(LANES)) {
            let exponent = s.mul(s.sub(load_padded(s, values, 0.0), s.splat(shift)), s.splat(scale));
            store_some(s, s.exp(exponent), out);
            sum = s.add(sum, load_padded(s, out, 0.0));
        }
        s.sum(sum)
    }
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn clip(values: &mut [f32], [least, most]: jitllm_model::Limits) {
    for value in values {
        *value = value.clamp(least, most);
    }
}
