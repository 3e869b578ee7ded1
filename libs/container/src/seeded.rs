//! Random weights, drawn directly as GGUF blocks so that no quantiser is needed.

use std::path::Path;

use fastrand::Rng;
use half::{bf16, f16};
use jitllm_model::{ModelSpec, names};

use crate::WeightType::{self, *};
pub use crate::shapes::{SHAPES, shape};
use crate::{Error, Layout, TensorPlan, TextSpec, Vocabulary, write_model};

/// Writes a model without a vocabulary, whose matrices are all of one type. Those whose width
/// its blocks do not divide are Q8_0.
pub fn write(
    path: &Path,
    spec: &ModelSpec,
    ty: WeightType,
    mut advance: impl FnMut(u64, u64),
) -> Result<(), Error> {
    let mut plans: Vec<_> = TensorPlan::all(spec).collect();
    for plan in &mut plans {
        if plan.layout != Layout::Vector {
            plan.ty = if plan.cols.is_multiple_of(ty.block_len()) {
                ty
            } else {
                Q8_0
            };
        }
    }
    let total = plans
        .iter()
        .map(|plan| plan.rows * plan.ty.row_bytes(plan.cols))
        .sum::<usize>();
    let mut rng = Rng::with_seed(0);
    let text = TextSpec {
        vocabulary: Vocabulary::TokenizerJson("{}".into()),
        bos: None,
        eos: None,
        end_tokens: Vec::new(),
        add_bos: false,
        template_owns_bos: false,
        closing: None,
        eat_spaces: Vec::new(),
        suppressed_tokens: Vec::new(),
        chat_template: None,
        named_templates: Default::default(),
        sampling_defaults: Default::default(),
    };
    write_model(path, spec, &text, &plans, |plan, rows, out| {
        match plan.layout {
            Layout::Vector => out
                .as_chunks_mut()
                .0
                .fill(vector_value(&plan.name).to_le_bytes()),
            Layout::Panel16 => {
                out.copy_from_slice(&random_blocks(plan.ty, rows.len(), plan.cols, rng.u64(..)))
            }
        }
        advance(out.len() as u64, total as u64);
        Ok(())
    })
}

/// A recurrent state must decay, or it would soon overflow.
fn vector_value(name: &str) -> f32 {
    if name.contains(&format!(".{}.", names::SSM_RATE)) {
        -0.1
    } else {
        1.0
    }
}

/// Rows as GGUF stores them, with a mean near 0 and a deviation near `1 / sqrt(cols)`.
pub fn random_blocks(ty: WeightType, rows: usize, cols: usize, seed: u64) -> Vec<u8> {
    draw(
        ty,
        rows,
        cols,
        1.0 / (cols as f32).sqrt(),
        &mut Rng::with_seed(seed),
    )
}

pub fn draw(ty: WeightType, rows: usize, cols: usize, deviation: f32, rng: &mut Rng) -> Vec<u8> {
    assert!(
        cols.is_multiple_of(ty.block_len()),
        "{ty} blocks do not divide {cols} columns"
    );
    let mut bytes = vec![0; rows * ty.row_bytes(cols)];
    bytes
        .chunks_exact_mut(ty.block_bytes())
        .for_each(|block| fill_block(ty, deviation, rng, block));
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
        Q4_1 => {
            block[..4].copy_from_slice([half(size / 4.6), half(-7.5 * size / 4.6)].as_flattened())
        }
        Q5_1 => {
            block[..4].copy_from_slice([half(size / 9.2), half(-15.5 * size / 9.2)].as_flattened())
        }
        IQ4_NL => block[..2].copy_from_slice(&half(signed / 67.4)),
        IQ4_XS => block[..2].copy_from_slice(&half(signed / 1247.0)),
        Q3_K => block[108..].copy_from_slice(&half(signed / 43.4)),
        Q2_K => {
            block[..16].fill_with(|| (rng.u8(..16) * 17) ^ rng.u8(..2));
            block[80..].copy_from_slice([half(size / 10.0), half(0.15 * size)].as_flattened());
        }
        Q4_K | Q5_K => {
            let (scale, middle) = if ty == Q4_K {
                (size / 185.0, 7.5)
            } else {
                (size / 370.0, 15.5)
            };
            block[..4].copy_from_slice([half(scale), half(middle * scale)].as_flattened());
            // Minimums that differ from their scales only in the low bits keep each run near zero.
            for j in 4..8 {
                block[j + 4] = block[j] ^ rng.u8(..8);
                block[j + 8] = ((block[j + 8] & 15) * 17) ^ rng.u8(..8);
            }
        }
        Q6_K => block[208..].copy_from_slice(&half(signed / 1366.0)),
        MXFP4 => block[0] = draw_exponent(size / 5.85, rng),
    }
}

/// One of the two MXFP4 exponents around `scale`, with odds that make the mean square right.
fn draw_exponent(scale: f32, rng: &mut Rng) -> u8 {
    let below = f32::from_bits(scale.to_bits() & f32::INFINITY.to_bits());
    let goes_up = 3.0 * rng.f32() < (scale / below).powi(2) - 1.0;
    // MXFP4's bias is one more than that of an f32.
    ((below.to_bits() >> 23) + 1 + u32::from(goes_up)) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_the_promised_mean_and_deviation() {
        for ty in WeightType::ALL {
            let mut weights = vec![0.0; 64 * 1024];
            ty.dequantise(&random_blocks(ty, 64, 1024, 1), &mut weights);
            let average = |f: fn(f32) -> f32| {
                weights.iter().map(|w| f(w * 32.0)).sum::<f32>() / weights.len() as f32
            };
            let mean = average(|w| w);
            let deviation = average(|w| w * w).sqrt();
            assert!(
                mean.abs() < 0.03 && (deviation - 1.0).abs() < 0.15,
                "{ty}: {mean}, {deviation}"
            );
        }
    }
}
