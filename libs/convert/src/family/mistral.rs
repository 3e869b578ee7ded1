//! Mistral, a Llama with a sliding window in every layer, and Mixtral, which adds experts.
//! Ministral 3 and Devstral 2 have no window, and their queries grow with the position.

use jitllm_model::{ModelSpec, QueryGrowth};

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rope::yarn_magnitude;

const YARN_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    multimodal_type: Some("mistral3"),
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
    multimodal_type: None,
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

pub(super) const MINISTRAL3: Family = Family {
    architecture: "mistral3",
    model_type: "ministral3",
    multimodal_type: None,
    defaults: r#"{
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "max_position_embeddings": 262144
    }"#,
    read_config,
    own_keys: &[YARN_MULTIPLIER],
    read_gguf,
    ..MISTRAL
};

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let rope = config::rope::gather(config)?;
    let beta = rope.require("llama_4_scaling_beta")?;
    let period = rope.require("original_max_position_embeddings")?;
    spec.ropes[0].query_growth = (beta != 0.0).then_some(QueryGrowth { beta, period });
    Ok(())
}

/// Mistral Small 3.1 has this architecture too, without either key.
fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    let rope = &mut spec.ropes[0];
    if let Some(beta) = keys.factor("attention.temperature_scale")? {
        let period = keys.require("rope.scaling.original_context_length")?;
        rope.query_growth = Some(QueryGrowth { beta, period });
    }
    if let Some(weight) = keys.factor(YARN_MULTIPLIER)? {
        let factor = keys.factor("rope.scaling.factor")?.map_or(1.0, f64::from);
        let magnitude = yarn_magnitude(factor, 1.0) / yarn_magnitude(factor, weight.into());
        rope.magnitude = Some(magnitude as f32);
    }
    Ok(())
}
