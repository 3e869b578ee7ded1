//! The shape of a model's graph.

use serde::{Deserialize, Serialize};

use crate::{Adjustment, Group, Layout, TensorPlan, Traits, WeightType, names};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
// A field from a later release would change the arithmetic, so it must not be skipped.
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    pub name: String,
    /// The family, in GGUF's spelling. The fields below, not this name, decide the graph.
    pub architecture: String,
    pub layers: usize,
    pub width: usize,
    /// The feed-forward width; with experts, that of one expert.
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocab_size: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub scales: Scales,
    /// The output head is the embedding, stored once.
    pub tied_output: bool,
    pub experts: Option<Experts>,
    #[serde(default, skip_serializing_if = "Traits::is_llama")]
    pub traits: Traits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rope {
    pub theta: f32,
    /// How many of a head's values are rotated.
    pub dims: usize,
    pub pairing: RopePairing,
    /// Long-context scaling: each pair's frequency is divided by its entry. Empty for none.
    pub divisors: Vec<f32>,
    /// The factor of its cosines and sines, if that is not 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub magnitude: Option<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long: Option<LongRope>,
}

/// The divisors that take the others' place when the model is run with a context above `original_context`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LongRope {
    pub original_context: usize,
    pub divisors: Vec<f32>,
}

impl Rope {
    pub fn plain(theta: f32, dims: usize, pairing: RopePairing) -> Self {
        Self {
            theta,
            dims,
            pairing,
            divisors: Vec::new(),
            magnitude: None,
            long: None,
        }
    }

    /// The choice holds for all positions, or cached keys would stop being valid as a sequence grew.
    pub fn long_for(&self, context: usize) -> Option<&LongRope> {
        self.long
            .as_ref()
            .filter(|long| context > long.original_context)
    }
}

/// Weights keep the row order of their source, so the file says which values rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RopePairing {
    /// `2i` with `2i + 1`, as in GGUF's llama.
    Adjacent,
    /// `i` with `i + dims / 2`, as in transformers.
    Halves,
}

/// Constant factors along the graph.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scales {
    pub embedding: f32,
    pub attention: f32,
    /// Applied to each block's output before it joins the residual stream.
    pub residual: f32,
    pub logits: f32,
}

impl Scales {
    pub fn llama(head_size: usize) -> Self {
        Self {
            embedding: 1.0,
            attention: 1.0 / (head_size as f32).sqrt(),
            residual: 1.0,
            logits: 1.0,
        }
    }
}

/// Each token takes the `used` best of `count` experts, weighted by a softmax over those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
}

impl ModelSpec {
    /// Call this before [`Self::tensors`] on numbers from outside: it bounds every product of them.
    pub fn check(&self) -> Result<(), String> {
        let experts = self.experts.unwrap_or(Experts { count: 1, used: 1 });
        let sizes = [
            ("the number of layers", self.layers, 1 << 10),
            ("the width", self.width, 1 << 16),
            ("the feed-forward width", self.ffn_width, 1 << 18),
            ("the number of heads", self.heads, 1 << 10),
            ("the number of KV heads", self.kv_heads, self.heads),
            ("the head size", self.head_size, 1 << 9),
            ("the vocabulary size", self.vocab_size, 1 << 22),
            ("the context length", self.context, 1 << 26),
            (
                "the number of rotary dimensions",
                self.rope.dims,
                self.head_size,
            ),
            ("the number of experts", experts.count, 1 << 10),
            (
                "the number of experts in all layers",
                self.layers.saturating_mul(experts.count),
                1 << 15,
            ),
            ("the number of experts used", experts.used, experts.count),
        ];
        if let Some((what, value, most)) = sizes
            .iter()
            .find(|(_, value, most)| !(1..=*most).contains(value))
        {
            return Err(format!("{what} is {value}, outside 1 to {most}"));
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err(format!(
                "{} KV heads do not divide {} heads",
                self.kv_heads, self.heads
            ));
        }
        let divisors = || {
            [&self.rope.divisors]
                .into_iter()
                .chain(self.rope.long.iter().map(|long| &long.divisors))
        };
        if !self.rope.dims.is_multiple_of(2)
            || divisors().any(|each| ![0, self.rope.dims / 2].contains(&each.len()))
        {
            return Err(format!(
                "{} rotary dimensions do not match their frequencies",
                self.rope.dims
            ));
        }
        let Scales {
            embedding,
            attention,
            residual,
            logits,
        } = self.scales;
        let factors = [
            self.norm_epsilon,
            self.rope.theta,
            embedding,
            attention,
            residual,
            logits,
        ];
        let others = divisors()
            .flatten()
            .copied()
            .chain(self.rope.magnitude)
            .chain(self.local_theta());
        if !factors
            .into_iter()
            .chain(others)
            .all(|factor| factor.is_finite() && factor > 0.0)
        {
            return Err(
                "the norm epsilon, a rotary setting or a scale is not a positive number".into(),
            );
        }
        self.check_traits()
    }

    /// Every tensor of the model, in the order in which a token meets them, typed as F32.
    pub fn tensors(&self) -> impl Iterator<Item = TensorPlan> + '_ {
        let mut first = vec![matrix(
            names::EMBEDDING.into(),
            self.vocab_size,
            self.width,
            Group::Embedding,
        )];
        if self.traits.encoder {
            first.push(matrix(
                names::POSITIONS.into(),
                self.context,
                self.width,
                Group::Embedding,
            ));
            first.push(vector(
                names::TOKEN_TYPE.into(),
                self.width,
                Group::Embedding,
            ));
        }
        let has_output = !self.tied_output && self.traits.pooling.is_none();
        let output = has_output.then(|| {
            matrix(
                names::OUTPUT.into(),
                self.vocab_size,
                self.width,
                Group::Head,
            )
        });
        let layers = (0..self.layers).flat_map(|layer| self.layer_tensors(layer));
        first
            .into_iter()
            .chain(layers)
            .chain(self.norm(names::OUTPUT_NORM.into(), Group::Head))
            .chain(output)
    }

    fn norm(&self, name: String, group: Group) -> Vec<TensorPlan> {
        let bias = self.norm_bias(&name);
        [name]
            .into_iter()
            .chain(bias)
            .map(|name| vector(name, self.width, group))
            .collect()
    }

    fn layer_tensors(&self, layer: usize) -> Vec<TensorPlan> {
        let group = Group::Layer(layer as u32);
        let name = |part: &str| names::in_layer(layer, part);
        let cols = |part: &str| match part {
            names::ATTN_OUTPUT => self.heads * self.head_size,
            names::FFN_DOWN => self.ffn_width,
            _ => self.width,
        };
        let adjusted = |part: &&str| {
            let Adjustment {
                bias,
                norm,
                len,
                outputs,
            } = self.adjustment(layer, part);
            let vectors = [
                bias.map(|bias| vector(bias, outputs, group)),
                norm.map(|norm| vector(norm, len, group)),
            ];
            [matrix(name(part), outputs, cols(part), group)]
                .into_iter()
                .chain(vectors.into_iter().flatten())
        };
        let feed_forward = || self.ffn_inputs().iter().chain(&[names::FFN_DOWN]);
        let mut tensors = self.norm(name(names::ATTN_NORM), group);
        tensors.extend(
            [
                names::ATTN_Q,
                names::ATTN_K,
                names::ATTN_V,
                names::ATTN_OUTPUT,
            ]
            .iter()
            .flat_map(adjusted),
        );
        tensors.extend(self.norm(name(names::FFN_NORM), group));
        let Some(Experts { count, .. }) = self.experts else {
            tensors.extend(feed_forward().flat_map(adjusted));
            return tensors;
        };
        tensors.push(matrix(name(names::FFN_ROUTER), count, self.width, group));
        for expert in 0..count {
            let group = Group::Expert {
                layer: layer as u32,
                expert: expert as u32,
            };
            let plan = |part: &&str| {
                matrix(
                    names::in_expert(layer, expert, part),
                    self.adjustment(layer, part).outputs,
                    cols(part),
                    group,
                )
            };
            tensors.extend(feed_forward().map(plan));
        }
        tensors
    }
}

fn matrix(name: String, rows: usize, cols: usize, group: Group) -> TensorPlan {
    TensorPlan {
        name,
        ty: WeightType::F32,
        layout: Layout::Panel16,
        rows,
        cols,
        group,
    }
}

fn vector(name: String, len: usize, group: Group) -> TensorPlan {
    TensorPlan {
        layout: Layout::Vector,
        ..matrix(name, 1, len, group)
    }
}
