//! Granite, dense or with experts: a Llama with four constant factors.

use jitllm_model::{HeadOutput, ModelSpec};

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;

pub(super) const GRANITE: Family = Family {
    architecture: "granite",
    model_type: "granite",
    read_config,
    read_gguf,
    ..LLAMA
};

pub(super) const GRANITE_MOE: Family = Family {
    architecture: "granitemoe",
    model_type: "granitemoe",
    read_config: |config, spec| {
        config::read_experts(config, spec)?;
        read_config(config, spec)
    },
    checkpoint_tensors: &[DECODER, EXPERTS],
    ..GRANITE
};

pub(super) fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let factor = |key| config.get::<f32>(key).map(|factor| factor.unwrap_or(1.0));
    spec.embedding.scale = factor("embedding_multiplier")?;
    spec.residual_scale = factor("residual_multiplier")?;
    divide_logits(spec, factor("logits_scaling")?);
    let scale = factor("attention_multiplier")?;
    for attention in spec.attentions_mut() {
        attention.scale = scale;
    }
    Ok(())
}

pub(super) fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    spec.embedding.scale = keys.factor("embedding_scale")?.unwrap_or(1.0);
    spec.residual_scale = keys.factor("residual_scale")?.unwrap_or(1.0);
    divide_logits(spec, keys.factor("logit_scale")?.unwrap_or(1.0));
    // Granite's files use this key to switch RoPE off.
    if keys.get("rope.scaling.finetuned")? == Some(false) {
        remove_rope(spec);
    }
    // Without experts, Granite 4 has only the shared one.
    if let Some(width) = keys
        .get("expert_shared_feed_forward_length")?
        .filter(|_| spec.experts().is_none())
    {
        for layer in &mut spec.layers {
            layer.ffn.mlp_mut().width = width;
        }
    }
    Ok(())
}

pub(super) fn remove_rope(spec: &mut ModelSpec) {
    spec.ropes.clear();
    for attention in spec.attentions_mut() {
        attention.rope = None;
    }
}

fn divide_logits(spec: &mut ModelSpec, divisor: f32) {
    if let HeadOutput::Logits { scale, .. } = &mut spec.head.output {
        *scale = divisor.recip();
    }
}
