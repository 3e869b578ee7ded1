//! LFM2, dense or with experts: most of its layers have a short convolution in place of attention.

use jitllm_model::names::*;
use jitllm_model::{
    Experts, FeedForward, Mixer, MlpSpec, ModelSpec, MoeSpec, QkNorm, RopePairing, Routing,
    ShortConvSpec, SigmoidRouting,
};

use super::definition::Family;
use super::layouts::convolution;
use super::llama::LLAMA;
use super::rules::{DECODER, GATE_UP};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule::{self, *};

pub(super) const LFM2: Family = Family {
    architecture: "lfm2",
    model_type: "lfm2",
    multimodal_type: Some("lfm2_vl"),
    describe,
    defaults: r#"{"norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 128000}"#,
    aliases: &[
        ("rms_norm_eps", "norm_eps"),
        ("intermediate_size", "block_ff_dim"),
        ("tie_word_embeddings", "tie_embedding"),
    ],
    read_config: |config, spec| {
        adjust_width(config, spec)?;
        read_layers(config, spec)
    },
    checkpoint_tensors: &[CHECKPOINT, DECODER],
    gguf_pairing: RopePairing::Halves,
    read_gguf,
    gguf_tensors: GGUF,
    ..LLAMA
};

pub(super) const LFM2_MOE: Family = Family {
    architecture: "lfm2moe",
    model_type: "lfm2_moe",
    multimodal_type: None,
    read_config: |config, spec| {
        read_experts(config, spec)?;
        read_layers(config, spec)
    },
    read_gguf: |keys, spec| {
        keys.read_routing(spec, true, true)?;
        read_gguf(keys, spec)
    },
    ..LFM2
};

const INPUTS: &[&str] = &[SSM_IN_GATE, SSM_GATE, SSM_IN];

const CHECKPOINT: &[Rule] = &[
    Model("embedding_norm", OUTPUT_NORM),
    Layer("layers.#.operator_norm", ATTN_NORM),
    Layer("layers.#.ffn_norm", FFN_NORM),
    Layer("layers.#.self_attn.q_layernorm", ATTN_Q_NORM),
    Layer("layers.#.self_attn.k_layernorm", ATTN_K_NORM),
    Layer("layers.#.self_attn.out_proj", ATTN_OUTPUT),
    Fused("layers.#.conv.in_proj", INPUTS),
    Rearranged("layers.#.conv.conv", convolution),
    Layer("layers.#.conv.out_proj", SSM_OUT),
    Layer("layers.#.feed_forward.w1", FFN_GATE),
    Layer("layers.#.feed_forward.w3", FFN_UP),
    Layer("layers.#.feed_forward.w2", FFN_DOWN),
    Layer("layers.#.feed_forward.gate", FFN_ROUTER),
    Bias("layers.#.feed_forward.expert_bias", ROUTER_CORRECTION),
    Expert("layers.#.feed_forward.experts.#.w1", FFN_GATE),
    Expert("layers.#.feed_forward.experts.#.w3", FFN_UP),
    Expert("layers.#.feed_forward.experts.#.w2", FFN_DOWN),
    Stacked("layers.#.feed_forward.experts.gate_up_proj", GATE_UP),
    Stacked("layers.#.feed_forward.experts.down_proj", &[FFN_DOWN]),
];

const GGUF: &[Rule] = &[
    Model("token_embd_norm", OUTPUT_NORM),
    Fused("blk.#.shortconv.in_proj", INPUTS),
    Rearranged("blk.#.shortconv.conv", convolution),
    Layer("blk.#.shortconv.out_proj", SSM_OUT),
];

fn describe(spec: &mut ModelSpec) {
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::PerHead);
    }
}

fn short_conv(taps: usize) -> Mixer {
    Mixer::ShortConv(ShortConvSpec {
        taps,
        has_biases: false,
    })
}

fn read_layers(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let mixer = short_conv(config.get("conv_L_cache")?.unwrap_or(3));
    let attending: Option<Vec<usize>> = config.get("full_attn_idxs")?;
    let otherwise = |layer| attending.as_ref().is_some_and(|all| !all.contains(&layer));
    config::read_recurrent_layers(config, spec, mixer, otherwise)
}

/// The stated width is that of a network without a gate, and of the same size.
fn adjust_width(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    if config.get("block_auto_adjust_ff_dim")? == Some(false) {
        return Ok(());
    }
    let multiplier: f64 = config.get("block_ffn_dim_multiplier")?.unwrap_or(1.0);
    let multiple = config.get("block_multiple_of")?.unwrap_or(256);
    for layer in &mut spec.layers {
        let mlp = layer.ffn.mlp_mut();
        let width = (multiplier * (2 * mlp.width / 3) as f64) as usize;
        mlp.width = width.checked_next_multiple_of(multiple).unwrap_or(0);
    }
    Ok(())
}

fn read_experts(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let experts = Experts {
        count: config.require("num_experts")?,
        used: config.require("num_experts_per_tok")?,
    };
    let routing = Routing::Sigmoid(SigmoidRouting {
        has_correction: config.get("use_expert_bias")? != Some(false),
        is_normalised: config.get("norm_topk_prob")? != Some(false),
        scale: config.get("routed_scaling_factor")?.unwrap_or(1.0),
        ..SigmoidRouting::PLAIN
    });
    let width = config.require("moe_intermediate_size")?;
    for layer in spec
        .layers
        .iter_mut()
        .skip(config.get("num_dense_layers")?.unwrap_or(2))
    {
        let expert = MlpSpec {
            width,
            ..*layer.ffn.mlp()
        };
        layer.ffn = FeedForward::Moe(MoeSpec::new(experts, routing, expert));
    }
    Ok(())
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    // Some of Ollama's files state the width before its adjustment.
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if let (FeedForward::Dense(mlp), Some(rows)) = (&mut layer.ffn, keys.rows_of(index, FFN_UP))
        {
            mlp.width = rows;
        }
    }
    keys.replace_attention(spec, short_conv(keys.require("shortconv.l_cache")?))
}
