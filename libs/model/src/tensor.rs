//! The weights that a model needs: their names and shapes, but not their values.

use serde::{Deserialize, Serialize};

/// An index into a program's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(pub usize);

#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub name: String,
    pub shape: TensorShape,
    pub group: Group,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorShape {
    Vector(usize),
    /// It has a row for each output and a column for each input.
    Matrix {
        rows: usize,
        cols: usize,
    },
}

/// The part of the model that a tensor belongs to. A page of weights never mixes groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Group {
    Embedding,
    /// What makes the inputs for each layer. Like the embedding, it stays on the host.
    LayerInputs,
    Layer(u32),
    Expert {
        layer: u32,
        expert: u32,
    },
    Head,
    /// The vision tower, which is not read until an image comes.
    Vision,
}

impl Group {
    pub fn layer(self) -> Option<u32> {
        match self {
            Self::Layer(layer) | Self::Expert { layer, .. } => Some(layer),
            Self::Embedding | Self::LayerInputs | Self::Head | Self::Vision => None,
        }
    }
}
