//! Quantised products of many tokens: a stretch of a panel is unpacked once, and all tokens pass
//! over it.

use std::marker::PhantomData;

use jitllm_container::WeightType::{MXFP4, Q4_0, Q5_0, Q6_K, Q8_0};
use jitllm_container::layout::panel_bytes;

use super::Sweep;
use super::input::{Run, run_count};
use super::quant::{Bytes, Quant, add_run, codes, group_factors};
use super::read_ahead::ReadAhead;
use crate::simd::{Column, Kernel, Simd};

/// Runs that are unpacked at once, few enough to stay in the first-level cache beside the
/// activations.
const STRETCH: usize = 16;

/// One run of sixteen rows as whole bytes, with its factors.
#[repr(C, align(64))]
pub(super) struct Unpacked<Q: Quant> {
    pub quads: [[u8; 64]; 8],
    pub factors: Q::Factors,
}

/// `T` tokens and one unpacked stretch.
pub(super) struct Operands<'a, Q: Quant> {
    /// From the first token's run for the start of the stretch. Tokens are `stride` runs apart.
    pub x: &'a [Run],
    pub stride: usize,
    pub weights: &'a [Unpacked<Q>],
    /// To be advanced once for each run.
    pub ahead: &'a mut ReadAhead,
}

/// A way to multiply them.
pub(super) trait Pass<const T: usize> {
    /// Whether it wants the codes without their offset.
    const SIGNED: bool;

    fn add<S: Simd, Q: Quant>(&mut self, s: S, sums: [S::F; T], operands: Operands<Q>)
    -> [S::F; T];
}

#[inline(always)]
pub(super) fn sweep_unpacked<S: Simd, Q: Quant, const T: usize, P: Pass<T>>(
    s: S,
    sweep: Sweep,
    mut pass: P,
) {
    let Sweep {
        ty,
        panels,
        input,
        tokens,
        mut out,
    } = sweep;
    let mut unpacked = [const {
        Unpacked::<Q> {
            quads: [[0; 64]; 8],
            factors: Q::NO_FACTORS,
        }
    }; STRETCH];
    let runs = run_count(input.cols());
    let passes = tokens.len().div_ceil(T);
    for (vector, panel) in panels
        .chunks_exact(panel_bytes(ty, input.cols()))
        .enumerate()
    {
        let mut ahead = ReadAhead::evenly(panel, runs * (passes + 1), STRETCH * Q::RUN_SHARE);
        for (first_run, groups) in (0..)
            .step_by(STRETCH)
            .zip(panel.chunks(STRETCH * Q::RUN_SHARE))
        {
            let weights = &mut unpacked[..groups.len() / Q::RUN_SHARE];
            for (group, out) in groups
                .chunks_exact(Q::SHAPE.bytes())
                .zip(weights.chunks_exact_mut(Q::SHAPE.runs))
            {
                unpack::<S, Q>(s, group, P::SIGNED, out, &mut ahead);
            }
            for row in (0..tokens.len()).step_by(T) {
                // A last pass reads rows past its tokens, and drops their results.
                let rows = T.min(tokens.len() - row);
                let (x, stride) = input.runs_from(tokens.start + row, T);
                // Between stretches, the sums wait in the output.
                let mut sums = [s.splat(0.0); T];
                if first_run > 0 {
                    for (t, sum) in sums.iter_mut().enumerate() {
                        *sum = s.load(out.at(row + t.min(rows - 1), vector));
                    }
                }
                let sums = pass.add::<S, Q>(
                    s,
                    sums,
                    Operands {
                        x: &x[first_run..],
                        stride,
                        weights,
                        ahead: &mut ahead,
                    },
                );
                for (t, sum) in sums.into_iter().enumerate() {
                    if t < rows {
                        *out.at(row + t, vector) = s.to_array(sum);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, Q: Quant>(
    s: S,
    group: &[u8],
    signed: bool,
    out: &mut [Unpacked<Q>],
    ahead: &mut ReadAhead,
) {
    let offset: u32 = match Q::TYPE {
        Q8_0 => 128,
        Q4_0 => 8,
        Q5_0 | MXFP4 => 16,
        Q6_K => 32,
        _ => 0,
    };
    for (run, out) in Q::runs(group).zip(out.iter_mut()) {
        ahead.advance(Q::RUN_SHARE);
        for quad in 0..8 {
            let mut codes = codes::<S, Q>(s, run, quad);
            if signed && offset > 0 {
                // Raising the offset to 128 carries into no other byte, and flipping the top bit
                // removes it.
                codes = s.add_int(codes, s.splat_int(((128 - offset) * 0x0101_0101) as i32));
                codes = s.xor(codes, s.splat_int(0x8080_8080u32 as i32));
            }
            out.quads[quad] = s.to_line(codes);
        }
    }
    for (factors, out) in group_factors::<S, Q>(s, group).into_iter().zip(out) {
        out.factors = factors;
    }
}

/// The pass of [`super::quant`], in vector registers.
struct InRegisters;

impl<const T: usize> Pass<T> for InRegisters {
    const SIGNED: bool = false;

    #[inline(always)]
    fn add<S: Simd, Q: Quant>(
        &mut self,
        s: S,
        mut sums: [S::F; T],
        operands: Operands<Q>,
    ) -> [S::F; T] {
        let Operands {
            x,
            stride,
            weights,
            ahead,
        } = operands;
        for (index, Unpacked { quads, factors }) in weights.iter().enumerate() {
            ahead.advance(Q::RUN_SHARE);
            let run = quads.as_flattened();
            let x = Column::new(&x[index..], stride);
            add_run::<S, Q, Bytes, T>(s, &mut sums, run, &x, factors.as_ref());
        }
        sums
    }
}

/// A sweep in vector registers.
pub(super) struct Unpacking<'a, Q>(pub Sweep<'a>, pub PhantomData<Q>);

/// Unpacking saves about an eighth from the second pass on, which spare rows in the last pass must
/// not eat.
pub(super) fn is_worthwhile<S: Simd>(tokens: usize) -> bool {
    tokens > S::QUANT_TOKENS && 8 * tokens.next_multiple_of(S::QUANT_TOKENS) <= 9 * tokens
}

impl<Q: Quant> Kernel for Unpacking<'_, Q> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match S::QUANT_TOKENS {
            8 => sweep_unpacked::<S, Q, 8, _>(s, self.0, InRegisters),
            4 => sweep_unpacked::<S, Q, 4, _>(s, self.0, InRegisters),
            _ => sweep_unpacked::<S, Q, 2, _>(s, self.0, InRegisters),
        }
    }
}

#[cfg(test)]
mod tests {
    use jitllm_container::layout::{PANEL_ROWS, RUN_LEN, pack};
    use jitllm_container::seeded::random_blocks;

    use super::super::quant::with_quant;
    use super::*;
    use crate::simd::Portable;

    fn check_signed_bytes<Q: Quant>() {
        let cols = Q::SHAPE.runs * RUN_LEN;
        let blocks = random_blocks(Q::TYPE, PANEL_ROWS, cols, 1);
        let mut expected = vec![0.0; PANEL_ROWS * cols];
        Q::TYPE.dequantise(&blocks, &mut expected);
        let mut group = vec![0; Q::SHAPE.bytes()];
        pack(Q::TYPE, cols, &blocks, &mut group);

        let mut runs = [const {
            Unpacked::<Q> {
                quads: [[0; 64]; 8],
                factors: Q::NO_FACTORS,
            }
        }; 8];
        let mut ahead = ReadAhead::evenly(&group, Q::SHAPE.runs, 0);
        unpack::<_, Q>(Portable, &group, true, &mut runs, &mut ahead);
        for (index, expected) in expected.into_iter().enumerate() {
            let row = index / cols;
            let run = &runs[index % cols / RUN_LEN];
            let place = index % RUN_LEN;
            let level = run.quads[place / 4][4 * row + place % 4] as i8;
            let scale = run.factors.as_ref()[place * Q::SCALES / RUN_LEN].0[row];
            assert_eq!(
                f32::from(level) * scale,
                expected,
                "{}, weight {index}",
                Q::TYPE
            );
        }
    }

    /// This is all that AMX needs to know of a type, and it can be checked on any CPU.
    #[test]
    fn signed_bytes_times_their_scales_are_the_weights() {
        for ty in [Q8_0, Q4_0, Q5_0, Q6_K, MXFP4] {
            with_quant!(Q = ty, [Q8_0 Q4_0 Q5_0 Q6_K MXFP4], check_signed_bytes::<Q>());
        }
    }
}
