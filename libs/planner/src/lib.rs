//! How much memory a model needs, and on which devices its layers fit.
//!
//! These are pure functions, so the gateway and `jitllm doctor` can predict exactly what a worker
//! will do without starting one. Nothing here opens a device or a socket.

mod cpu;
pub mod gpu;
mod host;
mod placer;
mod report;
mod selection;
mod split;
mod tower;
mod workers;

pub use cpu::cpu_scratch_bytes;
pub use host::{
    HostPlan, WorkerLimits, checkpoint_backlog, chunk_tokens, disk_cache_backlog,
    kv_bytes_per_token, predict_placement, share_with_draft,
};
pub use placer::{DeviceFailure, DeviceMemory, Placer};
pub use report::{DeviceLayers, PlacementReport};
pub use selection::{DeviceSelection, DeviceSettings};
pub use split::{Placement, Stage};
pub use tower::TowerPlan;
pub use workers::{WorkerChoice, WorkerPlan};
