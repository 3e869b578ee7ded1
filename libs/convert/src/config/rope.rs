//! RoPE in config.json. transformers 5 moved the scaling, and theta with it, to `rope_parameters`.

use jitllm_model::{LongRope, ModelSpec, Rope};
use serde_json::Map;

use super::Json;
use crate::Error;
use crate::rope::{Scaling, Yarn, yarn_magnitude};

const SECTIONS: [&str; 2] = ["rope_parameters", "rope_scaling"];

/// No config has this key, so it holds only for a family that has an alias for it.
pub(crate) const ROTATED_SIZE: &str = "rotated values";

/// Sets the first RoPE, and checks the spec. A model without any is left alone.
pub(crate) fn read(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let first = spec
        .attentions()
        .find(|attention| attention.rope == Some(0));
    let head_size = first.or(spec.attentions().next()).map_or(2, |attention| {
        attention
            .latent
            .map_or(attention.head_size, |latent| latent.rope_size)
    });
    let Some(rope) = spec.ropes.first_mut() else {
        return Ok(());
    };
    let settings = gather(config)?;
    rope.theta = settings.get("rope_theta")?.unwrap_or(10_000.0);
    let share: Option<f64> = settings.get("partial_rotary_factor")?;
    let rotated = match share {
        Some(share) => (head_size as f64 * share) as usize,
        None => config.get(ROTATED_SIZE)?.unwrap_or(head_size),
    };
    // Its pairs and their frequencies are those of the whole head, but only the first ones turn.
    let is_proportional = settings.get::<String>("rope_type")?.as_deref() == Some("proportional");
    rope.dims = if is_proportional { head_size } else { rotated };
    spec.check()
        .map_err(|why| Error::invalid(&config.path, &why))?;
    if !is_proportional {
        return scale(&settings, spec);
    }
    let factor = settings.get("factor")?.unwrap_or(1.0);
    let divisor = |pair| {
        if pair < rotated / 2 {
            factor
        } else {
            Rope::STILL
        }
    };
    spec.ropes[0].divisors = (0..head_size / 2).map(divisor).collect();
    Ok(())
}

/// The theta of the layers with a sliding window, for families in which they have their own.
pub(crate) fn sliding_theta(config: &Json) -> Result<f32, Error> {
    let mut theta = config.get("rope_local_base_freq")?;
    for name in SECTIONS {
        let Some(section) = config.object(name)? else {
            continue;
        };
        let Some(sliding) = section.object("sliding_attention")? else {
            continue;
        };
        if let Some(kind) = sliding
            .get::<String>("rope_type")?
            .filter(|kind| kind != "default")
        {
            let feature = format!("RoPE scaling of type {kind:?} in layers with a window");
            return Err(Error::unsupported(&config.path, feature));
        }
        theta = sliding.get("rope_theta")?.or(theta);
    }
    Ok(theta.unwrap_or(10_000.0))
}

/// All of RoPE's settings as one object, in which the more specific place wins.
pub(crate) fn gather(config: &Json) -> Result<Json, Error> {
    let mut fields = Map::new();
    let outer = |key: &str| {
        let value = config.fields.get(key).filter(|value| !value.is_null())?;
        Some((key.to_owned(), value.clone()))
    };
    fields.extend(outer("rope_theta"));
    fields.extend(outer("partial_rotary_factor"));
    for name in SECTIONS {
        let Some(section) = config.object(name)? else {
            continue;
        };
        let mut own = section.object("full_attention")?.unwrap_or(section).fields;
        own.retain(|_, value| !value.is_null());
        if let Some(older_name) = own.remove("type") {
            own.entry("rope_type").or_insert(older_name);
        }
        fields.extend(own);
    }
    // Phi has it outside, and that one counts.
    fields.extend(outer("original_max_position_embeddings"));
    Ok(Json {
        path: config.path.clone(),
        fields,
    })
}

fn scale(settings: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let original_context = settings
        .get("original_max_position_embeddings")?
        .unwrap_or(spec.context);
    let factor = settings
        .get("factor")?
        .unwrap_or(spec.context as f64 / original_context as f64);
    let magnitude = |usual: f64| {
        let stated = settings.get("attention_factor");
        stated.map(|stated| stated.or(Some(usual as f32)))
    };
    let rope = &mut spec.ropes[0];
    let scaling = match settings.get::<String>("rope_type")?.as_deref() {
        None if settings.fields.contains_key("factor") => {
            return Err(Error::unsupported(
                &settings.path,
                "RoPE scaling with no type",
            ));
        }
        None | Some("default") => return Ok(()),
        // Phi's first files called it by two other names.
        Some("longrope" | "su" | "yarn") if settings.fields.contains_key("long_factor") => {
            rope.divisors = settings.require("short_factor")?;
            rope.long = Some(LongRope {
                original_context,
                divisors: settings.require("long_factor")?,
            });
            let growth = factor.max(1.0).ln() / (original_context as f64).ln();
            rope.magnitude = magnitude((1.0 + growth).sqrt())?;
            return Ok(());
        }
        Some("linear") => Scaling::Linear {
            factor: settings.require("factor")?,
        },
        Some("llama3") => Scaling::Llama3 {
            factor: settings.require("factor")?,
            low_frequency: settings.require("low_freq_factor")?,
            high_frequency: settings.require("high_freq_factor")?,
            original_context: original_context as f64,
        },
        Some("yarn") => {
            let weights = settings
                .get::<f64>("mscale")?
                .zip(settings.get::<f64>("mscale_all_dim")?);
            let (weight, counterweight) =
                weights.filter(|(a, b)| a * b != 0.0).unwrap_or((1.0, 0.0));
            rope.magnitude =
                magnitude(yarn_magnitude(factor, weight) / yarn_magnitude(factor, counterweight))?;
            Scaling::Yarn(Yarn {
                factor,
                original_context,
                turns: [settings.get("beta_fast")?, settings.get("beta_slow")?],
                whole_pairs: settings.get("truncate")?.unwrap_or(true),
            })
        }
        Some(kind) => {
            return Err(Error::unsupported(
                &settings.path,
                format!("RoPE scaling of type {kind:?}"),
            ));
        }
    };
    scaling.apply(rope, &mut spec.context);
    Ok(())
}
