//! Gemma 3: SigLIP on one square, whose patches are averaged. An image's tokens see each other.

use jitllm_model::{Filter, Joining, ModelSpec, NormKind, Processor, TowerSpec, VisionSpec};

use super::definition::{Configs, Keys, TowerFamily};
use super::siglip::{self, MERGED_NORM, MERGER_OUTPUT};
use crate::Error;
use crate::rename::Rule::{self, Model};
use crate::tensors::{SourceTensors, Transform};

pub(super) const GEMMA3: TowerFamily = TowerFamily {
    model_types: &["gemma3"],
    defaults: r#"{
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16
    }"#,
    aliases: &[],
    read_config,
    checkpoint_tensors: &[
        &[
            Model("multi_modal_projector.mm_soft_emb_norm", MERGED_NORM),
            Model(
                "multi_modal_projector.mm_input_projection_weight",
                MERGER_OUTPUT,
            ),
        ],
        siglip::CHECKPOINT,
    ],
    projector_type: "gemma3",
    architectures: &["gemma3"],
    marker: "<start_of_image>",
    read_gguf,
    gguf_tensors: &[
        Model("mm.soft_emb_norm", MERGED_NORM),
        Model("mm.input_projection", MERGER_OUTPUT),
    ],
    convert_tensors,
};

fn describe(side: usize, filter: Filter, mut tower: TowerSpec, spec: &mut ModelSpec) -> VisionSpec {
    tower.merger.joining = Joining::Averaged { factor: 1.0 };
    tower.merger.norm = Some(NormKind::Rms);
    for attention in spec.attentions_mut() {
        attention.sees_whole_tiles = true;
    }
    VisionSpec {
        processor: Processor::Gemma3 { side },
        filter,
        tower,
    }
}

fn read_config(
    configs: &Configs,
    mut tower: TowerSpec,
    spec: &mut ModelSpec,
) -> Result<VisionSpec, Error> {
    let side: usize = configs.vision.require("image_size")?;
    let tokens: usize = configs.file.get("mm_tokens_per_image")?.unwrap_or(256);
    tower.merge_size = side / tower.patch_size.max(1) / tokens.isqrt().max(1);
    let filter = configs.filter(Filter::Bilinear)?;
    Ok(describe(side, filter, tower, spec))
}

fn read_gguf(keys: &Keys, mut tower: TowerSpec, spec: &mut ModelSpec) -> Result<VisionSpec, Error> {
    tower.merge_size = keys.vision.get("projector.scale_factor")?.unwrap_or(4);
    let side = keys.vision.require("image_size")?;
    Ok(describe(side, Filter::Bilinear, tower, spec))
}

fn convert_tensors(
    vision: &mut VisionSpec,
    rules: &[&[Rule]],
    mut tensors: SourceTensors,
) -> Result<SourceTensors, Error> {
    // SigLIP's own pooling head is never run.
    tensors.retain(|name, _| !name.starts_with("head."));
    // A checkpoint stores these weights less one. A GGUF has the one added already.
    if let Some(norm) = tensors.get_mut("multi_modal_projector.mm_soft_emb_norm.weight") {
        norm.transform = Transform::PlusOne;
    }
    let mut tensors = siglip::rename(&vision.tower, rules, tensors)?;
    if let Some(output) = tensors.get_mut(MERGER_OUTPUT) {
        let size = output.shape.last().map_or(0, |size| *size as usize);
        *output = output.transposed([vision.tower.width, size])?;
    }
    Ok(tensors)
}
