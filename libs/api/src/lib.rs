//! The control API's requests and replies, shared by the gateway and `jitllm-cli`.
//!
//! The JSON is released, so a field may be added but never changed. It says "block" for a
//! transformer layer, which is why some fields are renamed. The doc comments on these types are
//! also their descriptions in `/openapi.json`.

mod devices;
mod history;
mod keys;
mod models;
mod placement;
mod requests;
mod stats;
mod upgrade;

pub use devices::{Device, DeviceShare, Devices, LayerSplit};
pub use history::History;
pub use jitllm_journal::Timings;
pub use keys::key_secret;
pub use models::{
    Canary, ListedAlias, LoadRequest, LoadedModel, ModelChange, ModelName, ModelRequest, Models,
    Reloaded, StoredModel,
};
pub use placement::{
    NumberOrText, Placement, PlacementRequest, Placements, Prediction, UnloadedBudget,
};
pub use requests::{InFlightRequest, Requests};
pub use stats::{Condition, GatewayStats, ModelStats, PagerStats, Stats, WorkerStats};
pub use upgrade::{UpgradeRequest, Upgraded};
