//! The ways in which a model's graph differs from Llama's.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{ModelSpec, names};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traits {
    /// The matrices of a layer that have a bias, such as `attn_q`.
    pub biases: BTreeSet<String>,
    /// Each head of the queries and the keys is normalised before it is rotated.
    pub head_norms: bool,
    /// Each block's output is normalised before it joins the residual stream.
    pub post_norms: bool,
    pub activation: Activation,
    pub window: Option<Window>,
    /// The layers without RoPE.
    pub unrotated: BTreeSet<usize>,
    /// Experts are weighted by a softmax over all of them, and not only over those that are used.
    pub softmax_over_all_experts: bool,
    /// BERT's graph. Positions are learned, tokens see later ones too, and the feed-forward block has no gate. A norm is
    /// centred, has a bias and replaces the residual stream, and it is named after the block that it precedes.
    pub encoder: bool,
    /// The model makes embeddings, and has no output head.
    pub pooling: Option<Pooling>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[default]
    Silu,
    Gelu,
    GeluTanh,
}

/// In these layers, a token sees only the last `size` positions, its own included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub size: usize,
    pub layers: BTreeSet<usize>,
    /// With this, they have a RoPE of their own, which is not scaled.
    pub theta: Option<f32>,
}

/// Which tokens' last states make an embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    Mean,
    First,
    Last,
}

/// The vectors that follow a matrix, by name. The bias comes first, and the norm is over each `len` of the outputs.
pub struct Adjustment {
    pub bias: Option<String>,
    pub norm: Option<String>,
    pub len: usize,
    pub outputs: usize,
}

impl Traits {
    pub(crate) fn is_llama(&self) -> bool {
        *self == Self::default()
    }
}

impl ModelSpec {
    pub fn window(&self, layer: usize) -> Option<usize> {
        self.traits
            .window
            .as_ref()
            .filter(|window| window.layers.contains(&layer))
            .map(|window| window.size)
    }

    /// The theta of the second RoPE, which the layers with a window may have.
    pub fn local_theta(&self) -> Option<f32> {
        self.traits.window.as_ref()?.theta
    }

    /// The floats in a position's RoPE tables. Each has a cosine and a sine for each rotated value.
    pub fn rope_floats(&self) -> usize {
        2 * self.rope.dims * (1 + usize::from(self.local_theta().is_some()))
    }

    /// Where a layer's table starts among those, if it rotates.
    pub fn rope_table(&self, layer: usize) -> Option<usize> {
        let is_local = self.window(layer).is_some() && self.local_theta().is_some();
        (!self.traits.encoder && !self.traits.unrotated.contains(&layer))
            .then_some(2 * self.rope.dims * usize::from(is_local))
    }

    /// The matrices that read a feed-forward block's input.
    pub fn ffn_inputs(&self) -> &'static [&'static str] {
        if self.traits.encoder {
            &[names::FFN_UP]
        } else {
            &[names::FFN_GATE, names::FFN_UP]
        }
    }

    /// The bias of a norm, if norms have one.
    pub fn norm_bias(&self, norm: &str) -> Option<String> {
        self.traits.encoder.then(|| names::bias_of(norm))
    }

    /// `part` is a matrix of the layer.
    pub fn adjustment(&self, layer: usize, part: &str) -> Adjustment {
        let traits = &self.traits;
        let [queries, keys] = [self.heads, self.kv_heads].map(|heads| heads * self.head_size);
        let (outputs, len, norm) = match part {
            names::ATTN_Q => (
                queries,
                self.head_size,
                traits.head_norms.then_some(names::ATTN_Q_NORM),
            ),
            names::ATTN_K => (
                keys,
                self.head_size,
                traits.head_norms.then_some(names::ATTN_K_NORM),
            ),
            names::ATTN_V => (keys, keys, None),
            names::ATTN_OUTPUT => (
                self.width,
                self.width,
                traits.post_norms.then_some(names::POST_ATTN_NORM),
            ),
            names::FFN_DOWN => (
                self.width,
                self.width,
                traits.post_norms.then_some(names::POST_FFN_NORM),
            ),
            _ => (self.ffn_width, self.ffn_width, None),
        };
        let bias = traits
            .biases
            .contains(part)
            .then(|| names::bias_of(&names::in_layer(layer, part)));
        Adjustment {
            bias,
            norm: norm.map(|norm| names::in_layer(layer, norm)),
            len,
            outputs,
        }
    }

    pub(crate) fn check_traits(&self) -> Result<(), String> {
        let traits = &self.traits;
        let adjusts_experts =
            traits.post_norms || traits.biases.iter().any(|part| part.starts_with("ffn"));
        let faults = [
            (
                traits
                    .window
                    .as_ref()
                    .is_some_and(|window| window.size == 0),
                "the sliding window is empty",
            ),
            (
                self.experts.is_some() && (adjusts_experts || traits.encoder),
                "experts have biases or norms",
            ),
            (
                traits.encoder && (traits.pooling.is_none() || traits.window.is_some()),
                "an encoder has a window, or no pooling",
            ),
            (
                traits.encoder && self.context > 1 << 14,
                "an encoder's context is above 16384",
            ),
            (
                !traits.encoder
                    && traits
                        .pooling
                        .is_some_and(|pooling| pooling != Pooling::Last),
                "a decoder pools other tokens than its last",
            ),
            (
                traits.pooling.is_some() && self.tied_output,
                "an embedding model has an output head",
            ),
        ];
        faults
            .into_iter()
            .find(|(applies, _)| *applies)
            .map_or(Ok(()), |(_, why)| Err(why.into()))
    }
}
