//! The tensor names that many families share.

use std::ops::Range;

use jitllm_model::names::*;

use crate::rename::Rule::{self, *};

/// Wrappers that a checkpoint may have around its model.
const WRAPPERS: [&str; 7] = [
    "language_model.",
    "text_model.",
    "model.",
    "bert.",
    "nomic_bert.",
    "roberta.",
    "distilbert.",
];
const TOWER_WRAPPERS: [&str; 3] = ["vision_tower.", "vision_model.", "visual."];
/// What lies between a vision tower and its language model.
const CONNECTORS: [&str; 3] = ["connector.", "embed_vision.", "multi_modal_projector."];
/// Parts for other tasks or media, and buffers that transformers computes afresh.
const UNUSED: [&str; 8] = [
    "vision_embedder.",
    "audio_tower.",
    "embed_audio.",
    "cls.",
    "vocab_",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    "rotary_emb.",
];

fn unwrapped<'a>(mut name: &'a str, wrappers: &[&str]) -> &'a str {
    while let Some(rest) = wrappers.iter().find_map(|own| name.strip_prefix(own)) {
        name = rest;
    }
    name
}

fn is_unused(name: &str) -> bool {
    UNUSED.iter().any(|start| name.starts_with(start)) || name.ends_with(".inv_freq")
}

fn is_for_images(name: &str) -> bool {
    let mut starts = TOWER_WRAPPERS.iter().chain(&CONNECTORS);
    starts.any(|start| name.starts_with(start))
}

/// A checkpoint's name for a tensor without its wrappers. `None` if it is of no use for text.
pub(crate) fn plain_name(name: &str) -> Option<&str> {
    Some(unwrapped(name, &WRAPPERS)).filter(|name| !is_unused(name) && !is_for_images(name))
}

/// The same for a tensor that takes in images, and `None` for any other.
pub(crate) fn tower_name(name: &str) -> Option<&str> {
    let name = Some(unwrapped(name, &WRAPPERS)).filter(|name| is_for_images(name))?;
    Some(unwrapped(name, &TOWER_WRAPPERS)).filter(|name| !is_unused(name))
}

/// Whether a tensor belongs to one of these layers. Its name starts with `prefix`, and then has the layer's number.
pub(crate) fn is_in_layers(name: &str, prefix: &str, layers: &Range<usize>) -> bool {
    let number = name
        .strip_prefix(prefix)
        .and_then(|rest| rest.split('.').next());
    number
        .and_then(|number| number.parse().ok())
        .is_some_and(|layer| layers.contains(&layer))
}

pub(super) const QKV: &[&str] = &[ATTN_Q, ATTN_K, ATTN_V];
pub(super) const GATE_UP: &[&str] = &[FFN_GATE, FFN_UP];

pub(super) const DECODER: &[Rule] = &[
    Model("embed_tokens", EMBEDDING),
    Model("norm", OUTPUT_NORM),
    Model("lm_head", OUTPUT),
    Layer("layers.#.input_layernorm", ATTN_NORM),
    Layer("layers.#.self_attn.q_proj", ATTN_Q),
    Layer("layers.#.self_attn.k_proj", ATTN_K),
    Layer("layers.#.self_attn.v_proj", ATTN_V),
    Layer("layers.#.self_attn.q_norm", ATTN_Q_NORM),
    Layer("layers.#.self_attn.k_norm", ATTN_K_NORM),
    Layer("layers.#.self_attn.o_proj", ATTN_OUTPUT),
    Layer("layers.#.post_attention_layernorm", FFN_NORM),
    Fused("layers.#.self_attn.qkv_proj", QKV),
];

pub(super) const FEED_FORWARD: &[Rule] = &[
    Layer("layers.#.mlp.gate_proj", FFN_GATE),
    Layer("layers.#.mlp.up_proj", FFN_UP),
    Layer("layers.#.mlp.down_proj", FFN_DOWN),
    Fused("layers.#.mlp.gate_up_proj", GATE_UP),
];

/// As Mixtral, Qwen and Granite were published, and as transformers 5 holds them.
pub(super) const EXPERTS: &[Rule] = &[
    Layer("layers.#.block_sparse_moe.gate", FFN_ROUTER),
    Layer("layers.#.mlp.gate", FFN_ROUTER),
    Layer("layers.#.block_sparse_moe.router.layer", FFN_ROUTER),
    Layer("layers.#.block_sparse_moe.router", FFN_ROUTER),
    Expert("layers.#.block_sparse_moe.experts.#.w1", FFN_GATE),
    Expert("layers.#.block_sparse_moe.experts.#.w3", FFN_UP),
    Expert("layers.#.block_sparse_moe.experts.#.w2", FFN_DOWN),
    Expert("layers.#.mlp.experts.#.gate_proj", FFN_GATE),
    Expert("layers.#.mlp.experts.#.up_proj", FFN_UP),
    Expert("layers.#.mlp.experts.#.down_proj", FFN_DOWN),
    Stacked("layers.#.block_sparse_moe.input_linear", GATE_UP),
    Stacked("layers.#.block_sparse_moe.output_linear", &[FFN_DOWN]),
    Stacked("layers.#.block_sparse_moe.experts.gate_up_proj", GATE_UP),
    Stacked("layers.#.block_sparse_moe.experts.down_proj", &[FFN_DOWN]),
    Stacked("layers.#.mlp.experts.gate_up_proj", GATE_UP),
    Stacked("layers.#.mlp.experts.down_proj", &[FFN_DOWN]),
    Bias(
        "layers.#.mlp.gate.e_score_correction_bias",
        ROUTER_CORRECTION,
    ),
    Layer("layers.#.mlp.shared_experts.gate_proj", SHARED_GATE),
    Layer("layers.#.mlp.shared_experts.up_proj", SHARED_UP),
    Layer("layers.#.mlp.shared_experts.down_proj", SHARED_DOWN),
];

/// For the GGUF files that give this name to the norm before the feed-forward network.
pub(super) const POST_ATTENTION_IS_FFN_NORM: Rule = Layer("blk.#.post_attention_norm", FFN_NORM);

/// A `.jlm` file's names are GGUF's, so few need rules.
pub(crate) const GGUF: &[Rule] = &[
    Fused("blk.#.attn_qkv", QKV),
    Layer("blk.#.ffn_gate", FFN_GATE),
    Layer("blk.#.ffn_up", FFN_UP),
    Layer("blk.#.ffn_down", FFN_DOWN),
    Bias("blk.#.exp_probs_b", ROUTER_CORRECTION),
    Bias("blk.#.ssm_dt", SSM_STEP),
    Layer("blk.#.ssm_a", SSM_RATE),
    Layer("blk.#.ssm_d", SSM_SKIP),
    Rearranged("blk.#.ssm_conv1d", super::layouts::convolution),
    Stacked("blk.#.ffn_gate_exps", &[FFN_GATE]),
    Stacked("blk.#.ffn_up_exps", &[FFN_UP]),
    Stacked("blk.#.ffn_gate_up_exps", GATE_UP),
    Stacked("blk.#.ffn_down_exps", &[FFN_DOWN]),
];
