//! Quantised products of many tokens: a stretch of some panels is unpacked once, and all tokens
//! pass over it.

use std::array::from_fn;
use std::marker::PhantomData;

use jitllm_container::WeightType::{self, Q8_0};
use jitllm_container::layout::panel_bytes;

use super::Sweep;
use super::input::run_count;
use super::quant::{Bytes, Quant, add_run, codes, group_factors, signed};
use super::quantise::Run;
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

impl<Q: Quant> Unpacked<Q> {
    const EMPTY: Self = Self {
        quads: [[0; 64]; 8],
        factors: Q::NO_FACTORS,
    };
}

/// Some tokens, and one unpacked stretch of `P` panels.
pub(super) struct Operands<'a, Q: Quant, const P: usize> {
    /// From the first token's run for the start of the stretch. Tokens are `stride` runs apart.
    pub x: &'a [Run],
    pub stride: usize,
    /// For each run, that of each panel.
    pub weights: &'a [[Unpacked<Q>; P]],
    /// To be advanced once for each run.
    pub ahead: &'a mut ReadAhead,
}

/// The form in which a [`Pass`] wants its codes.
pub(super) trait CodeForm {
    /// Whether they are without their offset.
    const SIGNED: bool;

    #[inline(always)]
    fn arrange(&self, _quads: &mut [[u8; 64]; 8]) {}
}

/// A way to multiply `P` panels with `T` tokens.
pub(super) trait Pass<const P: usize, const T: usize>: CodeForm {
    fn add<S: Simd, Q: Quant>(&mut self, s: S, sums: &mut [[S::F; T]; P], operands: Operands<Q, P>);
}

/// Passes take `T` tokens, or `NARROW` where that leaves fewer spare rows at the end.
#[inline(always)]
pub(super) fn sweep_unpacked<
    S: Simd,
    Q: Quant,
    const P: usize,
    const T: usize,
    const NARROW: usize,
>(
    s: S,
    mut sweep: Sweep,
    mut pass: impl Pass<P, T> + Pass<P, NARROW>,
) {
    let mut unpacked = [const { [const { Unpacked::<Q>::EMPTY }; P] }; STRETCH];
    let runs = run_count(sweep.input.cols());
    let tokens = sweep.tokens.len();
    let steps = runs * (tokens.div_ceil(T) + P);
    let bytes = panel_bytes(Q::TYPE, sweep.input.cols());
    for (index, panels) in sweep.panels.chunks(P * bytes).enumerate() {
        // The last panel's stretches are needed with the first one's, and so a panel earlier.
        let mut ahead = ReadAhead::evenly(panels, steps, STRETCH * Q::RUN_SHARE + (P - 1) * bytes);
        for first_run in (0..runs).step_by(STRETCH) {
            let weights = &mut unpacked[..STRETCH.min(runs - first_run)];
            for (within, panel) in panels.chunks_exact(bytes).enumerate() {
                let groups = panel[first_run * Q::RUN_SHARE..].chunks_exact(Q::SHAPE.bytes());
                for (group, out) in groups.zip(weights.chunks_exact_mut(Q::SHAPE.runs)) {
                    unpack(s, group, &pass, out, within, &mut ahead);
                }
            }
            let mut stretch = Stretch {
                sweep: &mut sweep,
                weights,
                first_run,
                first_panel: index * P,
                panels: panels.len() / bytes,
                ahead: &mut ahead,
            };
            let mut row = 0;
            while row < tokens {
                let left = tokens - row;
                if const { NARROW < T } && (left <= NARROW || T < left && left <= 2 * NARROW) {
                    stretch.add::<S, NARROW>(s, &mut pass, row);
                    row += NARROW;
                } else {
                    stretch.add::<S, T>(s, &mut pass, row);
                    row += T;
                }
            }
        }
    }
}

/// Unpacked weights, and their place in a sweep.
struct Stretch<'a, 'b, Q: Quant, const P: usize> {
    sweep: &'a mut Sweep<'b>,
    weights: &'a [[Unpacked<Q>; P]],
    first_run: usize,
    first_panel: usize,
    /// How many of the `P` exist.
    panels: usize,
    ahead: &'a mut ReadAhead,
}

impl<Q: Quant, const P: usize> Stretch<'_, '_, Q, P> {
    /// One pass, for the tokens from `row` on. It also computes spare tokens and panels at the end,
    /// and drops their results.
    #[inline(always)]
    fn add<S: Simd, const T: usize>(&mut self, s: S, pass: &mut impl Pass<P, T>, row: usize) {
        let Sweep {
            input, tokens, out, ..
        } = self.sweep;
        let rows = T.min(tokens.len() - row);
        let (x, stride) = input.runs_from(tokens.start + row, T);
        // Between stretches, the sums wait in the output.
        let mut sums = [[s.splat(0.0); T]; P];
        if self.first_run > 0 {
            for (panel, sums) in sums.iter_mut().enumerate() {
                let vector = self.first_panel + panel.min(self.panels - 1);
                for (t, sum) in sums.iter_mut().enumerate() {
                    *sum = s.load(out.at(row + t.min(rows - 1), vector));
                }
            }
        }
        let operands = Operands {
            x: &x[self.first_run..],
            stride,
            weights: self.weights,
            ahead: self.ahead,
        };
        pass.add::<S, Q>(s, &mut sums, operands);
        if self.first_run + self.weights.len() == run_count(input.cols()) {
            for t in 0..T {
                let unit = s.splat(input.unit(tokens.start + row + t));
                for sums in &mut sums {
                    sums[t] = s.mul(sums[t], unit);
                }
            }
        }
        for (panel, sums) in sums.into_iter().enumerate() {
            for (t, sum) in sums.into_iter().enumerate() {
                if t < rows && panel < self.panels {
                    *out.at(row + t, self.first_panel + panel) = s.to_array(sum);
                }
            }
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, Q: Quant, F: CodeForm, const P: usize>(
    s: S,
    group: &[u8],
    form: &F,
    out: &mut [[Unpacked<Q>; P]],
    panel: usize,
    ahead: &mut ReadAhead,
) {
    for (run, out) in Q::runs(group).zip(out.iter_mut()) {
        ahead.advance_a_little();
        for quad in 0..8 {
            let mut codes = codes::<S, Q>(s, run, quad);
            if F::SIGNED && Q::OFFSET > 0 {
                codes = signed::<S, Q>(s, codes);
            }
            out[panel].quads[quad] = s.to_line(codes);
        }
        form.arrange(&mut out[panel].quads);
    }
    for (factors, out) in group_factors::<S, Q>(s, group).into_iter().zip(out) {
        out[panel].factors = factors;
    }
}

/// The pass of [`super::quant`], in vector registers.
struct InRegisters;

impl CodeForm for InRegisters {
    const SIGNED: bool = false;
}

impl<const P: usize, const T: usize> Pass<P, T> for InRegisters {
    #[inline(always)]
    fn add<S: Simd, Q: Quant>(
        &mut self,
        s: S,
        sums: &mut [[S::F; T]; P],
        operands: Operands<Q, P>,
    ) {
        let columns = Column::each(operands.x, operands.stride, operands.weights.len());
        for (panels, x) in operands.weights.iter().zip(columns) {
            operands.ahead.advance_a_little();
            let runs = from_fn(|panel| panels[panel].quads.as_flattened());
            let factors = from_fn(|panel| &panels[panel].factors);
            add_run::<S, Q, Bytes, P, T>(s, sums, runs, &x, factors);
        }
    }
}

/// A sweep in vector registers.
pub(super) struct Unpacking<'a, Q>(pub Sweep<'a>, pub PhantomData<Q>);

/// With one panel at a time, unpacking saves about an eighth from the second pass on, which spare
/// rows in the last pass must not eat.
pub(super) fn is_worthwhile<S: Simd>(ty: WeightType, tokens: usize) -> bool {
    let fills_passes = 8 * tokens.next_multiple_of(S::QUANT_TOKENS) <= 9 * tokens;
    tokens > S::QUANT_TOKENS && (S::PAIRS_PANELS || ty != Q8_0 && fills_passes)
}

impl<Q: Quant> Kernel for Unpacking<'_, Q> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if const { S::PAIRS_PANELS } {
            sweep_unpacked::<S, Q, 2, 6, 4>(s, self.0, InRegisters);
        } else if const { S::QUANT_TOKENS == 4 } {
            sweep_unpacked::<S, Q, 1, 4, 4>(s, self.0, InRegisters);
        } else {
            sweep_unpacked::<S, Q, 1, 2, 2>(s, self.0, InRegisters);
        }
    }
}

#[cfg(test)]
mod tests {
    use jitllm_container::WeightType::{MXFP4, Q4_0, Q5_0, Q6_K};
    use jitllm_container::layout::{PANEL_ROWS, RUN_LEN, pack};
    use jitllm_container::seeded::random_blocks;

    use super::super::quant::with_quant;
    use super::*;
    use crate::simd::Portable;

    struct Signed;

    impl CodeForm for Signed {
        const SIGNED: bool = true;
    }

    fn check_signed_bytes<Q: Quant>() {
        let cols = Q::SHAPE.runs * RUN_LEN;
        let blocks = random_blocks(Q::TYPE, PANEL_ROWS, cols, 1);
        let mut expected = vec![0.0; PANEL_ROWS * cols];
        Q::TYPE.dequantise(&blocks, &mut expected);
        let mut group = vec![0; Q::SHAPE.bytes()];
        pack(Q::TYPE, cols, &blocks, &mut group);

        let mut runs = [const { [Unpacked::<Q>::EMPTY] }; 8];
        let mut ahead = ReadAhead::evenly(&group, Q::SHAPE.runs, 0);
        unpack(Portable, &group, &Signed, &mut runs, 0, &mut ahead);
        for (index, expected) in expected.into_iter().enumerate() {
            let row = index / cols;
            let [run] = &runs[index % cols / RUN_LEN];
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
