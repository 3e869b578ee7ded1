//! The model families that can be converted. A new one is a description and a row in [`FAMILIES`].

use std::path::Path;

use jitllm_container::RopePairing;
use jitllm_container::names::*;

use crate::Error;
use crate::tensors::Rule::{self, Layer, Model, Stacked};

pub(crate) struct Family {
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    /// `model_type` in config.json.
    pub model_type: &'static str,
    /// llama.cpp's converter reorders the rows of Q and K for some families only.
    pub gguf_pairing: RopePairing,
    pub has_experts: bool,
    /// Granite's four constant factors.
    pub has_multipliers: bool,
    pub checkpoint_tensors: &'static [&'static [Rule]],
}

const FAMILIES: &[Family] = &[LLAMA, GRANITE_MOE];

const LLAMA: Family = Family {
    architecture: "llama",
    model_type: "llama",
    gguf_pairing: RopePairing::Adjacent,
    has_experts: false,
    has_multipliers: false,
    checkpoint_tensors: &[LLAMA_TRUNK, GATED_FEED_FORWARD],
};

const GRANITE_MOE: Family = Family {
    architecture: "granitemoe",
    model_type: "granitemoe",
    has_experts: true,
    has_multipliers: true,
    checkpoint_tensors: &[LLAMA_TRUNK, GRANITE_EXPERTS],
    ..LLAMA
};

pub(crate) const CHECKPOINT_EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const CHECKPOINT_OUTPUT: &str = "lm_head.weight";

const LLAMA_TRUNK: &[Rule] = &[
    Model(CHECKPOINT_EMBEDDING, EMBEDDING),
    Model("model.norm.weight", OUTPUT_NORM),
    Model(CHECKPOINT_OUTPUT, OUTPUT),
    Layer("model.layers.#.input_layernorm.weight", ATTN_NORM),
    Layer("model.layers.#.self_attn.q_proj.weight", ATTN_Q),
    Layer("model.layers.#.self_attn.k_proj.weight", ATTN_K),
    Layer("model.layers.#.self_attn.v_proj.weight", ATTN_V),
    Layer("model.layers.#.self_attn.o_proj.weight", ATTN_OUTPUT),
    Layer("model.layers.#.post_attention_layernorm.weight", FFN_NORM),
];

const GATED_FEED_FORWARD: &[Rule] = &[
    Layer("model.layers.#.mlp.gate_proj.weight", FFN_GATE),
    Layer("model.layers.#.mlp.up_proj.weight", FFN_UP),
    Layer("model.layers.#.mlp.down_proj.weight", FFN_DOWN),
];

const GRANITE_EXPERTS: &[Rule] = &[
    Layer("model.layers.#.block_sparse_moe.router.layer.weight", FFN_ROUTER),
    Stacked("model.layers.#.block_sparse_moe.input_linear.weight", &[FFN_GATE, FFN_UP]),
    Stacked("model.layers.#.block_sparse_moe.output_linear.weight", &[FFN_DOWN]),
];

/// The container's names are GGUF's, so only stacked experts need rules.
pub(crate) const GGUF_TENSORS: &[Rule] = &[
    Stacked("blk.#.ffn_gate_exps.weight", &[FFN_GATE]),
    Stacked("blk.#.ffn_up_exps.weight", &[FFN_UP]),
    Stacked("blk.#.ffn_gate_up_exps.weight", &[FFN_GATE, FFN_UP]),
    Stacked("blk.#.ffn_down_exps.weight", &[FFN_DOWN]),
];

impl Family {
    /// Finds the family whose `key` is `name`.
    pub fn find(path: &Path, name: &str, key: fn(&Self) -> &'static str) -> Result<&'static Self, Error> {
        FAMILIES.iter().find(|family| key(family) == name).ok_or_else(|| {
            let known = FAMILIES.iter().map(key).collect::<Vec<_>>().join(", ");
            Error::refused(
                path,
                format!("architecture not supported: {name:?}"),
                format!("choose a model of one of these: {known}"),
            )
        })
    }
}
