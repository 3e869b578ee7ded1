//! Qwen3.5, Qwen3.6 and Qwen3-Next: the gated delta rule in three layers of four, and gated
//! attention in the fourth. Their mixtures have a shared expert.

use jitllm_model::names::*;
use jitllm_model::{HeadOrder, Mixer, ModelSpec, QkNorm, RopePairing, ScanSpec, SharedExpert};

use super::definition::Family;
use super::layouts::{convolution, gated_queries, rates_from_logarithms, scan_of};
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS, FEED_FORWARD, POST_ATTENTION_IS_FFN_NORM};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule::{self, *};
use crate::rename::{Named, Place};
use crate::tensors::{SourceTensor, SourceTensors, Transform};

const FULL_ATTENTION_PERIOD: usize = 4;

pub(super) const QWEN3_5: Family = Family {
    architecture: "qwen35",
    model_type: "qwen3_5_text",
    multimodal_type: Some("qwen3_5"),
    describe,
    defaults: r#"{
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32
    }"#,
    read_config,
    checkpoint_tensors: &[CHECKPOINT, DECODER, FEED_FORWARD, EXPERTS],
    prepare_tensors,
    gguf_pairing: RopePairing::Halves,
    read_gguf: |keys, spec| match keys.get("ssm.v_head_reordered")? {
        None | Some(true) => read_gguf(keys, spec, HeadOrder::Tiled),
        Some(false) => read_gguf(keys, spec, HeadOrder::Grouped),
    },
    gguf_tensors: GGUF,
    ..LLAMA
};

pub(super) const QWEN3_5_MOE: Family = Family {
    architecture: "qwen35moe",
    model_type: "qwen3_5_moe_text",
    multimodal_type: Some("qwen3_5_moe"),
    aliases: &[
        ("intermediate_size", "moe_intermediate_size"),
        ("num_local_experts", "num_experts"),
    ],
    read_config: read_config_with_experts,
    ..QWEN3_5
};

pub(super) const QWEN3_NEXT: Family = Family {
    architecture: "qwen3next",
    model_type: "qwen3_next",
    multimodal_type: None,
    read_gguf: |keys, spec| read_gguf(keys, spec, HeadOrder::Grouped),
    ..QWEN3_5_MOE
};

const CHECKPOINT: &[Rule] = &[
    Rearranged("layers.#.self_attn.q_proj", gated_queries),
    Layer("layers.#.linear_attn.in_proj_qkv", SSM_IN),
    Layer("layers.#.linear_attn.in_proj_z", SSM_GATE),
    Layer("layers.#.linear_attn.in_proj_a", SSM_STEP),
    Layer("layers.#.linear_attn.in_proj_b", SSM_STRENGTH),
    Rearranged("layers.#.linear_attn.in_proj_qkvz", inputs_by_key_head),
    Rearranged(
        "layers.#.linear_attn.in_proj_ba",
        strengths_and_steps_by_key_head,
    ),
    Rearranged("layers.#.linear_attn.conv1d", convolution),
    Rearranged("layers.#.linear_attn.A_log", rates_from_logarithms),
    Bias("layers.#.linear_attn.dt_bias", SSM_STEP),
    Layer("layers.#.linear_attn.norm", SSM_NORM),
    Layer("layers.#.linear_attn.out_proj", SSM_OUT),
    Layer("layers.#.mlp.shared_expert.gate_proj", SHARED_GATE),
    Layer("layers.#.mlp.shared_expert.up_proj", SHARED_UP),
    Layer("layers.#.mlp.shared_expert.down_proj", SHARED_DOWN),
    Layer("layers.#.mlp.shared_expert_gate", SHARED_ROUTER),
];

const GGUF: &[Rule] = &[
    POST_ATTENTION_IS_FFN_NORM,
    Rearranged("blk.#.attn_q", gated_queries),
    Rearranged("blk.#.attn_qkv", queries_keys_and_values),
    Layer("blk.#.attn_gate", SSM_GATE),
    Fused("blk.#.attn_qkv_gate", &[SSM_IN, SSM_GATE]),
    Fused("blk.#.ssm_beta_alpha", &[SSM_STRENGTH, SSM_STEP]),
    Rearranged("blk.#.ssm_in", inputs_by_key_head),
    Rearranged("blk.#.ssm_ba", strengths_and_steps_by_key_head),
];

fn describe(spec: &mut ModelSpec) {
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::PerHead);
        attention.is_gated = true;
    }
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let scan = ScanSpec {
        heads: config.require("linear_num_value_heads")?,
        key_heads: config.require("linear_num_key_heads")?,
        key_size: config.require("linear_key_head_dim")?,
        value_size: config.require("linear_value_head_dim")?,
        head_order: HeadOrder::Grouped,
        taps: config.require("linear_conv_kernel_dim")?,
        has_conv_bias: false,
    };
    let period = config
        .get("full_attention_interval")?
        .unwrap_or(FULL_ATTENTION_PERIOD);
    let otherwise = |layer: usize| !(layer + 1).is_multiple_of(period);
    config::read_recurrent_layers(config, spec, Mixer::GatedDelta(scan), otherwise)
}

fn read_config_with_experts(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    config::read_experts(config, spec)?;
    let width = config.require("shared_expert_intermediate_size")?;
    for moe in spec.mixtures_mut() {
        moe.shared = Some(SharedExpert {
            width,
            is_weighed: true,
        });
    }
    read_config(config, spec)
}

/// A checkpoint stores the weights of all norms but the delta rule's less one.
fn prepare_tensors(_: &Json, _: &ModelSpec, tensors: &mut SourceTensors) -> Result<(), Error> {
    for (name, tensor) in tensors {
        if name.ends_with("norm.weight") && !name.contains(SSM_NORM) {
            tensor.transform = Transform::PlusOne;
        }
    }
    Ok(())
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec, head_order: HeadOrder) -> Result<(), Error> {
    let scan = ScanSpec {
        head_order,
        ..keys.scan()?
    };
    let period = keys
        .get("full_attention_interval")?
        .unwrap_or(FULL_ATTENTION_PERIOD);
    let listed = keys.pattern("attention.recurrent_layers", spec.layers.len(), period)?;
    for (layer, is_recurrent) in spec.layers.iter_mut().zip(listed) {
        if is_recurrent {
            layer.mixer = Mixer::GatedDelta(scan);
        }
    }
    Ok(())
}

fn queries_keys_and_values(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let Some(attention) = place.layer().attention() else {
        return Ok(vec![(place.name(SSM_IN), tensor)]);
    };
    let queries = 2 * attention.query_width();
    let keys = attention.key_width();
    tensor.check_rows(queries + 2 * keys)?;
    let mut parts = gated_queries(place, tensor.rows(0, queries)?)?;
    parts.push((place.name(ATTN_K), tensor.rows(queries, keys)?));
    parts.push((place.name(ATTN_V), tensor.rows(queries + keys, keys)?));
    Ok(parts)
}

/// Qwen3-Next has, for each key head: its query, its key, its heads' values, and their gates.
fn inputs_by_key_head(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let scan = scan_of(place, &tensor)?;
    let size = scan.key_size;
    let gates = 2 * size + scan.value_width() / scan.key_heads;
    let end = gates + scan.value_width() / scan.key_heads;
    let channels = [0..size, size..2 * size, 2 * size..gates];
    Ok(vec![
        (
            place.name(SSM_IN),
            tensor.picked(scan.key_heads, end, &channels)?,
        ),
        (
            place.name(SSM_GATE),
            tensor.picked(scan.key_heads, end, std::slice::from_ref(&(gates..end)))?,
        ),
    ])
}

fn strengths_and_steps_by_key_head(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let scan = scan_of(place, &tensor)?;
    let heads = scan.heads / scan.key_heads;
    let half = |rows| tensor.picked(scan.key_heads, 2 * heads, &[rows]);
    Ok(vec![
        (place.name(SSM_STRENGTH), half(0..heads)?),
        (place.name(SSM_STEP), half(heads..2 * heads)?),
    ])
}
