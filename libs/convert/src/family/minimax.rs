//! MiniMax M2: experts that are routed by a sigmoid, and a norm of queries and keys over all heads.

use jitllm_model::names::ROUTER_CORRECTION;
use jitllm_model::{ModelSpec, QkNorm, RopePairing, Routing, SigmoidRouting};

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS};
use crate::Error;
use crate::config::{self, Json};
use crate::rename::Rule;

pub(super) const MINIMAX_M2: Family = Family {
    architecture: "minimax-m2",
    model_type: "minimax_m2",
    describe,
    defaults: r#"{"head_dim": 128, "rope_theta": 5e6, "max_position_embeddings": 196608}"#,
    aliases: &[(config::rope::ROTATED_SIZE, "rotary_dim")],
    read_config,
    checkpoint_tensors: &[CORRECTION, DECODER, EXPERTS],
    gguf_pairing: RopePairing::Halves,
    read_gguf: |keys, spec| keys.read_routing(spec, true, true),
    ..LLAMA
};

const CORRECTION: &[Rule] = &[
    Rule::Bias(
        "layers.#.block_sparse_moe.e_score_correction_bias",
        ROUTER_CORRECTION,
    ),
    Rule::Bias("layers.#.mlp.e_score_correction_bias", ROUTER_CORRECTION),
];

fn describe(spec: &mut ModelSpec) {
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::AllHeads);
    }
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    config::read_experts(config, spec)?;
    for moe in spec.mixtures_mut() {
        moe.routing = Routing::Sigmoid(SigmoidRouting::PLAIN);
    }
    Ok(())
}
