//! The types that float weights can be converted to, and their encoders.

use std::fmt;
use std::str::FromStr;

use half::f16;
use jitllm_container::WeightType;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    F16,
    Q8_0,
}

impl Quant {
    pub fn weight_type(self) -> WeightType {
        match self {
            Self::F16 => WeightType::F16,
            Self::Q8_0 => WeightType::Q8_0,
        }
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "q8_0" => Ok(Self::Q8_0),
            name @ ("q4_0" | "q5_0" | "q4_k" | "q4_k_s" | "q4_k_m" | "q6_k") => {
                Err(Error::QuantNotAvailable(name.into()))
            }
            _ => Err(Error::UnknownQuant(text.into())),
        }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.weight_type().fmt(f)
    }
}

/// A value was not finite, or was too large for the type.
#[derive(Debug, PartialEq)]
pub(crate) struct OutOfRange;

/// Encodes `values` as GGUF stores F32, F16 or Q8_0.
pub(crate) fn encode(ty: WeightType, values: &[f32], out: &mut [u8]) -> Result<(), OutOfRange> {
    let limit = match ty {
        WeightType::F32 => {
            out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, value)| *out = value.to_le_bytes());
            f32::MAX
        }
        WeightType::F16 => {
            let halves = values.iter().map(|value| f16::from_f32(*value));
            out.as_chunks_mut().0.iter_mut().zip(halves).for_each(|(out, half)| *out = half.to_le_bytes());
            f16::MAX.to_f32()
        }
        WeightType::Q8_0 => {
            let blocks = out.as_chunks_mut().0.iter_mut();
            blocks.zip(values.as_chunks().0).for_each(|(block, values)| quantise_q8_0(values, block));
            127.0 * f16::MAX.to_f32()
        }
        _ => unreachable!("{ty} is only ever copied"),
    };
    // No early exit, so that the loop vectorises.
    let fits = values.iter().fold(true, |fits, value| fits & (value.abs() <= limit));
    if fits { Ok(()) } else { Err(OutOfRange) }
}

/// Matches ggml's reference bit for bit: it multiplies by the inverse of the scale before that is rounded.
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
        assert!(
            "Q4_K"
                .parse::<Quant>()
                .unwrap_err()
                .to_string()
                .starts_with("q4_k quantisation is not available")
        );
        assert!(matches!("int3".parse::<Quant>(), Err(Error::UnknownQuant(_))));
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
    fn values_that_would_become_infinite_are_refused() {
        assert_eq!(encode(WeightType::F16, &[1e5], &mut [0; 2]), Err(OutOfRange));
        assert_eq!(encode(WeightType::Q8_0, &[f32::NAN; 32], &mut [0; 34]), Err(OutOfRange));
    }
}
