//! These types list, load, unload and reload models.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::devices::LayerSplit;

/// An id or alias from /v1/models.
#[derive(Serialize, ToSchema)]
#[schema(as = Model)]
pub struct ModelName(pub String);

#[derive(Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoadRequest {
    /// A path, or a name under -models.
    pub file: String,
    pub id: Option<String>,
    /// Flags for each model, by name.
    #[schema(value_type = Option<Object>)]
    pub flags: Map<String, Value>,
}

/// This names the model to unload, disable or enable.
#[derive(Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelRequest {
    pub id: ModelName,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Models {
    pub loaded: Vec<LoadedModel>,
    pub on_disk: Vec<StoredModel>,
    #[serde(default)]
    pub aliases: Vec<ListedAlias>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ListedAlias {
    pub alias: String,
    pub model: String,
    pub canaries: Vec<Canary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Canary {
    pub model: String,
    pub share: f64,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct LoadedModel {
    pub id: String,
    pub file: String,
    pub architecture: String,
    pub context: usize,
    pub chat: bool,
    #[serde(flatten)]
    pub layers: LayerSplit,
    pub cpu_tier: String,
    pub threads: u32,
    pub weight_bytes: u64,
    pub kv_budget_bytes: u64,
    #[serde(default)]
    pub pinned: bool,
    pub revision: Option<String>,
    pub template_hash: Option<String>,
    /// This is set while its workers keep ending.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoredModel {
    pub id: String,
    pub file: String,
    pub file_bytes: u64,
    pub architecture: Option<String>,
    pub context: Option<usize>,
    /// This says why the file does not open, why its last load failed, or that its workers keep
    /// ending.
    pub problem: Option<String>,
    #[serde(default)]
    pub disabled: bool,
}

/// This says what happened to a model or an alias.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ModelChange {
    pub name: String,
    pub change: String,
}

impl ModelChange {
    pub fn new(name: impl Into<String>, change: &str) -> Self {
        Self {
            name: name.into(),
            change: change.into(),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Reloaded {
    /// Each is `added`, `removed`, `changed`, or `restarted` where the change needed a new worker.
    pub changes: Vec<ModelChange>,
    /// These say why a model that was to be loaded at once was not.
    pub warnings: Vec<String>,
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.changes.is_empty() {
            return f.write_str("reloaded: no model or alias changed");
        }
        let describe = |one: &ModelChange| format!("{} {}", one.name, one.change);
        let changes: Vec<_> = self.changes.iter().map(describe).collect();
        write!(f, "reloaded: {}", changes.join(", "))
    }
}
