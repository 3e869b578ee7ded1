//! Mistral, a Llama with a sliding window in every layer, and Mixtral, which adds experts.

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS};
use crate::config;

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072
    }"#,
    sliding_layers: Some(|_, _, _| Ok(true)),
    ..LLAMA
};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    defaults: r#"{
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072
    }"#,
    read_config: config::read_experts,
    checkpoint_tensors: &[DECODER, EXPERTS],
    ..MISTRAL
};
