//! Makes a model's spec from config.json: a Llama first, and then what its family changes.

use jitllm_model::ModelSpec;
use serde_json::Value;

use crate::Error;
use crate::config::{self, Json};
use crate::family::Family;

/// Settings that would change the arithmetic in ways that a spec cannot express, each with the
/// value at which it changes nothing.
const UNSUPPORTED_SETTINGS: [(&str, &str); 9] = [
    ("rope_interleaved", "false"),
    ("use_bidirectional_attention", "false"),
    ("add_cross_attention", "false"),
    ("is_causal", "true"),
    ("attn_logit_softcapping", "null"),
    ("final_logit_softcapping", "null"),
    ("mlp_only_layers", "[]"),
    ("decoder_sparse_step", "1"),
    ("position_embedding_type", r#""absolute""#),
];

/// The family, and the language model's settings under Llama's keys.
pub(super) fn find_family(file: &Json) -> Result<(&'static Family, Json), Error> {
    let model_type: String = file.require("model_type")?;
    let (mut family, is_multimodal) = Family::of_model_type(&file.path, &model_type)?;
    let mut own = file.fields.clone();
    if let Some(text) = file.object("text_config")?.filter(|_| is_multimodal) {
        let text_type: Option<String> = text.get("model_type")?;
        let is_other = |own: &String| *own != model_type && own != family.model_type;
        if let Some(text_type) = text_type.filter(is_other) {
            (family, _) = Family::of_model_type(&file.path, &text_type)?;
        }
        own = text.fields;
    }
    for key in ["quantization_config", "tie_word_embeddings"] {
        own.extend(
            file.fields
                .get(key)
                .map(|value| (key.into(), value.clone())),
        );
    }
    let config = Json::completed(&file.path, own, family.defaults, family.aliases);
    Ok((family, config))
}

/// Biases, and whether the head is tied, are left for the weights to decide.
pub(super) fn read(
    config: &Json,
    family: &Family,
    name: String,
    is_reranker: bool,
) -> Result<ModelSpec, Error> {
    let mut spec = config::read_llama(config, name)?;
    spec.architecture = family.architecture.into();
    refuse_unsupported(config, family)?;
    (family.describe)(&mut spec);
    if let Some(as_reranker) = family.as_reranker.filter(|_| is_reranker) {
        as_reranker(&mut spec);
    }
    config::read_activation(config, &mut spec)?;
    (family.read_config)(config, &mut spec)?;
    config::rope::read(config, &mut spec)?;

    let lacks = |feature: &str| {
        let model_type = family.model_type;
        Error::unsupported(&config.path, format!("{model_type} with {feature}"))
    };
    let stated_experts: Option<usize> = config.get("num_local_experts")?;
    if spec.experts().is_none() && stated_experts.is_some_and(|count| count > 0) {
        return Err(lacks("experts"));
    }
    if config::window_size(config)?.is_some_and(|size| size < spec.context) {
        let rule = family
            .sliding_layers
            .ok_or_else(|| lacks("a sliding_window"))?;
        if let Some(window) = config::read_window(config, &spec, rule)? {
            window.apply(&mut spec);
        }
    }
    spec.check()
        .map_err(|why| Error::invalid(&config.path, &why))?;
    Ok(spec)
}

fn refuse_unsupported(config: &Json, family: &Family) -> Result<(), Error> {
    super::Quantization::read(config)?;
    for (key, harmless) in UNSUPPORTED_SETTINGS {
        let value: Option<Value> = config.get(key)?;
        if !family.own_keys.contains(&key) && value.is_some() && value != harmless.parse().ok() {
            return Err(Error::unsupported(
                &config.path,
                format!("the setting {key}"),
            ));
        }
    }
    Ok(())
}
