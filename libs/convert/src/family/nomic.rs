//! nomic-embed-text: a BERT with RoPE in place of learned positions, and a gated network.

use jitllm_model::names::*;
use jitllm_model::{ModelSpec, NormKind, NormPlacement, RopePairing};
use serde_json::Value;

use super::bert::{BERT, EMBEDDINGS, FIRST_NORM};
use super::definition::Family;
use super::rules::QKV;
use crate::Error;
use crate::config::Json;
use crate::rename::Rule::{self, Fused, LastNorm, Layer, Model};

pub(super) const NOMIC_BERT: Family = Family {
    architecture: "nomic-bert",
    model_type: "nomic_bert",
    describe,
    as_reranker: None,
    defaults: r#"{"rms_norm_eps": 1e-12, "rope_theta": 1000}"#,
    // The published checkpoints have GPT-2's words.
    aliases: &[
        ("hidden_size", "n_embd"),
        ("intermediate_size", "n_inner"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
        ("max_position_embeddings", "max_trained_positions"),
        ("rms_norm_eps", "layer_norm_eps"),
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("rope_theta", "rotary_emb_base"),
        ("partial_rotary_factor", "rotary_emb_fraction"),
    ],
    read_config,
    checkpoint_tensors: &[EMBEDDINGS, LAYERS],
    gguf_pairing: RopePairing::Halves,
    ..BERT
};

/// The published code's switches, each with the value that nomic-embed-text v1 and v1.5 have.
const SWITCHES: [(&str, &str); 7] = [
    ("activation_function", r#""swiglu""#),
    ("causal", "false"),
    ("moe_every_n_layers", "0"),
    ("parallel_block", "false"),
    ("prenorm", "false"),
    ("rotary_emb_interleaved", "false"),
    ("use_rms_norm", "false"),
];

const LAYERS: &[Rule] = &[
    Model("emb_ln", FIRST_NORM),
    Fused("encoder.layers.#.attn.Wqkv", QKV),
    Layer("encoder.layers.#.attn.out_proj", ATTN_OUTPUT),
    Layer("encoder.layers.#.norm1", FFN_NORM),
    Layer("encoder.layers.#.mlp.fc11", FFN_UP),
    Layer("encoder.layers.#.mlp.fc12", FFN_GATE),
    Layer("encoder.layers.#.mlp.fc2", FFN_DOWN),
    LastNorm("encoder.layers.#.norm2"),
];

fn describe(spec: &mut ModelSpec) {
    super::bert::make_bidirectional(spec);
    spec.embedding.token_types = Some(1);
    spec.head.norm = NormKind::Layer;
    for layer in &mut spec.layers {
        layer.norms.kind = NormKind::Layer;
        layer.norms.placement = NormPlacement::Stream;
    }
}

fn read_config(config: &Json, _: &mut ModelSpec) -> Result<(), Error> {
    for (key, usual) in SWITCHES {
        let value: Option<Value> = config.get(key)?;
        if value.is_some() && value != usual.parse().ok() {
            let feature = format!("the setting {key}");
            return Err(Error::unsupported(&config.path, feature));
        }
    }
    Ok(())
}
