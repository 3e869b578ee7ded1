//! How an embedding model pools its tokens, from the files of sentence-transformers.

use std::path::Path;

use jitllm_model::{ModelSpec, Pooling};

use super::CONFIG;
use super::modules::{MODULES, Modules};
use crate::Error;
use crate::config::Json;

pub(crate) const LIMITS: &str = "sentence_bert_config.json";

/// `None` for a model that makes text.
pub(super) fn read(
    folder: &Path,
    modules: &Modules,
    config: &Json,
    spec: &ModelSpec,
    warnings: &mut Vec<String>,
) -> Result<Option<Pooling>, Error> {
    let Some(module) = &modules.pooling else {
        let is_bare = config
            .get::<Vec<String>>("architectures")?
            .is_some_and(|names| names.iter().any(|name| name == "Qwen3Model"));
        let (pooling, what) = if !spec.is_causal() {
            (Pooling::Mean, "the mean of all tokens")
        } else {
            (Pooling::Last, "the last token")
        };
        let embeds = !spec.is_causal() || is_bare;
        warnings.extend(
            embeds.then(|| format!("no {MODULES} says how to pool, so an embedding is {what}")),
        );
        return Ok(embeds.then_some(pooling));
    };
    if folder.join(LIMITS).exists()
        && let Some(most) = Json::read(&folder.join(LIMITS))?
            .get::<usize>("max_seq_length")?
            .filter(|most| *most < spec.context)
    {
        warnings.push(format!(
            "sentence-transformers cuts this model's texts at {most} tokens, but jitllm embeds up to {} whole; \
             serve it with -max-seq {most} to have longer ones refused",
            spec.context
        ));
    }
    let settings = Json::read(&folder.join(module).join(CONFIG))?;
    let flagged = settings
        .fields
        .iter()
        .filter(|(_, value)| **value == true)
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let modes: Vec<_> = flagged
        .chain(
            settings
                .fields
                .get("pooling_mode")
                .and_then(|mode| mode.as_str()),
        )
        .collect();
    match (&modes[..], !spec.is_causal()) {
        (["mean" | "mean_tokens"], true) => Ok(Some(Pooling::Mean)),
        (["cls" | "cls_token"], true) => Ok(Some(Pooling::First)),
        (["lasttoken"], _) => Ok(Some(Pooling::Last)),
        _ => Err(Error::unsupported(
            &settings.path,
            format!("pooling by {modes:?} in this architecture"),
        )),
    }
}
