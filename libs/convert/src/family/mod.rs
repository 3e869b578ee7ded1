//! The model families that can be converted. ARCHITECTURE.md explains how to add one.

mod bert;
mod definition;
mod gemma3;
mod granite;
mod llama;
mod mistral;
mod olmo2;
mod phi3;
mod qwen;
pub(crate) mod rules;
mod smollm3;

use std::collections::BTreeSet;
use std::path::Path;

pub(crate) use definition::Family;

use crate::Error;

/// The registry. Where families share a GGUF architecture, the first of them reads the file.
const FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    gemma3::GEMMA3,
    phi3::PHI3,
    granite::GRANITE,
    granite::GRANITE_MOE,
    smollm3::SMOLLM3,
    olmo2::OLMO2,
    bert::BERT,
    bert::DISTILBERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
];

impl Family {
    pub fn of_architecture(path: &Path, architecture: &str) -> Result<&'static Self, Error> {
        find(path, architecture, |family| family.architecture)
    }

    /// Also says whether the checkpoint is multimodal, with its language model in `text_config`.
    pub fn of_model_type(path: &Path, model_type: &str) -> Result<(&'static Self, bool), Error> {
        match FAMILIES
            .iter()
            .find(|family| family.multimodal_type == Some(model_type))
        {
            Some(family) => Ok((family, true)),
            None => Ok((find(path, model_type, |family| family.model_type)?, false)),
        }
    }
}

fn find(
    path: &Path,
    name: &str,
    key: fn(&Family) -> &'static str,
) -> Result<&'static Family, Error> {
    FAMILIES
        .iter()
        .find(|family| key(family) == name)
        .ok_or_else(|| {
            let known: BTreeSet<_> = FAMILIES.iter().map(key).collect();
            let known = Vec::from_iter(known).join(", ");
            Error::refused(
                path,
                format!("architecture not supported: {name:?}"),
                format!("choose a model of one of these: {known}"),
            )
        })
}
