//! The model families that can be converted. ARCHITECTURE.md explains how to add one.

mod bert;
mod deepseek;
mod definition;
mod gemma3;
mod gemma4;
mod glm;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod lacking;
mod layouts;
mod lfm2;
mod llama;
mod minimax;
mod mistral;
mod modernbert;
mod nomic;
mod olmo2;
mod phi3;
mod qwen;
mod qwen_hybrid;
mod qwen_vl;
pub(crate) mod rules;
mod smollm3;

use std::collections::BTreeSet;
use std::path::Path;

pub(crate) use definition::Family;

use crate::Error;

/// The registry. Where families share a GGUF architecture, the first of them reads the file.
const FAMILIES: &[Family] = &[
    llama::LLAMA,
    llama::IDEFICS3,
    llama::SMOLVLM,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    mistral::MINISTRAL3,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen_vl::QWEN3_VL,
    qwen_vl::QWEN3_VL_MOE,
    qwen_hybrid::QWEN3_5,
    qwen_hybrid::QWEN3_5_MOE,
    qwen_hybrid::QWEN3_NEXT,
    gemma3::GEMMA3,
    gemma3::EMBEDDING_GEMMA,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    gpt_oss::GPT_OSS,
    glm::GLM4_MOE,
    deepseek::DEEPSEEK_V3,
    glm::GLM4_MOE_LITE,
    minimax::MINIMAX_M2,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    phi3::PHI3,
    granite::GRANITE,
    granite::GRANITE_MOE,
    granite_hybrid::GRANITE_HYBRID,
    smollm3::SMOLLM3,
    olmo2::OLMO2,
    bert::BERT,
    bert::DISTILBERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
    modernbert::MODERNBERT,
    nomic::NOMIC_BERT,
];

impl Family {
    pub fn of_architecture(path: &Path, architecture: &str) -> Result<&'static Self, Error> {
        let architecture = match architecture {
            // Ollama's own names.
            "gptoss" => "gpt-oss",
            "glm4moelite" => "deepseek2",
            name => name,
        };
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
            let lacking =
                lacking::building_block(name).map(|block| format!(", since jitllm lacks {block}"));
            Error::refused(
                path,
                format!(
                    "architecture not supported: {name:?}{}",
                    lacking.unwrap_or_default()
                ),
                format!("choose a model of one of these: {known}"),
            )
        })
}
