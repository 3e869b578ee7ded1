//! Fits a decoded IQ block into Q2_K or Q4_K. It keeps the block's own scales, which comes nearer
//! than quantising its values afresh, and needs no search.

use half::f16;
use jitllm_container::layout::Codes;

use super::IqType::{self, *};
use super::decode::Block;
use crate::quant::OutOfRange;

/// Fills `codes` with a block of [`IqType::stored_type`].
pub(super) fn recode(ty: IqType, block: &Block, codes: &mut Codes) -> Result<(), OutOfRange> {
    match ty {
        IQ1_S => to_q2_k(block, codes),
        // The codes span the levels, of which 9 is the largest.
        IQ1_M => to_q4_k(block, 1.2, codes),
        // 8, 25 and 43 are near 1.5, 4.5 and 7.5 such steps.
        IQ2_XXS | IQ2_XS | IQ2_S => to_q4_k(block, 5.65, codes),
        IQ3_XXS => to_q4_k(block, 8.0, codes),
        IQ3_S => to_q4_k(block, 2.0, codes),
    }
}

fn narrow(value: f32) -> Result<[u8; 2], OutOfRange> {
    let half = f16::from_f32(value);
    half.is_finite()
        .then(|| half.to_le_bytes())
        .ok_or(OutOfRange)
}

/// The sixteen codes lie evenly around zero, `step` levels apart. Where a run has two scales, it
/// takes the larger.
fn to_q4_k(block: &Block, step: f32, codes: &mut Codes) -> Result<(), OutOfRange> {
    const MIDDLE: f32 = 7.5;
    codes.d = narrow(block.unit * step)?;
    codes.dmin = narrow(f16::from_le_bytes(codes.d).to_f32() * MIDDLE)?;
    for (half, levels) in block.levels.as_chunks::<16>().0.iter().enumerate() {
        let scale = block.scales[half].max(block.scales[half ^ 1]);
        // A run's scale and its minimum are the same number.
        codes.sub[half] = scale;
        let steps_per_level = f32::from(block.scales[half]) / (f32::from(scale) * step);
        for (code, level) in codes.q[16 * half..].iter_mut().zip(levels) {
            *code = ((f32::from(*level) * steps_per_level + (MIDDLE + 0.5)) as u8).min(15);
        }
    }
    Ok(())
}

/// The levels of a run are -9, -1 and 7, or -7, 1 and 9. The steps between them stay exact, and
/// only the lowest level is rounded, to the four bits of a minimum.
fn to_q2_k(block: &Block, codes: &mut Codes) -> Result<(), OutOfRange> {
    let minimums: [f32; 16] = std::array::from_fn(|half| {
        let goes_up = block.levels[16 * half].rem_euclid(8) == 1;
        f32::from(block.scales[half]) * if goes_up { 7.0 } else { 9.0 }
    });
    let largest = minimums.into_iter().fold(0.0, f32::max);
    let nearest = |minimum: f32, step: f32| (minimum / step + 0.5) as u8;
    let error = |step: f32| -> f32 {
        let miss = |minimum: &f32| f32::from(nearest(*minimum, step)) * step - minimum;
        minimums.iter().map(|minimum| miss(minimum).powi(2)).sum()
    };
    let steps = [15.0, 14.0, 13.0, 12.0, 11.0].map(|top_code| largest / top_code);
    let rated = steps.map(|step| (error(step), step));
    let best = rated.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
    let step = best.map_or(steps[0], |(_, step)| step);

    codes.d = narrow(block.unit * 8.0)?;
    codes.dmin = narrow(block.unit * step)?;
    for (half, minimum) in minimums.into_iter().enumerate() {
        codes.sub[half] = block.scales[half] | nearest(minimum, step) << 4;
    }
    codes.q = block.levels.map(|level| (level + 9) as u8 / 8);
    Ok(())
}
