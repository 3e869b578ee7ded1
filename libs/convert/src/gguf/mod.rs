//! GGUF versions 2 and 3, whole or split.

mod header;
mod metadata;
mod spec;
mod split;
mod text;

use std::path::Path;

use jitllm_container::TextSpec;

use crate::Error;
use crate::family::{Family, GGUF_TENSORS};
use crate::source_model::{SourceModel, check_text};
use crate::tensors::{SourceTensors, match_tensors};
use header::Header;
pub(crate) use split::shard_names;

pub(crate) fn open(path: &Path) -> Result<SourceModel, Error> {
    let shards = split::read_shards(path)?;
    let metadata = &shards[0].metadata;
    let family = Family::find(path, metadata.require("general.architecture")?, |family| family.architecture)?;
    let mut tensors = SourceTensors::new();
    shards.iter().try_for_each(|shard| shard.add_tensors(&mut tensors))?;
    if tensors.is_empty() {
        return Err(Error::refused(path, "it holds no weights", "choose a GGUF of a whole model"));
    }
    let spec = spec::read(metadata, family, &mut tensors)?;
    let text = text::read(metadata)?;
    let tokens = text::token_count(metadata)?;
    if tokens > spec.vocab_size {
        return Err(Error::damaged(
            path,
            format!("it has {tokens} tokens but embeds only {}", spec.vocab_size),
        ));
    }
    check_text(path, &text)?;
    let mut warnings = Vec::new();
    if metadata.get("tokenizer.ggml.add_eos_token")? == Some(true) {
        warnings.push("tokenizer.ggml.add_eos_token is set, but prompts get no end token".into());
    }
    let tensors = match_tensors(path, &spec, &[GGUF_TENSORS], tensors)?;
    let files = shards.iter().map(|shard| shard.input.path.clone()).collect();
    Ok(SourceModel { spec, text, tensors, files, warnings })
}

pub(crate) fn read_text(path: &Path) -> Result<TextSpec, Error> {
    text::read(&Header::read(path)?.metadata)
}
