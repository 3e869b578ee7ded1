//! Makes a model's spec from GGUF keys: a Llama first, and then what its family changes.

use std::ops::Range;

use jitllm_model::{
    Experts, FeedForward, HeadOutput, LlamaShape, LongRope, ModelSpec, MoeSpec, Pooling, Rope,
    Routing, SharedExpert, names,
};

use crate::Error;
use crate::family::Family;
use crate::gguf_keys::GgufKeys;
use crate::source_model::ROTATED_WEIGHTS;

use crate::rope::{Scaling, Yarn, yarn_magnitude};
use crate::tensors::SourceTensors;

const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
/// Tensors that hold RoPE's divisors.
const PLAIN_FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";

/// It reads no tensor's values, so it works on a header. [`take_rope_factors`] completes it.
pub(super) fn read(keys: &GgufKeys, family: &Family) -> Result<ModelSpec, Error> {
    let mut spec = read_llama(keys, family)?;
    spec.architecture = family.architecture.into();
    (family.describe)(&mut spec);
    refuse_unsupported(keys, family, &spec)?;
    super::pooled::read(keys, family, &mut spec)?;
    if spec.reranker.is_none() {
        read_pooling(keys, &mut spec)?;
    }
    read_rope_scaling(keys, &mut spec)?;
    if let Some(scale) = keys.factor("attention.scale")? {
        for attention in spec.attentions_mut() {
            attention.scale = scale;
        }
    }
    if let Some(window) = keys.window(spec.layers.len(), 0)?
        && window.size < spec.context
    {
        let lacks_windows = !spec.is_causal() && family.sliding_layers.is_none();
        keys.refuse_if("attention.sliding_window", lacks_windows)?;
        window.apply(&mut spec);
    }
    (family.read_gguf)(keys, &mut spec)?;

    let path = &keys.metadata.path;
    for key in [HEADS, KV_HEADS] {
        let counts = keys.per_layer(key, spec.layers.len())?.unwrap_or_default();
        if spec
            .layers
            .iter()
            .zip(counts)
            .any(|(layer, count)| count == 0 && layer.attention().is_some())
        {
            return Err(Error::unsupported(path, "a layer without attention"));
        }
    }
    spec.check().map_err(|why| Error::invalid(path, &why))?;
    Ok(spec)
}

/// The layers after the model's last, which guess the tokens after the next.
pub(super) fn layers_that_predict_ahead(keys: &GgufKeys) -> Result<Range<usize>, Error> {
    let all: usize = keys.require("block_count")?;
    Ok(all.saturating_sub(keys.get("nextn_predict_layers")?.unwrap_or(0))..all)
}

/// A checked Llama of the file's sizes, with its experts.
fn read_llama(keys: &GgufKeys, family: &Family) -> Result<ModelSpec, Error> {
    let path = &keys.metadata.path;
    let invalid = |why| Error::invalid(path, &why);
    let layers = layers_that_predict_ahead(keys)?.start;
    ModelSpec::check_layer_count(layers).map_err(invalid)?;
    let width: usize = keys.require("embedding_length")?;
    let heads = match keys.per_layer(HEADS, layers)? {
        Some(heads) => heads,
        None => keys.require(HEADS)?,
    };
    let most_heads = heads.iter().copied().max().unwrap_or(0);
    let head_size = keys.head_size("attention.key_length")?;
    let head_size = head_size.unwrap_or(width / most_heads.max(1));
    let Some(embedding) = keys.tensors.get(names::EMBEDDING) else {
        return Err(Error::damaged(
            path,
            format!("tensor {} is missing", names::EMBEDDING),
        ));
    };
    let shape = LlamaShape {
        layers,
        width,
        ffn_width: 0,
        heads: most_heads,
        kv_heads: most_heads,
        head_size,
        vocab_size: embedding.shape.first().map_or(0, |rows| *rows as usize),
        context: keys.require("context_length")?,
        norm_epsilon: keys.require(family.gguf_epsilon_key)?,
        rope: Rope::plain(
            keys.require("rope.freq_base")?,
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
    let mut spec = ModelSpec::llama(name, shape);
    let kv_heads = keys.per_layer(KV_HEADS, layers)?.unwrap_or(heads.clone());
    for (layer, attention) in spec.attentions_mut().enumerate() {
        // A layer without heads is left for its family to replace.
        if heads[layer] > 0 && kv_heads[layer] > 0 {
            attention.heads = heads[layer];
            attention.kv_heads = kv_heads[layer];
        }
    }
    read_networks(keys, &mut spec)?;
    spec.check().map_err(invalid)?;
    Ok(spec)
}

/// Mixtral's architecture is `llama`, so any family may have experts.
fn read_networks(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    let layers = spec.layers.len();
    let count = keys.get("expert_count")?.unwrap_or(0);
    let dense_layers = match count {
        0 => layers,
        _ => keys.get("leading_dense_block_count")?.unwrap_or(0),
    };
    let widths = keys.per_layer("feed_forward_length", layers)?;
    let expert_widths = keys.per_layer("expert_feed_forward_length", layers)?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let is_dense = index < dense_layers;
        let mlp = layer.ffn.mlp_mut();
        mlp.width = match expert_widths
            .as_ref()
            .filter(|_| !is_dense)
            .or(widths.as_ref())
        {
            Some(widths) => widths[index],
            None => keys.require("feed_forward_length")?,
        };
        if is_dense {
            continue;
        }
        let used = keys.require("expert_used_count")?;
        let shared = keys
            .rows_of(index, names::SHARED_UP)
            .map(|width| SharedExpert {
                width,
                is_weighed: keys.rows_of(index, names::SHARED_ROUTER).is_some(),
            });
        layer.ffn = FeedForward::Moe(MoeSpec {
            shared,
            ..MoeSpec::new(Experts { count, used }, Routing::SoftmaxOverUsed, *mlp)
        });
    }
    Ok(())
}

fn refuse_unsupported(keys: &GgufKeys, family: &Family, spec: &ModelSpec) -> Result<(), Error> {
    let refuse_if = |key, applies| keys.refuse_if(key, applies && !family.own_keys.contains(&key));
    let key = "attention.value_length";
    if let Some(size) = keys.get::<usize>(key)? {
        refuse_if(
            key,
            spec.attentions()
                .any(|attention| attention.head_size != size),
        )?;
    }
    if keys.metadata.values.contains_key("prism.hadamard.version") {
        return Err(Error::unsupported(&keys.metadata.path, ROTATED_WEIGHTS));
    }
    let key = "attention.causal";
    refuse_if(key, keys.get(key)? == Some(!spec.is_causal()))?;
    for key in [
        "final_logit_softcapping",
        "attn_logit_softcapping",
        "rope.scaling.yarn_log_multiplier",
    ] {
        refuse_if(key, keys.factor(key)?.is_some())?;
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

/// Moves the tensors that hold RoPE's divisors into the spec.
pub(super) fn take_rope_factors(
    spec: &mut ModelSpec,
    tensors: &mut SourceTensors,
) -> Result<(), Error> {
    let Some(rope) = spec.ropes.first_mut() else {
        return Ok(());
    };
    let pairs = rope.dims / 2;
    let mut take = |name| {
        tensors
            .remove(name)
            .map(|tensor| tensor.read_vector(pairs))
            .transpose()
    };
    if let Some(factors) = take(PLAIN_FACTORS)?.or(take(SHORT_FACTORS)?) {
        rope.divisors.resize(pairs, 1.0);
        for (divisor, factor) in rope.divisors.iter_mut().zip(factors) {
            *divisor *= factor;
        }
    }
    if let Some((long, factors)) = rope.long.as_mut().zip(take(LONG_FACTORS)?) {
        long.divisors = factors;
    }
    Ok(())
}

fn read_rope_scaling(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    let Some(rope) = spec.ropes.first_mut() else {
        return Ok(());
    };
    let original_context = keys
        .get("rope.scaling.original_context_length")?
        .unwrap_or(spec.context);
    rope.long = keys.tensors.contains_key(LONG_FACTORS).then_some(LongRope {
        original_context,
        divisors: Vec::new(),
    });
    rope.magnitude = keys.factor("rope.scaling.attn_factor")?;

    let factor = keys
        .factor("rope.scaling.factor")?
        .or(keys.factor("rope.scale_linear")?);
    let factor = factor.map_or(1.0, f64::from);
    // Ollama's files of gpt-oss do not name the type.
    let usual = if keys.architecture == "gpt-oss" {
        "yarn"
    } else {
        "linear"
    };
    let scaling = match keys.get("rope.scaling.type")?.unwrap_or(usual) {
        "none" | "default" | "" => return Ok(()),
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
