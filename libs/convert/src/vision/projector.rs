//! Reads a vision tower from the second GGUF that llama.cpp keeps it in, the "mmproj".

use std::path::Path;

use jitllm_model::names::{self, *};
use jitllm_model::{Activation, TowerSpec};

use super::definition::{Keys, TowerFamily};
use super::siglip::{self, PATCH_NORM, Shape};
use super::{Described, FAMILIES, NO_SOUND, attach};
use crate::Error;
use crate::gguf_keys::GgufKeys;
use crate::gguf_keys::metadata::Metadata;
use crate::rename::Rule::{self, Fused, Layer, Model};
use crate::source_model::SourceModel;
use crate::tensors::SourceTensors;

const SHARED: &[Rule] = &[
    Model("post_ln", PATCH_NORM),
    Layer("blk.#.ln1", ATTN_NORM),
    Fused("blk.#.attn_qkv", &[ATTN_Q, ATTN_K, ATTN_V]),
    Layer("blk.#.attn_out", ATTN_OUTPUT),
    Layer("blk.#.ln2", FFN_NORM),
];

/// `text` has the keys of the model's own GGUF, and the rest is the projector's.
pub(crate) fn add_projector(
    model: &mut SourceModel,
    text: &GgufKeys,
    metadata: &Metadata,
    tensors: SourceTensors,
) -> Result<(), Error> {
    let path = &metadata.path;
    let family = find_family(metadata)?;
    let is_for_sound = |name: &str| name.starts_with("a.") || name.starts_with("mm.a.");
    let hears = tensors.keys().any(|name| is_for_sound(name));
    let mut tensors: SourceTensors = tensors
        .into_iter()
        .filter(|(name, _)| !is_for_sound(name))
        .map(|(name, tensor)| (name.strip_prefix("v.").unwrap_or(&name).to_owned(), tensor))
        .collect();
    let vision = GgufKeys {
        metadata,
        prefix: "clip.vision",
        architecture: "clip",
        tensors: &tensors,
    };
    let keys = Keys { vision, text };
    check_belongs(model, family, &keys)?;
    let mut spec = model.spec.clone();
    let vision = (family.read_gguf)(&keys, read_tower(&keys.vision)?, &mut spec)?;
    undo_swapped_names(&vision.tower, &mut tensors);
    let described = Described {
        spec,
        vision,
        tensors,
    };
    let rules = [family.gguf_tensors, SHARED];
    attach(model, path, family, &rules, described)?;
    model.files.push(path.clone());
    model.warnings.extend(hears.then(|| NO_SOUND.into()));
    Ok(())
}

pub(super) fn mismatch(path: &Path, difference: &str) -> Error {
    Error::refused(
        path,
        format!("this projector belongs to another model: {difference}"),
        "use the mmproj file from the model's own repository",
    )
}

fn find_family(metadata: &Metadata) -> Result<&'static TowerFamily, Error> {
    let stated: Option<&str> = metadata.get("clip.vision.projector_type")?;
    let Some(name) = stated.or(metadata.get("clip.projector_type")?) else {
        return Err(Error::refused(
            &metadata.path,
            "it is not an image projector",
            "give -mmproj the file whose name has mmproj in it",
        ));
    };
    let family = FAMILIES.iter().find(|own| own.projector_type == name);
    family.ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().map(|own| own.projector_type)).join(", ");
        Error::refused(
            &metadata.path,
            format!("the projector type {name:?} is not supported"),
            format!("leave it out to convert only the text model, or choose one of {known}"),
        )
    })
}

fn check_belongs(model: &SourceModel, family: &TowerFamily, keys: &Keys) -> Result<(), Error> {
    let spec = &model.spec;
    let width: usize = keys.vision.require("projection_dim")?;
    let tokens: Vec<&str> = keys.text.metadata.require("tokenizer.ggml.tokens")?;
    let difference = if !family.architectures.contains(&spec.architecture.as_str()) {
        let wanted = family.architectures.join(" or ");
        format!("it is for {wanted}, and the model is {}", spec.architecture)
    } else if width != spec.width {
        format!(
            "it makes embeddings of {width} values, and the model takes {}",
            spec.width
        )
    } else if !tokens.contains(&family.marker) {
        format!("the model has no token {}", family.marker)
    } else if spec.pooling().is_some() {
        "the model makes no text".into()
    } else {
        return Ok(());
    };
    Err(mismatch(&keys.vision.metadata.path, &difference))
}

fn read_tower(keys: &GgufKeys) -> Result<TowerSpec, Error> {
    let path = &keys.metadata.path;
    let channels = |key| {
        let values: Vec<f32> = keys.require(key)?;
        <[f32; 3]>::try_from(values)
            .map_err(|_| Error::damaged(path, format!("{key} does not have three values")))
    };
    let shape = Shape {
        layers: keys.require("block_count")?,
        width: keys.require("embedding_length")?,
        ffn_width: keys.require("feed_forward_length")?,
        heads: keys.require("attention.head_count")?,
        patch_size: keys.require("patch_size")?,
        image_size: keys.require("image_size")?,
        epsilon: keys.require("attention.layer_norm_epsilon")?,
        activation: Activation::GeluTanh,
        mean: channels("image_mean")?,
        deviation: channels("image_std")?,
    };
    siglip::tower(path, &shape)
}

/// Early projectors have the names of each network's two matrices the wrong way round.
fn undo_swapped_names(tower: &TowerSpec, tensors: &mut SourceTensors) {
    for layer in 0..tower.layers.len() {
        let both = [FFN_UP, FFN_DOWN].map(|part| names::in_layer(layer, part));
        let rows = tensors.get(&both[1]).and_then(|down| down.shape.first());
        if rows.is_none_or(|rows| *rows == tower.width as u64) {
            continue;
        }
        for [up, down] in [both.each_ref().map(|name| bias_of(name)), both] {
            let swapped = [
                (tensors.remove(&down), up.clone()),
                (tensors.remove(&up), down),
            ];
            for (tensor, name) in swapped {
                tensors.extend(tensor.map(|tensor| (name, tensor)));
            }
        }
    }
}
