//! Gemma 4: layers like its language model's, on a tile of the image's own shape.

use jitllm_model::names::{self, *};
use jitllm_model::*;

use super::definition::{Configs, Keys, TowerFamily};
use super::siglip::{self, MERGED_NORM, MERGER_OUTPUT};
use crate::rename::Rule::{self, Layer, Model};
use crate::tensors::SourceTensors;
use crate::{Error, config};

pub(super) const GEMMA4: TowerFamily = TowerFamily {
    model_types: &["gemma4"],
    defaults: r#"{
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240
    }"#,
    aliases: &[
        ("hidden_act", "hidden_activation"),
        ("layer_norm_eps", "rms_norm_eps"),
    ],
    read_config,
    checkpoint_tensors: &[CHECKPOINT],
    projector_type: "gemma4v",
    architectures: &["gemma4"],
    marker: "<|image>",
    read_gguf,
    gguf_tensors: &[
        Model("mm.input_projection", MERGER_OUTPUT),
        Layer("blk.#.attn_post_norm", POST_ATTN_NORM),
        Layer("blk.#.ffn_post_norm", POST_FFN_NORM),
    ],
    convert_tensors,
};

const USUAL_THETA: f32 = 100.0;
const USUAL_TOKENS: usize = 280;
/// A checkpoint's matrix for patches, whose columns go by row, column and channel.
const INTERLEAVED_PATCHES: &str = "patch_embedder.input_proj.weight";

const CHECKPOINT: &[Rule] = &[
    Model("patch_embedder.input_proj", tower::PATCHES),
    Model("patch_embedder.position_embedding_table", POSITIONS),
    Model("embed_vision.embedding_projection", MERGER_OUTPUT),
    Layer("encoder.layers.#.input_layernorm", ATTN_NORM),
    Layer("encoder.layers.#.self_attn.q_proj", ATTN_Q),
    Layer("encoder.layers.#.self_attn.k_proj", ATTN_K),
    Layer("encoder.layers.#.self_attn.v_proj", ATTN_V),
    Layer("encoder.layers.#.self_attn.q_norm", ATTN_Q_NORM),
    Layer("encoder.layers.#.self_attn.k_norm", ATTN_K_NORM),
    Layer("encoder.layers.#.self_attn.o_proj", ATTN_OUTPUT),
    Layer("encoder.layers.#.post_attention_layernorm", POST_ATTN_NORM),
    Layer("encoder.layers.#.pre_feedforward_layernorm", FFN_NORM),
    Layer("encoder.layers.#.mlp.gate_proj", FFN_GATE),
    Layer("encoder.layers.#.mlp.up_proj", FFN_UP),
    Layer("encoder.layers.#.mlp.down_proj", FFN_DOWN),
    Layer("encoder.layers.#.post_feedforward_layernorm", POST_FFN_NORM),
];

/// What differs between the family's models.
struct Settings {
    kv_heads: Option<usize>,
    head_size: Option<usize>,
    theta: f32,
    positions: usize,
    most_tokens: usize,
    filter: Filter,
    sees_whole_tiles: bool,
}

fn describe(settings: &Settings, mut tower: TowerSpec, spec: &mut ModelSpec) -> VisionSpec {
    siglip::use_rope(&mut tower, settings.theta);
    // The model itself turns a value x into 2 (x - 0.5).
    for (mean, deviation) in tower.mean.iter_mut().zip(&mut tower.deviation) {
        *deviation /= 2.0;
        *mean += *deviation;
    }
    tower.has_patch_bias = false;
    tower.positions = PatchPositions::Axes {
        len: settings.positions,
    };
    for layer in &mut tower.layers {
        layer.norms.kind = NormKind::Rms;
        layer.norms.placement = NormPlacement::InputAndOutput;
        layer.ffn.mlp_mut().gated = true;
        layer.ffn.mlp_mut().biases = MlpBiases::default();
    }
    for attention in tower.layers.iter_mut().filter_map(LayerSpec::attention_mut) {
        attention.kv_heads = settings.kv_heads.unwrap_or(attention.kv_heads);
        attention.head_size = settings.head_size.unwrap_or(attention.head_size);
        attention.scale = 1.0;
        attention.qk_norm = Some(QkNorm::PerHead);
        attention.normalises_values = true;
        attention.biases = AttentionBiases::default();
    }
    tower.merger.patch_norm = None;
    tower.merger.norm = Some(NormKind::Rms);
    tower.merger.joining = Joining::Averaged {
        factor: (tower.width as f32).sqrt(),
    };
    for attention in spec.attentions_mut() {
        attention.sees_whole_tiles = settings.sees_whole_tiles && attention.window().is_some();
    }
    VisionSpec {
        processor: Processor::Gemma4 {
            most_tokens: settings.most_tokens,
        },
        filter: settings.filter,
        tower,
    }
}

fn read_config(
    configs: &Configs,
    mut tower: TowerSpec,
    spec: &mut ModelSpec,
) -> Result<VisionSpec, Error> {
    let Configs {
        vision, processor, ..
    } = configs;
    tower.merge_size = vision.require("pooling_kernel_size")?;
    // Unlike other processors, this one normalises only if it is told to.
    if processor.get("do_normalize")? != Some(true) {
        (tower.mean, tower.deviation) = ([0.0; 3], [1.0; 3]);
    }
    let theta = config::rope::gather(vision)?.get("rope_theta")?;
    let attention: Option<String> = configs.text.get("use_bidirectional_attention")?;
    let settings = Settings {
        kv_heads: vision.get("num_key_value_heads")?,
        head_size: vision.get("head_dim")?,
        theta: theta.unwrap_or(USUAL_THETA),
        positions: vision.require("position_embedding_size")?,
        most_tokens: processor.get("max_soft_tokens")?.unwrap_or(USUAL_TOKENS),
        filter: configs.filter(Filter::Bicubic)?,
        sees_whole_tiles: attention.as_deref() == Some("vision"),
    };
    Ok(describe(&settings, tower, spec))
}

fn read_gguf(keys: &Keys, mut tower: TowerSpec, spec: &mut ModelSpec) -> Result<VisionSpec, Error> {
    let vision = &keys.vision;
    tower.merge_size = vision.get("projector.scale_factor")?.unwrap_or(3);
    let head_size = vision.rows_of(0, ATTN_Q_NORM).filter(|size| *size > 0);
    let key_rows = vision.rows_of(0, ATTN_K);
    let table = vision.tensors.get(POSITIONS);
    let positions = table.and_then(|table| table.shape.get(1));
    let token_side = tower.patch_size.saturating_mul(tower.merge_size).max(1);
    let most_pixels: Option<usize> = vision.get("image_max_pixels")?;
    let settings = Settings {
        kv_heads: key_rows.zip(head_size).map(|(rows, size)| rows / size),
        head_size,
        theta: USUAL_THETA,
        positions: positions.map_or(0, |len| *len as usize),
        most_tokens: most_pixels.map_or(USUAL_TOKENS, |pixels| pixels / token_side / token_side),
        filter: Filter::Bicubic,
        // No key says so, but only the edge models keep an image's tokens causal.
        sees_whole_tiles: spec.embedding.layer_input_size.is_none(),
    };
    Ok(describe(&settings, tower, spec))
}

fn convert_tensors(
    vision: &mut VisionSpec,
    rules: &[&[Rule]],
    tensors: SourceTensors,
) -> Result<SourceTensors, Error> {
    let tower = &mut vision.tower;
    let unwrapped = tensors
        .into_iter()
        .map(|(name, tensor)| (name.replace(".linear.", "."), tensor));
    let mut tensors = SourceTensors::from_iter(unwrapped);
    tower.limits = take_limits(tower, rules, &mut tensors)?;
    if let Some(patches) = tensors.get_mut(INTERLEAVED_PATCHES) {
        let pixels = tower.patch_size.pow(2);
        let order = (0..3 * pixels).map(|index| index % pixels * 3 + index / pixels);
        *patches = patches.shuffled(tower.width, order.collect())?;
    }
    let mut tensors = siglip::rename(tower, rules, tensors)?;
    let scale = names::tower::in_merger(0, names::tower::STANDARD);
    for (from, to) in [("std_bias", bias_of(&scale)), ("std_scale", scale)] {
        if let Some(vector) = tensors.remove(from) {
            tower.merger.is_standardised = true;
            tensors.insert(to, vector);
        }
    }
    if let (Some(table), PatchPositions::Axes { len }) =
        (tensors.get_mut(POSITIONS), tower.positions)
    {
        *table = table.reshaped(&[2 * len, tower.width])?;
        let ones = table.filled(1.0, tower.width)?;
        tensors.insert(MERGED_NORM.into(), ones);
    }
    reorder_heads(tower, &mut tensors)?;
    Ok(tensors)
}

/// A source's head has two quarters that turn with the column, and then two for the row.
fn reorder_heads(tower: &TowerSpec, tensors: &mut SourceTensors) -> Result<(), Error> {
    let attentions = tower.layers.iter().filter_map(LayerSpec::attention);
    for (layer, attention) in attentions.enumerate() {
        for (part, heads) in [
            (ATTN_Q, attention.heads),
            (ATTN_K, attention.kv_heads),
            (ATTN_Q_NORM, 1),
            (ATTN_K_NORM, 1),
        ] {
            if let Some(tensor) = tensors.get_mut(&in_layer(layer, part)) {
                *tensor = tensor.shuffled(heads, vec![2, 0, 3, 1])?;
            }
        }
    }
    Ok(())
}

/// Each limit is a tensor of one value, which is named after its matrix.
fn take_limits(
    tower: &TowerSpec,
    rules: &[&[Rule]],
    tensors: &mut SourceTensors,
) -> Result<Vec<LayerLimits>, Error> {
    let mut kinds = Vec::new();
    for end in [".input_min", ".input_max", ".output_min", ".output_max"] {
        let taken = tensors.extract_if(.., |name, _| name.ends_with(end));
        let as_weights = taken.map(|(name, tensor)| (name.replace(end, ".weight"), tensor));
        kinds.push(siglip::rename(tower, rules, as_weights)?);
    }
    if kinds.iter().all(SourceTensors::is_empty) {
        return Ok(Vec::new());
    }
    let of_matrix = |layer, part| -> Result<MatrixLimits, Error> {
        let mut limits = [f32::MIN, f32::MAX, f32::MIN, f32::MAX];
        for (limit, kind) in limits.iter_mut().zip(&kinds) {
            if let Some(tensor) = kind.get(&in_layer(layer, part)) {
                // A file's JSON has no infinities.
                *limit = tensor.reshaped(&[1])?.read_vector(1)?[0].clamp(f32::MIN, f32::MAX);
            }
        }
        Ok(MatrixLimits {
            input: [limits[0], limits[1]],
            output: [limits[2], limits[3]],
        })
    };
    let of_layer = |layer| {
        Ok(LayerLimits {
            query: of_matrix(layer, ATTN_Q)?,
            key: of_matrix(layer, ATTN_K)?,
            value: of_matrix(layer, ATTN_V)?,
            output: of_matrix(layer, ATTN_OUTPUT)?,
            gate: of_matrix(layer, FFN_GATE)?,
            up: of_matrix(layer, FFN_UP)?,
            down: of_matrix(layer, FFN_DOWN)?,
        })
    };
    (0..tower.layers.len()).map(of_layer).collect()
}
