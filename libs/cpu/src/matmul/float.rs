//! Panels of float weights times a few tokens. Every sum runs over the columns in their order.

use std::array::from_fn;

use jitllm_container::WeightType::{self, BF16, F16, F32};
use jitllm_container::layout::panel_bytes;

use super::read_ahead::ReadAhead;
use super::{Sweep, Tile};
use crate::LANES;
use crate::simd::{Kernel, Simd, with_const};

/// Columns between two steps of the read-ahead.
pub(super) const STRETCH: usize = 16;

/// With registers for it, a prompt's tile has so many panels and tokens. One panel would need a
/// load for every multiplication, and a core cannot do as many of those.
pub(super) const WIDE_PANELS: usize = 4;
const WIDE_TOKENS: usize = 6;
/// The most tokens of a tile with one panel.
pub(super) const NARROW_TOKENS: usize = 8;

/// Takes a sweep's first panels in wide tiles, if that pays, and returns how many they were.
#[inline(always)]
pub(super) fn sweep_wide<S: Simd>(s: S, sweep: &mut Sweep) -> usize {
    let tokens = sweep.tokens.clone();
    if S::ACCUMULATORS < WIDE_PANELS * WIDE_TOKENS || tokens.len() <= NARROW_TOKENS {
        return 0;
    }
    let cols = sweep.input.cols();
    let passes = tokens.len().div_ceil(WIDE_TOKENS);
    let groups = sweep
        .panels
        .chunks_exact(WIDE_PANELS * panel_bytes(sweep.ty, cols));
    let count = groups.len();
    for (index, panel) in groups.enumerate() {
        for (pass, first_token) in tokens.clone().step_by(WIDE_TOKENS).enumerate() {
            let tile = Tile {
                panel,
                input: sweep.input,
                first_token,
                ahead: ReadAhead::new(panel, cols.div_ceil(STRETCH), pass, passes),
                out: &mut sweep.out,
                out_row: pass * WIDE_TOKENS,
                out_vector: index * WIDE_PANELS,
            };
            with_const!(T = WIDE_TOKENS.min(tokens.end - first_token), [1 2 3 4 5 6], match sweep.ty {
                F16 => s.enter(FloatTile::<{ F16 as u8 }, WIDE_PANELS, T>(tile)),
                BF16 => s.enter(FloatTile::<{ BF16 as u8 }, WIDE_PANELS, T>(tile)),
                _ => s.enter(FloatTile::<{ F32 as u8 }, WIDE_PANELS, T>(tile)),
            });
        }
    }
    count * WIDE_PANELS
}

/// Its `panel` holds `P` of them.
pub(super) struct FloatTile<'a, 'b, const TYPE: u8, const P: usize, const T: usize>(
    pub Tile<'a, 'b>,
);

impl<const TYPE: u8, const P: usize, const T: usize> Kernel for FloatTile<'_, '_, TYPE, P, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if P * T > S::ACCUMULATORS {
            unreachable!();
        }
        match WeightType::ALL[TYPE as usize] {
            F16 => multiply::<S, { 2 * LANES }, P, T>(
                s,
                self.0,
                #[inline(always)]
                |column| s.load_f16(column),
            ),
            BF16 => multiply::<S, { 2 * LANES }, P, T>(
                s,
                self.0,
                #[inline(always)]
                |column| s.load_bf16(column),
            ),
            _ => multiply::<S, { 4 * LANES }, P, T>(
                s,
                self.0,
                #[inline(always)]
                |column| s.of_bits(s.load_line(column)),
            ),
        }
    }
}

/// `load` decodes one column of a panel.
#[inline(always)]
fn multiply<S: Simd, const BYTES: usize, const P: usize, const T: usize>(
    s: S,
    mut tile: Tile,
    load: impl Fn(&[u8; BYTES]) -> S::F,
) {
    let columns = tile.panel.as_chunks::<BYTES>().0;
    let count = columns.len() / P;
    let panels: [_; P] = from_fn(|p| &columns[p * count..][..count]);
    let rows: [_; T] = from_fn(|t| &tile.input.floats(tile.first_token + t)[..count]);
    let mut sums = [[s.splat(0.0); P]; T];
    for k in 0..count {
        if k % STRETCH == 0 {
            match P {
                1 => tile.ahead.advance(STRETCH * BYTES),
                _ => tile.ahead.advance_a_little(),
            }
        }
        let mut weights = [s.splat(0.0); P];
        for (weights, panel) in weights.iter_mut().zip(panels) {
            *weights = load(&panel[k]);
        }
        for (sums, row) in sums.iter_mut().zip(rows) {
            let value = s.splat(row[k]);
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = s.fma(weights, value, *sum);
            }
        }
    }
    for (t, sums) in sums.into_iter().enumerate() {
        for (p, sum) in sums.into_iter().enumerate() {
            *tile.out.at(tile.out_row + t, tile.out_vector + p) = s.to_array(sum);
        }
    }
}
