//! Quantised products on AMX tiles. The sums of byte products are exact, and the float operations
//! are those of [`super::quant`], so a token's bits do not depend on which of the two it meets.

use std::marker::PhantomData;

use jitllm_container::WeightType::{self, MXFP4, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};

use super::Sweep;
use super::quant::{Quant, with_quant};
use super::quantise::Run;
use super::unpacked::{CodeForm, Operands, Pass, sweep_unpacked};
use crate::simd::{Aligned, Amx, Column, Kernel, Simd, Tiles, with_const};

/// With fewer tokens, unpacking for the tiles costs more than they save.
pub(super) const MIN_TOKENS: usize = 7;

/// Types are added here only once they have been tested on such a CPU, or if they unpack to the same
/// bytes and factors as one that has: MXFP4 reaches the tiles as Q5_0 does.
pub(super) fn supports(ty: WeightType) -> bool {
    matches!(ty, Q8_0 | Q4_0 | Q5_0 | Q4_K | Q6_K | MXFP4)
}

pub(super) fn sweep(amx: Amx, sweep: Sweep) {
    let passes = sweep.tokens.len().div_ceil(16);
    with_const!(
        T = sweep.tokens.len().div_ceil(passes).next_multiple_of(2).max(8),
        [8 10 12 14 16],
        with_quant!(
            Q = sweep.ty,
            [Q8_0 Q4_0 Q5_0 Q4_K Q6_K MXFP4],
            amx.0.enter(Tiled::<Q, T, { 8 / Q::SCALES }>(amx, sweep, PhantomData))
        )
    );
}

/// A tile product covers `QUADS` quads, which share a scale: a whole run, or half of one.
struct Tiled<'a, Q, const T: usize, const QUADS: usize>(Amx, Sweep<'a>, PhantomData<Q>);

impl<Q: Quant, const T: usize, const QUADS: usize> Kernel for Tiled<'_, Q, T, QUADS> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let pass = OnTiles::<T, QUADS> {
            tiles: Tiles::configure(self.0),
            dots: Aligned([[[0; 64]; T]; 2]),
        };
        sweep_unpacked::<S, Q, 1, T, T>(s, self.1, pass);
    }
}

struct OnTiles<const T: usize, const QUADS: usize> {
    tiles: Tiles<T, QUADS>,
    /// The sums of each slot, on their way to vector registers.
    dots: Aligned<[[[u8; 64]; T]; 2]>,
}

impl<const T: usize, const QUADS: usize> CodeForm for OnTiles<T, QUADS> {
    const SIGNED: bool = true;
}

impl<const T: usize, const QUADS: usize> Pass<1, T> for OnTiles<T, QUADS> {
    /// While one step's sums are scaled, the next one's are stored, and those after it are
    /// multiplied.
    #[inline(always)]
    fn add<S: Simd, Q: Quant>(
        &mut self,
        s: S,
        [sums]: &mut [[S::F; T]; 1],
        operands: Operands<Q, 1>,
    ) {
        let steps = operands.weights.len() * 8 / QUADS;
        self.multiply::<0>(&operands, 0);
        self.multiply::<1>(&operands, 1);
        self.tiles.store::<0>(&mut self.dots.0[0]);
        for step in (0..steps).step_by(2) {
            let more = step + 2 < steps;
            operands.ahead.advance(Q::RUN_SHARE);
            if more {
                self.multiply::<0>(&operands, step + 2);
            }
            self.tiles.store::<1>(&mut self.dots.0[1]);
            self.add_scaled::<S, Q, 0>(s, sums, &operands, step);
            if QUADS == 8 {
                operands.ahead.advance(Q::RUN_SHARE);
            }
            if more {
                self.multiply::<1>(&operands, step + 3);
                self.tiles.store::<0>(&mut self.dots.0[0]);
            }
            self.add_scaled::<S, Q, 1>(s, sums, &operands, step + 1);
        }
    }
}

impl<const T: usize, const QUADS: usize> OnTiles<T, QUADS> {
    /// A step's run, and which part of it. Where runs have two parts, each slot always takes the
    /// same one.
    #[inline(always)]
    fn locate<const SLOT: usize>(step: usize) -> (usize, usize) {
        (step * QUADS / 8, SLOT * QUADS % 8 / QUADS)
    }

    #[inline(always)]
    fn multiply<const SLOT: usize>(
        &mut self,
        Operands {
            x, stride, weights, ..
        }: &Operands<impl Quant, 1>,
        step: usize,
    ) {
        let (run, part) = Self::locate::<SLOT>(step);
        let activations = &bytemuck::must_cast_slice::<Run, u8>(&x[run..])[4 * QUADS * part..];
        self.tiles.multiply::<SLOT>(
            activations,
            stride * size_of::<Run>(),
            &weights[run][0].quads.as_chunks().0[part],
        );
    }

    #[inline(always)]
    fn add_scaled<S: Simd, Q: Quant, const SLOT: usize>(
        &self,
        s: S,
        sums: &mut [S::F; T],
        operands: &Operands<Q, 1>,
        step: usize,
    ) {
        let (run, part) = Self::locate::<SLOT>(step);
        let factors = operands.weights[run][0].factors.as_ref();
        let scale = s.load(&factors[part].0);
        let minimum = s.load(&factors[factors.len() - 1].0);
        let x = Column::<Run, T>::new(&operands.x[run..], operands.stride);
        for (t, sum) in sums.iter_mut().enumerate() {
            let dot = s.to_float(s.load_line(&self.dots.0[SLOT][t]));
            let token_scale = s.splat(x.get(t).scale);
            *sum = if Q::POWERS_OF_TWO {
                s.fma(s.mul(dot, token_scale), scale, *sum)
            } else {
                s.fma(s.mul(dot, scale), token_scale, *sum)
            };
            if matches!(Q::TYPE, Q4_K) {
                *sum = s.fma(minimum, s.splat(x.get(t).negated_sum), *sum);
            }
        }
    }
}
