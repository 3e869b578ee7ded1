//! The tensor names that many families share.

use jitllm_model::names::*;

use crate::rename::Rule::{self, *};

/// Wrappers that a checkpoint may have around its model.
const WRAPPERS: [&str; 5] = [
    "language_model.",
    "model.",
    "bert.",
    "roberta.",
    "distilbert.",
];
/// Parts for other tasks, and buffers that transformers computes afresh.
const UNUSED: [&str; 8] = [
    "vision_tower.",
    "multi_modal_projector.",
    "pooler.",
    "cls.",
    "vocab_",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    "rotary_emb.",
];

/// A checkpoint's name for a tensor without its wrappers. `None` if it is of no use.
pub(crate) fn plain_name(mut name: &str) -> Option<&str> {
    while let Some(rest) = WRAPPERS
        .iter()
        .find_map(|wrapper| name.strip_prefix(wrapper))
    {
        name = rest;
    }
    let is_unused = UNUSED.iter().any(|start| name.starts_with(start))
        || name.ends_with(".rotary_emb.inv_freq");
    (!is_unused).then_some(name)
}

const QKV: &[&str] = &[ATTN_Q, ATTN_K, ATTN_V];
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
];

/// A `.jlm` file's names are GGUF's, so few need rules.
pub(crate) const GGUF: &[Rule] = &[
    Fused("blk.#.attn_qkv", QKV),
    Stacked("blk.#.ffn_gate_exps", &[FFN_GATE]),
    Stacked("blk.#.ffn_up_exps", &[FFN_UP]),
    Stacked("blk.#.ffn_gate_up_exps", GATE_UP),
    Stacked("blk.#.ffn_down_exps", &[FFN_DOWN]),
];
