//! Multiplies FP8 weights by their scales, which gives F32.

use jitllm_container::WeightType;

use super::{Published, View};
use crate::Error;
use crate::input::Region;

/// What each byte means as E4M3: a sign, four bits of exponent and three of fraction.
const E4M3: [f32; 256] = {
    let mut values = [f32::NAN; 256];
    let mut code = 0;
    // The last code of each sign is NaN, and there is no infinity.
    while code < 127 {
        let exponent = code / 8;
        let fraction = code % 8;
        let least_steps = match exponent {
            0 => fraction,
            _ => (8 + fraction) << (exponent - 1),
        };
        values[code] = least_steps as f32 / 512.0;
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

#[derive(Clone, Copy)]
pub(crate) enum ScaleType {
    Float(WeightType),
    /// A byte that stands for 2 to the power of itself less 127.
    E8M0,
}

/// Which weights share a scale. The tensor is a stack of matrices, each of which is cut into
/// blocks. The blocks at a matrix's far edges may be smaller. No size is zero.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub rows: u64,
    pub cols: u64,
    pub block_rows: u64,
    pub block_cols: u64,
}

impl Blocks {
    /// `block_sizes` are the rows and columns that a block may have, besides a whole row and a whole
    /// matrix. `None` if none of those gives the scales their shape.
    pub fn find(shape: &[u64], scale_shape: &[u64], block_sizes: &[[u64; 2]]) -> Option<Self> {
        let (stack, &[rows, cols]) = shape.split_last_chunk()?;
        if shape.contains(&0) {
            return None;
        }
        let cut = |rows, [block_rows, block_cols]: [u64; 2]| Self {
            rows,
            cols,
            block_rows,
            block_cols,
        };
        if scale_shape.iter().all(|size| *size == 1) {
            let all_rows = stack.iter().product::<u64>() * rows;
            return Some(cut(all_rows, [all_rows, cols]));
        }
        let counts = match *scale_shape.strip_prefix(stack)? {
            [] => [1, 1],
            [down] => [down, 1],
            [down, across] => [down, across],
            _ => return None,
        };
        let sizes = block_sizes.iter().copied().chain([[1, cols], [rows, cols]]);
        sizes
            .map(|size| cut(rows, size))
            .find(|blocks| [blocks.down(), blocks.across()] == counts)
    }

    fn down(self) -> u64 {
        self.rows.div_ceil(self.block_rows)
    }

    fn across(self) -> u64 {
        self.cols.div_ceil(self.block_cols)
    }

    /// The index of the first scale of the row that holds this weight.
    fn first_scale(self, weight: u64) -> u64 {
        let row = weight / self.cols;
        (row / self.rows * self.down() + row % self.rows / self.block_rows) * self.across()
    }
}

pub(crate) struct Fp8 {
    pub codes: Region,
    pub scales: Region,
    pub scale_type: ScaleType,
    pub blocks: Blocks,
}

impl Fp8 {
    fn read_scales(&self, first: u64, count: usize) -> Result<Vec<f32>, Error> {
        match self.scale_type {
            ScaleType::Float(ty) => {
                let bytes = self.scales.read_items(first, count, ty.block_bytes())?;
                let mut scales = vec![0.0; count];
                ty.dequantise(&bytes, &mut scales);
                Ok(scales)
            }
            ScaleType::E8M0 => {
                let bytes = self.scales.read_items(first, count, 1)?;
                Ok(bytes.into_iter().map(power_of_two).collect())
            }
        }
    }
}

fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

impl View for Fp8 {
    fn ty(&self) -> WeightType {
        WeightType::F32
    }

    fn published(&self) -> Option<Published> {
        Some(Published::Fp8)
    }

    fn read_blocks(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let blocks = self.blocks;
        let values = out.as_chunks_mut::<4>().0;
        let codes = self.codes.read_items(first, values.len(), 1)?;
        let first_scale = blocks.first_scale(first);
        let scales_end = blocks.first_scale(first + values.len() as u64 - 1) + blocks.across();
        let scales = self.read_scales(first_scale, (scales_end - first_scale) as usize)?;

        let mut done = 0;
        while done < values.len() {
            let weight = first + done as u64;
            let col = weight % blocks.cols;
            let scale_index = blocks.first_scale(weight) + col / blocks.block_cols;
            let scale = scales[(scale_index - first_scale) as usize];
            let sharing = (blocks.block_cols - col % blocks.block_cols).min(blocks.cols - col);
            let end = values.len().min(done + sharing as usize);
            for (value, code) in values[done..end].iter_mut().zip(&codes[done..end]) {
                *value = (E4M3[usize::from(*code)] * scale).to_le_bytes();
            }
            done = end;
        }
        Ok(())
    }
}
