//! Folders as transformers saves them.

mod pooling;
mod quantization;
mod safetensors;
mod sentencepiece;
mod spec;
mod tekken;
mod text;
mod tokenizer;
mod weights;

use std::ops::Range;
use std::path::{Path, PathBuf};

use jitllm_container::TextSpec;
use jitllm_model::{HeadOutput, ModelSpec, names};

use crate::Error;
use crate::config::Json;
use crate::family::Family;
use crate::family::rules::plain_name;
use crate::prediction::Divided;
use crate::rename::rename;
use crate::source_model::{ONLY_TEXT, ROTATED_WEIGHTS, SourceModel};
use crate::tensors::{SourceTensors, complete_spec};

pub(crate) use pooling::settings_file as pooling_file;
use quantization::Quantization;
pub(crate) use safetensors::{INDEX, SINGLE_FILE, list_tensors, shard_names};
pub(crate) use text::TEMPLATE_FOLDER;
pub(crate) use tokenizer::TOKENIZER_FILES;
pub(crate) use weights::join as join_tensors;

pub(crate) const CONFIG: &str = "config.json";
const ROTATIONS: &str = "hadamard_packing.json";
/// Read if they are there.
pub(crate) const OPTIONAL_FILES: [&str; 9] = [
    ROTATIONS,
    pooling::MODULES,
    pooling::LIMITS,
    text::TOKENIZER_CONFIG,
    text::SPECIAL_TOKENS,
    text::GENERATION_CONFIG,
    text::TEMPLATE,
    text::PROCESSOR_TEMPLATE,
    tokenizer::ADDED_TOKENS,
];

/// What config.json says. It is read in steps, so that a download can stop at the first refusal.
pub(crate) struct Settings {
    folder: PathBuf,
    /// As it was saved, and the language model's part under Llama's keys.
    file: Json,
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
        let file = Json::read(&folder.join(CONFIG))?;
        let (family, config) = spec::find_family(&file)?;
        let absolute = std::path::absolute(folder).map_err(|e| Error::read(folder, e))?;
        let name = absolute
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let spec = spec::read(&config, family, name)?;
        Ok(Self {
            folder: folder.to_owned(),
            file,
            config,
            family,
            spec,
        })
    }

    pub fn read_text(mut self) -> Result<Description, Error> {
        if self.folder.join(ROTATIONS).exists() {
            return Err(Error::unsupported(
                &self.folder.join(ROTATIONS),
                ROTATED_WEIGHTS,
            ));
        }
        let mut warnings = Vec::new();
        if self.file.fields.contains_key("text_config") {
            warnings.push(ONLY_TEXT.into());
        }
        if let Some(pooling) = pooling::read(&self.folder, &self.file, &self.spec, &mut warnings)? {
            self.spec.head.output = HeadOutput::Embedding(pooling);
        }
        let text = text::read(
            &self.folder,
            [&self.file, &self.config],
            &self.spec,
            &mut warnings,
        )?;
        Ok(Description {
            settings: self,
            text,
            warnings,
        })
    }
}

impl Description {
    pub fn quantization(&self) -> Result<Quantization, Error> {
        Quantization::read(&self.settings.config)
    }

    pub fn open_weights(&self) -> Result<SourceModel, Error> {
        let folder = &self.settings.folder;
        let shards: Vec<_> = safetensors::shard_names(folder)?
            .iter()
            .map(|name| folder.join(name))
            .collect();
        let mut model = self.with_tensors(weights::read(&shards, &self.quantization()?)?)?;
        model.files.extend(shards);
        Ok(model)
    }

    /// The model's `files` lack those that hold the tensors.
    pub fn with_tensors(&self, tensors: SourceTensors) -> Result<SourceModel, Error> {
        let Settings {
            folder,
            config,
            family,
            ..
        } = &self.settings;
        let mut spec = self.settings.spec.clone();
        let mut warnings = self.warnings.clone();
        let ahead = layers_that_predict_ahead(config, &spec)?;
        let used = tensors
            .into_iter()
            .filter_map(|(name, tensor)| Some((plain_name(&name)?.to_owned(), tensor)));
        let said_tied = config
            .get("tie_word_embeddings")?
            .filter(|_| spec.pooling().is_none());
        let convert = |spec: &mut ModelSpec, tensors| {
            let mut tensors = rename(spec, family.checkpoint_tensors, tensors)?;
            (family.prepare_tensors)(config, spec, &mut tensors)?;
            if said_tied == Some(true) {
                merge_tied(&mut tensors)?;
            }
            complete_spec(folder, spec, &mut tensors)?;
            Ok(tensors)
        };
        let tensors = Divided::new(used, "layers.", ahead)?.convert(
            folder,
            &mut spec,
            &mut warnings,
            convert,
        )?;
        if said_tied.is_some_and(|said| said != spec.has_tied_output()) {
            warnings.push(
                "tie_word_embeddings in config.json contradicts the weights, which were followed"
                    .into(),
            );
        }

        let small_files = OPTIONAL_FILES
            .iter()
            .chain(&TOKENIZER_FILES)
            .chain(&[CONFIG, INDEX]);
        Ok(SourceModel {
            spec,
            text: self.text.clone(),
            tensors,
            files: small_files.map(|name| folder.join(name)).collect(),
            warnings,
        })
    }
}

/// They follow the model's last layer, and guess the tokens after the next.
fn layers_that_predict_ahead(config: &Json, spec: &ModelSpec) -> Result<Range<usize>, Error> {
    let count: Option<usize> = config
        .get("num_nextn_predict_layers")?
        .or(config.get("num_mtp_layers")?);
    Ok(spec.layers.len()..spec.layers.len().saturating_add(count.unwrap_or(0)))
}

/// A tied matrix may have been saved under either of its names, or under both.
fn merge_tied(tensors: &mut SourceTensors) -> Result<(), Error> {
    let Some(output) = tensors.remove(names::OUTPUT) else {
        return Ok(());
    };
    match tensors.get(names::EMBEDDING) {
        Some(embedding) if embedding.has_same_contents(&output)? => None,
        Some(_) => tensors.insert(names::OUTPUT.into(), output),
        None => tensors.insert(names::EMBEDDING.into(), output),
    };
    Ok(())
}
