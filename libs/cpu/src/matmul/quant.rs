//! One panel of quantised weights times a few tokens.

use std::marker::PhantomData;

use jitllm_container::WeightType::{self, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
use jitllm_container::layout::{GroupShape, LINE_BYTES};

use super::Tile;
use super::input::Run;
use crate::LANES;
use crate::simd::{Column, Kernel, MAGIC, Simd};

/// A weight type known at compile time.
pub(super) trait Quant {
    const TYPE: WeightType;
    const SHAPE: GroupShape = GroupShape::of(Self::TYPE);
    /// How many quads' products can be summed in i16. Q8_0 relies on [`Run::quads`]' bound for pairs.
    const QUADS_PER_CARRY: usize = match Self::TYPE {
        Q8_0 => 1,
        Q6_K => 2,
        Q5_0 => 4,
        _ => 8,
    };

    /// Bytes of a panel for each run, with its share of the head.
    const RUN_SHARE: usize = Self::SHAPE.bytes() / Self::SHAPE.runs;

    #[inline(always)]
    fn runs(group: &[u8]) -> impl Iterator<Item = &[u8]> {
        group[Self::SHAPE.head_bytes..].chunks_exact(Self::SHAPE.run_bytes)
    }
}

pub(super) struct Of<const TYPE: u8>;

impl<const TYPE: u8> Quant for Of<TYPE> {
    const TYPE: WeightType = WeightType::ALL[TYPE as usize];
}

#[inline(always)]
fn bytes<const N: usize>(from: &[u8], at: usize) -> &[u8; N] {
    &from[at..at + N].as_chunks().0[0]
}

#[inline(always)]
fn line<S: Simd>(s: S, from: &[u8], line: usize) -> S::I {
    s.load_line(bytes(from, line * LINE_BYTES))
}

/// The unsigned codes of weights `4 * quad..4 * quad + 4` of a run, for each of the sixteen rows.
#[inline(always)]
pub(super) fn codes<S: Simd, Q: Quant>(s: S, run: &[u8], quad: usize) -> S::I {
    if matches!(Q::TYPE, Q8_0) {
        return line(s, run, quad);
    }
    let nibbles =
        s.and(s.shift_right(line(s, run, quad % 4), 4 * (quad / 4) as i32), s.splat_int(0x0f0f_0f0f));
    let (high, at, mask) = match Q::TYPE {
        Q5_0 => (line(s, run, 4), quad as i32, 0x1010_1010),
        Q6_K => (line(s, run, 4 + quad / 4), quad as i32 % 4 * 2, 0x3030_3030),
        _ => return nibbles,
    };
    let high = if at < 4 { s.shift_left(high, 4 - at) } else { s.shift_right(high, at - 4) };
    s.or(nibbles, s.and(high, s.splat_int(mask)))
}

/// The [`factors`] of each run of a group. Taken together, their shifts are constants.
#[inline(always)]
pub(super) fn group_factors<S: Simd, Q: Quant>(s: S, head: &[u8]) -> [[S::F; 2]; 8] {
    macro_rules! each_run {
        ($($run:literal)*) => { [$(factors::<S, Q>(s, head, $run % Q::SHAPE.runs)),*] };
    }
    each_run!(0 1 2 3 4 5 6 7)
}

/// Two factors for each row of a run. Q4_K: its scale and minimum. Q6_K: the scales of its halves.
/// Otherwise its scale, twice.
#[inline(always)]
pub(super) fn factors<S: Simd, Q: Quant>(s: S, head: &[u8], run: usize) -> [S::F; 2] {
    match Q::TYPE {
        Q4_K => [
            s.mul(s.load_f16(bytes(head, 0)), six_bit(s, head, 2 * run)),
            s.mul(s.load_f16(bytes(head, 32)), six_bit(s, head, 2 * run + 1)),
        ],
        Q6_K => {
            let (d, at) = (s.load_f16(bytes(head, 0)), LINE_BYTES + 32 * run);
            [s.mul(d, s.load_i8(bytes(head, at))), s.mul(d, s.load_i8(bytes(head, at + 16)))]
        }
        _ => [s.load_f16(bytes(head, 32 * run)); 2],
    }
}

#[inline(always)]
fn six_bit<S: Simd>(s: S, head: &[u8], index: usize) -> S::F {
    s.to_float(match index {
        ..15 => s.and(s.shift_right(line(s, head, 1 + index / 5), index as i32 % 5 * 6), s.splat_int(63)),
        _ => {
            let middle = s.shift_left(s.shift_right(line(s, head, 2), 30), 2);
            let top = s.shift_left(s.shift_right(line(s, head, 3), 30), 4);
            s.or(s.or(s.shift_right(line(s, head, 1), 30), middle), top)
        }
    })
}

pub(super) struct QuantTile<'a, 'b, Q, const T: usize>(pub Tile<'a, 'b>, pub PhantomData<Q>);

impl<Q: Quant, const T: usize> Kernel for QuantTile<'_, '_, Q, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if T > S::QUANT_TOKENS {
            unreachable!();
        }
        let Tile { panel, input, first_token, mut ahead, out, out_row, out_vector } = self.0;
        let (rows, stride) = input.runs_from(first_token, T);
        let mut sums = [s.splat(0.0); T];
        for (index, group) in panel.chunks_exact(Q::SHAPE.bytes()).enumerate() {
            let scales = group_factors::<S, Q>(s, group);
            for (within, run) in Q::runs(group).enumerate() {
                ahead.advance(Q::RUN_SHARE);
                let x = Column::new(&rows[index * Q::SHAPE.runs + within..], stride);
                let factors =
                    if Q::SHAPE.runs > 2 { scales[within] } else { factors::<S, Q>(s, group, within) };
                add_run::<S, Q, Q, T>(
                    s,
                    &mut sums,
                    run,
                    &x,
                    &[s.to_array(factors[0]), s.to_array(factors[1])],
                );
            }
        }
        for (t, sum) in sums.into_iter().enumerate() {
            *out.at(out_row + t, out_vector) = s.to_array(sum);
        }
    }
}

/// Adds one run of `Q`, whose codes are packed as those of `Packing`, to each token's sums.
#[inline(always)]
pub(super) fn add_run<S: Simd, Q: Quant, Packing: Quant, const T: usize>(
    s: S,
    sums: &mut [S::F; T],
    run: &[u8],
    x: &Column<Run, T>,
    factors: &[[f32; LANES]; 2],
) {
    if matches!(Q::TYPE, Q6_K) {
        let low = dots::<S, Q, Packing, T, 4>(s, run, x, [0, 1, 2, 3]);
        add_scaled::<S, Q, T>(s, sums, low, x, factors, 0);
        let high = dots::<S, Q, Packing, T, 4>(s, run, x, [4, 5, 6, 7]);
        add_scaled::<S, Q, T>(s, sums, high, x, factors, 1);
    } else {
        // Both nibbles of a line are used while it is at hand.
        let dots = dots::<S, Q, Packing, T, 8>(s, run, x, [0, 4, 1, 5, 2, 6, 3, 7]);
        add_scaled::<S, Q, T>(s, sums, dots, x, factors, 0);
    }
}

/// The bits of [`MAGIC`], less what the codes' offset adds to a sum of products.
#[inline(always)]
fn start<Q: Quant>(x: &Run, half: usize) -> i32 {
    match Q::TYPE {
        Q4_0 => x.start_8,
        Q5_0 => x.start_16,
        Q8_0 => x.start_128,
        Q6_K => x.half_start_32[half],
        _ => MAGIC.to_bits() as i32,
    }
}

/// For each token, the exact sum of products over the given quads.
#[inline(always)]
fn dots<S: Simd, Q: Quant, Packing: Quant, const T: usize, const N: usize>(
    s: S,
    run: &[u8],
    x: &Column<Run, T>,
    quads: [usize; N],
) -> [S::Dot; T] {
    let mut dots = [s.dot_begin(0); T];
    for (t, dot) in dots.iter_mut().enumerate() {
        *dot = s.dot_begin(start::<Q>(x.get(t), quads[0] / 4));
    }
    // Spelt out, because the shifts must be constants and the compiler would keep a loop this large.
    macro_rules! each_quad {
        ($($i:literal)*) => {$(
            if let Some(&quad) = quads.get($i) {
                let codes = codes::<S, Packing>(s, run, quad);
                for (t, dot) in dots.iter_mut().enumerate() {
                    *dot = s.dot(*dot, codes, x.get(t).quads[quad]);
                    if Q::QUADS_PER_CARRY < 8 && usize::is_multiple_of($i + 1, Q::QUADS_PER_CARRY) {
                        *dot = s.dot_carry(*dot);
                    }
                }
            }
        )*};
    }
    each_quad!(0 1 2 3 4 5 6 7);
    dots
}

#[inline(always)]
fn add_scaled<S: Simd, Q: Quant, const T: usize>(
    s: S,
    sums: &mut [S::F; T],
    dots: [S::Dot; T],
    x: &Column<Run, T>,
    factors: &[[f32; LANES]; 2],
    half: usize,
) {
    let factors = [s.load(&factors[0]), s.load(&factors[1])];
    // A scale has at most 19 significant bits, so this product is exact and cancels MAGIC exactly.
    let cancel = s.mul(factors[half], s.splat(-MAGIC));
    for (t, sum) in sums.iter_mut().enumerate() {
        let (x, dot) = (x.get(t), dots[t]);
        let scaled = s.fma(s.of_bits(s.dot_end(dot, start::<Q>(x, half))), factors[half], cancel);
        *sum = s.fma(scaled, s.splat(x.scale), *sum);
        if matches!(Q::TYPE, Q4_K) {
            *sum = s.fma(factors[1], s.splat(x.negated_sum), *sum);
        }
    }
}
