//! The reply of `/stats` holds the counters of the gateway, the pager and each loaded model.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::devices::LayerSplit;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Stats {
    pub pager: PagerStats,
    pub models: Vec<ModelStats>,
    /// An older server leaves it out.
    #[serde(default)]
    pub gateway: GatewayStats,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct GatewayStats {
    /// What counts against `-gateway-mem`.
    pub memory_bytes: u64,
    pub memory_limit_bytes: u64,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct PagerStats {
    pub pid: u32,
    /// This counts weights.
    pub resident_bytes: u64,
    /// This counts the KV cache and scratch memory.
    pub reserved_bytes: u64,
    pub budget_bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ModelStats {
    pub id: String,
    /// That of its first worker.
    pub worker_pid: u32,
    #[serde(default)]
    pub workers: Vec<WorkerStats>,
    pub sessions: u32,
    pub tokens_generated: u64,
    pub tokens_prefilled: u64,
    pub tokens_restored: u64,
    #[serde(default)]
    pub drafted_tokens: u64,
    #[serde(default)]
    pub accepted_tokens: u64,
    /// The weights of its draft model that are in memory, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft_resident_bytes: Option<u64>,
    pub weight_bytes: u64,
    pub resident_bytes: u64,
    pub budget_bytes: u64,
    pub fits: bool,
    /// This counts what is read from the disk.
    #[serde(default)]
    pub read_bytes_per_token: u64,
    #[serde(default)]
    pub paging_ms: f64,
    #[serde(rename = "blocks")]
    pub layer_count: usize,
    #[serde(rename = "resident_blocks")]
    pub resident_layers: u32,
    pub frames: u32,
    pub page_ins: u64,
    pub evictions: u64,
    pub read_bytes: u64,
    pub read_requests: u64,
    pub live: u32,
    pub waiting: u32,
    #[serde(rename = "width")]
    pub max_batch: u32,
    pub steps: u64,
    pub joint_steps: u64,
    pub preemptions: u64,
    /// The KV that running sequences hold.
    #[serde(default)]
    pub kv_bytes: u64,
    /// The same as `kv_bytes`.
    pub kv_used_bytes: u64,
    pub kv_cached_bytes: u64,
    pub kv_budget_bytes: u64,
    #[serde(flatten)]
    pub layers: LayerSplit,
    /// The device counters cover all its GPUs since it was loaded.
    pub device_submissions: u64,
    pub device_read_backs: u64,
    pub device_allocations: u64,
    pub device_fallbacks: u64,
    #[serde(rename = "requests_held")]
    pub requests_in_flight: usize,
    pub requests_completed: u64,
    pub requests_cancelled: u64,
    pub requests_refused: u64,
    pub requests_failed: u64,
}

/// One of a model's workers. Its counts of tokens start again with each process.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct WorkerStats {
    pub name: String,
    /// Zero while it has no process that is ready.
    pub pid: u32,
    /// `both`, `prefill` or `decode`.
    pub role: String,
    pub devices: Vec<String>,
    /// `starting`, `ready`, `draining`, `stopping`, `restarting`, `crash_loop` or `displaced`.
    pub state: String,
    pub threads: usize,
    /// The hardware threads that it is pinned to. Empty if it is not.
    pub cpus: Vec<usize>,
    /// The NUMA node whose own copy of the weights it reads.
    pub weights_node: Option<usize>,
    /// Those that have been sent to it, and have not ended.
    pub requests: usize,
    pub requests_completed: u64,
    pub live: u32,
    pub waiting: u32,
    pub kv_bytes: u64,
    pub tokens_generated: u64,
    pub tokens_prefilled: u64,
    /// What its recent steps took.
    pub decode_step_ms: f64,
    pub prefill_token_ms: f64,
    /// It is there only while the worker stands out from the model's others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub condition: Option<Condition>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Condition {
    /// `slow` or `overloaded`.
    pub kind: String,
    /// The evidence, in words.
    pub finding: String,
}
