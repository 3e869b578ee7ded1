//! Folders as transformers saves them.

mod modules;
mod pooling;
mod quantization;
mod reranker;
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
use jitllm_model::{HeadOutput, ModelSpec, Reranker, names};

use crate::config::Json;
use crate::family::Family;
use crate::family::rules::plain_name;
use crate::prediction::Divided;
use crate::rename::rename;
use crate::source_model::{ROTATED_WEIGHTS, SourceModel};
use crate::tensors::{SourceTensors, complete_spec};
use crate::vision::{self, PROCESSOR_FILES};
use crate::{Error, pooled};

pub(crate) use modules::Modules;
use quantization::Quantization;
pub(crate) use safetensors::{INDEX, SINGLE_FILE, list_tensors, shard_names};
pub(crate) use text::TEMPLATE_FOLDER;
pub(crate) use tokenizer::TOKENIZER_FILES;
pub(crate) use weights::join as join_tensors;

pub(crate) const CONFIG: &str = "config.json";
const ROTATIONS: &str = "hadamard_packing.json";
/// Read if they are there.
pub(crate) const OPTIONAL_FILES: [&str; 11] = [
    PROCESSOR_FILES[0],
    PROCESSOR_FILES[1],
    ROTATIONS,
    modules::MODULES,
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
    /// The tensors of the dense layers after pooling, which have files of their own.
    dense: SourceTensors,
    /// The tokens whose logits make the score of a reranker without a classifier.
    answers: Option<[usize; 2]>,
    warnings: Vec<String>,
}

/// The model's `name` is the folder's, unless it is given.
pub(crate) fn open(folder: &Path, name: Option<&str>) -> Result<SourceModel, Error> {
    Settings::read(folder, name)?.read_text()?.open_weights()
}

impl Settings {
    pub fn read(folder: &Path, name: Option<&str>) -> Result<Self, Error> {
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
        let own_name = absolute.file_name().unwrap_or_default().to_string_lossy();
        let name = name.unwrap_or(&own_name).to_owned();
        let is_reranker = reranker::has_classifier(&file, family)?;
        let spec = spec::read(&config, family, name, is_reranker)?;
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
        let Self {
            folder,
            file,
            family,
            spec,
            ..
        } = &mut self;
        let modules = Modules::read(folder)?;
        let is_qwen3 = family.model_type == "qwen3";
        let by_logits = is_qwen3
            && spec.reranker.is_none()
            && reranker::answers_yes_or_no(folder, &spec.name, file, &modules);
        if modules.logit_score.is_some() && !by_logits {
            let feature = "a reranker that scores by logits, other than Qwen3's,";
            return Err(Error::unsupported(&folder.join(modules::MODULES), feature));
        }
        let mut dense = SourceTensors::new();
        if let Some(as_reranker) = family.as_reranker.filter(|_| by_logits) {
            as_reranker(spec);
        } else if spec.reranker == Some(Reranker::Qwen3) {
            warnings.push(
                "this classifier is served as a reranker, with Qwen3-Reranker's prompt".into(),
            );
        } else if spec.reranker.is_none()
            && let Some(pooling) = pooling::read(folder, &modules, file, spec, &mut warnings)?
        {
            spec.head.output = HeadOutput::Embedding(pooling);
            dense = modules.read_dense(folder, spec)?;
            spec.check().map_err(|why| Error::invalid(folder, &why))?;
        }
        let text = text::read(
            &self.folder,
            [&self.file, &self.config],
            &self.spec,
            &mut warnings,
        )?;
        let answers = by_logits.then(|| reranker::answer_tokens(&self.folder, &modules, &text));
        Ok(Description {
            answers: answers.transpose()?,
            settings: self,
            text,
            dense,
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
            file,
            config,
            family,
            ..
        } = &self.settings;
        let mut spec = self.settings.spec.clone();
        let mut warnings = self.warnings.clone();
        let ahead = layers_that_predict_ahead(config, &spec)?;
        let used = tensors
            .iter()
            .filter_map(|(name, tensor)| Some((plain_name(name)?.to_owned(), tensor.clone())));
        let said_tied = config
            .get("tie_word_embeddings")?
            .filter(|_| spec.pooling().is_none());
        let convert = |spec: &mut ModelSpec, tensors| {
            let mut tensors = rename(spec, family.checkpoint_tensors, tensors)?;
            (family.prepare_tensors)(config, spec, &mut tensors)?;
            pooled::drop_unused(spec, &mut tensors);
            tensors.extend(self.dense.clone());
            if let Some(answers) = self.answers {
                reranker::add_classifier(answers, &mut tensors)?;
            }
            if said_tied == Some(true) {
                merge_tied(&mut tensors)?;
            }
            complete_spec(folder, spec, &mut tensors)?;
            Ok(tensors)
        };
        let matched = Divided::new(used, "layers.", ahead)?.convert(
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
        let dense_files = self.dense.values().map(|tensor| tensor.input.path.clone());
        let mut model = SourceModel {
            spec,
            text: self.text.clone(),
            tensors: matched,
            files: small_files
                .map(|name| folder.join(name))
                .chain(dense_files)
                .collect(),
            warnings,
        };
        vision::add_from_checkpoint(&mut model, folder, [file, config], &tensors)?;
        Ok(model)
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
