//! The layers that follow pooling: a reranker's classifier, or an embedder's dense layers.

use jitllm_model::{
    HeadOutput, ModelSpec, PooledActivation, PooledLayer, Pooling, Reranker, names,
};

use crate::Error;
use crate::tensors::{SourceTensor, SourceTensors};

/// The matrices of the first two, for rules.
pub(crate) const FIRST: &str = "pooled.0.weight";
pub(crate) const SECOND: &str = "pooled.1.weight";

/// Whether it has a bias is left for the weights to decide.
pub(crate) fn layer(size: usize, activation: PooledActivation) -> PooledLayer {
    PooledLayer {
        size,
        has_bias: false,
        activation,
        has_norm: false,
    }
}

/// One score follows the `hidden` layer.
pub(crate) fn make_reranker(
    spec: &mut ModelSpec,
    format: Reranker,
    pooling: Pooling,
    hidden: Option<PooledLayer>,
) {
    spec.reranker = Some(format);
    spec.head.output = HeadOutput::Embedding(pooling);
    let score = layer(1, PooledActivation::Identity);
    spec.pooled_layers = hidden.into_iter().chain([score]).collect();
}

/// The softmax of two logits is the sigmoid of their difference, so one row does for both.
pub(crate) fn yes_less_no(
    matrix: &SourceTensor,
    [yes, no]: [usize; 2],
) -> Result<SourceTensor, Error> {
    matrix.rows(yes, 1)?.plus(-1.0, &matrix.rows(no, 1)?)
}

/// Drops the heads that a model was only trained with.
pub(crate) fn drop_unused(spec: &ModelSpec, tensors: &mut SourceTensors) {
    let is_unused = |name: &str| name.starts_with("pooled.") && spec.reranker.is_none();
    tensors.retain(|name, _| !is_unused(name) && !name.starts_with("pooler."));
}

pub(crate) fn find_biases(spec: &mut ModelSpec, tensors: &SourceTensors) {
    for (index, layer) in spec.pooled_layers.iter_mut().enumerate() {
        layer.has_bias = tensors.contains_key(&names::bias_of(&names::pooled(index)));
    }
}
