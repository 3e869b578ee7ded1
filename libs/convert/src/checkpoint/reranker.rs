//! Recognises the checkpoints that score a document for a query.

use std::path::Path;

use jitllm_container::{TextSpec, Vocabulary};
use jitllm_model::names;
use serde_json::{Map, Value};

use super::CONFIG;
use super::modules::Modules;
use crate::config::Json;
use crate::family::Family;
use crate::tensors::SourceTensors;
use crate::{Error, input, pooled};

/// Whether it is a classifier with one label. One with any other head is refused.
pub(super) fn has_classifier(file: &Json, family: &Family) -> Result<bool, Error> {
    let tasks = [
        "SequenceClassification",
        "TokenClassification",
        "QuestionAnswering",
    ];
    let classes: Vec<String> = file.get("architectures")?.unwrap_or_default();
    let has_head = |class: &&String| tasks.iter().any(|task| class.ends_with(task));
    let Some(class) = classes.iter().find(has_head) else {
        return Ok(false);
    };
    let labels: Option<Map<String, Value>> = file.get("id2label")?;
    let labels = labels
        .map(|labels| labels.len())
        .or(file.get("num_labels")?);
    if class.ends_with(tasks[0]) && labels == Some(1) && family.as_reranker.is_some() {
        return Ok(true);
    }
    Err(Error::refused(
        &file.path,
        format!("the classification head of {class:?} is not supported"),
        "choose a reranker, which is a BERT, RoBERTa, ModernBERT or Qwen3 with one label",
    ))
}

/// Qwen3-Reranker has a chat model's config.json, so only what lies around that tells them apart.
pub(super) fn answers_yes_or_no(folder: &Path, name: &str, file: &Json, modules: &Modules) -> bool {
    const NAME: &str = "qwen3-reranker";
    let saved_as = file.fields.get("_name_or_path").and_then(Value::as_str);
    let card = input::read_text(&folder.join("README.md")).unwrap_or_default();
    let title = card.lines().find(|line| line.starts_with("# "));
    let mut names = [Some(name), saved_as, title].into_iter().flatten();
    modules.logit_score.is_some() || names.any(|name| name.to_lowercase().contains(NAME))
}

/// The ids of the tokens `yes` and `no`.
pub(super) fn answer_tokens(
    folder: &Path,
    modules: &Modules,
    text: &TextSpec,
) -> Result<[usize; 2], Error> {
    if let Some(own) = &modules.logit_score {
        let config = Json::read(&folder.join(own).join(CONFIG))?;
        return Ok([
            config.require("true_token_id")?,
            config.require("false_token_id")?,
        ]);
    }
    let tokenizer: Value = match &text.vocabulary {
        Vocabulary::TokenizerJson(json) => serde_json::from_str(json).unwrap_or_default(),
        _ => Value::Null,
    };
    let id = |word| {
        let id = tokenizer["model"]["vocab"][word].as_u64();
        id.map(|id| id as usize)
            .ok_or_else(|| Error::damaged(folder, format!("its tokenizer.json lacks {word:?}")))
    };
    Ok([id("yes")?, id("no")?])
}

/// Makes the classifier from the rows that give those tokens' logits.
pub(super) fn add_classifier(
    answers: [usize; 2],
    tensors: &mut SourceTensors,
) -> Result<(), Error> {
    if let Some(matrix) = tensors.get(names::OUTPUT).or(tensors.get(names::EMBEDDING)) {
        let classifier = pooled::yes_less_no(matrix, answers)?;
        tensors.insert(pooled::FIRST.into(), classifier);
    }
    Ok(())
}
