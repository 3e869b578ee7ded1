//! Keeps a source's prediction head, which Qwen3.5, GLM and DeepSeek have for drafting tokens.
//!
//! Its layer is converted as if it were the model's last. Of several, the first is kept, and it
//! drafts every token.

use std::ops::Range;
use std::path::Path;

use jitllm_container::TensorPlan;
use jitllm_model::{ModelSpec, names};

use crate::Error;
use crate::family::rules::is_in_layers;
use crate::tensors::{SourceTensor, SourceTensors, match_tensors};

type Matched = Vec<(TensorPlan, SourceTensor)>;

/// A checkpoint's names for what a head has beside its layer: DeepSeek's, Qwen's, and ours.
const PARTS: [(&str, &str, &str); 4] = [
    (
        "enorm",
        "pre_fc_norm_embedding",
        names::PREDICTION_EMBEDDING_NORM,
    ),
    ("hnorm", "pre_fc_norm_hidden", names::PREDICTION_HIDDEN_NORM),
    ("eh_proj", "fc", names::PREDICTION_INPUT),
    ("shared_head.norm", "norm", names::PREDICTION_NORM),
];
/// A head may repeat the model's embedding and output matrix.
const COPIES: [&str; 4] = [
    "embed_tokens.",
    "shared_head.head.",
    "nextn.embed_tokens.",
    "nextn.shared_head_head.",
];

/// A source's tensors, without those of any head but the first.
#[derive(Default)]
pub(crate) struct Divided {
    model: SourceTensors,
    head: SourceTensors,
}

impl Divided {
    /// `prefix` and a number start the name of a layer's tensor. `ahead` are the heads' layers.
    pub fn new(
        tensors: impl IntoIterator<Item = (String, SourceTensor)>,
        prefix: &str,
        ahead: Range<usize>,
    ) -> Result<Self, Error> {
        let first = ahead.start;
        let mut divided = Self::default();
        for (name, tensor) in tensors {
            if !name.starts_with("mtp.") && !is_in_layers(&name, prefix, &ahead) {
                if let Some(twin) = divided.model.insert(name, tensor) {
                    return Err(twin.damaged("appears again under another name"));
                }
            } else if let Some(name) = name_in_head(&name, prefix, first) {
                divided.head.insert(name, tensor);
            }
        }
        Ok(divided)
    }

    /// `convert` renames tensors for a spec, and completes that. A head that does not convert is
    /// left out with a warning, since the model needs none.
    pub fn convert(
        self,
        path: &Path,
        spec: &mut ModelSpec,
        warnings: &mut Vec<String>,
        convert: impl Fn(&mut ModelSpec, SourceTensors) -> Result<SourceTensors, Error>,
    ) -> Result<Matched, Error> {
        let like = spec
            .layers
            .iter()
            .rfind(|layer| layer.attention().is_some());
        let mut failure = None;
        if let Some(layer) = like.filter(|_| !self.head.is_empty() && spec.pooling().is_none()) {
            let mut longer = spec.clone();
            longer.layers.push(*layer);
            let mut all = self.model.clone();
            all.extend(self.head);
            let with_head = convert(&mut longer, all).and_then(|tensors| {
                longer.prediction_layer = longer.layers.pop();
                longer.check().map_err(|why| Error::invalid(path, &why))?;
                match_tensors(path, &longer, tensors)
            });
            match with_head {
                Ok(matched) => {
                    *spec = longer;
                    return Ok(matched);
                }
                Err(error) => failure = Some(error),
            }
        }
        let tensors = convert(spec, self.model)?;
        warnings.extend(
            failure.map(|why| format!("its prediction head is left out, because of this: {why}")),
        );
        match_tensors(path, spec, tensors)
    }
}

/// The name of a tensor of the first head, whose layer is to be number `layer`.
fn name_in_head(name: &str, prefix: &str, layer: usize) -> Option<String> {
    let own = format!("{prefix}{layer}.");
    let is_qwen = name.starts_with("mtp.");
    let rest = name.strip_prefix(&own).or(name.strip_prefix("mtp."))?;
    for (deepseek, qwen, ours) in PARTS {
        if rest.strip_suffix(".weight") == Some(if is_qwen { qwen } else { deepseek }) {
            return Some(names::in_layer(layer, ours));
        }
    }
    let rest = if is_qwen {
        rest.strip_prefix("layers.0.")?
    } else {
        rest
    };
    (!COPIES.iter().any(|copy| rest.starts_with(copy))).then(|| format!("{own}{rest}"))
}
