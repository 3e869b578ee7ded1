//! What sources call their tensors.

use jitllm_container::names::*;

use self::Rule::*;

/// A source's name, without `.weight` or `.bias` and with `#` for each number, and what the container calls it.
/// The first rule that matches is taken.
pub(crate) enum Rule {
    Model(&'static str, &'static str),
    Layer(&'static str, &'static str),
    /// The rows of several matrices, one after another.
    Fused(&'static str, &'static [&'static str]),
    Expert(&'static str, &'static str),
    /// Shaped experts x rows x columns, with each expert's rows shared equally among the parts.
    Stacked(&'static str, &'static [&'static str]),
    /// The norm that ends an encoder's layer, which the container counts as the start of the next.
    LastNorm(&'static str),
}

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
    (!UNUSED.iter().any(|start| name.starts_with(start)) && !name.ends_with(".rotary_emb.inv_freq"))
        .then_some(name)
}

const FIRST_NORM: &str = "blk.0.attn_norm.weight";
const QKV: &[&str] = &[ATTN_Q, ATTN_K, ATTN_V];
const GATE_UP: &[&str] = &[FFN_GATE, FFN_UP];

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

pub(super) const GEMMA_NORMS: &[Rule] = &[
    Layer("layers.#.post_attention_layernorm", POST_ATTN_NORM),
    Layer("layers.#.pre_feedforward_layernorm", FFN_NORM),
    Layer("layers.#.post_feedforward_layernorm", POST_FFN_NORM),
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

pub(super) const ENCODER_EMBEDDINGS: &[Rule] = &[
    Model("embeddings.word_embeddings", EMBEDDING),
    Model("embeddings.position_embeddings", POSITIONS),
    Model("embeddings.token_type_embeddings", TOKEN_TYPE),
    Model("embeddings.LayerNorm", FIRST_NORM),
];

pub(super) const BERT_LAYERS: &[Rule] = &[
    Layer("encoder.layer.#.attention.self.query", ATTN_Q),
    Layer("encoder.layer.#.attention.self.key", ATTN_K),
    Layer("encoder.layer.#.attention.self.value", ATTN_V),
    Layer("encoder.layer.#.attention.output.dense", ATTN_OUTPUT),
    Layer("encoder.layer.#.attention.output.LayerNorm", FFN_NORM),
    Layer("encoder.layer.#.intermediate.dense", FFN_UP),
    Layer("encoder.layer.#.output.dense", FFN_DOWN),
    LastNorm("encoder.layer.#.output.LayerNorm"),
];

pub(super) const DISTILBERT_LAYERS: &[Rule] = &[
    Layer("transformer.layer.#.attention.q_lin", ATTN_Q),
    Layer("transformer.layer.#.attention.k_lin", ATTN_K),
    Layer("transformer.layer.#.attention.v_lin", ATTN_V),
    Layer("transformer.layer.#.attention.out_lin", ATTN_OUTPUT),
    Layer("transformer.layer.#.sa_layer_norm", FFN_NORM),
    Layer("transformer.layer.#.ffn.lin1", FFN_UP),
    Layer("transformer.layer.#.ffn.lin2", FFN_DOWN),
    LastNorm("transformer.layer.#.output_layer_norm"),
];

/// The container's names are GGUF's, so few need rules.
pub(crate) const GGUF: &[Rule] = &[
    Fused("blk.#.attn_qkv", QKV),
    Stacked("blk.#.ffn_gate_exps", &[FFN_GATE]),
    Stacked("blk.#.ffn_up_exps", &[FFN_UP]),
    Stacked("blk.#.ffn_gate_up_exps", GATE_UP),
    Stacked("blk.#.ffn_down_exps", &[FFN_DOWN]),
];

pub(super) const PHI_GGUF: &[Rule] = &[Fused("blk.#.ffn_up", GATE_UP)];

pub(super) const BERT_GGUF: &[Rule] = &[
    Model("token_embd_norm", FIRST_NORM),
    Layer("blk.#.attn_output_norm", FFN_NORM),
    LastNorm("blk.#.layer_output_norm"),
];
