//! How a model sees: the processor that sizes an image, and the tower that encodes it.
//!
//! The processor turns an image into one or more tiles. The tower cuts a tile into patches, takes
//! them through encoder layers, and merges each square of patches into one token's embedding.

use serde::{Deserialize, Serialize};

use crate::layer::{Activation, LayerSpec, NormKind};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VisionSpec {
    pub processor: Processor,
    pub filter: Filter,
    pub tower: TowerSpec,
}

/// A family's rule for the sizes of tiles, and for the tokens around them. Sizes are in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum Processor {
    /// A grid of square tiles if it `splits`, and then the whole image as one more.
    SmolVlm {
        longest_edge: usize,
        tile: usize,
        splits: bool,
    },
    /// One square, whatever the image's shape.
    Gemma3 { side: usize },
    /// The largest tile of the image's shape that has at most so many tokens.
    Gemma4 { most_tokens: usize },
    /// The image's own size, rounded to whole tokens and kept within these areas.
    Qwen {
        least_pixels: usize,
        most_pixels: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TowerSpec {
    pub width: usize,
    /// The side of a patch, in pixels. Its values are in the order channel, row, column.
    pub patch_size: usize,
    /// A value of 0 to 1 becomes `(value - mean) / deviation`, for red, green and blue.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    pub has_patch_bias: bool,
    pub positions: PatchPositions,
    /// Value `i` of a head rotates with value `i + head_size / 2`. The first half of those pairs
    /// turns with the patch's row, and the second with its column.
    pub rope_theta: Option<f32>,
    /// Dense, with bidirectional attention of one shape. `rope` is `Some(0)` if there is a theta.
    pub layers: Vec<LayerSpec>,
    /// Empty, or one for each layer.
    pub limits: Vec<LayerLimits>,
    /// The side of the square of patches that makes one token.
    pub merge_size: usize,
    pub merger: Merger,
    pub taps: Vec<Tap>,
}

/// The learned vectors that are added to the patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum PatchPositions {
    /// A square table, row by row. It is stretched over the tile from corner to corner.
    Grid { side: usize },
    /// `len` vectors for the columns and then as many for the rows. A patch gets one of each.
    Axes { len: usize },
}

/// The least and the most that a value may be.
pub type Limits = [f32; 2];

/// Gemma 4 clips what goes into each matrix, and what comes out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MatrixLimits {
    pub input: Limits,
    pub output: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerLimits {
    pub query: MatrixLimits,
    pub key: MatrixLimits,
    pub value: MatrixLimits,
    pub output: MatrixLimits,
    pub gate: MatrixLimits,
    pub up: MatrixLimits,
    pub down: MatrixLimits,
}

/// Makes an embedding for the language model from a square of patches, by these steps in turn.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Merger {
    pub patch_norm: Option<NormKind>,
    pub joining: Joining,
    /// The result becomes `(result - bias) * scale`, with a vector for each.
    pub is_standardised: bool,
    pub norm: Option<NormKind>,
    pub epsilon: f32,
    /// A square matrix with this activation comes before the last matrix.
    pub activation: Option<Activation>,
    pub has_biases: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum Joining {
    /// End to end, row by row.
    Concatenated,
    /// Their mean, times a factor.
    Averaged { factor: f32 },
}

/// A further embedding, made after one of the tower's layers, as in Qwen3-VL's DeepStack. That of
/// tap `i` is added to the image's tokens after the language model's layer `i`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tap {
    pub after_layer: usize,
    pub merger: Merger,
}

impl TowerSpec {
    /// The side of the square of pixels that makes one token. A tile's sides are multiples of it.
    pub fn token_side(&self) -> usize {
        self.patch_size * self.merge_size
    }

    pub fn patches_per_token(&self) -> usize {
        self.merge_size * self.merge_size
    }
}

impl VisionSpec {
    /// The most tokens that one tile can have.
    pub fn most_tile_tokens(&self) -> usize {
        let pixels = match self.processor {
            Processor::SmolVlm { tile: side, .. } | Processor::Gemma3 { side } => {
                side.saturating_mul(side)
            }
            Processor::Gemma4 { most_tokens } => return most_tokens,
            Processor::Qwen { most_pixels, .. } => most_pixels,
        };
        pixels / self.tower.token_side().pow(2)
    }
}

/// What the tower takes in at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Tile {
    pub width: usize,
    pub height: usize,
    /// Red, green and blue for each pixel, row by row.
    pub pixels: Vec<u8>,
}

impl Tile {
    /// Its rows and columns of squares with this side.
    pub fn grid(&self, side: usize) -> [usize; 2] {
        [self.height / side, self.width / side]
    }
}
