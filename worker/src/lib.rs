//! The worker: one model's scheduler, KV pages, graph and sampling. It sees token ids, never a tokenizer or HTTP.

pub mod bench;
mod disk_cache;
mod engine;
mod error;
mod grammar;
mod kv_store;
mod model;
mod pace;
mod pager;
mod placement;
mod progress;
mod sampler;
mod scheduler;
mod service;
mod site;
mod steering;

pub use engine::{Footprint, check_settings};
pub use error::Error;
pub use placement::{Wish, foresee};
pub use service::serve;

pub fn kv_bytes_per_token(spec: &jitllm_container::ModelSpec) -> u64 {
    (model::kv_shape(spec).page_bytes() / jitllm_cpu::attention::PAGE_TOKENS) as u64
}
