//! OLMo 2: norms after each sublayer and not before, and of queries and keys over all heads.

use jitllm_model::names::{POST_ATTN_NORM, POST_FFN_NORM};
use jitllm_model::{ModelSpec, NormPlacement, QkNorm, RopePairing};

use super::definition::Family;
use super::llama::LLAMA;
use super::rules::{DECODER, FEED_FORWARD};
use crate::Error;
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule;

pub(super) const OLMO2: Family = Family {
    architecture: "olmo2",
    model_type: "olmo2",
    describe,
    defaults: r#"{"rms_norm_eps": 1e-5}"#,
    checkpoint_tensors: &[NORMS, DECODER, FEED_FORWARD],
    gguf_pairing: RopePairing::Halves,
    read_gguf,
    ..LLAMA
};

const NORMS: &[Rule] = &[
    Rule::Layer("layers.#.post_attention_layernorm", POST_ATTN_NORM),
    Rule::Layer("layers.#.post_feedforward_layernorm", POST_FFN_NORM),
];

fn describe(spec: &mut ModelSpec) {
    for attention in spec.attentions_mut() {
        attention.qk_norm = Some(QkNorm::AllHeads);
    }
    for layer in &mut spec.layers {
        layer.norms.placement = NormPlacement::Output;
    }
}

/// OLMo 3 has the same architecture name and tensors. Only its window gives it away, and its
/// sliding layers have a RoPE of their own, which is not described here.
fn read_gguf(keys: &GgufKeys, _: &mut ModelSpec) -> Result<(), Error> {
    let key = "attention.sliding_window";
    let window: Option<usize> = keys.get(key)?;
    keys.refuse_if(key, window.is_some_and(|size| size > 0))
}
