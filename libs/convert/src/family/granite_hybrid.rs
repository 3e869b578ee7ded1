//! Granite 4: a Granite with Mamba-2 in most layers, a shared expert, and mostly no RoPE.

use jitllm_model::names::*;
use jitllm_model::{HeadOrder, Mixer, ModelSpec, ScanSpec, SharedExpert};
use serde_json::Value;

use super::definition::Family;
use super::granite::{self, GRANITE};
use super::layouts::{convolution, rates_from_logarithms};
use super::rules::{DECODER, EXPERTS, GATE_UP};
use crate::Error;
use crate::config::{self, Json};
use crate::rename::Rule::{self, *};

pub(super) const GRANITE_HYBRID: Family = Family {
    architecture: "granitehybrid",
    model_type: "granitemoehybrid",
    defaults: r#"{
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2
    }"#,
    aliases: &[("layer_types", "layers_block_type")],
    read_config,
    own_keys: &["position_embedding_type"],
    checkpoint_tensors: &[CHECKPOINT, DECODER, EXPERTS],
    read_gguf: |keys, spec| {
        granite::read_gguf(keys, spec)?;
        keys.replace_attention(spec, Mixer::Mamba2(keys.scan()?))
    },
    gguf_tensors: &[Fused("blk.#.ssm_in", INPUTS)],
    ..GRANITE
};

const INPUTS: &[&str] = &[SSM_GATE, SSM_IN, SSM_STEP];

const CHECKPOINT: &[Rule] = &[
    Fused("layers.#.mamba.in_proj", INPUTS),
    Rearranged("layers.#.mamba.conv1d", convolution),
    Rearranged("layers.#.mamba.A_log", rates_from_logarithms),
    Bias("layers.#.mamba.dt_bias", SSM_STEP),
    Layer("layers.#.mamba.D", SSM_SKIP),
    Layer("layers.#.mamba.norm", SSM_NORM),
    Layer("layers.#.mamba.out_proj", SSM_OUT),
    Fused("layers.#.shared_mlp.input_linear", GATE_UP),
    Layer("layers.#.shared_mlp.output_linear", FFN_DOWN),
];

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let width = config.require("shared_intermediate_size")?;
    if config.get("num_local_experts")?.unwrap_or(0) > 0usize {
        config::read_experts(config, spec)?;
        for moe in spec.mixtures_mut() {
            moe.shared = Some(SharedExpert {
                width,
                is_weighed: false,
            });
        }
    } else {
        for layer in &mut spec.layers {
            layer.ffn.mlp_mut().width = width;
        }
    }
    if config.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        granite::remove_rope(spec);
    }
    granite::read_config(config, spec)?;
    config::read_recurrent_layers(
        config,
        spec,
        Mixer::Mamba2(read_scan(config, spec)?),
        |_| true,
    )
}

fn read_scan(config: &Json, spec: &ModelSpec) -> Result<ScanSpec, Error> {
    // An upper limit that is not a number is infinity.
    let limits: Option<[Value; 2]> = config.get("time_step_limit")?;
    if limits.is_some_and(|[least, most]| least.as_f64() != Some(0.0) || most.is_number()) {
        return Err(Error::unsupported(
            &config.path,
            "the setting time_step_limit",
        ));
    }
    if config.get("mamba_proj_bias")? == Some(true) {
        return Err(Error::unsupported(
            &config.path,
            "the setting mamba_proj_bias",
        ));
    }
    let heads: usize = config.require("mamba_n_heads")?;
    Ok(ScanSpec {
        heads,
        key_heads: config.require("mamba_n_groups")?,
        key_size: config.require("mamba_d_state")?,
        value_size: spec.width.saturating_mul(config.require("mamba_expand")?) / heads.max(1),
        head_order: HeadOrder::Grouped,
        taps: config.require("mamba_d_conv")?,
        has_conv_bias: false,
    })
}
