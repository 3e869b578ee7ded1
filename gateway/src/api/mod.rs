//! What the control API and the reply's `jitllm` object say. Fields may be added, never changed.

mod devices;

use std::fmt;

pub use devices::{Device, DeviceShare, Devices, Whereabouts};
use jitllm_journal::Record;
pub use jitllm_journal::Timings;
use jitllm_proto::pager::StatsReply;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Models {
    pub loaded: Vec<LoadedModel>,
    pub on_disk: Vec<StoredModel>,
    #[serde(default)]
    pub aliases: Vec<ListedAlias>,
}

#[derive(Serialize, Deserialize)]
pub struct ListedAlias {
    pub alias: String,
    pub model: String,
    pub canaries: Vec<Canary>,
}

#[derive(Serialize, Deserialize)]
pub struct Canary {
    pub model: String,
    pub share: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoadedModel {
    pub id: String,
    pub file: String,
    pub architecture: String,
    pub context: usize,
    pub chat: bool,
    #[serde(flatten)]
    pub blocks: Whereabouts,
    pub cpu_tier: String,
    pub threads: u32,
    pub weight_bytes: u64,
    pub kv_budget_bytes: u64,
    #[serde(default)]
    pub pinned: bool,
    pub revision: Option<String>,
    pub template_hash: Option<String>,
    /// That its workers keep ending.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredModel {
    pub id: String,
    pub file: String,
    pub file_bytes: u64,
    pub architecture: Option<String>,
    pub context: Option<usize>,
    /// Why the file does not open, why its last load failed, or that its workers keep ending.
    pub problem: Option<String>,
    #[serde(default)]
    pub disabled: bool,
}

/// What became of a model or an alias.
#[derive(Serialize, Deserialize)]
pub struct Change {
    pub name: String,
    pub change: String,
}

#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    /// `added`, `removed`, `changed`, or `restarted` where the change needed a new worker.
    pub changes: Vec<Change>,
    /// Why a model that was to be loaded at once was not.
    pub warnings: Vec<String>,
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let changes: Vec<_> = self
            .changes
            .iter()
            .map(|Change { name, change }| format!("{name} {change}"))
            .collect();
        write!(
            f,
            "reloaded: {}",
            if changes.is_empty() {
                "no model or alias changed".into()
            } else {
                changes.join(", ")
            }
        )
    }
}

#[derive(Serialize, Deserialize)]
pub struct Stats {
    pub pager: PagerStats,
    pub models: Vec<ModelStats>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct PagerStats {
    pub pid: u32,
    /// Weights.
    pub resident_bytes: u64,
    /// KV and scratch.
    pub reserved_bytes: u64,
    pub budget_bytes: u64,
}

impl From<&StatsReply> for PagerStats {
    fn from(
        &StatsReply {
            pid,
            resident_bytes,
            reserved_bytes,
            budget_bytes,
            ..
        }: &StatsReply,
    ) -> Self {
        Self {
            pid,
            resident_bytes,
            reserved_bytes,
            budget_bytes,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ModelStats {
    pub id: String,
    pub worker_pid: u32,
    pub sessions: u32,
    pub tokens_generated: u64,
    pub tokens_prefilled: u64,
    pub tokens_restored: u64,
    pub weight_bytes: u64,
    pub resident_bytes: u64,
    pub budget_bytes: u64,
    pub fits: bool,
    /// From the disk.
    #[serde(default)]
    pub read_bytes_per_token: u64,
    #[serde(default)]
    pub paging_ms: f64,
    pub blocks: usize,
    pub resident_blocks: u32,
    pub frames: u32,
    pub page_ins: u64,
    pub evictions: u64,
    pub read_bytes: u64,
    pub read_requests: u64,
    pub live: u32,
    pub waiting: u32,
    pub width: u32,
    pub steps: u64,
    pub joint_steps: u64,
    pub preemptions: u64,
    pub kv_used_bytes: u64,
    pub kv_cached_bytes: u64,
    pub kv_budget_bytes: u64,
    #[serde(flatten)]
    pub whereabouts: Whereabouts,
    /// Of all its GPUs together, since it was loaded.
    pub device_submissions: u64,
    pub device_read_backs: u64,
    pub device_allocations: u64,
    pub device_fallbacks: u64,
    pub requests_held: usize,
    pub requests_completed: u64,
    pub requests_cancelled: u64,
    pub requests_refused: u64,
    pub requests_failed: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Placements {
    pub pager: PagerStats,
    pub models: Vec<Placement>,
    pub unloaded: Vec<UnloadedBudget>,
    /// Only after a dry run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub predictions: Vec<Prediction>,
}

#[derive(Serialize, Deserialize)]
pub struct Placement {
    #[serde(flatten)]
    pub model: LoadedModel,
    pub resident_bytes: u64,
    pub budget_bytes: u64,
    pub fits: bool,
    #[serde(default)]
    pub read_bytes_per_token: u64,
    /// The smallest workable budget.
    #[serde(default)]
    pub least_bytes: u64,
    /// Null where the budget follows demand.
    pub maxmem_bytes: Option<u64>,
    #[serde(default)]
    pub recent_demand_seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct UnloadedBudget {
    pub id: String,
    pub maxmem_bytes: Option<u64>,
    pub pinned: bool,
    #[serde(default)]
    pub devices: String,
    pub gpu_layers: Option<u32>,
}

/// For one stream, while no other model is busy.
#[derive(Serialize, Deserialize)]
pub struct Prediction {
    pub id: String,
    pub weight_bytes: u64,
    pub budget_bytes: u64,
    pub fits: bool,
    pub read_bytes_per_token: u64,
    pub tokens_per_second: f64,
    pub resident_tokens_per_second: f64,
    #[serde(flatten)]
    pub blocks: Whereabouts,
    /// Measured only where it would page.
    pub disk_bytes_per_second: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Requests {
    pub requests: Vec<HeldRequest>,
    /// From the log, when one id is asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ended: Vec<Record>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HeldRequest {
    pub id: String,
    pub model: String,
    /// The label of its API key.
    pub key: Option<String>,
    /// `load`, `tokenize`, `queued`, `prefill`, `decode`, `preempted`, `resuming`, `paused` or `sending`.
    pub stage: String,
    pub priority: i32,
    pub age_ms: f64,
    pub prompt_tokens: usize,
    /// Of the prompt, computed or restored.
    pub prefilled_tokens: usize,
    /// These two count all choices.
    pub generated_tokens: usize,
    pub max_tokens: usize,
}
