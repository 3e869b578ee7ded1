//! One panel of float weights times a few tokens.

use jitllm_container::WeightType;

use super::Tile;
use crate::LANES;
use crate::simd::{Kernel, Simd};

/// Columns between two steps of the read-ahead.
pub(super) const STRETCH: usize = 16;

pub(super) struct FloatTile<'a, 'b, const TYPE: u8, const T: usize>(pub Tile<'a, 'b>);

impl<const TYPE: u8, const T: usize> Kernel for FloatTile<'_, '_, TYPE, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if T > S::ACCUMULATORS {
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
        let ty = WeightType::ALL[TYPE as usize];
        let count = panel.len() / (LANES * ty.block_bytes());
        let mut rows: [&[f32]; T] = [&[]; T];
        for (t, row) in rows.iter_mut().enumerate() {
            *row = &input.floats(first_token + t)[..count];
        }
        let mut sums = [s.splat(0.0); T];
        for (k, column) in panel
            .chunks_exact(LANES * ty.block_bytes())
            .take(count)
            .enumerate()
        {
            if k % STRETCH == 0 {
                ahead.advance(STRETCH * column.len());
            }
            let weights = match ty {
                WeightType::F16 => s.load_f16(&column.as_chunks().0[0]),
                WeightType::BF16 => s.load_bf16(&column.as_chunks().0[0]),
                _ => s.of_bits(s.load_line(&column.as_chunks().0[0])),
            };
            for (sum, row) in sums.iter_mut().zip(rows) {
                *sum = s.fma(weights, s.splat(row[k]), *sum);
            }
        }
        for (t, sum) in sums.into_iter().enumerate() {
            *out.at(out_row + t, out_vector) = s.to_array(sum);
        }
    }
}
