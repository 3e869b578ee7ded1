//! Gemma 4. Its full layers have larger heads than its sliding ones. The edge models add an
//! embedding for each layer and share keys and values, and one model has experts.

use std::collections::BTreeMap;

use jitllm_model::names::{self, *};
use jitllm_model::{Experts, FeedForward, MlpSpec, ModelSpec, MoeSpec, Routing, SharedExpert};
use serde::Deserialize;

use super::definition::Family;
use super::gemma3::{self, FULL_ATTENTION_PERIOD, GEMMA3};
use super::rules::{DECODER, FEED_FORWARD, GATE_UP};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule::{self, *};
use crate::rename::{Named, Place};
use crate::sliding_window::SlidingWindow;
use crate::tensors::{OUTPUT_SCALE, SourceTensor, SourceTensors, Transform};

pub(super) const GEMMA4: Family = Family {
    architecture: "gemma4",
    model_type: "gemma4_text",
    multimodal_type: Some("gemma4"),
    describe,
    defaults: r#"{
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        }
    }"#,
    read_config: |config, spec| {
        let size = config.get("hidden_size_per_layer_input")?;
        spec.embedding.layer_input_size = size.filter(|size| *size > 0);
        read_config(config, spec)
    },
    own_keys: &["final_logit_softcapping", "use_bidirectional_attention"],
    sliding_layers: Some(slides),
    checkpoint_tensors: &[CHECKPOINT, gemma3::NORMS, DECODER, FEED_FORWARD],
    prepare_tensors: |config, spec, tensors| {
        share_keys(spec, tensors, config.get("attention_k_eq_v")? == Some(true));
        Ok(())
    },
    read_gguf,
    gguf_tensors: GGUF,
    prepare_gguf_tensors: |spec, tensors| share_keys(spec, tensors, true),
    ..GEMMA3
};

/// The dense model that takes in images and sound without an encoder.
pub(super) const GEMMA4_UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    multimodal_type: Some("gemma4_unified"),
    read_config,
    ..GEMMA4
};

const CHECKPOINT: &[Rule] = &[
    Model("embed_tokens_per_layer", LAYER_INPUT_TABLE),
    Model("per_layer_model_projection", LAYER_INPUT_PROJECTION),
    Model("per_layer_projection_norm", LAYER_INPUT_NORM),
    Layer("layers.#.per_layer_input_gate", LAYER_INPUT_GATE),
    Layer("layers.#.per_layer_projection", LAYER_INPUT_DOWN),
    Layer("layers.#.post_per_layer_input_norm", POST_LAYER_INPUT_NORM),
    Layer("layers.#.layer_scalar", OUTPUT_SCALE),
    Layer("layers.#.router.proj", FFN_ROUTER),
    Rearranged("layers.#.router.scale", router_norm),
    Layer("layers.#.router.per_expert_scale", EXPERT_SCALES),
    Layer("layers.#.pre_feedforward_layernorm_2", EXPERTS_NORM),
    Layer("layers.#.post_feedforward_layernorm_1", POST_SHARED_NORM),
    Layer("layers.#.post_feedforward_layernorm_2", POST_EXPERTS_NORM),
    Stacked("layers.#.experts.gate_up_proj", GATE_UP),
    Stacked("layers.#.experts.down_proj", &[FFN_DOWN]),
    Expert("layers.#.experts.#.gate_proj", FFN_GATE),
    Expert("layers.#.experts.#.up_proj", FFN_UP),
    Expert("layers.#.experts.#.down_proj", FFN_DOWN),
];

const GGUF: &[Rule] = &[
    Rearranged("blk.#.ffn_gate_inp.scale", router_norm),
    Layer("blk.#.ffn_down_exps.scale", EXPERT_SCALES),
    Layer("blk.#.ffn_gate_inp.per_expert_scale", EXPERT_SCALES),
];

fn describe(spec: &mut ModelSpec) {
    gemma3::describe(spec);
    for attention in spec.attentions_mut() {
        attention.scale = 1.0;
        attention.normalises_values = true;
    }
}

fn slides(_: &Json, spec: &ModelSpec, layer: usize) -> Result<bool, Error> {
    Ok(!(layer + 1).is_multiple_of(FULL_ATTENTION_PERIOD) && layer + 1 < spec.layers.len())
}

/// What a layer has in place of the model's sizes.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerSizes {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    // With "vision", only the tokens of an image see later ones.
    if config
        .get::<String>("use_bidirectional_attention")?
        .is_some_and(|kind| kind != "vision")
    {
        return Err(Error::unsupported(
            &config.path,
            "the setting use_bidirectional_attention",
        ));
    }
    spec.head.logit_cap = config.get("final_logit_softcapping")?;
    let window = config::read_window(config, spec, slides)?;
    let window = window.ok_or_else(|| Error::damaged(&config.path, "sliding_window is missing"))?;
    window.apply(spec);
    window.use_own_rope(spec, config::rope::sliding_theta(config)?);

    let keys_are_values = config.get("attention_k_eq_v")? == Some(true);
    let full = LayerSizes {
        head_dim: config.get("global_head_dim")?.or(Some(512)),
        num_key_value_heads: config
            .get("num_global_key_value_heads")?
            .filter(|_| keys_are_values),
    };
    let listed: Option<BTreeMap<String, LayerSizes>> = config.get("per_layer_config")?;
    for (index, attention) in spec.attentions_mut().enumerate() {
        let sizes = match &listed {
            Some(listed) => listed
                .iter()
                .find(|(key, _)| key.parse() == Ok(index))
                .map(|(_, own)| *own),
            None => Some(full).filter(|_| attention.window().is_none()),
        };
        let sizes = sizes.unwrap_or_default();
        attention.head_size = sizes.head_dim.unwrap_or(attention.head_size);
        attention.kv_heads = sizes.num_key_value_heads.unwrap_or(attention.kv_heads);
    }

    let shared = config.get("num_kv_shared_layers")?.unwrap_or(0);
    share_last_layers(spec, &window, shared);
    if config.get("use_double_wide_mlp")? == Some(true) {
        for layer in spec.layers.iter_mut().rev().take(shared) {
            layer.ffn.mlp_mut().width *= 2;
        }
    }
    if config.get("enable_moe_block")? == Some(true) {
        let experts = Experts {
            count: config.require("num_experts")?,
            used: config.require("top_k_experts")?,
        };
        let width = match config.get("expert_intermediate_size")? {
            Some(width) => width,
            None => config.require("moe_intermediate_size")?,
        };
        for layer in &mut spec.layers {
            let dense = *layer.ffn.mlp();
            let moe = MoeSpec::new(
                experts,
                Routing::SoftmaxOverUsed,
                MlpSpec { width, ..dense },
            );
            layer.ffn = FeedForward::Moe(beside_dense(moe, dense.width));
        }
    }
    Ok(())
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    spec.head.logit_cap = keys.factor("final_logit_softcapping")?;
    let size = keys.get("embedding_length_per_layer_input")?;
    spec.embedding.layer_input_size = size.filter(|size| *size > 0);
    let window = SlidingWindow {
        size: keys.require("attention.sliding_window")?,
        slides: keys.pattern(
            "attention.sliding_window_pattern",
            spec.layers.len(),
            FULL_ATTENTION_PERIOD,
        )?,
    };
    window.apply(spec);
    window.use_own_rope(spec, keys.require("rope.freq_base_swa")?);
    let head_size = keys.require("attention.key_length_swa")?;
    spec.ropes[1].dims = keys.get("rope.dimension_count_swa")?.unwrap_or(head_size);
    for attention in spec.attentions_mut().filter(|own| own.window().is_some()) {
        attention.head_size = head_size;
    }
    share_last_layers(
        spec,
        &window,
        keys.get("attention.shared_kv_layers")?.unwrap_or(0),
    );
    let widths = keys.per_layer("feed_forward_length", spec.layers.len())?;
    for (moe, width) in spec.mixtures_mut().zip(widths.unwrap_or_default()) {
        *moe = beside_dense(*moe, width);
    }
    Ok(())
}

/// The dense network of a layer with experts works as their shared expert.
fn beside_dense(moe: MoeSpec, width: usize) -> MoeSpec {
    MoeSpec {
        shared: Some(SharedExpert {
            width,
            is_weighed: false,
        }),
        has_branch_norms: true,
        ..moe
    }
}

/// The last `count` layers read the keys and values of the last layer of their kind before them.
fn share_last_layers(spec: &mut ModelSpec, window: &SlidingWindow, count: usize) {
    let (own, sharing) = window
        .slides
        .split_at(spec.layers.len().saturating_sub(count));
    for (attention, slides) in spec.attentions_mut().skip(own.len()).zip(sharing) {
        // Without such a layer, the spec fails its check.
        attention.kv_from = Some(
            own.iter()
                .rposition(|own| own == slides)
                .unwrap_or(usize::MAX),
        );
    }
}

/// Drops what layers that share keys and values still have of their own. Where `keys_are_values`,
/// a full layer's values come from its matrix for keys.
fn share_keys(spec: &ModelSpec, tensors: &mut SourceTensors, keys_are_values: bool) {
    for (layer, attention) in spec.attentions().enumerate() {
        let name = |part| names::in_layer(layer, part);
        if attention.kv_from.is_some() {
            for part in [ATTN_K, ATTN_V, ATTN_K_NORM] {
                tensors.remove(&name(part));
            }
        } else if keys_are_values
            && attention.window().is_none()
            && let Some(keys) = tensors.get(&name(ATTN_K)).cloned()
        {
            tensors.entry(name(ATTN_V)).or_insert(keys);
        }
    }
}

/// The router's input is also divided by the root of the model's width.
fn router_norm(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let transform = Transform::Times((place.spec.width as f32).sqrt().recip());
    Ok(vec![(
        place.name(ROUTER_NORM),
        SourceTensor {
            transform,
            ..tensor
        },
    )])
}
