//! GLM-4.5 to 4.7, with DeepSeek V3's experts. GLM-4.7-Flash has its latent attention too.

use jitllm_model::names::{self, ATTN_Q_NORM};
use jitllm_model::{ModelSpec, QkNorm, RopePairing};

use super::deepseek::{self, DEEPSEEK_V3};
use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS, FEED_FORWARD, POST_ATTENTION_IS_FFN_NORM};

pub(super) const GLM4_MOE: Family = Family {
    architecture: "glm4moe",
    model_type: "glm4_moe",
    defaults: r#"{
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131072,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1
    }"#,
    read_config: |config, spec| {
        normalise_heads(spec, config.get("use_qk_norm")? == Some(true));
        deepseek::read_experts(config, spec)
    },
    checkpoint_tensors: &[DECODER, FEED_FORWARD, EXPERTS],
    gguf_pairing: RopePairing::Halves,
    read_gguf: |keys, spec| {
        normalise_heads(
            spec,
            keys.tensors.contains_key(&names::in_layer(0, ATTN_Q_NORM)),
        );
        keys.read_routing(spec, true, false)
    },
    gguf_tensors: &[POST_ATTENTION_IS_FFN_NORM],
    ..LLAMA
};

pub(super) const GLM4_MOE_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    defaults: r#"{
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.8,
        "first_k_dense_replace": 1
    }"#,
    ..DEEPSEEK_V3
};

fn normalise_heads(spec: &mut ModelSpec, has_norms: bool) {
    for attention in spec.attentions_mut() {
        attention.qk_norm = has_norms.then_some(QkNorm::PerHead);
    }
}
