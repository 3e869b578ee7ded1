//! SmolVLM and Idefics3: SigLIP on square tiles, with each square of patches laid end to end.

use jitllm_model::{Filter, ModelSpec, Processor, TowerSpec, VisionSpec};

use super::definition::{Configs, Keys, TowerFamily};
use super::siglip::{self, MERGER_OUTPUT};
use crate::Error;
use crate::rename::Rule::Model;

pub(super) const SMOLVLM: TowerFamily = TowerFamily {
    model_types: &["idefics3", "smolvlm"],
    defaults: r#"{
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32
    }"#,
    aliases: &[],
    read_config,
    checkpoint_tensors: &[
        &[Model("connector.modality_projection.proj", MERGER_OUTPUT)],
        siglip::CHECKPOINT,
    ],
    projector_type: "idefics3",
    architectures: &["llama"],
    marker: "<fake_token_around_image>",
    read_gguf,
    gguf_tensors: &[Model("mm.model.fc", MERGER_OUTPUT)],
    convert_tensors: |vision, rules, tensors| siglip::rename(&vision.tower, rules, tensors),
};

/// The tiles along an image's longer side, where the source does not say.
const USUAL_TILES: usize = 4;

fn read_config(
    configs: &Configs,
    mut tower: TowerSpec,
    _: &mut ModelSpec,
) -> Result<VisionSpec, Error> {
    tower.merge_size = configs.file.get("scale_factor")?.unwrap_or(2);
    let tile: usize = configs.vision.require("image_size")?;
    let stated_tile = configs.size("max_image_size", "longest_edge")?;
    if stated_tile.is_some_and(|side| side != tile) {
        let feature = "a max_image_size other than the tower's image_size";
        return Err(Error::unsupported(&configs.processor.path, feature));
    }
    let longest_edge = configs.size("size", "longest_edge")?;
    Ok(VisionSpec {
        processor: Processor::SmolVlm {
            longest_edge: longest_edge.unwrap_or(tile.saturating_mul(USUAL_TILES)),
            tile,
            splits: configs.processor.get("do_image_splitting")? != Some(false),
        },
        filter: configs.filter(Filter::Lanczos)?,
        tower,
    })
}

fn read_gguf(keys: &Keys, mut tower: TowerSpec, _: &mut ModelSpec) -> Result<VisionSpec, Error> {
    tower.merge_size = keys.vision.require("projector.scale_factor")?;
    let tile: usize = keys.vision.require("image_size")?;
    let longest_edge = keys.vision.get("preproc_image_size")?;
    Ok(VisionSpec {
        processor: Processor::SmolVlm {
            longest_edge: longest_edge.unwrap_or(tile.saturating_mul(USUAL_TILES)),
            tile,
            splits: true,
        },
        filter: Filter::Lanczos,
        tower,
    })
}
