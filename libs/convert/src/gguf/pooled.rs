//! Finds a reranker's classifier, or an embedder's dense layers, among a GGUF's tensors.

use jitllm_model::{ModelSpec, PooledActivation, Reranker, names};

use crate::family::Family;
use crate::gguf_keys::GgufKeys;
use crate::tensors::SourceTensors;
use crate::{Error, pooled};

const CLASSIFIER: &str = "cls.output.weight";
const HIDDEN: &str = "cls.weight";
/// They are numbered as EmbeddingGemma's modules are.
const DENSE: [&str; 2] = ["dense_2.weight", "dense_3.weight"];

/// A reranker's file need not state its pooling, so the tensors decide.
pub(super) fn read(keys: &GgufKeys, family: &Family, spec: &mut ModelSpec) -> Result<(), Error> {
    let path = &keys.metadata.path;
    let rows = |name| {
        Some(
            *keys
                .tensors
                .get(name)?
                .shape
                .iter()
                .rev()
                .nth(1)
                .unwrap_or(&1),
        )
    };
    let Some((labels, as_reranker)) = rows(CLASSIFIER).zip(family.as_reranker) else {
        for size in DENSE.into_iter().map_while(rows) {
            let layer = pooled::layer(size as usize, PooledActivation::Identity);
            spec.pooled_layers.push(layer);
        }
        return Ok(());
    };
    as_reranker(spec);
    if spec.reranker == Some(Reranker::Qwen3) {
        let stated: Option<Vec<&str>> = keys.get("classifier.output_labels")?;
        let answers = labels == 2 && stated.is_none_or(|stated| stated == ["yes", "no"]);
        return keys.refuse_if("classifier.output_labels", !answers);
    }
    if labels != 1 {
        let feature = format!("a classification head with {labels} labels");
        return Err(Error::unsupported(path, feature));
    }
    if rows(HIDDEN).is_none() {
        return Err(Error::refused(
            path,
            "this reranker lacks its pooler, which llama.cpp's converter drops, so its scores would be wrong",
            "convert the model's safetensors release",
        ));
    }
    // RoBERTa shares BERT's architecture, but not its tokenizer.
    if spec.embedding.learned_positions
        && keys.metadata.get("tokenizer.ggml.model")? != Some("bert")
    {
        spec.reranker = Some(Reranker::Roberta);
        spec.embedding.token_types = None;
    }
    Ok(())
}

/// For the tensors that their family's rules have left.
pub(super) fn rename(spec: &ModelSpec, tensors: &mut SourceTensors) -> Result<(), Error> {
    pooled::drop_unused(spec, tensors);
    if spec.reranker.is_some()
        && let Some(both) = tensors.remove(CLASSIFIER)
    {
        tensors.insert(pooled::FIRST.into(), pooled::yes_less_no(&both, [0, 1])?);
    }
    for (index, name) in DENSE.into_iter().enumerate() {
        let found = tensors.remove(name);
        tensors.extend(found.map(|tensor| (names::pooled(index), tensor)));
    }
    Ok(())
}
