//! These types show and change each model's memory budget and devices.

use jitllm_devices::Choice;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::devices::LayerSplit;
use crate::models::{LoadedModel, ModelName};
use crate::stats::{PagerStats, WorkerStats};

/// A setting that is left out stays as it is.
#[derive(Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PlacementRequest {
    pub model: Option<ModelName>,
    /// Bytes, a size or `auto`.
    #[schema(inline)]
    pub maxmem: Option<NumberOrText>,
    #[schema(value_type = Option<String>)]
    pub devices: Option<Choice>,
    /// A count or `all`.
    #[schema(inline)]
    pub gpu_layers: Option<NumberOrText>,
    /// A count, `auto`, `all` or `none`.
    #[schema(inline)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_experts: Option<NumberOrText>,
    /// A count, `per-device`, `per-node` or `prefill=DEVICES;decode=DEVICES`.
    #[schema(inline)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers: Option<NumberOrText>,
    #[serde(default)]
    pub rebalance: bool,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum NumberOrText {
    Number(u64),
    Text(String),
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Placements {
    pub pager: PagerStats,
    pub models: Vec<Placement>,
    pub unloaded: Vec<UnloadedBudget>,
    /// Only a dry run has these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub predictions: Vec<Prediction>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Placement {
    #[serde(flatten)]
    pub model: LoadedModel,
    pub resident_bytes: u64,
    pub budget_bytes: u64,
    pub fits: bool,
    #[serde(default)]
    pub read_bytes_per_token: u64,
    /// This is the smallest budget that the model can run in.
    #[serde(default)]
    #[serde(rename = "least_bytes")]
    pub min_bytes: u64,
    /// This is null where the budget follows demand.
    pub maxmem_bytes: Option<u64>,
    #[serde(default)]
    pub recent_demand_seconds: f64,
    #[serde(default)]
    pub workers: Vec<WorkerStats>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UnloadedBudget {
    pub id: String,
    pub maxmem_bytes: Option<u64>,
    pub pinned: bool,
    #[serde(default)]
    pub devices: String,
    pub gpu_layers: Option<u32>,
    #[serde(default)]
    pub cpu_experts: String,
}

/// A prediction is for one stream, while no other model is busy.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    pub id: String,
    pub weight_bytes: u64,
    pub budget_bytes: u64,
    pub fits: bool,
    pub read_bytes_per_token: u64,
    pub tokens_per_second: f64,
    pub resident_tokens_per_second: f64,
    #[serde(flatten)]
    pub layers: LayerSplit,
    /// This is measured only where the model would page.
    pub disk_bytes_per_second: Option<f64>,
}
