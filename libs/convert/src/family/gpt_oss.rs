//! gpt-oss: attention sinks, a short window in every other layer, and experts with biases.

use jitllm_container::WeightType;
use jitllm_model::names::{self, *};
use jitllm_model::{Activation, ModelSpec, RopePairing};

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, POST_ATTENTION_IS_FFN_NORM};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule::{self, *};
use crate::rename::{Named, Place};
use crate::tensors::SourceTensor;

const FULL_ATTENTION_PERIOD: usize = 2;
const SWIGLU_ALPHA: f32 = 1.702;
const SWIGLU_LIMIT: f32 = 7.0;

pub(super) const GPT_OSS: Family = Family {
    architecture: "gpt-oss",
    model_type: "gpt_oss",
    defaults: r#"{
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "num_experts_per_tok": 4,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
        }
    }"#,
    read_config,
    sliding_layers: Some(|_, _, layer| Ok(!(layer + 1).is_multiple_of(FULL_ATTENTION_PERIOD))),
    checkpoint_tensors: &[CHECKPOINT, DECODER],
    gguf_pairing: RopePairing::Halves,
    read_gguf,
    gguf_tensors: &[
        POST_ATTENTION_IS_FFN_NORM,
        Layer("blk.#.attn_sinks", ATTN_SINKS),
        Layer("blk.#.attn_out", ATTN_OUTPUT),
    ],
    ..LLAMA
};

const CHECKPOINT: &[Rule] = &[
    Layer("layers.#.self_attn.sinks", ATTN_SINKS),
    Layer("layers.#.mlp.router", FFN_ROUTER),
    Rearranged("layers.#.mlp.experts.gate_up_proj", gates_and_ups),
    Rearranged("layers.#.mlp.experts.gate_up_proj_bias", gate_and_up_biases),
    Rearranged("layers.#.mlp.experts.down_proj", downs),
    Bias("layers.#.mlp.experts.down_proj_bias", FFN_DOWN),
];

fn describe(spec: &mut ModelSpec, activation: Activation) {
    for attention in spec.attentions_mut() {
        attention.has_sinks = true;
    }
    for moe in spec.mixtures_mut() {
        moe.has_router_bias = true;
        moe.expert.activation = activation;
    }
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    config::read_experts(config, spec)?;
    let alpha = config.get("swiglu_alpha")?.unwrap_or(SWIGLU_ALPHA);
    let limit = config.get("swiglu_limit")?.unwrap_or(SWIGLU_LIMIT);
    describe(spec, Activation::ClampedSwiglu { alpha, limit });
    Ok(())
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    // Its rows alternate, and its MXFP4 codes may be in a checkpoint's order, which nothing shows.
    if keys.tensors.contains_key("blk.0.ffn_gate_up_exps.bias") {
        return Err(Error::refused(
            &keys.metadata.path,
            "its experts are fused in ffn_gate_up_exps, as in Ollama's first files of gpt-oss",
            "convert the checkpoint, or a GGUF that llama.cpp made",
        ));
    }
    let activation = Activation::ClampedSwiglu {
        alpha: SWIGLU_ALPHA,
        limit: SWIGLU_LIMIT,
    };
    describe(spec, activation);
    if let Some(window) = keys.window(spec.layers.len(), FULL_ATTENTION_PERIOD)? {
        window.apply(spec);
    }
    Ok(())
}

/// The number of experts, the model's width, and an expert's.
fn sizes(place: Place) -> [usize; 3] {
    let ffn = place.layer().ffn;
    let count = ffn.experts().map_or(0, |experts| experts.count);
    [count, place.spec.width, ffn.mlp().width]
}

/// The even values and the odd ones of a tensor that has twice `len`.
fn alternating(tensor: &SourceTensor, len: usize) -> Result<[SourceTensor; 2], Error> {
    let both = tensor.reshaped(&[len, 2])?.transposed([len, 2])?;
    Ok([both.entry(0)?, both.entry(1)?])
}

/// Gate and up alternate. As floats, the matrices are also transposed.
fn gates_and_ups(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let [count, cols, rows] = sizes(place);
    let is_transposed = tensor.ty != WeightType::MXFP4;
    tensor.check_shape(&match is_transposed {
        true => [count, cols, 2 * rows],
        false => [count, 2 * rows, cols],
    })?;
    let mut all = Vec::new();
    for expert in 0..count {
        let both = tensor.entry(expert)?;
        for (half, part) in [FFN_GATE, FFN_UP].into_iter().enumerate() {
            let matrix = match is_transposed {
                true => alternating(&both, cols * rows)?[half]
                    .reshaped(&[cols, rows])?
                    .transposed([cols, rows])?,
                false => both.picked(rows, 2, std::slice::from_ref(&(half..half + 1)))?,
            };
            all.push((names::in_expert(place.index, expert, part), matrix));
        }
    }
    Ok(all)
}

fn gate_and_up_biases(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let [count, _, rows] = sizes(place);
    let names = [FFN_GATE, FFN_UP].map(|part| names::bias_of(&place.name(part)));
    Ok(names
        .into_iter()
        .zip(alternating(&tensor, count * rows)?)
        .collect())
}

fn downs(place: Place, tensor: SourceTensor) -> Result<Named, Error> {
    let [count, rows, cols] = sizes(place);
    tensor.check_rows(count)?;
    let named = |expert| {
        let mut matrix = tensor.entry(expert)?;
        if tensor.ty != WeightType::MXFP4 {
            matrix = matrix.transposed([cols, rows])?;
        }
        Ok((names::in_expert(place.index, expert, FFN_DOWN), matrix))
    };
    (0..count).map(named).collect()
}
