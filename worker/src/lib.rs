//! The worker process, which serves one model. It sees token ids, never a tokenizer or HTTP.
//!
//! The `engine` loops over steps. In each, the `scheduler` decides what to compute, with the help
//! of the `cache` manager, and the `runner` computes it on the CPU and GPU backends. Protobuf types
//! appear only at the edges: in `service`, in `pager`, and where the engine loads and reports.

pub mod bench;
mod cache;
mod devices;
mod disk_cache;
mod engine;
mod error;
mod faults;
mod grammar;
mod logits;
mod pager;
mod progress;
mod reasoning_budget;
mod runner;
mod scheduler;
mod service;
mod speculation;
mod step_cost;
mod step_curve;
mod vision;

pub use error::Error;
pub use service::serve;

/// The parts that the simulator drives, and the make-believe model that it runs.
pub mod parts {
    pub use crate::cache::testing::{FakeExchange, FakeStore, Layer, layout};
    pub use crate::cache::{CacheManager, Catalog};
    pub use crate::engine::{Command, encode_event};
    pub use crate::scheduler::testing::next_token;
    pub use crate::scheduler::{Limits, Scheduler};
    pub use crate::service::{decode_parcel, decode_submit};
}
