//! Qwen2, and Qwen3, which normalises each head of its queries and keys.

use jitllm_model::{ModelSpec, Pooling, QkNorm, Reranker, RopePairing};

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS, FEED_FORWARD};
use crate::config::{self, Json};
use crate::rename::Rule;
use crate::{Error, pooled};

pub(super) const QWEN2: Family = Family {
    architecture: "qwen2",
    model_type: "qwen2",
    defaults: r#"{
        "use_sliding_window": false,
        "sliding_window": 4096,
        "max_position_embeddings": 32768
    }"#,
    sliding_layers: Some(later_layers),
    gguf_pairing: RopePairing::Halves,
    ..LLAMA
};

pub(super) const QWEN3: Family = Family {
    architecture: "qwen3",
    model_type: "qwen3",
    describe: describe_qwen3,
    as_reranker: Some(|spec| pooled::make_reranker(spec, Reranker::Qwen3, Pooling::Last, None)),
    checkpoint_tensors: &[
        &[Rule::Model("score", pooled::FIRST)],
        DECODER,
        FEED_FORWARD,
    ],
    defaults: r#"{
        "use_sliding_window": false,
        "sliding_window": 4096,
        "max_position_embeddings": 32768,
        "head_dim": 128
    }"#,
    ..QWEN2
};

pub(super) const QWEN3_MOE: Family = Family {
    architecture: "qwen3moe",
    model_type: "qwen3_moe",
    as_reranker: None,
    defaults: r#"{
        "use_sliding_window": false,
        "sliding_window": 4096,
        "max_position_embeddings": 32768,
        "norm_topk_prob": false
    }"#,
    aliases: &[
        ("intermediate_size", "moe_intermediate_size"),
        ("num_local_experts", "num_experts"),
    ],
    read_config: config::read_experts,
    sliding_layers: Some(|_, _, _| Ok(true)),
    checkpoint_tensors: &[DECODER, EXPERTS],
    ..QWEN3
};

fn describe_qwen3(spec: &mut ModelSpec) {
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::PerHead);
    }
}

fn later_layers(config: &Json, _: &ModelSpec, layer: usize) -> Result<bool, Error> {
    Ok(layer >= config.get("max_window_layers")?.unwrap_or(28))
}
