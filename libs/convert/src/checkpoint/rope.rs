//! RoPE in config.json. transformers 5 moved the scaling, and theta with it, to `rope_parameters`.

use jitllm_container::{LongRope, ModelSpec};

use super::json::Json;
use crate::Error;
use crate::family::{Family, Windows};
use crate::rope::{Scaling, Yarn, yarn_magnitude};

/// Sets the RoPE of a checked spec, and returns the theta of the layers with a window if they have their own.
pub(super) fn read(
    config: &Json,
    family: &Family,
    spec: &mut ModelSpec,
) -> Result<Option<f32>, Error> {
    // One object, in which the more specific place wins.
    let mut all = Json {
        path: config.path.clone(),
        fields: Default::default(),
    };
    let mut local = None;
    let outer = |key: &str| {
        Some((
            key.to_owned(),
            config
                .fields
                .get(key)
                .filter(|value| !value.is_null())?
                .clone(),
        ))
    };
    all.fields.extend(
        ["rope_theta", "partial_rotary_factor"]
            .into_iter()
            .filter_map(outer),
    );
    for section in [
        config.object("rope_parameters")?,
        config.object("rope_scaling")?,
    ]
    .into_iter()
    .flatten()
    {
        local = section.object("sliding_attention")?.or(local);
        let section = section.object("full_attention")?.unwrap_or(section);
        let named = |(key, value): (String, _)| {
            (
                if key == "type" {
                    "rope_type".into()
                } else {
                    key
                },
                value,
            )
        };
        let (new, old): (Vec<_>, Vec<_>) = section
            .fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .partition(|(key, _)| key == "rope_type");
        all.fields.extend(old.into_iter().chain(new).map(named));
    }
    // Phi has it outside, and that one counts.
    all.fields.extend(outer("original_max_position_embeddings"));

    spec.rope.theta = all.get("rope_theta")?.unwrap_or(10_000.0);
    spec.rope.dims =
        (spec.head_size as f64 * all.get("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
    if spec.traits.encoder {
        spec.rope.dims = spec.head_size / 2 * 2;
    }
    spec.check()
        .map_err(|why| Error::damaged(&config.path, why))?;
    scale(&all, spec)?;
    if family.windows != Windows::Local {
        return Ok(None);
    }
    let kind = local
        .as_ref()
        .map(|local| local.get::<String>("rope_type"))
        .transpose()?
        .flatten();
    if let Some(kind) = kind.filter(|kind| kind != "default") {
        return Err(Error::unsupported(
            &config.path,
            format!("RoPE scaling of type {kind:?} in layers with a window"),
        ));
    }
    let theta = local
        .map(|local| local.get("rope_theta"))
        .transpose()?
        .flatten();
    Ok(Some(
        theta
            .or(config.get("rope_local_base_freq")?)
            .unwrap_or(10_000.0),
    ))
}

fn scale(rope: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let original_context = rope
        .get("original_max_position_embeddings")?
        .unwrap_or(spec.context);
    let factor = rope
        .get("factor")?
        .unwrap_or(spec.context as f64 / original_context as f64);
    let magnitude =
        |usual: f64| Ok::<_, Error>(Some(rope.get("attention_factor")?.unwrap_or(usual as f32)));
    let scaling = match rope.get::<String>("rope_type")?.as_deref() {
        None if rope.fields.contains_key("factor") => {
            return Err(Error::unsupported(&rope.path, "RoPE scaling with no type"));
        }
        None | Some("default") => return Ok(()),
        // Phi's first files called it by two other names.
        Some("longrope" | "su" | "yarn") if rope.fields.contains_key("long_factor") => {
            spec.rope.divisors = rope.require("short_factor")?;
            spec.rope.long = Some(LongRope {
                original_context,
                divisors: rope.require("long_factor")?,
            });
            spec.rope.magnitude =
                magnitude((1.0 + factor.max(1.0).ln() / (original_context as f64).ln()).sqrt())?;
            return Ok(());
        }
        Some("linear") => Scaling::Linear {
            factor: rope.require("factor")?,
        },
        Some("llama3") => Scaling::Llama3 {
            factor: rope.require("factor")?,
            low_frequency: rope.require("low_freq_factor")?,
            high_frequency: rope.require("high_freq_factor")?,
            original_context: original_context as f64,
        },
        Some("yarn") => {
            let weights = rope
                .get::<f64>("mscale")?
                .zip(rope.get::<f64>("mscale_all_dim")?)
                .filter(|(a, b)| a * b != 0.0);
            let (weight, counterweight) = weights.unwrap_or((1.0, 0.0));
            spec.rope.magnitude =
                magnitude(yarn_magnitude(factor, weight) / yarn_magnitude(factor, counterweight))?;
            let turns = [rope.get("beta_fast")?, rope.get("beta_slow")?];
            Scaling::Yarn(Yarn {
                factor,
                original_context,
                turns,
                whole_pairs: rope.get("truncate")?.unwrap_or(true),
            })
        }
        Some(kind) => {
            return Err(Error::unsupported(
                &rope.path,
                format!("RoPE scaling of type {kind:?}"),
            ));
        }
    };
    scaling.apply(spec);
    Ok(())
}
