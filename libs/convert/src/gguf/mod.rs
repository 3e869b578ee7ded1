//! GGUF versions 2 and 3, whole or split.

mod header;
mod pooled;
mod pre_tokenizer;
mod spec;
mod split;
mod text;
mod unigram;

use std::path::Path;

use jitllm_container::TextSpec;

use crate::family::Family;
use crate::family::rules::GGUF;
use crate::gguf_keys::metadata::{Metadata, Value};
use crate::gguf_keys::{GgufKeys, is_for_other_media};
use crate::input::Input;
use crate::prediction::Divided;
use crate::rename::rename;
use crate::source_model::{ONLY_TEXT, SourceModel, check_text};
use crate::tensors::{SourceTensors, complete_spec};
use crate::{Error, vision};
pub(crate) use header::Header;
use jitllm_model::ModelSpec;
pub(crate) use split::{model_stem, shard_names};

pub(crate) fn open(path: &Path, projector: Option<&Path>) -> Result<SourceModel, Error> {
    let projector = projector.map(Header::read).transpose()?;
    describe(path, split::read_shards(path)?, projector.as_ref())
}

/// `shards` has the header of each of the model's files, in order. There is at least one.
pub(crate) fn describe(
    path: &Path,
    mut shards: Vec<Header>,
    projector: Option<&Header>,
) -> Result<SourceModel, Error> {
    let architecture = shards[0].metadata.require("general.architecture")?;
    if architecture == "clip" {
        return Err(Error::refused(
            path,
            "it is an image projector, and not a model",
            "convert the model's GGUF, and give this file to -mmproj",
        ));
    }
    let family = Family::of_architecture(path, architecture)?;
    let mut tensors = SourceTensors::new();
    shards
        .iter()
        .try_for_each(|shard| shard.add_tensors(&mut tensors))?;
    if tensors.is_empty() {
        return Err(Error::refused(
            path,
            "it holds no weights",
            "choose a GGUF of a whole model",
        ));
    }
    let keys = keys_of(&shards[0].metadata, family, &tensors)?;
    let mut spec = spec::read(&keys, family)?;
    let mut warnings = Vec::new();
    if keys.has_other_media() && projector.is_none() {
        warnings.push(ONLY_TEXT.into());
    }
    if spec.architecture == "gemma-embedding" && spec.pooled_layers.is_empty() {
        warnings.push("it lacks EmbeddingGemma's dense layers, so its embeddings are not the published model's".into());
    }
    let ahead = spec::layers_that_predict_ahead(&keys)?;
    tensors.retain(|name, _| !is_for_other_media(name));
    spec::take_rope_factors(&mut spec, &mut tensors)?;
    drop_markers_without_embedding(&mut shards[0].metadata, spec.vocab_size)?;
    let metadata = &shards[0].metadata;
    let mut text = text::read(metadata)?;
    text.closing = text.closing.filter(|_| spec.pooling().is_some());
    let tokens = text::token_count(metadata)?;
    if tokens > spec.vocab_size {
        return Err(Error::damaged(
            path,
            format!("it has {tokens} tokens but embeds only {}", spec.vocab_size),
        ));
    }
    check_text(path, &text)?;
    if metadata.get("tokenizer.ggml.add_eos_token")? == Some(true) && text.closing.is_none() {
        warnings.push("tokenizer.ggml.add_eos_token is set, but prompts get no end token".into());
    }
    let convert = |spec: &mut ModelSpec, tensors| {
        let mut tensors = rename(spec, &[family.gguf_tensors, GGUF], tensors)?;
        (family.prepare_gguf_tensors)(spec, &mut tensors);
        pooled::rename(spec, &mut tensors)?;
        complete_spec(path, spec, &mut tensors)?;
        Ok(tensors)
    };
    let tensors =
        Divided::new(tensors, "blk.", ahead)?.convert(path, &mut spec, &mut warnings, convert)?;
    let files = shards
        .iter()
        .map(|shard| shard.input.path.clone())
        .collect();
    let mut model = SourceModel {
        spec,
        text,
        tensors,
        files,
        warnings,
    };
    if let Some(projector) = projector {
        let mut tensors = SourceTensors::new();
        projector.add_tensors(&mut tensors)?;
        let none = SourceTensors::new();
        let keys = keys_of(metadata, family, &none)?;
        vision::add_projector(&mut model, &keys, &projector.metadata, tensors)?;
    }
    Ok(model)
}

fn keys_of<'a>(
    metadata: &'a Metadata,
    family: &Family,
    tensors: &'a SourceTensors,
) -> Result<GgufKeys<'a>, Error> {
    Ok(GgufKeys {
        metadata,
        prefix: metadata.require("general.architecture")?,
        architecture: family.architecture,
        tensors,
    })
}

/// Ollama's files may list tokens that stand for images, after all that the text model knows.
fn drop_markers_without_embedding(metadata: &mut Metadata, vocab_size: usize) -> Result<(), Error> {
    const ORDINARY: i64 = 1;
    let types: Vec<i64> = metadata
        .get("tokenizer.ggml.token_type")?
        .unwrap_or_default();
    if types.len() <= vocab_size || types[vocab_size..].contains(&ORDINARY) {
        return Ok(());
    }
    for list in ["tokens", "scores", "token_type"] {
        if let Some(Value::List(items)) = metadata.values.get_mut(&format!("tokenizer.ggml.{list}"))
        {
            items.truncate(vocab_size);
        }
    }
    Ok(())
}

/// Looks for a refusal in the header of a file that may be partly downloaded, and lists its tensors.
pub(crate) fn preview(input: Input) -> Result<(Header, SourceTensors), Error> {
    let header = Header::of(input)?;
    let path = &header.input.path;
    // Of a split model's files, only the first has settings.
    let architecture = header
        .metadata
        .get("general.architecture")?
        .filter(|_| header.metadata.values.contains_key("tokenizer.ggml.model"));
    let family = architecture
        .map(|name| Family::of_architecture(path, name))
        .transpose()?;
    let mut tensors = SourceTensors::new();
    header.add_tensors(&mut tensors)?;
    // What seems damaged may only be in another file of a split model.
    if let Some(family) = family
        && let Err(refusal @ Error::Refused { .. }) =
            spec::read(&keys_of(&header.metadata, family, &tensors)?, family)
    {
        return Err(refusal);
    }
    architecture
        .map(|_| check_text(path, &text::read(&header.metadata)?))
        .transpose()?;
    Ok((header, tensors))
}

pub(crate) fn read_text(path: &Path) -> Result<TextSpec, Error> {
    text::read(&Header::read(path)?.metadata)
}
