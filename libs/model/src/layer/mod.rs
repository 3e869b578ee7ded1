//! The building blocks of a layer: a mixer, a feed-forward network, and the norms around them.

mod attention;
mod feed_forward;
mod recurrent;

pub use attention::*;
pub use feed_forward::*;
pub use recurrent::*;
use serde::{Deserialize, Serialize};

use crate::names;
use crate::state::StateSpec;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerSpec {
    pub mixer: Mixer,
    pub ffn: FeedForward,
    pub norms: Norms,
    /// Multiplies the whole residual stream at the end of the layer. `None` means 1.
    #[serde(default)]
    pub output_scale: Option<f32>,
}

impl LayerSpec {
    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::GatedDelta(_) | Mixer::Mamba2(_) | Mixer::ShortConv(_) => None,
        }
    }

    pub fn attention_mut(&mut self) -> Option<&mut AttentionSpec> {
        match &mut self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::GatedDelta(_) | Mixer::Mamba2(_) | Mixer::ShortConv(_) => None,
        }
    }

    /// The switch for each matrix's bias, with the matrix's name within the layer.
    pub fn biases_mut(&mut self) -> Vec<(&'static str, &mut bool)> {
        let mut biases = match &mut self.mixer {
            Mixer::Attention(AttentionSpec { biases, .. }) => vec![
                (names::ATTN_Q, &mut biases.query),
                (names::ATTN_K, &mut biases.key),
                (names::ATTN_V, &mut biases.value),
                (names::ATTN_OUTPUT, &mut biases.output),
            ],
            Mixer::GatedDelta(scan) | Mixer::Mamba2(scan) => {
                vec![(names::SSM_CONV, &mut scan.has_conv_bias)]
            }
            Mixer::ShortConv(conv) => vec![(names::SSM_CONV, &mut conv.has_biases)],
        };
        let mlp = self.ffn.mlp_mut();
        biases.extend([
            (names::FFN_GATE, &mut mlp.biases.gate),
            (names::FFN_UP, &mut mlp.biases.up),
            (names::FFN_DOWN, &mut mlp.biases.down),
        ]);
        biases
    }

    /// What the layer remembers of a sequence, in a model of this width.
    pub fn state(&self, width: usize) -> StateSpec {
        match &self.mixer {
            Mixer::Attention(attention) => {
                let shape = attention.kv_shape();
                match attention.mask {
                    Mask::Causal => StateSpec::Full(shape),
                    Mask::Window(window) => StateSpec::Window { shape, window },
                    Mask::Bidirectional | Mask::Around(_) => StateSpec::Transient(shape),
                }
            }
            Mixer::GatedDelta(scan) | Mixer::Mamba2(scan) => StateSpec::Recurrent(scan.state()),
            Mixer::ShortConv(conv) => StateSpec::Recurrent(conv.state(width)),
        }
    }
}

/// The part of a layer that moves information between tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixer {
    Attention(AttentionSpec),
    /// Linear attention by the gated delta rule, as in Qwen3.5.
    GatedDelta(ScanSpec),
    Mamba2(ScanSpec),
    /// A gated convolution over the last few tokens, as in LFM2.
    ShortConv(ShortConvSpec),
}

/// The norms around a layer's mixer, and likewise around its feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Norms {
    pub kind: NormKind,
    pub placement: NormPlacement,
    /// The norms of queries and keys use it too.
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NormKind {
    Rms,
    /// LayerNorm, which also subtracts the mean and adds a bias.
    Layer,
}

/// In these formulas, `x` is the residual stream and `f` is the mixer or the feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NormPlacement {
    /// `x + f(norm(x))`, as in Llama.
    Input,
    /// `x + norm(f(x))`.
    Output,
    /// `x + norm(f(norm(x)))`, as in Gemma.
    InputAndOutput,
    /// `norm(x) + f(norm(x))`. This is BERT's order, if each norm counts as the start of what
    /// follows it.
    Stream,
}

impl NormPlacement {
    pub fn normalises_output(self) -> bool {
        matches!(self, Self::Output | Self::InputAndOutput)
    }
}
