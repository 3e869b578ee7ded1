//! One panel of quantised weights times a few tokens.

use std::array::from_mut;
use std::marker::PhantomData;

use jitllm_container::WeightType::{self, *};
use jitllm_container::layout::{GroupShape, LINE_BYTES};
use jitllm_container::{IQ4_LEVELS, MXFP4_LEVELS};

use super::Tile;
use super::quantise::{Run, wants_powers_of_two};
use crate::LANES;
use crate::simd::{Aligned, Column, Kernel, MAGIC, Simd};

/// A number for each row of a panel.
pub(super) type Factor = Aligned<[f32; LANES]>;

/// Plus 128, as Q8_0's codes are.
const UNSIGNED_IQ4_LEVELS: [u8; 16] = with_offset(IQ4_LEVELS, 128);
/// Plus 16, as Q5_0's codes are.
const UNSIGNED_MXFP4_LEVELS: [u8; 16] = with_offset(MXFP4_LEVELS, 16);

const fn with_offset(levels: [i8; 16], offset: u8) -> [u8; 16] {
    let mut unsigned = [0; 16];
    let mut index = 0;
    while index < 16 {
        unsigned[index] = offset.wrapping_add_signed(levels[index]);
        index += 1;
    }
    unsigned
}

/// A weight type known at compile time.
pub(super) trait Quant {
    /// A run's scales, and then as many minimums if it has those. A second minimum is given less
    /// the first, and divided by 32.
    type Factors: Copy + AsRef<[Factor]> + AsMut<[Factor]>;
    const NO_FACTORS: Self::Factors;

    const TYPE: WeightType;
    const SHAPE: GroupShape = GroupShape::of(Self::TYPE);
    const SCALES: usize = Self::TYPE.scales_per_run();
    const HAS_MINIMUM: bool = Self::TYPE.has_minimum();
    const POWERS_OF_TWO: bool = wants_powers_of_two(Self::TYPE);
    /// What [`codes`] adds to each weight's level, to make it unsigned.
    const OFFSET: u8 = match Self::TYPE {
        Q4_0 => 8,
        Q5_0 | MXFP4 => 16,
        Q3_K | Q6_K => 32,
        Q8_0 | IQ4_NL | IQ4_XS => 128,
        _ => 0,
    };
    /// How many quads' products can be summed in i16. Whole bytes rely on [`Run::quads`]' bound for
    /// pairs.
    const QUADS_PER_CARRY: usize = match Self::TYPE {
        Q8_0 | IQ4_NL | IQ4_XS => 1,
        Q3_K | Q6_K => 2,
        Q5_0 | Q5_1 | Q5_K | MXFP4 => 4,
        _ => 8,
    };

    /// Bytes of a panel for each run, with its share of the head.
    const RUN_SHARE: usize = Self::SHAPE.bytes() / Self::SHAPE.runs;

    #[inline(always)]
    fn runs(group: &[u8]) -> impl Iterator<Item = &[u8]> {
        group[Self::SHAPE.head_bytes..].chunks_exact(Self::SHAPE.run_bytes)
    }
}

pub(super) struct TypedQuant<const TYPE: u8, const FACTORS: usize>;

impl<const TYPE: u8, const FACTORS: usize> Quant for TypedQuant<TYPE, FACTORS> {
    type Factors = [Factor; FACTORS];
    const NO_FACTORS: Self::Factors = [Aligned([0.0; LANES]); FACTORS];
    const TYPE: WeightType = WeightType::ALL[TYPE as usize];
}

/// Unpacked bytes read as Q8_0's do.
pub(super) type Bytes = TypedQuant<{ Q8_0 as u8 }, 1>;

/// Evaluates `$body` with `$name` as the [`Quant`] of `$ty`, which must be one of those listed, or
/// else any.
macro_rules! with_quant {
    ($name:ident = $ty:expr, [$($case:ident)*], $body:expr) => {{
        use jitllm_container::WeightType;
        match $ty {
            $(WeightType::$case => {
                const TYPE: WeightType = WeightType::$case;
                type $name = $crate::matmul::quant::TypedQuant<{ TYPE as u8 }, { TYPE.scales_per_run() << TYPE.has_minimum() as u8 }>;
                $body
            })*
            other => unreachable!("no such kernel for {other}"),
        }
    }};
    ($name:ident = $ty:expr, $body:expr) => {
        with_quant!($name = $ty, [Q8_0 Q4_0 Q5_0 Q4_K Q6_K Q4_1 Q5_1 Q2_K Q3_K Q5_K IQ4_NL IQ4_XS MXFP4], $body)
    };
}
pub(super) use with_quant;

#[inline(always)]
fn bytes<const N: usize>(from: &[u8], at: usize) -> &[u8; N] {
    &from[at..at + N].as_chunks().0[0]
}

#[inline(always)]
fn line<S: Simd>(s: S, from: &[u8], line: usize) -> S::I {
    s.load_line(bytes(from, line * LINE_BYTES))
}

/// Moves the bits of each word from place `from` to place `to`, and keeps those of `mask`.
#[inline(always)]
fn bits<S: Simd>(s: S, words: S::I, from: usize, to: usize, mask: i32) -> S::I {
    let moved = if from < to {
        s.shift_left(words, (to - from) as i32)
    } else {
        s.shift_right(words, (from - to) as i32)
    };
    s.and(moved, s.splat_int(mask))
}

/// The unsigned codes of weights `4 * quad..4 * quad + 4` of a run, for each of the sixteen rows.
#[inline(always)]
pub(super) fn codes<S: Simd, Q: Quant>(s: S, run: &[u8], quad: usize) -> S::I {
    let half = quad / 4;
    let within = quad % 4;
    match Q::TYPE {
        Q8_0 => return line(s, run, quad),
        Q2_K => return bits(s, line(s, run, half), 2 * within, 0, 0x0303_0303),
        // Times eight, which gives them Q6_K's offset.
        Q3_K => {
            return s.or(
                bits(s, line(s, run, half), 2 * within, 3, 0x1818_1818),
                bits(s, line(s, run, 2), quad, 5, 0x2020_2020),
            );
        }
        _ => {}
    }
    let nibbles = bits(s, line(s, run, within), 4 * half, 0, 0x0f0f_0f0f);
    match Q::TYPE {
        Q5_0 | Q5_1 | Q5_K => s.or(nibbles, bits(s, line(s, run, 4), quad, 4, 0x1010_1010)),
        Q6_K => s.or(
            nibbles,
            bits(s, line(s, run, 4 + half), 2 * within, 4, 0x3030_3030),
        ),
        IQ4_NL | IQ4_XS => s.look_up(&UNSIGNED_IQ4_LEVELS, nibbles),
        MXFP4 => s.look_up(&UNSIGNED_MXFP4_LEVELS, nibbles),
        _ => nibbles,
    }
}

/// The [`factors`] of each run of a group. Taken together, their shifts are constants.
#[inline(always)]
pub(super) fn group_factors<S: Simd, Q: Quant>(s: S, head: &[u8]) -> [Q::Factors; 8] {
    macro_rules! each_run {
        ($($run:literal)*) => { [$(factors::<S, Q>(s, head, $run % Q::SHAPE.runs)),*] };
    }
    each_run!(0 1 2 3 4 5 6 7)
}

#[inline(always)]
pub(super) fn factors<S: Simd, Q: Quant>(s: S, head: &[u8], run: usize) -> Q::Factors {
    let at = if Q::SHAPE.runs > 2 {
        0
    } else {
        run * Q::SHAPE.head_bytes / 2
    };
    let d = s.load_f16(bytes(head, at));
    let dmin = s.load_f16(bytes(head, at + 32));
    let all = match Q::TYPE {
        Q4_1 | Q5_1 => [d, s.sub(s.splat(0.0), dmin), d, d],
        Q4_K | Q5_K => [
            s.mul(d, six_bit(s, head, 2 * run)),
            s.mul(dmin, six_bit(s, head, 2 * run + 1)),
            d,
            d,
        ],
        Q6_K => {
            let at = LINE_BYTES + 32 * run;
            [
                s.mul(d, s.load_i8(bytes(head, at))),
                s.mul(d, s.load_i8(bytes(head, at + 16))),
                d,
                d,
            ]
        }
        Q3_K => {
            let eighth = s.mul(d, s.splat(0.125));
            let offset = s.mul(d, s.splat(-4.0));
            [
                s.fma(eighth, six_bit(s, head, 2 * run), offset),
                s.fma(eighth, six_bit(s, head, 2 * run + 1), offset),
                d,
                d,
            ]
        }
        Q2_K => {
            let words = line(s, head, 1 + run / 2);
            let at = run % 2 * 16;
            let early = s.to_float(bits(s, words, at + 4, 0, 15));
            let late = s.to_float(bits(s, words, at + 12, 0, 15));
            [
                s.mul(d, s.to_float(bits(s, words, at, 0, 15))),
                s.mul(d, s.to_float(bits(s, words, at + 8, 0, 15))),
                s.mul(dmin, early),
                s.mul(s.mul(dmin, s.splat(1.0 / 32.0)), s.sub(late, early)),
            ]
        }
        IQ4_XS => {
            // Loaded as bf16, sixteen bits land in the top half of a word.
            let high = bits(
                s,
                s.to_bits(s.load_bf16(bytes(head, 32))),
                16 + 2 * run,
                4,
                0x30,
            );
            let scale = s.to_float(s.or(bits(s, line(s, head, 1), 4 * run, 0, 15), high));
            [s.mul(d, s.sub(scale, s.splat(32.0))), d, d, d]
        }
        MXFP4 => {
            // Moved to a float's exponent, a byte is the block's scale. The least one gives zero,
            // which spares blocks of zeros the slow path of subnormals.
            let pairs = s.to_bits(s.load_bf16(bytes(head, 0)));
            let scale = s.of_bits(bits(s, pairs, 16 + 8 * run, 23, 0x7f80_0000));
            [s.mul(scale, s.splat(0.5)); 4]
        }
        _ => [d; 4],
    };
    let mut factors = Q::NO_FACTORS;
    for (index, factor) in factors.as_mut().iter_mut().enumerate() {
        factor.0 = s.to_array(all[index]);
    }
    factors
}

#[inline(always)]
fn six_bit<S: Simd>(s: S, head: &[u8], index: usize) -> S::F {
    s.to_float(match index {
        ..15 => s.and(
            s.shift_right(line(s, head, 1 + index / 5), index as i32 % 5 * 6),
            s.splat_int(63),
        ),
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
        if const { T > S::QUANT_TOKENS } {
            unreachable!();
        }
        let Tile {
            panel,
            input,
            first_token,
            mut ahead,
            out,
            out_row,
            out_vector,
        } = self.0;
        let (rows, stride) = input.runs_from(first_token, T);
        let mut sums = [s.splat(0.0); T];
        for (index, group) in panel.chunks_exact(Q::SHAPE.bytes()).enumerate() {
            let scales = group_factors::<S, Q>(s, group);
            for (within, run) in Q::runs(group).enumerate() {
                ahead.advance(Q::RUN_SHARE);
                let x = Column::new(&rows[index * Q::SHAPE.runs + within..], stride);
                let own = factors::<S, Q>(s, group, within % 2);
                let factors = if Q::SHAPE.runs > 2 {
                    &scales[within]
                } else {
                    &own
                };
                add_run::<S, Q, Q, 1, T>(s, from_mut(&mut sums), [run], &x, [factors]);
            }
        }
        for (t, sum) in sums.into_iter().enumerate() {
            let unit = s.splat(input.unit(first_token + t));
            *out.at(out_row + t, out_vector) = s.to_array(s.mul(sum, unit));
        }
    }
}

/// Adds one run of each of `P` panels to each token's sums. The codes are `Q`'s, packed as those of
/// `Packing`.
#[inline(always)]
pub(super) fn add_run<S: Simd, Q: Quant, Packing: Quant, const P: usize, const T: usize>(
    s: S,
    sums: &mut [[S::F; T]; P],
    runs: [&[u8]; P],
    x: &Column<Run, T>,
    factors: [&Q::Factors; P],
) {
    macro_rules! add_part {
        ($part:literal, $quads:expr) => {
            let dots = dots::<S, Q, Packing, P, T, _>(s, runs, &x.afresh(), $quads);
            let x = &x.afresh();
            for panel in 0..P {
                let factors = factors[panel].as_ref();
                add_scaled::<S, Q, T>(s, &mut sums[panel], dots[panel], x, factors, $part);
            }
        };
    }
    if const { Q::SCALES == 2 } {
        add_part!(0, [0, 1, 2, 3]);
        add_part!(1, [4, 5, 6, 7]);
    } else {
        // Both nibbles of a line are used while it is at hand.
        add_part!(0, [0, 4, 1, 5, 2, 6, 3, 7]);
    }
}

/// The float whose bits a sum of products with signed codes starts from.
#[inline(always)]
pub(super) fn magic<Q: Quant>(x: &Run) -> f32 {
    if Q::POWERS_OF_TWO {
        x.scaled_magic
    } else {
        MAGIC
    }
}

/// The bits of [`magic`], less what the codes' offset adds to a sum of products.
#[inline(always)]
fn start<S: Simd, Q: Quant>(x: &Run, half: usize) -> i32 {
    match Q::OFFSET {
        8 => x.start_8,
        16 => x.start_16,
        32 => x.half_start_32[half],
        128 if !S::SIGNED_CODES => x.start_128,
        _ => magic::<Q>(x).to_bits() as i32,
    }
}

/// For each panel and token, the bits of [`magic`] plus the exact sum of products over the given
/// quads.
#[inline(always)]
fn dots<S: Simd, Q: Quant, Packing: Quant, const P: usize, const T: usize, const N: usize>(
    s: S,
    runs: [&[u8]; P],
    x: &Column<Run, T>,
    quads: [usize; N],
) -> [[S::I; T]; P] {
    let mut starts = [s.dot_begin(0); T];
    for (t, dot) in starts.iter_mut().enumerate() {
        *dot = s.dot_begin(start::<S, Q>(x.get(t), quads[0] / 4));
    }
    let mut dots = [starts; P];
    // Spelt out, because the shifts must be constants and the compiler would keep a loop this
    // large.
    macro_rules! each_quad {
        ($($i:literal)*) => {$(
            if let Some(&quad) = quads.get($i) {
                let carries =
                    Q::QUADS_PER_CARRY < 8 && usize::is_multiple_of($i + 1, Q::QUADS_PER_CARRY);
                add_quad::<S, Q, Packing, P, T>(s, &mut dots, runs, x, quad, carries);
            }
        )*};
    }
    each_quad!(0 1 2 3 4 5 6 7);
    let mut ends = [[s.splat_int(0); T]; P];
    for (ends, dots) in ends.iter_mut().zip(dots) {
        for t in 0..T {
            ends[t] = s.dot_end(dots[t], start::<S, Q>(x.get(t), quads[0] / 4));
        }
    }
    ends
}

/// Each token's four activations are broadcast once for all panels.
#[inline(always)]
fn add_quad<S: Simd, Q: Quant, Packing: Quant, const P: usize, const T: usize>(
    s: S,
    dots: &mut [[S::Dot; T]; P],
    runs: [&[u8]; P],
    x: &Column<Run, T>,
    quad: usize,
    carries: bool,
) {
    let mut lines = [s.splat_int(0); P];
    for (line, run) in lines.iter_mut().zip(runs) {
        *line = codes::<S, Packing>(s, run, quad);
        if S::SIGNED_CODES && Q::OFFSET == 128 {
            *line = signed::<S, Q>(s, *line);
        }
    }
    for t in 0..T {
        for (dots, line) in dots.iter_mut().zip(lines) {
            dots[t] = s.dot(dots[t], line, x.get(t).quads[quad]);
            if carries {
                dots[t] = s.dot_carry(dots[t]);
            }
        }
    }
}

/// The codes without their offset, as signed bytes.
#[inline(always)]
pub(super) fn signed<S: Simd, Q: Quant>(s: S, codes: S::I) -> S::I {
    // Raising the offset to 128 carries into no other byte, and flipping the top bit removes it.
    let raise = s.splat_int(i32::from_le_bytes([128 - Q::OFFSET; 4]));
    s.xor(s.add_int(codes, raise), s.splat_int(0x8080_8080u32 as i32))
}

#[inline(always)]
pub(super) fn add_scaled<S: Simd, Q: Quant, const T: usize>(
    s: S,
    sums: &mut [S::F; T],
    dots: [S::I; T],
    x: &Column<Run, T>,
    factors: &[Factor],
    half: usize,
) {
    let scale = s.load(&factors[half].0);
    let minimum = s.load(&factors[half + if Q::HAS_MINIMUM { Q::SCALES } else { 0 }].0);
    // A scale has at most 19 significant bits, so this product is exact and cancels MAGIC exactly.
    let cancel = s.mul(scale, s.splat(-MAGIC));
    for (t, sum) in sums.iter_mut().enumerate() {
        let x = x.get(t);
        let dot = s.of_bits(dots[t]);
        *sum = if Q::POWERS_OF_TWO {
            // Many CPUs subtract on other ports than those that multiply.
            s.fma(s.sub(dot, s.splat(x.scaled_magic)), scale, *sum)
        } else {
            s.fma(s.fma(dot, scale, cancel), s.splat(x.scale), *sum)
        };
        if Q::HAS_MINIMUM {
            let negated_sum = match half {
                0 => s.splat(x.negated_sum),
                // That of the second half, times 32.
                _ => s.sub(
                    s.of_bits(s.splat_int(x.half_start_32[1])),
                    s.splat(x.scaled_magic),
                ),
            };
            *sum = s.fma(minimum, negated_sum, *sum);
        }
    }
}
