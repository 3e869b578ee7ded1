//! Reads a vision tower from a checkpoint, with the settings of its image processor.

use std::path::Path;

use jitllm_model::{Activation, TowerSpec};

use super::definition::{Configs, TowerFamily};
use super::siglip::{self, Shape};
use super::{Described, FAMILIES, attach};
use crate::Error;
use crate::config::{self, Json};
use crate::family::rules::tower_name;
use crate::source_model::{ONLY_TEXT, SourceModel};
use crate::tensors::SourceTensors;

/// transformers 5 saves the image processor within the first, and earlier versions as the second.
pub(crate) const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

/// `tensors` are all of the checkpoint's. A tower that does not convert is left out with a warning,
/// since the model still takes text.
pub(crate) fn add_from_checkpoint(
    model: &mut SourceModel,
    folder: &Path,
    [file, text]: [&Json; 2],
    tensors: &SourceTensors,
) -> Result<(), Error> {
    let own =
        |(name, tensor): (&String, _)| Some((tower_name(name)?.to_owned(), Clone::clone(tensor)));
    let tensors: SourceTensors = tensors.iter().filter_map(own).collect();
    let model_type: String = file.require("model_type")?;
    let family = FAMILIES
        .iter()
        .find(|family| family.model_types.contains(&model_type.as_str()))
        .filter(|_| !tensors.is_empty() && model.spec.pooling().is_none());
    let Some(family) = family else {
        let is_multimodal = file.fields.contains_key("text_config");
        model
            .warnings
            .extend(is_multimodal.then(|| ONLY_TEXT.into()));
        return Ok(());
    };
    let added = read_configs(folder, [file, text], family).and_then(|configs| {
        let mut spec = model.spec.clone();
        let vision = (family.read_config)(&configs, read_tower(&configs)?, &mut spec)?;
        let described = Described {
            spec,
            vision,
            tensors,
        };
        attach(model, folder, family, family.checkpoint_tensors, described)?;
        configs.processor.get::<bool>("do_pan_and_scan")
    });
    let warning = match added {
        Ok(Some(true)) => Some("do_pan_and_scan is ignored, so each image is one square".into()),
        Ok(_) => None,
        Err(error @ Error::Read { .. }) => return Err(error),
        Err(why) => Some(format!("{ONLY_TEXT}, because of this: {why}")),
    };
    model.warnings.extend(warning);
    let hears = file
        .fields
        .get("audio_config")
        .is_some_and(|own| own.is_object());
    if hears && model.spec.vision.is_some() {
        model.warnings.push(super::NO_SOUND.into());
    }
    Ok(())
}

fn read_configs<'a>(
    folder: &Path,
    [file, text]: [&'a Json; 2],
    family: &TowerFamily,
) -> Result<Configs<'a>, Error> {
    let stated = file.get("vision_config")?.unwrap_or_default();
    let [newer, older] = PROCESSOR_FILES.map(|name| folder.join(name));
    let processor = match Json::read_optional(&newer)?.object("image_processor")? {
        Some(processor) => processor,
        None => Json::read_optional(&older)?,
    };
    Ok(Configs {
        file,
        text,
        vision: Json::completed(&file.path, stated, family.defaults, family.aliases),
        processor,
    })
}

fn read_tower(
    Configs {
        vision, processor, ..
    }: &Configs,
) -> Result<TowerSpec, Error> {
    let factor: Option<f32> = processor.get("rescale_factor")?;
    if processor.get("do_rescale")? == Some(false)
        || factor.is_some_and(|factor| (factor * 255.0 - 1.0).abs() > 1e-4)
    {
        let feature = "scaling pixels by another factor than 1/255";
        return Err(Error::unsupported(&processor.path, feature));
    }
    let is_normalised = processor.get("do_normalize")? != Some(false);
    let channels = |key, otherwise| match is_normalised {
        true => processor.get(key).map(|stated| stated.unwrap_or([0.5; 3])),
        false => Ok([otherwise; 3]),
    };
    let shape = Shape {
        layers: vision.require("num_hidden_layers")?,
        width: vision.require("hidden_size")?,
        ffn_width: vision.require("intermediate_size")?,
        heads: vision.require("num_attention_heads")?,
        patch_size: vision.require("patch_size")?,
        image_size: vision.get("image_size")?.unwrap_or(0),
        epsilon: vision.get("layer_norm_eps")?.unwrap_or(1e-6),
        activation: config::activation(vision)?.unwrap_or(Activation::GeluTanh),
        mean: channels("image_mean", 0.0)?,
        deviation: channels("image_std", 1.0)?,
    };
    siglip::tower(&vision.path, &shape)
}
