//! A model's shape from config.json. Absent optional keys take transformers' defaults.

use std::collections::BTreeSet;

use jitllm_container::{
    Activation, Experts, ModelSpec, Pooling, Rope, RopePairing, Scales, Window,
};
use serde_json::Value;

use super::json::Json;
use super::rope;
use crate::Error;
use crate::family::{Family, Kind, Windows};

/// The family, and the language model's settings under Llama's keys.
pub(super) fn find_family(file: &Json) -> Result<(&'static Family, Json), Error> {
    let model_type: String = file.require("model_type")?;
    let inner = file
        .object("text_config")?
        .filter(|_| model_type == "gemma3");
    let family = Family::find(
        &file.path,
        if inner.is_some() {
            "gemma3_text"
        } else {
            &model_type
        },
        |family| family.model_type,
    )?;
    let mut fields: serde_json::Map<String, Value> =
        serde_json::from_str(family.defaults).unwrap_or_default();
    fields.extend(inner.as_ref().unwrap_or(file).fields.clone());
    fields.extend(
        file.fields
            .get_key_value("quantization_config")
            .map(|(key, value)| (key.clone(), value.clone())),
    );
    for (key, own) in family.aliases {
        fields.extend(
            fields
                .get(*own)
                .filter(|value| !value.is_null())
                .map(|value| (key.to_string(), value.clone())),
        );
    }
    Ok((
        family,
        Json {
            path: file.path.clone(),
            fields,
        },
    ))
}

/// The rows of the position table that come before the first position's.
pub(super) fn position_offset(config: &Json, family: &Family) -> Result<usize, Error> {
    Ok(if family.kind == Kind::Roberta {
        config
            .get::<u16>("pad_token_id")?
            .map_or(2, |id| usize::from(id) + 1)
    } else {
        0
    })
}

/// Biases and `tied_output` are left for the weights to decide.
pub(super) fn read(config: &Json, family: &Family, name: String) -> Result<ModelSpec, Error> {
    let width: usize = config.require("hidden_size")?;
    let heads: usize = config.require("num_attention_heads")?;
    let head_size = config.get("head_dim")?.unwrap_or(width / heads.max(1));
    let positions: usize = config.get("max_position_embeddings")?.unwrap_or(2048);
    let mut spec = ModelSpec {
        name,
        architecture: family.architecture.into(),
        layers: config.require("num_hidden_layers")?,
        width,
        ffn_width: config.require("intermediate_size")?,
        heads,
        kv_heads: config.get("num_key_value_heads")?.unwrap_or(heads),
        head_size,
        vocab_size: config.require("vocab_size")?,
        context: positions.saturating_sub(position_offset(config, family)?),
        norm_epsilon: config.get("rms_norm_eps")?.unwrap_or(1e-6),
        rope: Rope::plain(10_000.0, head_size / 2 * 2, RopePairing::Halves),
        scales: scales(config, family, width, head_size)?,
        tied_output: false,
        experts: experts(config, family)?,
        traits: family.traits(),
    };
    spec.traits.pooling = spec.traits.encoder.then_some(Pooling::Mean);
    let check = |spec: &ModelSpec| {
        spec.check()
            .map_err(|why| Error::damaged(&config.path, why))
    };
    check(&spec)?;
    refuse_variants(config)?;
    spec.traits.activation = match config.get::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Activation::Silu,
        Some("gelu") => Activation::Gelu,
        Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Activation::GeluTanh,
        Some(other) => {
            return Err(Error::unsupported(
                &config.path,
                format!("the activation {other:?}"),
            ));
        }
    };
    spec.traits.softmax_over_all_experts =
        family.has_experts && config.get("norm_topk_prob")? == Some(false);
    if family.skips_rope {
        // In spite of its name, the list has a 1 for each layer that rotates.
        let listed = config.get::<Vec<u8>>("no_rope_layers")?;
        let every = config.get("no_rope_layer_interval")?.unwrap_or(4);
        let skips = |layer: &usize| {
            listed
                .as_ref()
                .map_or((layer + 1).is_multiple_of(every), |list| {
                    list.get(*layer) == Some(&0)
                })
        };
        spec.traits.unrotated = (0..spec.layers).filter(skips).collect();
    }
    let local_theta = rope::read(config, family, &mut spec)?;
    spec.traits.window = window(config, family, &spec, local_theta)?;
    check(&spec)?;
    Ok(spec)
}

fn scales(config: &Json, family: &Family, width: usize, head_size: usize) -> Result<Scales, Error> {
    if !family.has_multipliers {
        let size = if family.kind == Kind::Gemma {
            config.require("query_pre_attn_scalar")?
        } else {
            head_size as f32
        };
        return Ok(Scales {
            embedding: family.embedding_scale(width),
            attention: 1.0 / size.sqrt(),
            ..Scales::llama(head_size)
        });
    }
    let factor = |key| config.get::<f32>(key).map(|factor| factor.unwrap_or(1.0));
    Ok(Scales {
        embedding: factor("embedding_multiplier")?,
        attention: factor("attention_multiplier")?,
        residual: factor("residual_multiplier")?,
        logits: factor("logits_scaling")?.recip(),
    })
}

fn experts(config: &Json, family: &Family) -> Result<Option<Experts>, Error> {
    if family.has_experts {
        Ok(Some(Experts {
            count: config.require("num_local_experts")?,
            used: config.require("num_experts_per_tok")?,
        }))
    } else if config
        .get::<usize>("num_local_experts")?
        .is_some_and(|count| count > 0)
    {
        Err(Error::unsupported(
            &config.path,
            format!("{} with experts", family.model_type),
        ))
    } else {
        Ok(None)
    }
}

fn window(
    config: &Json,
    family: &Family,
    spec: &ModelSpec,
    theta: Option<f32>,
) -> Result<Option<Window>, Error> {
    let is_off = config.get("use_sliding_window")? == Some(false);
    let size = config
        .get::<usize>("sliding_window")?
        .filter(|size| !is_off && *size > 0 && (*size < spec.context || theta.is_some()));
    let Some(size) = size else { return Ok(None) };
    let first = config.get("max_window_layers")?.unwrap_or(28);
    let period = config.get("sliding_window_pattern")?.unwrap_or(6);
    let listed = config.get::<Vec<String>>("layer_types")?;
    let slides = |layer: &usize| match (&listed, family.windows) {
        (Some(types), _) => types
            .get(*layer)
            .is_some_and(|kind| kind == "sliding_attention"),
        (None, Windows::Never | Windows::All) => true,
        (None, Windows::Later) => *layer >= first,
        (None, Windows::Local) => !(layer + 1).is_multiple_of(period),
        (None, Windows::Unrotated) => spec.traits.unrotated.contains(layer),
    };
    let layers: BTreeSet<_> = (0..spec.layers).filter(slides).collect();
    if family.windows == Windows::Never {
        return Err(Error::unsupported(
            &config.path,
            format!("{} with a sliding_window", family.model_type),
        ));
    }
    Ok((!layers.is_empty()).then_some(Window {
        size,
        layers,
        theta,
    }))
}

/// Settings that would change the arithmetic and that the spec cannot express.
fn refuse_variants(config: &Json) -> Result<(), Error> {
    if config.get::<Value>("quantization_config")?.is_some() {
        let cause = "a checkpoint with quantization_config is not supported";
        return Err(Error::refused(
            &config.path,
            cause,
            "convert the unquantised checkpoint, or a GGUF",
        ));
    }
    let harmless = [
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
    let differs = |(key, usual): &(&str, &str)| {
        config
            .fields
            .get(*key)
            .is_some_and(|value| !value.is_null() && Some(value) != usual.parse().ok().as_ref())
    };
    harmless
        .into_iter()
        .find(differs)
        .map_or(Ok(()), |(key, _)| {
            Err(Error::unsupported(
                &config.path,
                format!("the setting {key}"),
            ))
        })
}
