//! GGUF's weight encodings.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use self::WeightType::*;
use crate::layout::Codes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(non_camel_case_types, reason = "these are the names that users know")]
pub enum WeightType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q5_0,
    Q4_K,
    Q6_K,
    Q4_1,
    Q5_1,
    Q2_K,
    Q3_K,
    Q5_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

/// What the sixteen codes of the IQ4 types stand for.
pub const IQ4_LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// Twice what the sixteen codes of MXFP4 stand for, which makes them whole numbers.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl WeightType {
    pub const ALL: [Self; 16] = [
        F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q6_K, Q4_1, Q5_1, Q2_K, Q3_K, Q5_K, IQ4_NL, IQ4_XS,
        MXFP4,
    ];

    /// Weights in one GGUF block.
    pub const fn block_len(self) -> usize {
        match self {
            F32 | F16 | BF16 => 1,
            Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL | MXFP4 => 32,
            Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => 256,
        }
    }

    pub const fn block_bytes(self) -> usize {
        match self {
            F32 => 4,
            F16 | BF16 => 2,
            Q8_0 => 34,
            MXFP4 => 17,
            Q4_0 | IQ4_NL => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q2_K => 84,
            Q3_K => 110,
            IQ4_XS => 136,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
        }
    }

    /// Of one weight, without its share of the scales.
    pub const fn bits(self) -> usize {
        match self {
            Q2_K => 2,
            Q3_K => 3,
            Q4_0 | Q4_1 | Q4_K | IQ4_NL | IQ4_XS | MXFP4 => 4,
            Q5_0 | Q5_1 | Q5_K => 5,
            Q6_K => 6,
            Q8_0 => 8,
            F16 | BF16 => 16,
            F32 => 32,
        }
    }

    /// How many scales 32 weights have.
    pub const fn scales_per_run(self) -> usize {
        if matches!(self, Q2_K | Q3_K | Q6_K) {
            2
        } else {
            1
        }
    }

    /// Whether each scale comes with a value by which its weights are shifted.
    pub const fn has_minimum(self) -> bool {
        matches!(self, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K)
    }

    /// Whether codes are indexes into [`IQ4_LEVELS`].
    pub const fn has_levels(self) -> bool {
        matches!(self, IQ4_NL | IQ4_XS)
    }

    pub const fn is_quantised(self) -> bool {
        self.block_len() > 1
    }

    /// Bytes of one row as GGUF stores it.
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols / self.block_len() * self.block_bytes()
    }

    /// Decodes GGUF blocks into `out`.
    pub fn dequantise(self, blocks: &[u8], out: &mut [f32]) {
        let pairs = blocks
            .chunks_exact(self.block_bytes())
            .zip(out.chunks_exact_mut(self.block_len()));
        match self {
            Self::F32 => {
                pairs.for_each(|(b, out)| out[0] = f32::from_le_bytes([b[0], b[1], b[2], b[3]]))
            }
            Self::F16 => {
                pairs.for_each(|(b, out)| out[0] = f16::from_le_bytes([b[0], b[1]]).to_f32())
            }
            Self::BF16 => {
                pairs.for_each(|(b, out)| out[0] = bf16::from_le_bytes([b[0], b[1]]).to_f32())
            }
            _ => {
                let mut codes = Codes::default();
                for (block, out) in pairs {
                    codes.read_gguf(self, block);
                    codes.dequantise(self, out);
                }
            }
        }
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
