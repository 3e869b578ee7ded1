//! SmolLM3: a Llama in which every fourth layer has no RoPE.

use jitllm_model::ModelSpec;

use super::definition::Family;
use super::llama::LLAMA;
use crate::Error;
use crate::config::Json;
use crate::gguf_keys::GgufKeys;

const NO_ROPE_PERIOD: usize = 4;

pub(super) const SMOLLM3: Family = Family {
    architecture: "smollm3",
    model_type: "smollm3",
    defaults: r#"{
        "use_sliding_window": false,
        "rope_theta": 2e6,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768
    }"#,
    read_config,
    sliding_layers: Some(unrotated_layers),
    read_gguf,
    ..LLAMA
};

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    // In spite of its name, the list has a 1 for each layer that rotates.
    let listed: Option<Vec<u8>> = config.get("no_rope_layers")?;
    let period = config
        .get("no_rope_layer_interval")?
        .unwrap_or(NO_ROPE_PERIOD);
    for (layer, attention) in spec.attentions_mut().enumerate() {
        let skips_rope = match &listed {
            Some(list) => list.get(layer) == Some(&0),
            None => (layer + 1).is_multiple_of(period),
        };
        if skips_rope {
            attention.rope = None;
        }
    }
    Ok(())
}

fn unrotated_layers(_: &Json, spec: &ModelSpec, layer: usize) -> Result<bool, Error> {
    Ok(spec
        .attentions()
        .nth(layer)
        .is_some_and(|attention| attention.rope.is_none()))
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    let rotates = keys.pattern("attention.rope_pattern", spec.layers.len(), NO_ROPE_PERIOD)?;
    for (attention, rotates) in spec.attentions_mut().zip(rotates) {
        if !rotates {
            attention.rope = None;
        }
    }
    Ok(())
}
