//! The BERT encoders, which make embeddings or rerank.

use jitllm_model::names::*;
use jitllm_model::{Activation, HeadOutput, Mask, ModelSpec, PooledActivation, Pooling, Reranker};

use super::definition::Family;
use super::llama::LLAMA;
use crate::config::Json;
use crate::rename::Rule::{self, LastNorm, Layer, Model};
use crate::tensors::SourceTensors;
use crate::{Error, pooled};

pub(super) const BERT: Family = Family {
    architecture: "bert",
    model_type: "bert",
    describe,
    as_reranker: Some(|spec| {
        add_classifier(spec, Reranker::Bert);
        spec.embedding.token_types = Some(2);
    }),
    defaults: r#"{"hidden_act": "gelu", "rms_norm_eps": 1e-12, "max_position_embeddings": 512}"#,
    aliases: &[("rms_norm_eps", "layer_norm_eps")],
    checkpoint_tensors: &[EMBEDDINGS, BERT_LAYERS, BERT_CLASSIFIER],
    prepare_tensors: |_, spec, tensors| keep_positions(0, spec, tensors),
    gguf_epsilon_key: "attention.layer_norm_epsilon",
    gguf_tensors: GGUF,
    ..LLAMA
};

pub(super) const DISTILBERT: Family = Family {
    model_type: "distilbert",
    as_reranker: None,
    aliases: &[
        ("hidden_size", "dim"),
        ("intermediate_size", "hidden_dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
        ("hidden_act", "activation"),
    ],
    checkpoint_tensors: &[EMBEDDINGS, DISTILBERT_LAYERS],
    ..BERT
};

pub(super) const ROBERTA: Family = Family {
    model_type: "roberta",
    as_reranker: Some(|spec| add_classifier(spec, Reranker::Roberta)),
    read_config: |config, spec| {
        spec.context = spec.context.saturating_sub(first_position(config)?);
        Ok(())
    },
    prepare_tensors: |config, spec, tensors| keep_positions(first_position(config)?, spec, tensors),
    checkpoint_tensors: &[EMBEDDINGS, BERT_LAYERS, ROBERTA_CLASSIFIER],
    ..BERT
};

pub(super) const XLM_ROBERTA: Family = Family {
    model_type: "xlm-roberta",
    ..ROBERTA
};

fn describe(spec: &mut ModelSpec) {
    spec.use_bert_layers();
    spec.head.output = HeadOutput::Embedding(Pooling::Mean);
    for layer in &mut spec.layers {
        layer.ffn.mlp_mut().activation = Activation::Gelu;
    }
}

/// Makes an encoder that pools by the mean, and changes nothing else.
pub(super) fn make_bidirectional(spec: &mut ModelSpec) {
    spec.head.output = HeadOutput::Embedding(Pooling::Mean);
    for attention in spec.attentions_mut() {
        attention.mask = Mask::Bidirectional;
    }
}

fn add_classifier(spec: &mut ModelSpec, format: Reranker) {
    let hidden = pooled::layer(spec.width, PooledActivation::Tanh);
    pooled::make_reranker(spec, format, Pooling::First, Some(hidden));
}

/// RoBERTa numbers its positions from one past the padding token's id.
fn first_position(config: &Json) -> Result<usize, Error> {
    let padding: Option<u16> = config.get("pad_token_id")?;
    Ok(padding.map_or(2, |id| usize::from(id) + 1))
}

fn keep_positions(
    first: usize,
    spec: &ModelSpec,
    tensors: &mut SourceTensors,
) -> Result<(), Error> {
    if let Some(table) = tensors.get_mut(POSITIONS) {
        *table = table.rows(first, spec.context)?;
    }
    Ok(())
}

/// The norm of the embeddings counts as the start of the first layer.
pub(super) const FIRST_NORM: &str = "blk.0.attn_norm.weight";

pub(super) const EMBEDDINGS: &[Rule] = &[
    Model("embeddings.word_embeddings", EMBEDDING),
    Model("embeddings.position_embeddings", POSITIONS),
    Model("embeddings.token_type_embeddings", TOKEN_TYPE),
    Model("embeddings.LayerNorm", FIRST_NORM),
];

const BERT_LAYERS: &[Rule] = &[
    Layer("encoder.layer.#.attention.self.query", ATTN_Q),
    Layer("encoder.layer.#.attention.self.key", ATTN_K),
    Layer("encoder.layer.#.attention.self.value", ATTN_V),
    Layer("encoder.layer.#.attention.output.dense", ATTN_OUTPUT),
    Layer("encoder.layer.#.attention.output.LayerNorm", FFN_NORM),
    Layer("encoder.layer.#.intermediate.dense", FFN_UP),
    Layer("encoder.layer.#.output.dense", FFN_DOWN),
    LastNorm("encoder.layer.#.output.LayerNorm"),
];

const BERT_CLASSIFIER: &[Rule] = &[
    Model("pooler.dense", pooled::FIRST),
    Model("classifier", pooled::SECOND),
];

const ROBERTA_CLASSIFIER: &[Rule] = &[
    Model("classifier.dense", pooled::FIRST),
    Model("classifier.out_proj", pooled::SECOND),
];

const DISTILBERT_LAYERS: &[Rule] = &[
    Layer("transformer.layer.#.attention.q_lin", ATTN_Q),
    Layer("transformer.layer.#.attention.k_lin", ATTN_K),
    Layer("transformer.layer.#.attention.v_lin", ATTN_V),
    Layer("transformer.layer.#.attention.out_lin", ATTN_OUTPUT),
    Layer("transformer.layer.#.sa_layer_norm", FFN_NORM),
    Layer("transformer.layer.#.ffn.lin1", FFN_UP),
    Layer("transformer.layer.#.ffn.lin2", FFN_DOWN),
    LastNorm("transformer.layer.#.output_layer_norm"),
];

const GGUF: &[Rule] = &[
    Model("cls", pooled::FIRST),
    Model("cls.output", pooled::SECOND),
    Model("token_embd_norm", FIRST_NORM),
    Layer("blk.#.attn_output_norm", FFN_NORM),
    LastNorm("blk.#.layer_output_norm"),
];
