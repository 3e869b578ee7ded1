//! Mixers that keep a state of fixed size, in place of keys and values for each position.

use serde::{Deserialize, Serialize};

use crate::rows::LANES;
use crate::state::StateShape;

/// The vectors of channels in one piece of a state that has only a convolution.
const PIECE_VECTORS: usize = 16;

/// Queries, keys and values pass through a convolution. Then each head updates a matrix `S` of
/// `key_size` by `value_size` with each token, and its result is `query * S`:
///
/// - The gated delta rule adds `key * strength * (value - key * decay * S)` to `decay * S`.
/// - Mamba-2 adds `key * strength * value`. It calls queries C, keys B, and key heads groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScanSpec {
    pub heads: usize,
    /// The heads of queries and keys, which must divide `heads`.
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub head_order: HeadOrder,
    /// The tokens that the convolution sees, the latest included.
    pub taps: usize,
    pub has_conv_bias: bool,
}

/// Which key head each head uses. Weights keep the order of their source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeadOrder {
    /// 0, 0, 1, 1, as in transformers.
    Grouped,
    /// 0, 1, 0, 1, as in GGUF's qwen35.
    Tiled,
}

impl ScanSpec {
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.heads * self.value_size
    }

    /// Queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    pub fn key_head_of(&self, head: usize) -> usize {
        match self.head_order {
            HeadOrder::Grouped => head / (self.heads / self.key_heads),
            HeadOrder::Tiled => head % self.key_heads,
        }
    }

    /// A tile is sixteen columns of a head's matrix. Columns never mix, so each tile is a task.
    pub fn tiles_per_head(&self) -> usize {
        self.value_size.div_ceil(LANES)
    }

    pub fn tiles(&self) -> usize {
        self.heads * self.tiles_per_head()
    }

    pub fn state(&self) -> StateShape {
        let piece_lines = self.key_size.max(self.taps - 1);
        StateShape::new(self.channels(), self.taps, self.tiles(), piece_lines)
    }
}

/// `c * convolution(b * x)`, where all three are projections of the model's width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShortConvSpec {
    /// The tokens that the convolution sees, the latest included.
    pub taps: usize,
    /// Of the convolution and of all matrices.
    pub has_biases: bool,
}

impl ShortConvSpec {
    pub fn state(&self, width: usize) -> StateShape {
        StateShape::new(width, self.taps, 0, PIECE_VECTORS * (self.taps - 1))
    }
}
