//! Qwen3-VL and Qwen3.5: a tile of the image's own size, and positions in three dimensions.
//! Qwen3-VL also taps some of the tower's layers.

use jitllm_model::names::{self, *};
use jitllm_model::*;

use super::definition::{Configs, Keys, TowerFamily};
use super::siglip::{self, PATCH_NORM};
use crate::rename::Rule::{self, Fused, Layer, Model};
use crate::tensors::SourceTensors;
use crate::{Error, config};

pub(super) const QWEN: TowerFamily = TowerFamily {
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    defaults: r#"{
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "depth": 27,
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "num_position_embeddings": 2304
    }"#,
    aliases: &[
        ("num_hidden_layers", "depth"),
        ("num_attention_heads", "num_heads"),
    ],
    read_config,
    checkpoint_tensors: &[CHECKPOINT],
    projector_type: "qwen3vl_merger",
    architectures: &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"],
    marker: "<|vision_start|>",
    read_gguf,
    gguf_tensors: &[],
    convert_tensors,
};

const USUAL_THETA: f32 = 10_000.0;
/// The least and the most pixels in the published processors, for sources that do not say.
const USUAL_PIXELS: [usize; 2] = [1 << 16, 1 << 24];

const CHECKPOINT: &[Rule] = &[
    Model("patch_embed.proj", tower::PATCHES),
    Model("pos_embed", POSITIONS),
    Model("merger.norm", PATCH_NORM),
    Layer("blocks.#.norm1", ATTN_NORM),
    Fused("blocks.#.attn.qkv", &[ATTN_Q, ATTN_K, ATTN_V]),
    Layer("blocks.#.attn.proj", ATTN_OUTPUT),
    Layer("blocks.#.norm2", FFN_NORM),
    Layer("blocks.#.mlp.linear_fc1", FFN_UP),
    Layer("blocks.#.mlp.linear_fc2", FFN_DOWN),
];

fn describe(tower: &mut TowerSpec, theta: f32, tapped: impl IntoIterator<Item = usize>) {
    siglip::use_rope(tower, theta);
    tower.merger.activation = Some(Activation::Gelu);
    tower.merger.has_biases = true;
    let merger = Merger {
        patch_norm: None,
        norm: Some(NormKind::Layer),
        ..tower.merger
    };
    let tap = |after_layer| Tap {
        after_layer,
        merger,
    };
    tower.taps = tapped.into_iter().map(tap).collect();
}

/// Pairs turn with time, row and column in turn, until the row's and the column's sections end.
fn interleave_axes(spec: &mut ModelSpec, sections: &[usize]) {
    let axis = |pair: usize| match sections.get(pair % 3) {
        Some(section) if pair / 3 < *section => (pair % 3) as u8,
        _ => 0,
    };
    for rope in &mut spec.ropes {
        rope.axes = (0..rope.dims / 2).map(axis).collect();
    }
}

fn usual_sections(spec: &ModelSpec) -> Vec<usize> {
    match spec.architecture.starts_with("qwen35") {
        true => vec![11, 11, 10],
        false => vec![24, 20, 20],
    }
}

fn read_config(
    configs: &Configs,
    mut tower: TowerSpec,
    spec: &mut ModelSpec,
) -> Result<VisionSpec, Error> {
    let vision = &configs.vision;
    tower.merge_size = vision.require("spatial_merge_size")?;
    tower.positions = PatchPositions::Grid {
        side: vision.require::<usize>("num_position_embeddings")?.isqrt(),
    };
    let tapped = match spec.architecture.starts_with("qwen35") {
        true => Vec::new(),
        false => (vision.get("deepstack_visual_indexes")?).unwrap_or(vec![8, 16, 24]),
    };
    let theta = config::rope::gather(vision)?.get("rope_theta")?;
    describe(&mut tower, theta.unwrap_or(USUAL_THETA), tapped);
    let sections = config::rope::gather(configs.text)?.get("mrope_section")?;
    interleave_axes(spec, &sections.unwrap_or_else(|| usual_sections(spec)));
    let pixels = |older_key, key, usual| -> Result<usize, Error> {
        let stated = configs.processor.get(older_key)?;
        Ok(stated.or(configs.size("size", key)?).unwrap_or(usual))
    };
    Ok(VisionSpec {
        processor: Processor::Qwen {
            least_pixels: pixels("min_pixels", "shortest_edge", USUAL_PIXELS[0])?,
            most_pixels: pixels("max_pixels", "longest_edge", USUAL_PIXELS[1])?,
        },
        filter: configs.filter(Filter::Bicubic)?,
        tower,
    })
}

fn read_gguf(keys: &Keys, mut tower: TowerSpec, spec: &mut ModelSpec) -> Result<VisionSpec, Error> {
    let vision = &keys.vision;
    tower.merge_size = vision.get("spatial_merge_size")?.unwrap_or(2);
    let is_tapped: Vec<bool> = vision.get("is_deepstack_layers")?.unwrap_or_default();
    let tapped = (0..is_tapped.len()).filter(|layer| is_tapped[*layer]);
    describe(&mut tower, USUAL_THETA, tapped);
    let taken: usize = keys.text.get("n_deepstack_layers")?.unwrap_or(0);
    if taken != tower.taps.len() {
        let difference = format!(
            "it taps {} layers for a model that takes {taken}",
            tower.taps.len()
        );
        return Err(super::projector::mismatch(
            &vision.metadata.path,
            &difference,
        ));
    }
    let sections = keys.text.get("rope.dimension_sections")?;
    interleave_axes(spec, &sections.unwrap_or_else(|| usual_sections(spec)));
    Ok(VisionSpec {
        processor: Processor::Qwen {
            least_pixels: vision.get("image_min_pixels")?.unwrap_or(USUAL_PIXELS[0]),
            most_pixels: vision.get("image_max_pixels")?.unwrap_or(USUAL_PIXELS[1]),
        },
        filter: Filter::Bicubic,
        tower,
    })
}

fn convert_tensors(
    vision: &mut VisionSpec,
    rules: &[&[Rule]],
    tensors: SourceTensors,
) -> Result<SourceTensors, Error> {
    let tower = &vision.tower;
    let mut tensors = siglip::rename(tower, rules, tensors)?;
    rename_mergers(tower, &mut tensors);
    // A patch spans two frames of a video, and a still image stands for both.
    let second = tensors.remove("patch_embd.weight.1");
    if let Some(patches) = tensors.get_mut(names::tower::PATCHES) {
        let channels = 3 * tower.width;
        let [first, second] = match second {
            Some(second) => [patches.clone(), second],
            None => {
                let frames = patches.reshaped(&[2 * channels, tower.patch_size.pow(2)])?;
                let frame = |rows| frames.picked(channels, 2, &[rows]);
                [frame(0..1)?, frame(1..2)?]
            }
        };
        *patches = first.plus(1.0, &second)?;
    }
    Ok(tensors)
}

/// A checkpoint numbers a tap by its place in the list, and a GGUF by its layer.
fn rename_mergers(tower: &TowerSpec, tensors: &mut SourceTensors) {
    use names::tower::{NORM, OUTPUT, UP, in_merger};
    let mut rename = |stem: String, index, part| {
        let name = in_merger(index, part);
        for (end, name) in [("bias", bias_of(&name)), ("weight", name)] {
            let found = tensors.remove(&format!("{stem}.{end}"));
            tensors.extend(found.map(|tensor| (name, tensor)));
        }
    };
    for (stem, part) in [
        ("merger.linear_fc1", UP),
        ("merger.linear_fc2", OUTPUT),
        ("mm.0", UP),
        ("mm.2", OUTPUT),
    ] {
        rename(stem.into(), 0, part);
    }
    for (index, Tap { after_layer, .. }) in tower.taps.iter().enumerate() {
        for (checkpoint, gguf, part) in [
            ("norm", "norm", NORM),
            ("linear_fc1", "fc1", UP),
            ("linear_fc2", "fc2", OUTPUT),
        ] {
            let in_list = format!("deepstack_merger_list.{index}.{checkpoint}");
            rename(in_list, index + 1, part);
            rename(format!("deepstack.{after_layer}.{gguf}"), index + 1, part);
        }
    }
}
