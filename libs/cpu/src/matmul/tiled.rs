//! Quantised products on AMX tiles. The sums of byte products are exact, and the float operations are
//! those of [`super::quant`], so a token's bits do not depend on which of the two it meets.

use jitllm_container::WeightType::{Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
use jitllm_container::layout::{RUN_LEN, panel_bytes};

use super::Sweep;
use super::input::Run;
use super::quant::{Of, Quant, codes, group_factors};
use super::read_ahead::ReadAhead;
use crate::LANES;
use crate::simd::{Aligned, Amx, Block, Column, Kernel, Simd, Tiles, with_const};

/// With fewer tokens, unpacking for the tiles costs more than they save.
pub(super) const LEAST_TOKENS: usize = 7;
/// Runs that are unpacked at once, few enough to stay in the first-level cache.
const STRETCH: usize = 16;

/// One run of sixteen rows as signed bytes, with its factors.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Unpacked {
    quads: [[u8; 64]; 8],
    factors: [[f32; LANES]; 2],
}

pub(super) fn sweep(amx: Amx, sweep: Sweep) {
    let passes = sweep.tokens.len().div_ceil(16);
    with_const!(
        T = sweep.tokens.len().div_ceil(passes).next_multiple_of(2).max(8),
        [8 10 12 14 16],
        match sweep.ty {
            Q8_0 => amx.0.enter(Tiled::<{ Q8_0 as u8 }, T, 8>(amx, sweep)),
            Q4_0 => amx.0.enter(Tiled::<{ Q4_0 as u8 }, T, 8>(amx, sweep)),
            Q5_0 => amx.0.enter(Tiled::<{ Q5_0 as u8 }, T, 8>(amx, sweep)),
            Q4_K => amx.0.enter(Tiled::<{ Q4_K as u8 }, T, 8>(amx, sweep)),
            Q6_K => amx.0.enter(Tiled::<{ Q6_K as u8 }, T, 4>(amx, sweep)),
            _ => unreachable!("floats do not use tiles"),
        }
    );
}

/// A tile product covers `QUADS` quads, which share a scale: a whole run, or half of one.
struct Tiled<'a, const TYPE: u8, const T: usize, const QUADS: usize>(Amx, Sweep<'a>);

impl<const TYPE: u8, const T: usize, const QUADS: usize> Kernel for Tiled<'_, TYPE, T, QUADS> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self(amx, Sweep { ty, panels, input, tokens, mut out }) = self;
        let mut tiles = Tiles::<T, QUADS>::configure(amx);
        let mut unpacked = [Unpacked { quads: [[0; 64]; 8], factors: [[0.0; LANES]; 2] }; STRETCH];
        let mut dots = Aligned([[[0; 64]; T]; 2]);
        let (runs, passes) = (input.cols().div_ceil(2 * RUN_LEN) * 2, tokens.len().div_ceil(T));
        for (out_vector, panel) in panels.chunks_exact(panel_bytes(ty, input.cols())).enumerate() {
            let mut ahead = ReadAhead::evenly(panel, runs * (passes + 1), STRETCH * panel.len() / runs);
            for first_run in (0..runs).step_by(STRETCH) {
                let unpacked = &mut unpacked[..STRETCH.min(runs - first_run)];
                let shape = Of::<TYPE>::SHAPE;
                let groups = panel[first_run / shape.runs * shape.bytes()..].chunks_exact(shape.bytes());
                for (group, unpacked) in groups.zip(unpacked.chunks_exact_mut(shape.runs)) {
                    unpack::<S, Of<TYPE>>(s, group, unpacked, &mut ahead);
                }
                for row in (0..tokens.len()).step_by(T) {
                    // A last pass reads rows past its tokens, and drops their results.
                    let (x, stride) = input.runs_from(tokens.start + row, T);
                    let place =
                        Place { out: &mut out, row, rows: T.min(tokens.len() - row), vector: out_vector };
                    let sums = if first_run == 0 { [s.splat(0.0); T] } else { place.load(s) };
                    let pass =
                        Pass { x: &x[first_run..], stride, unpacked, ahead: &mut ahead, dots: &mut dots.0 };
                    let sums = pass.run::<S, Of<TYPE>, QUADS>(s, &mut tiles, sums);
                    Place { out: &mut out, row, rows: T.min(tokens.len() - row), vector: out_vector }
                        .store(s, sums);
                }
            }
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, Q: Quant>(s: S, group: &[u8], out: &mut [Unpacked], ahead: &mut ReadAhead) {
    let offset: u32 = match Q::TYPE {
        Q8_0 => 128,
        Q4_0 => 8,
        Q5_0 => 16,
        Q6_K => 32,
        _ => 0,
    };
    for (run, out) in Q::runs(group).zip(out.iter_mut()) {
        ahead.advance(Q::RUN_SHARE);
        for quad in 0..8 {
            let mut codes = codes::<S, Q>(s, run, quad);
            if offset > 0 {
                // Raising the offset to 128 carries into no other byte, and flipping the top bit removes it.
                codes = s.add_int(codes, s.splat_int(((128 - offset) * 0x0101_0101) as i32));
                codes = s.xor(codes, s.splat_int(0x8080_8080u32 as i32));
            }
            out.quads[quad] = s.to_line(codes);
        }
    }
    for ([first, second], out) in group_factors::<S, Q>(s, group).into_iter().zip(out) {
        out.factors[0] = s.to_array(first);
        if matches!(Q::TYPE, Q4_K | Q6_K) {
            out.factors[1] = s.to_array(second);
        }
    }
}

/// Where a pass's sums wait between stretches, and end up.
struct Place<'a, 'b> {
    out: &'a mut Block<'b>,
    row: usize,
    rows: usize,
    vector: usize,
}

impl Place<'_, '_> {
    #[inline(always)]
    fn load<S: Simd, const T: usize>(self, s: S) -> [S::F; T] {
        let mut sums = [s.splat(0.0); T];
        for (t, sum) in sums.iter_mut().enumerate() {
            *sum = s.load(self.out.at(self.row + t.min(self.rows - 1), self.vector));
        }
        sums
    }

    #[inline(always)]
    fn store<S: Simd, const T: usize>(self, s: S, sums: [S::F; T]) {
        for (t, sum) in sums.into_iter().enumerate() {
            if t < self.rows {
                *self.out.at(self.row + t, self.vector) = s.to_array(sum);
            }
        }
    }
}

/// `T` tokens times one unpacked stretch.
struct Pass<'a, const T: usize> {
    x: &'a [Run],
    stride: usize,
    unpacked: &'a [Unpacked],
    ahead: &'a mut ReadAhead,
    dots: &'a mut [[[u8; 64]; T]; 2],
}

impl<const T: usize> Pass<'_, T> {
    /// While one step's sums are scaled, the next one's are stored, and those after it are multiplied.
    #[inline(always)]
    fn run<S: Simd, Q: Quant, const QUADS: usize>(
        self,
        s: S,
        tiles: &mut Tiles<T, QUADS>,
        mut sums: [S::F; T],
    ) -> [S::F; T] {
        let steps = self.unpacked.len() * 8 / QUADS;
        self.multiply::<0, QUADS>(tiles, 0);
        self.multiply::<1, QUADS>(tiles, 1);
        tiles.store::<0>(&mut self.dots[0]);
        for step in (0..steps).step_by(2) {
            let more = step + 2 < steps;
            self.ahead.advance(Q::RUN_SHARE);
            if more {
                self.multiply::<0, QUADS>(tiles, step + 2);
            }
            tiles.store::<1>(&mut self.dots[1]);
            self.add_scaled::<S, Q, QUADS>(s, &mut sums, step, 0);
            if QUADS == 8 {
                self.ahead.advance(Q::RUN_SHARE);
            }
            if more {
                self.multiply::<1, QUADS>(tiles, step + 3);
                tiles.store::<0>(&mut self.dots[0]);
            }
            self.add_scaled::<S, Q, QUADS>(s, &mut sums, step + 1, 1);
        }
        sums
    }

    #[inline(always)]
    fn multiply<const SLOT: usize, const QUADS: usize>(&self, tiles: &mut Tiles<T, QUADS>, step: usize) {
        let (run, part) = (step * QUADS / 8, SLOT * QUADS % 8 / QUADS);
        let activations = &bytemuck::must_cast_slice::<Run, u8>(&self.x[run..])[4 * QUADS * part..];
        let weights = &self.unpacked[run].quads.as_chunks().0[part];
        tiles.multiply::<SLOT>(activations, self.stride * size_of::<Run>(), weights);
    }

    #[inline(always)]
    fn add_scaled<S: Simd, Q: Quant, const QUADS: usize>(
        &self,
        s: S,
        sums: &mut [S::F; T],
        step: usize,
        slot: usize,
    ) {
        let (run, part) = (step * QUADS / 8, slot * QUADS % 8 / QUADS);
        let factors = &self.unpacked[run].factors;
        let (scale, minimum) = (s.load(&factors[part]), s.load(&factors[1]));
        let x = Column::<Run, T>::new(&self.x[run..], self.stride);
        for (t, sum) in sums.iter_mut().enumerate() {
            let scaled = s.mul(s.to_float(s.load_line(&self.dots[slot][t])), scale);
            *sum = s.fma(scaled, s.splat(x.get(t).scale), *sum);
            if matches!(Q::TYPE, Q4_K) {
                *sum = s.fma(minimum, s.splat(x.get(t).negated_sum), *sum);
            }
        }
    }
}
