//! Reads the settings of config.json that families share. Absent keys take transformers' defaults.

pub(crate) mod json;
pub(crate) mod rope;

use std::path::Path;

use jitllm_model::{Activation, Experts, LlamaShape, Mixer, ModelSpec, Rope, RopePairing, Routing};
pub(crate) use json::Json;

use crate::Error;
use crate::sliding_window::SlidingWindow;

/// Says whether a layer has the sliding window, for a config that does not list its layers' types.
pub(crate) type SlidingRule = fn(&Json, &ModelSpec, usize) -> Result<bool, Error>;

/// A checked Llama of the config's sizes.
pub(crate) fn read_llama(config: &Json, name: String) -> Result<ModelSpec, Error> {
    let width: usize = config.require("hidden_size")?;
    let heads: usize = config.require("num_attention_heads")?;
    let head_size = config.get("head_dim")?.unwrap_or(width / heads.max(1));
    let shape = LlamaShape {
        layers: config.require("num_hidden_layers")?,
        width,
        ffn_width: config.require("intermediate_size")?,
        heads,
        kv_heads: config.get("num_key_value_heads")?.unwrap_or(heads),
        head_size,
        vocab_size: config.require("vocab_size")?,
        context: config.get("max_position_embeddings")?.unwrap_or(2048),
        norm_epsilon: config.get("rms_norm_eps")?.unwrap_or(1e-6),
        rope: Rope::plain(10_000.0, head_size / 2 * 2, RopePairing::Halves),
    };
    let invalid = |why| Error::invalid(&config.path, &why);
    ModelSpec::check_layer_count(shape.layers).map_err(invalid)?;
    let spec = ModelSpec::llama(name, shape);
    spec.check().map_err(invalid)?;
    Ok(spec)
}

pub(crate) fn activation_named(path: &Path, name: &str) -> Result<Activation, Error> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::GeluTanh),
        other => Err(Error::unsupported(
            path,
            format!("the activation {other:?}"),
        )),
    }
}

pub(crate) fn activation(config: &Json) -> Result<Option<Activation>, Error> {
    let name: Option<String> = config.get("hidden_act")?;
    name.map(|name| activation_named(&config.path, &name))
        .transpose()
}

pub(crate) fn read_activation(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let activation = activation(config)?.unwrap_or(Activation::Silu);
    for layer in &mut spec.layers {
        layer.ffn.mlp_mut().activation = activation;
    }
    Ok(())
}

/// Gives every layer the config's experts.
pub(crate) fn read_experts(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let experts = Experts {
        count: config.require("num_local_experts")?,
        used: config.require("num_experts_per_tok")?,
    };
    let routing = match config.get("norm_topk_prob")? {
        Some(false) => Routing::SoftmaxOverAll,
        Some(true) | None => Routing::SoftmaxOverUsed,
    };
    spec.use_experts(experts, routing);
    Ok(())
}

/// A list with one of the `known` names for each layer.
pub(crate) fn layer_types(
    config: &Json,
    key: &str,
    spec: &ModelSpec,
    known: &[&str],
) -> Result<Option<Vec<String>>, Error> {
    let Some(types) = config.get::<Vec<String>>(key)? else {
        return Ok(None);
    };
    if let Some(other) = types.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::unsupported(
            &config.path,
            format!("a layer of the type {other:?}"),
        ));
    }
    if types.len() < spec.layers.len() {
        return Err(Error::damaged(
            &config.path,
            format!("{key} has too few entries"),
        ));
    }
    Ok(Some(types))
}

/// Gives `mixer` to the layers that `layer_types` says are recurrent, or else that `otherwise` does.
pub(crate) fn read_recurrent_layers(
    config: &Json,
    spec: &mut ModelSpec,
    mixer: Mixer,
    otherwise: impl Fn(usize) -> bool,
) -> Result<(), Error> {
    let known = [
        "full_attention",
        "attention",
        "linear_attention",
        "mamba",
        "conv",
    ];
    let types = layer_types(config, "layer_types", spec, &known)?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let is_recurrent = match &types {
            Some(types) => known[2..].contains(&types[index].as_str()),
            None => otherwise(index),
        };
        if is_recurrent {
            layer.mixer = mixer;
        }
    }
    Ok(())
}

/// The size of the sliding window, unless there is none or it is switched off.
pub(crate) fn window_size(config: &Json) -> Result<Option<usize>, Error> {
    let is_off = config.get("use_sliding_window")? == Some(false);
    let size: Option<usize> = config.get("sliding_window")?;
    Ok(size.filter(|size| *size > 0 && !is_off))
}

pub(crate) fn read_window(
    config: &Json,
    spec: &ModelSpec,
    rule: SlidingRule,
) -> Result<Option<SlidingWindow>, Error> {
    let Some(size) = window_size(config)? else {
        return Ok(None);
    };
    let types: Option<Vec<String>> = config.get("layer_types")?;
    let slides = |layer: usize| match &types {
        Some(types) => Ok(types
            .get(layer)
            .is_some_and(|kind| kind == "sliding_attention")),
        None => rule(config, spec, layer),
    };
    let slides = (0..spec.layers.len())
        .map(slides)
        .collect::<Result<_, _>>()?;
    Ok(Some(SlidingWindow { size, slides }))
}
