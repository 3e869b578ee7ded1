//! The building blocks of a layer: a mixer, a feed-forward network, and the norms around them.

use serde::{Deserialize, Serialize};

use crate::names;
use crate::rows::LANES;
use crate::state::{KvShape, StateSpec};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerSpec {
    pub mixer: Mixer,
    pub ffn: FeedForward,
    pub norms: Norms,
}

impl LayerSpec {
    /// The switch for each matrix's bias, with the matrix's name within the layer.
    pub fn biases_mut(&mut self) -> [(&'static str, &mut bool); 7] {
        let Mixer::Attention(attention) = &mut self.mixer;
        let mlp = self.ffn.mlp_mut();
        [
            (names::ATTN_Q, &mut attention.biases.query),
            (names::ATTN_K, &mut attention.biases.key),
            (names::ATTN_V, &mut attention.biases.value),
            (names::ATTN_OUTPUT, &mut attention.biases.output),
            (names::FFN_GATE, &mut mlp.biases.gate),
            (names::FFN_UP, &mut mlp.biases.up),
            (names::FFN_DOWN, &mut mlp.biases.down),
        ]
    }

    /// What the layer remembers of a sequence.
    pub fn state(&self) -> StateSpec {
        let Mixer::Attention(attention) = &self.mixer;
        let shape = attention.kv_shape();
        match attention.mask {
            Mask::Causal => StateSpec::Full(shape),
            Mask::Window(window) => StateSpec::Window { shape, window },
            Mask::Bidirectional => StateSpec::Transient(shape),
        }
    }
}

/// The part of a layer that moves information between tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixer {
    Attention(AttentionSpec),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    pub mask: Mask,
    /// An index into the model's `ropes`, or `None` if queries and keys are not rotated.
    pub rope: Option<usize>,
    pub qk_norm: Option<QkNorm>,
    pub biases: AttentionBiases,
}

/// Which positions a token attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    /// Its own and all earlier ones.
    Causal,
    /// This many of the latest, its own included.
    Window(usize),
    /// The whole prompt, as in an encoder.
    Bidirectional,
}

/// An RMS norm of the queries and of the keys, before they are rotated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QkNorm {
    /// Each head is normalised by itself, and the heads share `head_size` weights.
    PerHead,
    /// All heads are normalised as one vector, with a weight for each value.
    AllHeads,
}

/// Which of attention's matrices have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionBiases {
    pub query: bool,
    pub key: bool,
    pub value: bool,
    pub output: bool,
}

/// Where keys and values start in a row that begins with the queries, and where that row ends.
#[derive(Clone, Copy)]
pub struct QkvColumns {
    pub keys: usize,
    pub values: usize,
    pub end: usize,
}

impl AttentionSpec {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of the keys, and also of the values.
    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn heads_per_kv_head(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn kv_shape(&self) -> KvShape {
        KvShape {
            kv_heads: self.kv_heads,
            head_size: self.head_size,
        }
    }

    pub fn window(&self) -> Option<usize> {
        match self.mask {
            Mask::Window(window) => Some(window),
            Mask::Causal | Mask::Bidirectional => None,
        }
    }

    pub fn columns(&self) -> QkvColumns {
        let keys = self.query_width().next_multiple_of(LANES);
        let padded = self.key_width().next_multiple_of(LANES);
        QkvColumns {
            keys,
            values: keys + padded,
            end: keys + 2 * padded,
        }
    }
}

/// The part of a layer that treats each token by itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FeedForward {
    Dense(MlpSpec),
    /// A mixture of experts.
    Moe(MoeSpec),
}

impl FeedForward {
    /// The network, or the form that all its experts have.
    pub fn mlp(&self) -> &MlpSpec {
        match self {
            Self::Dense(mlp) => mlp,
            Self::Moe(moe) => &moe.expert,
        }
    }

    pub fn mlp_mut(&mut self) -> &mut MlpSpec {
        match self {
            Self::Dense(mlp) => mlp,
            Self::Moe(moe) => &mut moe.expert,
        }
    }

    pub fn experts(&self) -> Option<Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(moe) => Some(moe.experts),
        }
    }
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not gated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MlpSpec {
    pub width: usize,
    pub activation: Activation,
    pub gated: bool,
    pub biases: MlpBiases,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MlpBiases {
    pub gate: bool,
    pub up: bool,
    pub down: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[default]
    Silu,
    Gelu,
    GeluTanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MoeSpec {
    pub experts: Experts,
    pub routing: Routing,
    pub expert: MlpSpec,
}

/// Each token goes to the `used` best of `count` experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
}

/// How the router's scores become the weights of a token's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    /// The weights add up to one.
    SoftmaxOverUsed,
    /// The weights add up to less than one.
    SoftmaxOverAll,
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
