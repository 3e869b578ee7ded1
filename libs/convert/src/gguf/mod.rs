//! GGUF versions 2 and 3, whole or split.

mod header;

mod pre_tokenizer;
mod spec;
mod split;
mod text;

use std::io::ErrorKind;
use std::path::Path;

use jitllm_container::TextSpec;

use crate::Error;
use crate::family::Family;
use crate::family::rules::GGUF;
use crate::input::Input;
use crate::rename::rename;
use crate::source_model::{SourceModel, check_text};
use crate::tensors::{SourceTensors, complete_spec, match_tensors};
use header::Header;
pub(crate) use split::shard_names;

pub(crate) fn open(path: &Path) -> Result<SourceModel, Error> {
    let shards = split::read_shards(path)?;
    let metadata = &shards[0].metadata;
    let family = Family::of_architecture(path, metadata.require("general.architecture")?)?;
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
    let mut spec = spec::read(metadata, family, &mut tensors)?;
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
    let mut warnings = Vec::new();
    if metadata.get("tokenizer.ggml.add_eos_token")? == Some(true) && text.closing.is_none() {
        warnings.push("tokenizer.ggml.add_eos_token is set, but prompts get no end token".into());
    }
    let mut tensors = rename(&spec, &[family.gguf_tensors, GGUF], tensors)?;
    complete_spec(path, &mut spec, &mut tensors)?;
    let tensors = match_tensors(path, &spec, tensors)?;
    let files = shards
        .iter()
        .map(|shard| shard.input.path.clone())
        .collect();
    Ok(SourceModel {
        spec,
        text,
        tensors,
        files,
        warnings,
    })
}

/// Looks for a refusal in the start of a file whose whole length is `len`. False if that start is
/// too short to tell.
pub(crate) fn preview(path: &Path, len: u64) -> Result<bool, Error> {
    let header = match Header::of(Input {
        len,
        ..Input::open(path)?
    }) {
        Err(Error::Read { cause, .. }) if cause.kind() == ErrorKind::UnexpectedEof => {
            return Ok(false);
        }
        header => header?,
    };
    // Of a split model's files, only the first has settings.
    let architecture = header
        .metadata
        .get("general.architecture")?
        .filter(|_| header.metadata.values.contains_key("tokenizer.ggml.model"));
    architecture
        .map(|name| Family::of_architecture(path, name))
        .transpose()?;
    header.add_tensors(&mut SourceTensors::new())?;
    architecture
        .map(|_| check_text(path, &text::read(&header.metadata)?))
        .transpose()?;
    Ok(true)
}

pub(crate) fn read_text(path: &Path) -> Result<TextSpec, Error> {
    text::read(&Header::read(path)?.metadata)
}
