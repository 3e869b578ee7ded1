//! Makes a model's spec from GGUF keys: a Llama first, and then what its family changes.

use jitllm_model::{
    Experts, HeadOutput, LlamaShape, LongRope, ModelSpec, Pooling, Rope, Routing, names,
};

use crate::Error;
use crate::family::Family;
use crate::gguf_keys::GgufKeys;
use crate::gguf_keys::metadata::Metadata;
use crate::rope::{Scaling, Yarn, yarn_magnitude};
use crate::tensors::SourceTensors;

/// Removes from `tensors` those that are settings rather than weights.
pub(super) fn read(
    metadata: &Metadata,
    family: &Family,
    tensors: &mut SourceTensors,
) -> Result<ModelSpec, Error> {
    let keys = GgufKeys {
        metadata,
        architecture: family.architecture,
    };
    let mut spec = read_llama(&keys, family, tensors)?;
    spec.architecture = family.architecture.into();
    (family.describe)(&mut spec);
    refuse_unsupported(&keys, &spec)?;
    read_pooling(&keys, &mut spec)?;
    read_rope_scaling(&keys, &mut spec, tensors)?;
    if let Some(scale) = keys.factor("attention.scale")? {
        for attention in spec.attentions_mut() {
            attention.scale = scale;
        }
    }
    if let Some(window) = keys.window(spec.layers.len(), 0)?
        && window.size < spec.context
    {
        keys.refuse_if("attention.sliding_window", !spec.is_causal())?;
        window.apply(&mut spec);
    }
    (family.read_gguf)(&keys, &mut spec)?;
    spec.check()
        .map_err(|why| Error::invalid(&metadata.path, &why))?;
    Ok(spec)
}

/// A checked Llama of the file's sizes, with its experts.
fn read_llama(
    keys: &GgufKeys,
    family: &Family,
    tensors: &SourceTensors,
) -> Result<ModelSpec, Error> {
    let path = &keys.metadata.path;
    let width: usize = keys.require("embedding_length")?;
    let heads: usize = keys.require("attention.head_count")?;
    let head_size = keys
        .get("attention.key_length")?
        .unwrap_or(width / heads.max(1));
    let Some(embedding) = tensors.get(names::EMBEDDING) else {
        return Err(Error::damaged(
            path,
            format!("tensor {} is missing", names::EMBEDDING),
        ));
    };
    // Mixtral's architecture is `llama`, so any family may have experts.
    let experts = match keys.get("expert_count")? {
        None | Some(0) => None,
        Some(count) => Some(Experts {
            count,
            used: keys.require("expert_used_count")?,
        }),
    };
    let ffn_width = match keys.get("expert_feed_forward_length")? {
        Some(expert_width) if experts.is_some() => expert_width,
        _ => keys.require("feed_forward_length")?,
    };
    let shape = LlamaShape {
        layers: keys.require("block_count")?,
        width,
        ffn_width,
        heads,
        kv_heads: keys.get("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        vocab_size: embedding.shape.first().map_or(0, |rows| *rows as usize),
        context: keys.require("context_length")?,
        norm_epsilon: keys.require(family.gguf_epsilon_key)?,
        rope: Rope::plain(
            keys.get("rope.freq_base")?.unwrap_or(10_000.0),
            keys.get("rope.dimension_count")?
                .unwrap_or(head_size / 2 * 2),
            family.gguf_pairing,
        ),
    };
    let file_stem = || {
        path.file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let name = keys.metadata.get("general.name")?.unwrap_or_else(file_stem);
    let invalid = |why| Error::invalid(path, &why);
    ModelSpec::check_layer_count(shape.layers).map_err(invalid)?;
    let mut spec = ModelSpec::llama(name, shape);
    if let Some(experts) = experts {
        spec.use_experts(experts, Routing::SoftmaxOverUsed);
    }
    spec.check().map_err(invalid)?;
    Ok(spec)
}

fn refuse_unsupported(keys: &GgufKeys, spec: &ModelSpec) -> Result<(), Error> {
    let key = "attention.value_length";
    if let Some(size) = keys.get::<usize>(key)? {
        keys.refuse_if(
            key,
            spec.attentions()
                .any(|attention| attention.head_size != size),
        )?;
    }
    let key = "attention.causal";
    keys.refuse_if(key, keys.get(key)? == Some(!spec.is_causal()))?;
    for key in [
        "final_logit_softcapping",
        "attn_logit_softcapping",
        "rope.scaling.yarn_log_multiplier",
    ] {
        keys.refuse_if(key, keys.factor(key)?.is_some())?;
    }
    Ok(())
}

fn read_pooling(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    let pooling = match keys.get("pooling_type")?.unwrap_or(0i64) {
        0 => return Ok(()),
        1 if !spec.is_causal() => Pooling::Mean,
        2 if !spec.is_causal() => Pooling::First,
        3 => Pooling::Last,
        kind => {
            let feature = format!("pooling_type {kind} in this architecture");
            return Err(Error::unsupported(&keys.metadata.path, feature));
        }
    };
    spec.head.output = HeadOutput::Embedding(pooling);
    Ok(())
}

fn read_rope_scaling(
    keys: &GgufKeys,
    spec: &mut ModelSpec,
    tensors: &mut SourceTensors,
) -> Result<(), Error> {
    let Some(rope) = spec.ropes.first_mut() else {
        return Ok(());
    };
    let pairs = rope.dims / 2;
    let mut divisors = |name: &str| {
        tensors
            .remove(name)
            .map(|tensor| tensor.read_vector(pairs))
            .transpose()
    };
    let plain = divisors("rope_freqs.weight")?;
    let short = divisors("rope_factors_short.weight")?;
    let long = divisors("rope_factors_long.weight")?;
    let original_context = keys
        .get("rope.scaling.original_context_length")?
        .unwrap_or(spec.context);
    rope.divisors = plain.or(short).unwrap_or_default();
    rope.long = long.map(|divisors| LongRope {
        original_context,
        divisors,
    });
    rope.magnitude = keys.factor("rope.scaling.attn_factor")?;

    let factor = keys
        .factor("rope.scaling.factor")?
        .or(keys.factor("rope.scale_linear")?);
    let factor = factor.map_or(1.0, f64::from);
    let scaling = match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" => return Ok(()),
        "longrope" if rope.long.is_some() => return Ok(()),
        "linear" | "yarn" if factor == 1.0 => return Ok(()),
        "linear" => Scaling::Linear { factor },
        "yarn" => {
            let usual = yarn_magnitude(factor, 1.0) as f32;
            let magnitude = keys
                .factor("rope.scaling.yarn_attn_factor")?
                .unwrap_or(usual);
            rope.magnitude = Some(magnitude * rope.magnitude.unwrap_or(1.0));
            Scaling::Yarn(Yarn {
                factor,
                original_context,
                turns: [
                    keys.factor("rope.scaling.yarn_beta_fast")?.map(f64::from),
                    keys.factor("rope.scaling.yarn_beta_slow")?.map(f64::from),
                ],
                whole_pairs: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true),
            })
        }
        kind => {
            let feature = format!("RoPE scaling of type {kind:?}");
            return Err(Error::unsupported(&keys.metadata.path, feature));
        }
    };
    scaling.apply(rope, &mut spec.context);
    Ok(())
}
