//! Carries over to an upgraded server what neither the configuration nor the state folder has.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Registry;
use super::directory::{Directory, LoadFlags};
use crate::error::{ApiError, ErrorCode};
use crate::settings::ConfigLoader;

/// One release writes this and another reads it, so a field may be added but never changed. Both
/// maps have each model's file by its id.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inheritance {
    loaded: BTreeMap<String, String>,
    added: BTreeMap<String, String>,
    load_flags: LoadFlags,
}

impl Inheritance {
    pub(crate) async fn of(registry: &Registry) -> Self {
        let directory = registry.directory();
        let mut inheritance = Self {
            load_flags: directory.load_flags.clone(),
            ..Self::default()
        };
        for (model, snapshot) in registry.snapshots().await {
            if snapshot.loaded.is_some() && !snapshot.is_outgoing {
                let file = model.config.path.display().to_string();
                inheritance.loaded.insert(model.config.id.clone(), file);
            }
        }
        for (id, entry) in &directory.added {
            let file = entry.path.display().to_string();
            inheritance.added.insert(id.clone(), file);
        }
        inheritance
    }

    pub(crate) fn loaded_ids(self) -> Vec<String> {
        self.loaded.into_keys().collect()
    }

    /// This comes before the overrides are read, since those refer to the models' settings.
    pub(crate) fn add_models(
        &self,
        registry: &Registry,
        configuration: &dyn ConfigLoader,
    ) -> Result<(), ApiError> {
        let mut directory = Directory::clone(&registry.directory());
        directory.load_flags.clone_from(&self.load_flags);
        for (id, file) in &self.added {
            // As in a reload, the configuration has the last word on a model that it names.
            if directory.config.models.contains_key(id) {
                continue;
            }
            let flags = self.load_flags.get(id).cloned().unwrap_or_default();
            match configuration.entry(file, Some(id), &flags) {
                Ok((id, entry)) => _ = directory.added.insert(id, entry),
                Err(why) if self.loaded.contains_key(id) => {
                    return Err(ApiError::invalid_setting(why).for_model(id));
                }
                Err(why) => tracing::warn!("{id} is no longer served: {why}"),
            }
        }
        registry.state().directory = Arc::new(directory);
        Ok(())
    }

    /// The ids of the models that were loaded, without those that the configuration has dropped.
    pub(crate) fn models_to_load(&self, registry: &Registry) -> Result<Vec<String>, ApiError> {
        let mut ids = Vec::new();
        for (id, file) in &self.loaded {
            if registry.get(id).is_ok() {
                ids.push(id.clone());
            } else if !Path::new(file).exists() {
                let message = format!(
                    "{file} is gone, and {id} is loaded from it; put it back, or run `jitllm-cli \
                     models -unload {id}`"
                );
                return Err(ApiError::new(ErrorCode::ModelNotFound, message));
            }
        }
        Ok(ids)
    }
}
