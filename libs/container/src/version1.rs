//! The model description of format version 1, which was one Llama layer with switches.
//!
//! It is translated to a [`ModelSpec`] when a file is opened, and nothing else computes with it.

use std::collections::BTreeSet;

use jitllm_model::*;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    name: String,
    architecture: String,
    layers: usize,
    width: usize,
    ffn_width: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    vocab_size: usize,
    context: usize,
    norm_epsilon: f32,
    rope: Rope,
    scales: Scales,
    tied_output: bool,
    experts: Option<Experts>,
    #[serde(default)]
    traits: Traits,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scales {
    embedding: f32,
    attention: f32,
    residual: f32,
    logits: f32,
}

/// How a model differs from Llama. `jitllm info -json` still shows this summary.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traits {
    /// The matrices of a layer that have a bias, such as `attn_q`.
    biases: BTreeSet<String>,
    head_norms: bool,
    post_norms: bool,
    activation: Activation,
    window: Option<Window>,
    /// The layers without RoPE.
    unrotated: BTreeSet<usize>,
    softmax_over_all_experts: bool,
    /// BERT's layers.
    encoder: bool,
    pooling: Option<Pooling>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Window {
    size: usize,
    layers: BTreeSet<usize>,
    /// With this, those layers have a RoPE of their own, which is not scaled.
    theta: Option<f32>,
}

impl Model {
    /// The result is yet to be checked.
    pub fn translate(self) -> Result<ModelSpec, InvalidSpec> {
        ModelSpec::check_layer_count(self.layers)?;
        let traits = &self.traits;
        let local_theta = traits.window.as_ref().and_then(|window| window.theta);
        let local_rope =
            local_theta.map(|theta| Rope::plain(theta, self.rope.dims, self.rope.pairing));
        let shape = LlamaShape {
            layers: self.layers,
            width: self.width,
            ffn_width: self.ffn_width,
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            vocab_size: self.vocab_size,
            context: self.context,
            norm_epsilon: self.norm_epsilon,
            rope: self.rope,
        };
        let mut spec = ModelSpec::llama(self.name, shape);
        spec.architecture = self.architecture;
        spec.ropes.extend(local_rope);
        spec.embedding.scale = self.scales.embedding;
        spec.residual_scale = self.scales.residual;
        spec.head.output = match traits.pooling {
            Some(pooling) => HeadOutput::Embedding(pooling),
            None => HeadOutput::Logits {
                tied: self.tied_output,
                scale: self.scales.logits,
            },
        };
        for (index, attention) in spec.attentions_mut().enumerate() {
            attention.scale = self.scales.attention;
            attention.qk_norm = traits.head_norms.then_some(QkNorm::PerHead);
            if let Some(window) = &traits.window
                && window.layers.contains(&index)
            {
                attention.mask = Mask::Window(window.size);
                attention.rope = Some(usize::from(window.theta.is_some()));
            }
            if traits.unrotated.contains(&index) {
                attention.rope = None;
            }
        }
        for layer in &mut spec.layers {
            layer.ffn.mlp_mut().activation = traits.activation;
            if traits.post_norms {
                layer.norms.placement = NormPlacement::InputAndOutput;
            }
            for (part, has_bias) in layer.biases_mut() {
                *has_bias = traits.biases.contains(part);
            }
        }
        if let Some(experts) = self.experts {
            let routing = match traits.softmax_over_all_experts {
                true => Routing::SoftmaxOverAll,
                false => Routing::SoftmaxOverUsed,
            };
            spec.use_experts(experts, routing);
        }
        if traits.encoder {
            spec.use_bert_layers();
        }
        Ok(spec)
    }
}

impl Traits {
    /// Summarises a checked spec. What version 1 could not vary is taken from the first layer.
    pub fn of(spec: &ModelSpec) -> Self {
        let mut first = spec.layers[0];
        let biases = first
            .biases_mut()
            .into_iter()
            .filter(|(_, has_bias)| **has_bias);
        let biases = biases.map(|(part, _)| part.to_owned()).collect();
        let layers_with = |property: fn(&AttentionSpec) -> bool| {
            let layers = spec.layers.iter().enumerate();
            layers
                .filter(|(_, layer)| layer.attention().is_some_and(property))
                .map(|(index, _)| index)
                .collect()
        };
        let window = spec
            .attentions()
            .find_map(AttentionSpec::window)
            .map(|size| Window {
                size,
                layers: layers_with(|attention| attention.window().is_some()),
                theta: spec.ropes.get(1).map(|rope| rope.theta),
            });
        let softmax_over_all_experts = spec.layers.iter().any(|layer| {
            matches!(layer.ffn, FeedForward::Moe(moe) if moe.routing == Routing::SoftmaxOverAll)
        });
        Self {
            biases,
            head_norms: spec
                .attentions()
                .any(|attention| attention.qk_norm.is_some()),
            post_norms: first.norms.placement.normalises_output(),
            activation: first.ffn.mlp().activation,
            window,
            unrotated: layers_with(|attention| {
                attention.rope.is_none() && attention.mask != Mask::Bidirectional
            }),
            softmax_over_all_experts,
            encoder: !spec.is_causal(),
            pooling: spec.pooling(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn translate(layers: u64, experts: &Value, traits: &Value) -> Result<ModelSpec, InvalidSpec> {
        let model = json!({
            "name": "m", "architecture": "llama", "layers": layers, "width": 64, "ffn_width": 96,
            "heads": 4, "kv_heads": 2, "head_size": 16, "vocab_size": 100, "context": 512,
            "norm_epsilon": 1e-5, "tied_output": false, "experts": experts, "traits": traits,
            "rope": {"theta": 1e4, "dims": 16, "pairing": "halves", "divisors": []},
            "scales": {"embedding": 2.0, "attention": 0.3, "residual": 0.5, "logits": 4.0},
        });
        let spec = serde_json::from_value::<Model>(model)
            .unwrap()
            .translate()?;
        spec.check().map(|()| spec)
    }

    #[test]
    fn every_trait_survives_translation() {
        let dense = Value::Null;
        let experts = json!({"count": 4, "used": 2});
        let window = json!({"size": 37, "layers": [0, 2], "theta": 500.0});
        let cases = [
            (&dense, json!({})),
            (
                &dense,
                json!({"biases": ["attn_k", "ffn_down"], "unrotated": [1]}),
            ),
            (
                &dense,
                json!({"window": window, "post_norms": true, "activation": "gelu_tanh"}),
            ),
            (&dense, json!({"head_norms": true, "pooling": "last"})),
            (
                &dense,
                json!({"encoder": true, "pooling": "mean", "biases": ["ffn_up"]}),
            ),
            (&experts, json!({"softmax_over_all_experts": true})),
        ];
        for (experts, traits) in cases {
            let spec = translate(3, experts, &traits).unwrap();
            assert_eq!(Traits::of(&spec), serde_json::from_value(traits).unwrap());
        }
    }

    #[test]
    fn an_absurd_layer_count_is_refused_before_it_is_allocated() {
        let refusal = translate(1 << 50, &Value::Null, &json!({}));
        assert!(matches!(refusal, Err(InvalidSpec::Size { .. })));
    }
}
