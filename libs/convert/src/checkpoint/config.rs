//! A model's shape from config.json. Absent optional keys take transformers' defaults.

use jitllm_container::{Experts, ModelSpec, Rope, RopePairing, Scales};
use serde_json::Value;

use super::json::Json;
use crate::Error;
use crate::family::Family;
use crate::rope::Scaling;

/// `tied_output` is left for the weights to decide.
pub(super) fn read(config: &Json, family: &Family, name: String) -> Result<ModelSpec, Error> {
    let (width, heads): (usize, usize) =
        (config.require("hidden_size")?, config.require("num_attention_heads")?);
    let head_size = config.get("head_dim")?.unwrap_or(width / heads.max(1));
    // transformers 5 moved the scaling, and theta with it, to `rope_parameters`.
    let rope_sections: Vec<Json> =
        [config.object("rope_scaling")?, config.object("rope_parameters")?].into_iter().flatten().collect();
    let mut theta = None;
    for section in rope_sections.iter().chain([config]) {
        theta = theta.or(section.get("rope_theta")?);
        if section.get("partial_rotary_factor")?.is_some_and(|factor: f64| factor != 1.0) {
            return Err(Error::unsupported(&config.path, "partial_rotary_factor"));
        }
    }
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
        context: config.get("max_position_embeddings")?.unwrap_or(2048),
        norm_epsilon: config.get("rms_norm_eps")?.unwrap_or(1e-6),
        rope: Rope {
            theta: theta.unwrap_or(10_000.0),
            dims: head_size,
            pairing: RopePairing::Halves,
            divisors: Vec::new(),
        },
        scales: if family.has_multipliers { multipliers(config)? } else { Scales::llama(head_size) },
        tied_output: false,
        experts: experts(config, family)?,
    };
    let check = |spec: &ModelSpec| spec.check().map_err(|why| Error::damaged(&config.path, why));
    check(&spec)?;
    refuse_variants(config, &spec)?;
    if let Some(scaling) = rope_sections.first().map(rope_scaling).transpose()?.flatten() {
        scaling.apply(&mut spec.rope);
    }
    check(&spec)?;
    Ok(spec)
}

fn multipliers(config: &Json) -> Result<Scales, Error> {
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
    } else if config.get::<usize>("num_local_experts")?.is_some_and(|count| count > 0) {
        Err(Error::unsupported(&config.path, format!("{} with experts", family.model_type)))
    } else {
        Ok(None)
    }
}

fn rope_scaling(section: &Json) -> Result<Option<Scaling>, Error> {
    let kind = section.get::<String>("rope_type")?.or(section.get("type")?);
    match kind.as_deref() {
        None if section.fields.contains_key("factor") => {
            Err(Error::unsupported(&section.path, "RoPE scaling with no type"))
        }
        None | Some("default") => Ok(None),
        Some("linear") => Ok(Some(Scaling::Linear { factor: section.require("factor")? })),
        Some("llama3") => Ok(Some(Scaling::Llama3 {
            factor: section.require("factor")?,
            low_frequency: section.require("low_freq_factor")?,
            high_frequency: section.require("high_freq_factor")?,
            original_context: section.require("original_max_position_embeddings")?,
        })),
        Some(kind) => Err(Error::unsupported(&section.path, format!("RoPE scaling of type {kind:?}"))),
    }
}

/// Settings that would change the arithmetic and that the spec cannot express.
fn refuse_variants(config: &Json, spec: &ModelSpec) -> Result<(), Error> {
    let unsupported = |feature: &str| Err(Error::unsupported(&config.path, feature));
    if config.get::<Value>("quantization_config")?.is_some() {
        let cause = "a checkpoint with quantization_config is not supported";
        return Err(Error::refused(&config.path, cause, "convert the unquantised checkpoint, or a GGUF"));
    }
    if let Some(activation) =
        config.get::<String>("hidden_act")?.filter(|name| name != "silu" && name != "swish")
    {
        return unsupported(&format!("the activation {activation:?}"));
    }
    for key in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        if config.get(key)? == Some(true) {
            return unsupported(key);
        }
    }
    if config.get("sliding_window")?.is_some_and(|window: usize| (1..spec.context).contains(&window)) {
        return unsupported("sliding_window");
    }
    Ok(())
}
