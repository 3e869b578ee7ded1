//! Random weights, drawn directly as GGUF blocks so that no quantiser is needed.

use fastrand::Rng;
use half::{bf16, f16};
use jitllm_container::WeightType::{self, BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};

/// Rows as GGUF stores them, with a mean near 0 and a deviation near `1 / sqrt(cols)`.
pub fn random_blocks(ty: WeightType, rows: usize, cols: usize, seed: u64) -> Vec<u8> {
    draw(ty, rows, cols, 1.0 / (cols as f32).sqrt(), &mut Rng::with_seed(seed))
}

pub(crate) fn draw(ty: WeightType, rows: usize, cols: usize, deviation: f32, rng: &mut Rng) -> Vec<u8> {
    assert!(cols.is_multiple_of(ty.block_len()), "{ty} blocks do not divide {cols} columns");
    let mut bytes = vec![0; rows * ty.row_bytes(cols)];
    bytes.chunks_exact_mut(ty.block_bytes()).for_each(|block| fill_block(ty, deviation, rng, block));
    bytes
}

fn fill_block(ty: WeightType, deviation: f32, rng: &mut Rng, block: &mut [u8]) {
    let weight = (2.0 * rng.f32() - 1.0) * 3f32.sqrt() * deviation;
    let size = deviation * (0.75 + 0.5 * rng.f32());
    // Codes are not centred on their offset, so a random sign is what makes the mean zero.
    let signed = if rng.bool() { size } else { -size };
    let half = |value: f32| f16::from_f32(value).to_le_bytes();
    rng.fill(block);
    // Each divisor is the deviation of the block's weights when its scale is 1.
    match ty {
        F32 => block.copy_from_slice(&weight.to_le_bytes()),
        F16 => block.copy_from_slice(&half(weight)),
        BF16 => block.copy_from_slice(&bf16::from_f32(weight).to_le_bytes()),
        Q8_0 => {
            // No quantiser writes -128.
            block[2..].fill_with(|| rng.i8(-127..) as u8);
            block[..2].copy_from_slice(&half(size / 73.6));
        }
        Q4_0 => block[..2].copy_from_slice(&half(signed / 4.6)),
        Q5_0 => block[..2].copy_from_slice(&half(signed / 9.2)),
        Q4_K => {
            block[..2].copy_from_slice(&half(size / 185.0));
            block[2..4].copy_from_slice(&half(7.5 * size / 185.0));
            // Minimums that differ from their scales only in the low bits keep each run near zero.
            for j in 4..8 {
                block[j + 4] = block[j] ^ rng.u8(..8);
                block[j + 8] = ((block[j + 8] & 15) * 17) ^ rng.u8(..8);
            }
        }
        Q6_K => block[208..].copy_from_slice(&half(signed / 1366.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_the_promised_mean_and_deviation() {
        for ty in WeightType::ALL {
            let mut weights = vec![0.0; 64 * 1024];
            ty.dequantise(&random_blocks(ty, 64, 1024, 1), &mut weights);
            let average =
                |f: fn(f32) -> f32| weights.iter().map(|w| f(w * 32.0)).sum::<f32>() / weights.len() as f32;
            let (mean, deviation) = (average(|w| w), average(|w| w * w).sqrt());
            assert!(mean.abs() < 0.03 && (deviation - 1.0).abs() < 0.15, "{ty}: {mean}, {deviation}");
        }
    }
}
