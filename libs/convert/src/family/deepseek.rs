//! DeepSeek V3: latent attention, dense first layers, and experts that are routed by a sigmoid.

use jitllm_model::names::*;
use jitllm_model::{
    Experts, FeedForward, Latent, MlpSpec, ModelSpec, MoeSpec, RopePairing, Routing, SharedExpert,
    SigmoidRouting,
};

use super::definition::Family;
use super::layouts::{latent_heads, stacked_heads};
use super::llama::LLAMA;
use super::rules::{DECODER, EXPERTS, FEED_FORWARD};
use crate::Error;
use crate::config::{self, Json};
use crate::gguf_keys::GgufKeys;
use crate::rename::Rule::{self, *};
use crate::rope::yarn_magnitude;

const YARN_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

pub(super) const DEEPSEEK_V3: Family = Family {
    architecture: "deepseek2",
    model_type: "deepseek_v3",
    defaults: r#"{
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3
    }"#,
    read_config,
    own_keys: &["attention.value_length", YARN_MULTIPLIER],
    checkpoint_tensors: &[CHECKPOINT, DECODER, FEED_FORWARD, EXPERTS],
    read_gguf,
    gguf_tensors: GGUF,
    ..LLAMA
};

const CACHED: &[&str] = &[ATTN_KV_LATENT, ATTN_K_ROTATED];

const CHECKPOINT: &[Rule] = &[
    Layer("layers.#.self_attn.q_a_proj", ATTN_Q_LATENT),
    Layer("layers.#.self_attn.q_a_layernorm", ATTN_Q_LATENT_NORM),
    Layer("layers.#.self_attn.q_b_proj", ATTN_Q),
    Fused("layers.#.self_attn.kv_a_proj_with_mqa", CACHED),
    Layer("layers.#.self_attn.kv_a_layernorm", ATTN_KV_LATENT_NORM),
    Rearranged("layers.#.self_attn.kv_b_proj", latent_heads),
];

const GGUF: &[Rule] = &[
    Layer("blk.#.attn_q_b", ATTN_Q),
    Fused("blk.#.attn_kv_a_mqa", CACHED),
    Rearranged("blk.#.attn_k_b", |place, tensor| {
        stacked_heads(place, tensor, ATTN_K_HEAD)
    }),
    Rearranged("blk.#.attn_v_b", |place, tensor| {
        stacked_heads(place, tensor, ATTN_V_HEAD)
    }),
    Rearranged("blk.#.attn_kv_b", latent_heads),
];

/// `magnitude` is what YaRN would multiply queries and keys by. Here it holds for whole heads.
fn use_latent(spec: &mut ModelSpec, head_size: usize, latent: Latent, magnitude: f64) {
    for attention in spec.attentions_mut() {
        attention.kv_heads = 1;
        attention.head_size = head_size;
        attention.scale = (magnitude * magnitude / (head_size as f64).sqrt()) as f32;
        attention.latent = Some(latent);
    }
}

fn read_config(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    let latent = Latent {
        query_rank: config.get("q_lora_rank")?,
        kv_rank: config.require("kv_lora_rank")?,
        rope_size: config.require("qk_rope_head_dim")?,
        value_size: config.require("v_head_dim")?,
    };
    let head_size = latent
        .rope_size
        .saturating_add(config.require("qk_nope_head_dim")?);
    let rope = config::rope::gather(config)?;
    let factor = rope.get("factor")?.unwrap_or(1.0);
    let magnitude = yarn_magnitude(factor, rope.get("mscale_all_dim")?.unwrap_or(0.0));
    use_latent(spec, head_size, latent, magnitude);
    if config.get("rope_interleave")? != Some(false) {
        spec.ropes[0].pairing = RopePairing::Adjacent;
    }
    read_experts(config, spec)
}

/// GLM's experts are described in the same way.
pub(super) fn read_experts(config: &Json, spec: &mut ModelSpec) -> Result<(), Error> {
    if config
        .get::<String>("scoring_func")?
        .is_some_and(|name| name != "sigmoid")
    {
        return Err(Error::unsupported(
            &config.path,
            "a scoring_func other than sigmoid",
        ));
    }
    let experts = Experts {
        count: config.require("n_routed_experts")?,
        used: config.require("num_experts_per_tok")?,
    };
    let routing = Routing::Sigmoid(SigmoidRouting {
        has_correction: true,
        groups: Experts {
            count: config.get("n_group")?.unwrap_or(1),
            used: config.get("topk_group")?.unwrap_or(1),
        },
        is_normalised: config.get("norm_topk_prob")? != Some(false),
        scale: config.get("routed_scaling_factor")?.unwrap_or(1.0),
    });
    let width: usize = config.require("moe_intermediate_size")?;
    let shared = SharedExpert {
        width: width.saturating_mul(config.get("n_shared_experts")?.unwrap_or(0)),
        is_weighed: false,
    };
    let dense_layers = config.get("first_k_dense_replace")?.unwrap_or(0);
    let types = config::layer_types(config, "mlp_layer_types", spec, &["dense", "sparse"])?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if types
            .as_ref()
            .map_or(index >= dense_layers, |types| types[index] == "sparse")
        {
            let expert = MlpSpec {
                width,
                ..*layer.ffn.mlp()
            };
            layer.ffn = FeedForward::Moe(MoeSpec {
                shared: Some(shared).filter(|shared| shared.width > 0),
                ..MoeSpec::new(experts, routing, expert)
            });
        }
    }
    Ok(())
}

fn read_gguf(keys: &GgufKeys, spec: &mut ModelSpec) -> Result<(), Error> {
    keys.refuse_if(
        "attention.temperature_scale",
        keys.factor("attention.temperature_scale")?.is_some(),
    )?;
    let latent = Latent {
        query_rank: keys.get("attention.q_lora_rank")?.filter(|rank| *rank > 0),
        kv_rank: keys.require("attention.kv_lora_rank")?,
        rope_size: spec.ropes[0].dims,
        value_size: match keys.head_size("attention.value_length")? {
            Some(size) => size,
            None => keys.require("attention.value_length")?,
        },
    };
    let mut magnitude = 1.0;
    if let Some(multiplier) = keys.factor(YARN_MULTIPLIER)? {
        // This architecture's files have a tenth of the weight.
        let factor = keys.factor("rope.scaling.factor")?.unwrap_or(1.0);
        magnitude = yarn_magnitude(factor.into(), 10.0 * f64::from(multiplier));
        spec.ropes[0].magnitude = None;
    }
    let head_size = spec
        .attentions()
        .next()
        .map_or(0, |attention| attention.head_size);
    use_latent(spec, head_size, latent, magnitude);
    // GLM-4.7-Flash's files may not name the function. Unlike DeepSeek V2's, they normalise.
    let is_normalised = keys.get("expert_weights_norm")? == Some(true);
    keys.read_routing(spec, is_normalised || keys.has_correction(), false)
}
