//! Folders as transformers saves them.

mod config;
mod json;
mod safetensors;
mod sentencepiece;
mod text;
mod tokenizer;

use std::path::{Path, PathBuf};

use jitllm_container::{ModelSpec, TextSpec};

use crate::Error;
use crate::family::{CHECKPOINT_EMBEDDING, CHECKPOINT_OUTPUT, Family};
use crate::source_model::SourceModel;
use crate::tensors::{SourceTensors, match_tensors};
use json::Json;
pub(crate) use safetensors::{INDEX, SINGLE_FILE, shard_names};
pub(crate) use text::TEMPLATE_FOLDER;
pub(crate) use tokenizer::{TOKENIZER_JSON, TOKENIZER_MODEL};

pub(crate) const CONFIG: &str = "config.json";
/// Read if they are there.
pub(crate) const OPTIONAL_FILES: [&str; 5] = [
    text::TOKENIZER_CONFIG,
    text::SPECIAL_TOKENS,
    text::GENERATION_CONFIG,
    text::TEMPLATE,
    tokenizer::ADDED_TOKENS,
];

/// What config.json says. It is read in steps, so that a download can stop at the first refusal.
pub(crate) struct Settings {
    folder: PathBuf,
    config: Json,
    family: &'static Family,
    spec: ModelSpec,
}

/// All of a checkpoint but its weights.
pub(crate) struct Description {
    settings: Settings,
    text: TextSpec,
    warnings: Vec<String>,
}

pub(crate) fn open(folder: &Path) -> Result<SourceModel, Error> {
    Settings::read(folder)?.read_text()?.open_weights()
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        if !folder.join(CONFIG).exists() {
            return Err(Error::refused(
                folder,
                "this folder has no config.json",
                "name a checkpoint's folder, or a GGUF file itself",
            ));
        }
        let config = Json::read(&folder.join(CONFIG))?;
        let family =
            Family::find(&config.path, &config.require::<String>("model_type")?, |family| family.model_type)?;
        let absolute = std::path::absolute(folder).map_err(|e| Error::read(folder, e))?;
        let name = absolute.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let spec = config::read(&config, family, name)?;
        Ok(Self { folder: folder.to_owned(), config, family, spec })
    }

    pub fn read_text(self) -> Result<Description, Error> {
        let mut warnings = Vec::new();
        let text = text::read(&self.folder, &self.config, self.spec.vocab_size, &mut warnings)?;
        Ok(Description { settings: self, text, warnings })
    }
}

impl Description {
    pub fn open_weights(self) -> Result<SourceModel, Error> {
        let Self { settings: Settings { folder, config, family, mut spec }, text, mut warnings } = self;
        let mut files: Vec<_> =
            safetensors::shard_names(&folder)?.iter().map(|name| folder.join(name)).collect();
        let mut tensors = SourceTensors::new();
        files.iter().try_for_each(|path| safetensors::add_tensors(path, &mut tensors))?;
        // Old checkpoints saved this buffer. transformers computes it afresh too.
        tensors.retain(|name, _| !name.ends_with(".rotary_emb.inv_freq"));

        let said_tied = config.get("tie_word_embeddings")?;
        if said_tied == Some(true) {
            merge_tied(&mut tensors)?;
        }
        spec.tied_output = !tensors.contains_key(CHECKPOINT_OUTPUT);
        if said_tied.is_some_and(|said| said != spec.tied_output) {
            warnings.push(
                "tie_word_embeddings in config.json contradicts the weights, which were followed".into(),
            );
        }
        let tensors = match_tensors(&folder, &spec, family.checkpoint_tensors, tensors)?;
        let small_files = OPTIONAL_FILES.iter().chain(&[CONFIG, INDEX, TOKENIZER_JSON, TOKENIZER_MODEL]);
        files.extend(small_files.map(|name| folder.join(name)));
        Ok(SourceModel { spec, text, tensors, files, warnings })
    }
}

/// A tied matrix may have been saved under either of its names, or under both.
fn merge_tied(tensors: &mut SourceTensors) -> Result<(), Error> {
    let Some(output) = tensors.remove(CHECKPOINT_OUTPUT) else { return Ok(()) };
    match tensors.get(CHECKPOINT_EMBEDDING) {
        Some(embedding) if embedding.has_same_contents(&output)? => None,
        Some(_) => tensors.insert(CHECKPOINT_OUTPUT.into(), output),
        None => tensors.insert(CHECKPOINT_EMBEDDING.into(), output),
    };
    Ok(())
}
