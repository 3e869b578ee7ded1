//! Gemma 3: norms on both sides of everything, and a sliding window in five layers of six.
//! EmbeddingGemma is the same as an encoder.

use jitllm_model::names::{FFN_NORM, POST_ATTN_NORM, POST_FFN_NORM};
use jitllm_model::{Activation, ModelSpec, NormPlacement, QkNorm, RopePairing};

use super::bert::make_bidirectional;
use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, FEED_FORWARD};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule;
use crate::rope::Scaling;
use crate::tensors::{SourceTensors, Transform};

/// Every layer whose number, counted from 1, is a multiple of this attends to all positions.
pub(super) const FULL_ATTENTION_PERIOD: usize = 6;

pub(super) const GEMMA3: Family = Family {
    architecture: "gemma3",
    model_type: "gemma3_text",
    multimodal_type: Some("gemma3"),
    describe,
    // The published checkpoints that also take images rely on these.
    defaults: r#"{
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096
    }"#,
    aliases: &[("hidden_act", "hidden_activation")],
    read_config,
    own_keys: &["use_bidirectional_attention"],
    sliding_layers: Some(slides),
    checkpoint_tensors: &[NORMS, DECODER, FEED_FORWARD],
    prepare_tensors,
    gguf_pairing: RopePairing::Halves,
    read_gguf,
    ..LLAMA
};

/// Its checkpoints are Gemma 3's, with `use_bidirectional_attention`.
pub(super) const EMBEDDING_GEMMA: Family = Family {
    architecture: "gemma-embedding",
    multimodal_type: None,
    describe: |spec| {
        describe(spec);
        make_bidirectional(spec);
    },
    ..GEMMA3
};

pub(super) const NORMS: &[Rule] = &[
    Rule::Layer("layers.#.post_attention_layernorm", POST_ATTN_NORM),
    Rule::Layer("layers.#.pre_feedforward_layernorm", FFN_NORM),
    Rule::Layer("layers.#.post_feedforward_layernorm", POST_FFN_NORM),
];

pub(super) fn describe(spec: &mut ModelSpec) {
    spec.embedding.scale = (spec.width as f32).sqrt();
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::PerHead);
    }
    for layer in &mut spec.layers {
        layer.norms.placement = NormPlacement::InputAndOutput;
        layer.ffn.mlp_mut().activation = Activation::GeluTanh;
    }
}

fn slides(config: &Json, _: &ModelSpec, layer: usize) -> Result<bool, Error> {
    let period = config
        .get("sliding_window_pattern")?
        .unwrap_or(FULL_ATTENTION_PERIOD);
    Ok(!(layer + 1).is_multiple_of(period))
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    if config.get("use_bidirectional_attention")? == Some(true) {
        spec.architecture = EMBEDDING_GEMMA.architecture.into();
        make_bidirectional(spec);
    }
    let scalar: f32 = config.require("query_pre_attn_scalar")?;
    for attention in spec.attentions_mut() {
        attention.scale = 1.0 / scalar.sqrt();
    }
    if let Some(window) = config::read_window(config, spec, slides)? {
        window.apply(spec);
        window.use_own_rope(spec, config::rope::sliding_theta(config)?);
    }
    Ok(())
}

/// A checkpoint stores each norm's weights less one. A GGUF has the one added already.
fn prepare_tensors(_: &Json, _: &ModelSpec, tensors: &mut SourceTensors) -> Result<(), Error> {
    for (name, tensor) in tensors {
        if name.ends_with("norm.weight") {
            tensor.transform = Transform::PlusOne;
        }
    }
    Ok(())
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    // No key says so, but the 27B model scales its queries by another size than its heads have.
    if spec.layers.len() == 62 && keys.factor("attention.scale")?.is_none() {
        let width = spec.width;
        for attention in spec.attentions_mut() {
            attention.scale = 1.0 / ((width / attention.heads) as f32).sqrt();
        }
    }
    // Some of Ollama's files leave out the scaling that the models with a long context have.
    let is_from_ollama = keys.has_other_media()
        || !keys.states("rope.freq_base")
        || !keys.states("attention.layer_norm_rms_epsilon");
    if is_from_ollama && spec.context >= 131_072 && spec.ropes[0].divisors.is_empty() {
        Scaling::Linear { factor: 8.0 }.apply(&mut spec.ropes[0], &mut spec.context);
    }
    if let Some(window) = keys.window(spec.layers.len(), FULL_ATTENTION_PERIOD)? {
        window.apply(spec);
        window.use_own_rope(spec, keys.require("rope.freq_base_swa")?);
    }
    Ok(())
}
