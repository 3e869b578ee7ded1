//! The types that float weights can be converted to, and their encoders.

mod fit;

use std::fmt;
use std::str::FromStr;

use half::f16;
use jitllm_container::layout::Codes;
use jitllm_container::{TensorPlan, WeightType};
use jitllm_model::{ModelSpec, names};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are the names that users know")]
pub enum Quant {
    F16,
    Q8_0,
    Q4_0,
    Q4_K,
}

impl Quant {
    pub(crate) const ALL: [Self; 4] = [Self::F16, Self::Q8_0, Self::Q4_0, Self::Q4_K];

    /// The type for a matrix, if one fits its width. The four-bit mixes have the sizes of
    /// llama.cpp's Q4_0 and Q4_K_M.
    pub(crate) fn type_for(self, spec: &ModelSpec, plan: &TensorPlan) -> Option<WeightType> {
        use WeightType::*;
        let is_head =
            plan.name == names::OUTPUT || plan.name == names::EMBEDDING && spec.has_tied_output();
        // These are small, and an error in a decay adds up over all later tokens.
        let sets_decays = [names::SSM_STEP, names::SSM_STRENGTH]
            .iter()
            .any(|part| plan.name.contains(part));
        let layers = spec.layers.len();
        let is_sensitive = |layer: usize| {
            let is_outer = layer < layers / 8 || layer >= 7 * layers / 8;
            [names::ATTN_V, names::FFN_DOWN]
                .iter()
                .any(|part| plan.name.contains(part))
                && (is_outer || (layer - layers / 8) % 3 == 2)
        };
        let choices: &[_] = match self {
            Self::Q4_0 | Self::Q4_K if is_head || sets_decays => &[Q6_K, Q8_0],
            Self::Q4_K
                if plan
                    .group
                    .layer()
                    .is_some_and(|layer| is_sensitive(layer as usize)) =>
            {
                &[Q6_K, Q8_0]
            }
            _ => return self.main_type(plan.cols),
        };
        first_that_fits(choices, plan.cols)
    }

    /// The type for a matrix that needs no more precision than most.
    pub(crate) fn main_type(self, cols: usize) -> Option<WeightType> {
        use WeightType::*;
        let choices: &[_] = match self {
            Self::F16 => &[F16],
            Self::Q8_0 => &[Q8_0],
            Self::Q4_0 => &[Q4_0],
            Self::Q4_K => &[Q4_K, Q5_0],
        };
        first_that_fits(choices, cols)
    }
}

fn first_that_fits(choices: &[WeightType], cols: usize) -> Option<WeightType> {
    choices
        .iter()
        .copied()
        .find(|ty| cols.is_multiple_of(ty.block_len()))
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "q8_0" => Ok(Self::Q8_0),
            "q4_0" => Ok(Self::Q4_0),
            "q4_k" | "q4_k_m" => Ok(Self::Q4_K),
            _ => Err(Error::UnknownQuant(text.into())),
        }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A value was not finite, or was too large for the type.
#[derive(Debug, PartialEq)]
pub(crate) struct OutOfRange;

/// Encodes `values` as GGUF stores F32, or a type that [`Quant`] chooses.
pub(crate) fn encode(ty: WeightType, values: &[f32], out: &mut [u8]) -> Result<(), OutOfRange> {
    let limit = match ty {
        WeightType::F32 => {
            out.as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(out, value)| *out = value.to_le_bytes());
            f32::MAX
        }
        WeightType::F16 => {
            let halves = values.iter().map(|value| f16::from_f32(*value));
            out.as_chunks_mut()
                .0
                .iter_mut()
                .zip(halves)
                .for_each(|(out, half)| *out = half.to_le_bytes());
            f16::MAX.to_f32()
        }
        WeightType::Q8_0 => {
            let blocks = out.as_chunks_mut().0.iter_mut();
            blocks
                .zip(values.as_chunks().0)
                .for_each(|(block, values)| quantise_q8_0(values, block));
            127.0 * f16::MAX.to_f32()
        }
        _ => {
            let mut codes = Codes::default();
            for (block, values) in out
                .chunks_exact_mut(ty.block_bytes())
                .zip(values.chunks_exact(ty.block_len()))
            {
                match ty {
                    WeightType::Q4_K => fit::q4_k(values, &mut codes),
                    WeightType::Q6_K => fit::q6_k(values, &mut codes),
                    _ => fit::by_peak(values, ty.bits(), &mut codes),
                }
                codes.write_gguf(ty, block);
            }
            8.0 * f16::MAX.to_f32()
        }
    };
    // No early exit, so that the loop vectorises.
    let fits = values
        .iter()
        .fold(true, |fits, value| fits & (value.abs() <= limit));
    if fits { Ok(()) } else { Err(OutOfRange) }
}

/// Matches ggml's reference bit for bit: it multiplies by the inverse of the scale before that is
/// rounded.
fn quantise_q8_0(values: &[f32; 32], block: &mut [u8; 34]) {
    let scale = values.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, value) in block[2..].iter_mut().zip(values) {
        *code = round_to_i8(value * inverse) as u8;
    }
}

/// `f32::round`, which on baseline x86-64 is a library call for every weight.
fn round_to_i8(value: f32) -> i8 {
    (value + 0.5f32.next_down().copysign(value)) as i8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_any_case_and_others_are_refused_by_name() {
        assert_eq!("Q8_0".parse::<Quant>().unwrap().to_string(), "q8_0");
        assert_eq!("f16".parse::<Quant>().unwrap(), Quant::F16);
        assert!(matches!(
            "int3".parse::<Quant>(),
            Err(Error::UnknownQuant(_))
        ));
    }

    #[test]
    fn rounding_agrees_with_the_library_around_every_tie() {
        for tie in (-127..127).map(|whole| whole as f32 + 0.5) {
            for value in [tie.next_down(), tie, tie.next_up()] {
                assert_eq!(round_to_i8(value), value.round() as i8, "{value}");
            }
        }
    }

    #[test]
    fn q8_0_scales_by_the_largest_magnitude_and_rounds_ties_away_from_zero() {
        let mut values = [0.0; 64];
        values[..4].copy_from_slice(&[-254.0, 1.0, -5.0, 0.9]);
        let mut blocks = [9; 68];
        encode(WeightType::Q8_0, &values, &mut blocks).unwrap();
        assert_eq!(blocks[..6], [0x00, 0x40, -127i8 as u8, 1, -3i8 as u8, 0]);
        assert_eq!(blocks[6..], [0; 62]);
    }

    #[test]
    fn each_type_loses_no_more_than_its_bits_account_for() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut values: Vec<f32> = (0..16384)
            .map(|_| (0..12).map(|_| rng.f32() - 0.5).sum())
            .collect();
        values[..256].fill(0.0);
        for (ty, most) in [
            (WeightType::Q4_0, 0.088),
            (WeightType::Q5_0, 0.044),
            (WeightType::Q4_K, 0.073),
            (WeightType::Q6_K, 0.018),
        ] {
            let mut blocks = vec![0; ty.row_bytes(values.len())];
            let mut back = values.clone();
            encode(ty, &values, &mut blocks).unwrap();
            ty.dequantise(&blocks, &mut back);
            let error = (values
                .iter()
                .zip(back)
                .map(|(a, b)| (a - b).powi(2))
                .sum::<f32>()
                / values.len() as f32)
                .sqrt();
            assert!(error < most, "{ty}: {error}");
        }
    }

    #[test]
    fn values_that_would_become_infinite_are_refused() {
        assert_eq!(
            encode(WeightType::F16, &[1e5], &mut [0; 2]),
            Err(OutOfRange)
        );
        assert_eq!(
            encode(WeightType::Q8_0, &[f32::NAN; 32], &mut [0; 34]),
            Err(OutOfRange)
        );
    }
}
