//! The description of a whole model: its embedding, its layers and its head.

use serde::{Deserialize, Serialize};

use crate::kv_shape::KvType;
use crate::layer::*;
use crate::rope::Rope;
use crate::vision::VisionSpec;

/// A `.jlm` file stores this as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
// A field from a later release would change the arithmetic, so it must not be skipped.
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    pub name: String,
    /// The family, in GGUF's spelling. It is only shown: the other fields decide what is computed.
    pub architecture: String,
    /// The size of a token's hidden state.
    pub width: usize,
    pub vocab_size: usize,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    pub embedding: EmbeddingSpec,
    /// The rotary embeddings, which attention layers refer to by index.
    pub ropes: Vec<Rope>,
    pub layers: Vec<LayerSpec>,
    /// Multiplies the output of each mixer and feed-forward network before it is added.
    pub residual_scale: f32,
    pub head: HeadSpec,
    /// The layer of a prediction head, which guesses the token after the next from the last hidden
    /// state and the next token. Its tensors are named as if it followed the other layers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prediction_layer: Option<LayerSpec>,
    /// What a pooled embedding goes through.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pooled_layers: Vec<PooledLayer>,
    /// Its embedding is one number: the logit that a document answers a query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reranker: Option<Reranker>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vision: Option<VisionSpec>,
}

/// A matrix, an activation, and then perhaps a norm like the head's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PooledLayer {
    pub size: usize,
    pub has_bias: bool,
    pub activation: PooledActivation,
    pub has_norm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PooledActivation {
    Identity,
    Tanh,
    Gelu,
}

/// How a query and a document become one text. `START` and `END` stand for the tokens that the
/// tokenizer puts around any text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reranker {
    /// `START query END document END`.
    Bert,
    /// `START query END END document END`.
    Roberta,
    /// Qwen3-Reranker's chat, which asks for a yes or a no.
    Qwen3,
}

/// Leaves a field out of files that earlier releases can read.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmbeddingSpec {
    pub scale: f32,
    /// Adds a learned vector for each position and one for the token type, as BERT does.
    pub learned_positions: bool,
    /// Each layer ends with a small gated network that takes in an embedding of this size, which
    /// is its own, as in Gemma 4's edge models.
    #[serde(default)]
    pub layer_input_size: Option<usize>,
    /// The vectors for token types, if not as `learned_positions` has it. A second one is for the
    /// second text of a pair.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_types: Option<usize>,
    /// The first layer's first norm replaces the stream, whatever its other norms do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_normalised: bool,
}

/// What follows the last layer: a norm, and then logits or an embedding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeadSpec {
    pub norm: NormKind,
    pub norm_epsilon: f32,
    pub output: HeadOutput,
    /// Logits become `cap * tanh(logit / cap)`.
    #[serde(default)]
    pub logit_cap: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum HeadOutput {
    Logits {
        /// The output matrix is the embedding table, which is stored once.
        tied: bool,
        scale: f32,
    },
    Embedding(Pooling),
}

/// Which tokens' final states make an embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    Mean,
    First,
    Last,
}

/// The numbers that define a Llama. Other families start from one and change what differs.
pub struct LlamaShape {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocab_size: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
}

impl ModelSpec {
    /// A Llama with an untied head. `shape.layers` must be small enough to allocate.
    pub fn llama(name: String, shape: LlamaShape) -> Self {
        let attention = AttentionSpec::plain(shape.heads, shape.kv_heads, shape.head_size);
        let mlp = MlpSpec {
            width: shape.ffn_width,
            activation: Activation::Silu,
            gated: true,
            biases: MlpBiases::default(),
        };
        let layer = LayerSpec {
            mixer: Mixer::Attention(attention),
            ffn: FeedForward::Dense(mlp),
            norms: Norms {
                kind: NormKind::Rms,
                placement: NormPlacement::Input,
                epsilon: shape.norm_epsilon,
            },
            output_scale: None,
        };
        Self {
            name,
            architecture: "llama".into(),
            width: shape.width,
            vocab_size: shape.vocab_size,
            context: shape.context,
            embedding: EmbeddingSpec {
                scale: 1.0,
                learned_positions: false,
                layer_input_size: None,
                token_types: None,
                is_normalised: false,
            },
            ropes: vec![shape.rope],
            layers: vec![layer; shape.layers],
            residual_scale: 1.0,
            head: HeadSpec {
                norm: NormKind::Rms,
                norm_epsilon: shape.norm_epsilon,
                output: HeadOutput::Logits {
                    tied: false,
                    scale: 1.0,
                },
                logit_cap: None,
            },
            prediction_layer: None,
            pooled_layers: Vec::new(),
            reranker: None,
            vision: None,
        }
    }

    /// The same model with its prediction layer, if it has one, as the last of `layers`.
    pub fn with_all_layers(&self) -> Self {
        let mut all = self.clone();
        all.layers.extend(all.prediction_layer.take());
        all
    }

    /// An encoder keeps nothing between steps, so it has nothing to save and stays with f16.
    pub fn with_kv_type(&self, kv_type: KvType) -> Self {
        let mut spec = self.clone();
        if spec.is_causal() {
            let layers = spec.layers.iter_mut().chain(&mut spec.prediction_layer);
            for attention in layers.filter_map(LayerSpec::attention_mut) {
                attention.kv_type = kv_type;
            }
        }
        spec
    }

    /// Whether a tensor is of use only to the prediction head.
    pub fn is_for_prediction(&self, name: &str) -> bool {
        self.prediction_layer.is_some() && name.starts_with(&format!("blk.{}.", self.layers.len()))
    }

    /// The attention of each layer that has one.
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.layers.iter().filter_map(LayerSpec::attention)
    }

    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionSpec> {
        self.layers.iter_mut().filter_map(LayerSpec::attention_mut)
    }

    /// Turns each layer's feed-forward network into a mixture of such networks.
    pub fn use_experts(&mut self, experts: Experts, routing: Routing) {
        for layer in &mut self.layers {
            layer.ffn = FeedForward::Moe(MoeSpec::new(experts, routing, *layer.ffn.mlp()));
        }
    }

    /// The mixture of each layer that has one.
    pub fn mixtures_mut(&mut self) -> impl Iterator<Item = &mut MoeSpec> {
        let networks = self.layers.iter_mut().map(|layer| &mut layer.ffn);
        networks.filter_map(FeedForward::moe_mut)
    }

    /// Turns Llama's layers into those of a BERT encoder.
    pub fn use_bert_layers(&mut self) {
        self.embedding.learned_positions = true;
        self.ropes.clear();
        for attention in self.attentions_mut() {
            attention.mask = Mask::Bidirectional;
            attention.rope = None;
        }
        for layer in &mut self.layers {
            layer.ffn.mlp_mut().gated = false;
            layer.norms.kind = NormKind::Layer;
            layer.norms.placement = NormPlacement::Stream;
        }
        self.head.norm = NormKind::Layer;
    }

    /// The counts of experts, which are the same in all layers that have any.
    pub fn experts(&self) -> Option<Experts> {
        self.layers.iter().find_map(|layer| layer.ffn.experts())
    }

    /// `None` for a model that generates text.
    pub fn pooling(&self) -> Option<Pooling> {
        match self.head.output {
            HeadOutput::Logits { .. } => None,
            HeadOutput::Embedding(pooling) => Some(pooling),
        }
    }

    /// The length of an embedding.
    pub fn embedding_size(&self) -> usize {
        self.pooled_layers
            .last()
            .map_or(self.width, |last| last.size)
    }

    /// The tokens that must fit in one step, because they all see each other. Zero for none.
    pub fn whole_tile_tokens(&self) -> usize {
        let sees_whole = self.attentions().any(|own| own.sees_whole_tiles);
        let vision = self.vision.as_ref().filter(|_| sees_whole);
        vision.map_or(0, VisionSpec::most_tile_tokens)
    }

    pub fn has_tied_output(&self) -> bool {
        matches!(self.head.output, HeadOutput::Logits { tied: true, .. })
    }

    /// Whether no token depends on a later one. Only then can a prompt be split or reused.
    pub fn is_causal(&self) -> bool {
        self.attentions()
            .all(|attention| attention.mask.is_causal())
    }
}
