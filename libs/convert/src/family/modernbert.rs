//! ModernBERT: an encoder with RoPE, a gated network, and a window in two layers of three.

use jitllm_model::names::*;
use jitllm_model::*;

use super::bert::{BERT, FIRST_NORM};
use super::definition::Family;
use super::rules::{GATE_UP, QKV};
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule::{self, Fused, Layer, Model};
use crate::tensors::{SourceTensor, SourceTensors, Transform};
use crate::{Error, pooled};

/// Every layer whose number, counted from 0, is a multiple of this attends to all positions.
const FULL_ATTENTION_PERIOD: usize = 3;
const HEAD_NORM: &str = "pooled.0.norm.weight";

pub(super) const MODERNBERT: Family = Family {
    architecture: "modern-bert",
    model_type: "modernbert",
    describe,
    as_reranker: Some(|spec| {
        let hidden = PooledLayer {
            has_norm: true,
            ..pooled::layer(spec.width, PooledActivation::Gelu)
        };
        pooled::make_reranker(spec, Reranker::Bert, Pooling::First, Some(hidden));
    }),
    defaults: r#"{
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "local_attention": 128,
        "global_rope_theta": 160000
    }"#,
    aliases: &[
        ("hidden_act", "hidden_activation"),
        ("rms_norm_eps", "norm_eps"),
        ("sliding_window", "local_attention"),
        ("rope_theta", "global_rope_theta"),
        ("rope_local_base_freq", "local_rope_theta"),
    ],
    read_config,
    // It always uses RoPE, whatever this says.
    own_keys: &["position_embedding_type"],
    sliding_layers: Some(slides),
    checkpoint_tensors: &[CHECKPOINT],
    prepare_tensors: |_, _, tensors| {
        // The decoder is for guessing masked tokens.
        tensors.retain(|name, _| !name.starts_with("decoder."));
        supply_norm_biases(tensors);
        Ok(())
    },
    gguf_pairing: RopePairing::Halves,
    read_gguf,
    gguf_tensors: GGUF,
    prepare_gguf_tensors: |_, tensors| supply_norm_biases(tensors),
    ..BERT
};

const CHECKPOINT: &[Rule] = &[
    Model("embeddings.tok_embeddings", EMBEDDING),
    Model("embeddings.norm", FIRST_NORM),
    Model("final_norm", OUTPUT_NORM),
    Model("head.dense", pooled::FIRST),
    Model("head.norm", HEAD_NORM),
    Model("classifier", pooled::SECOND),
    Layer("layers.#.attn_norm", ATTN_NORM),
    Fused("layers.#.attn.Wqkv", QKV),
    Layer("layers.#.attn.Wo", ATTN_OUTPUT),
    Layer("layers.#.mlp_norm", FFN_NORM),
    Fused("layers.#.mlp.Wi", GATE_UP),
    Layer("layers.#.mlp.Wo", FFN_DOWN),
];

const GGUF: &[Rule] = &[
    Model("token_embd_norm", FIRST_NORM),
    Model("cls", pooled::FIRST),
    Model("cls.norm", HEAD_NORM),
    Model("cls.output", pooled::SECOND),
    Fused("blk.#.ffn_up", GATE_UP),
];

fn describe(spec: &mut ModelSpec) {
    super::bert::make_bidirectional(spec);
    spec.embedding.is_normalised = true;
    spec.head.norm = NormKind::Layer;
    for layer in &mut spec.layers {
        layer.norms.kind = NormKind::Layer;
        layer.ffn.mlp_mut().activation = Activation::Gelu;
    }
}

fn slides(config: &Json, _: &ModelSpec, layer: usize) -> Result<bool, Error> {
    let period = config.get("global_attn_every_n_layers")?;
    Ok(!layer.is_multiple_of(period.unwrap_or(FULL_ATTENTION_PERIOD)))
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    if let Some(window) = config::read_window(config, spec, slides)? {
        window.apply(spec);
        window.use_own_rope(spec, config::rope::sliding_theta(config)?);
    }
    if spec.reranker.is_none() {
        return Ok(());
    }
    if config.get::<String>("classifier_pooling")?.as_deref() == Some("mean") {
        spec.head.output = HeadOutput::Embedding(Pooling::Mean);
    }
    match config.get::<String>("classifier_activation")?.as_deref() {
        None | Some("gelu") => Ok(()),
        Some(other) => Err(Error::unsupported(
            &config.path,
            format!("the classifier_activation {other:?}"),
        )),
    }
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    let path = &keys.metadata.path;
    if let Some(name) = keys.get("hidden_activation")? {
        let activation = config::activation_named(path, name)?;
        for layer in &mut spec.layers {
            layer.ffn.mlp_mut().activation = activation;
        }
    }
    if let Some(mut window) = keys.window(spec.layers.len(), FULL_ATTENTION_PERIOD)? {
        // A period starts with its full layer here, and ends with it in other families.
        if let Ok(period) = keys.get("attention.sliding_window_pattern") {
            let period = period.unwrap_or(FULL_ATTENTION_PERIOD);
            let slides = |layer: usize| !layer.is_multiple_of(period);
            window.slides = (0..spec.layers.len()).map(slides).collect();
        }
        window.apply(spec);
        window.use_own_rope(spec, keys.require("rope.freq_base_swa")?);
    }
    if spec.reranker.is_none() {
        return Ok(());
    }
    // Files from before this key are pooled by the mean, as llama.cpp pooled them.
    if keys.get("classifier.pooling_type")? != Some(2i64) {
        spec.head.output = HeadOutput::Embedding(Pooling::Mean);
    }
    let key = "classifier.activation";
    keys.refuse_if(key, keys.get(key)?.is_some_and(|name: &str| name != "gelu"))
}

/// Its LayerNorms usually have none.
fn supply_norm_biases(tensors: &mut SourceTensors) {
    let norms = tensors
        .iter()
        .filter(|(name, _)| name.ends_with("norm.weight"));
    let zeros = |(name, weights): (&String, &SourceTensor)| {
        let mut zeros = weights.clone();
        zeros.transform = Transform::Zeros;
        (bias_of(name), zeros)
    };
    for (name, zeros) in Vec::from_iter(norms.map(zeros)) {
        tensors.entry(name).or_insert(zeros);
    }
}
