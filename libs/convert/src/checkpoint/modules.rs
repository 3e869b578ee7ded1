//! The modules that sentence-transformers runs after a model, as its modules.json lists them.

use std::path::Path;

use jitllm_model::{ModelSpec, PooledActivation, names};
use serde::Deserialize;

use super::quantization::Quantization;
use super::{CONFIG, SINGLE_FILE, weights};
use crate::config::json::{self, Json};
use crate::tensors::SourceTensors;
use crate::{Error, input, pooled};

pub(crate) const MODULES: &str = "modules.json";

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

/// Each is the name of a folder within the checkpoint.
#[derive(Default)]
pub(crate) struct Modules {
    pub(super) pooling: Option<String>,
    dense: Vec<String>,
    /// Makes a score from the logits of two tokens.
    pub(super) logit_score: Option<String>,
}

impl Modules {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(MODULES);
        let mut modules = Self::default();
        if !path.exists() {
            return Ok(modules);
        }
        let listed: Vec<Module> = json::parse_small(&path, input::read_text(&path)?.as_bytes())?;
        let mut is_normalised = false;
        for Module { kind, path: own } in listed {
            let is_within = !own.is_empty() && !own.contains(['/', '.']);
            match kind.rsplit('.').next() {
                Some("Transformer") => {}
                Some("Normalize") => is_normalised = true,
                Some("Pooling") if is_within => modules.pooling = Some(own),
                Some("LogitScore") if is_within => modules.logit_score = Some(own),
                Some("Dense") if is_within && modules.pooling.is_some() && !is_normalised => {
                    modules.dense.push(own);
                }
                _ => return Err(Error::unsupported(&path, format!("the module {kind:?}"))),
            }
        }
        Ok(modules)
    }

    pub fn files(&self) -> Vec<String> {
        let all = self
            .pooling
            .iter()
            .chain(&self.logit_score)
            .chain(&self.dense);
        let weights = self.dense.iter().map(|own| format!("{own}/{SINGLE_FILE}"));
        all.map(|own| format!("{own}/{CONFIG}"))
            .chain(weights)
            .collect()
    }

    /// Adds the dense layers to the spec, and returns their tensors.
    pub(super) fn read_dense(
        &self,
        folder: &Path,
        spec: &mut ModelSpec,
    ) -> Result<SourceTensors, Error> {
        let mut tensors = SourceTensors::new();
        for own in self.dense.iter().map(|own| folder.join(own)) {
            let config = Json::read(&own.join(CONFIG))?;
            let unsupported = |feature| Err(Error::unsupported(&config.path, feature));
            let class: Option<String> = config.get("activation_function")?;
            let activation = match class.as_ref().and_then(|class| class.rsplit('.').next()) {
                Some("Identity") => PooledActivation::Identity,
                Some("Tanh") | None => PooledActivation::Tanh,
                Some("GELU") => PooledActivation::Gelu,
                Some(other) => return unsupported(format!("the activation {other:?}")),
            };
            if config.get("use_residual")? == Some(true) {
                return unsupported("the setting use_residual".into());
            }
            let stem = names::pooled(spec.pooled_layers.len()).replace(".weight", "");
            let layer = pooled::layer(config.require("out_features")?, activation);
            spec.pooled_layers.push(layer);
            let found = weights::read(&[own.join(SINGLE_FILE)], &Quantization::None)?;
            let renamed = |(name, tensor): (String, _)| (name.replacen("linear", &stem, 1), tensor);
            tensors.extend(found.into_iter().map(renamed));
        }
        Ok(tensors)
    }
}
