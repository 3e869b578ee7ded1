//! Llama, which every other family is described against.

use jitllm_model::RopePairing;

use super::definition::Family;
use super::rules::{DECODER, FEED_FORWARD};

pub(super) const LLAMA: Family = Family {
    architecture: "llama",
    model_type: "llama",
    multimodal_type: None,
    describe: |_| {},
    as_reranker: None,
    defaults: "{}",
    aliases: &[],
    read_config: |_, _| Ok(()),
    own_keys: &[],
    sliding_layers: None,
    checkpoint_tensors: &[DECODER, FEED_FORWARD],
    prepare_tensors: |_, _, _| Ok(()),
    gguf_pairing: RopePairing::Adjacent,
    gguf_epsilon_key: "attention.layer_norm_rms_epsilon",
    read_gguf: |_, _| Ok(()),
    gguf_tensors: &[],
    prepare_gguf_tensors: |_, _| {},
};

/// SmolVLM's language model, which its first checkpoints call Idefics3.
pub(super) const IDEFICS3: Family = Family {
    multimodal_type: Some("idefics3"),
    defaults: r#"{"num_attention_heads": 32}"#,
    ..LLAMA
};

pub(super) const SMOLVLM: Family = Family {
    multimodal_type: Some("smolvlm"),
    ..IDEFICS3
};
