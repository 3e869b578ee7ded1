//! The GPU backend, which runs ops through wgpu. It knows no model family.
//!
//! Kernels are WGSL templates, filled in for a model's shapes and types and for the adapter's
//! features.

mod activate;
mod adapter;
mod attention;
mod backend;
mod bandwidth;
mod buffers;
mod cache_kernel;
mod device;
mod epilogue;
mod experts;
mod head;
mod kernel;
mod kv_pool;
mod loader;
mod norm;
mod ops;
mod pass;
mod plan;
mod product;
mod recorder;
mod recurrent;
mod select;
#[cfg(test)]
mod tests;
mod vulkan;

pub use adapter::{FEATURES_VARIABLE, Features, adapters};
pub use backend::GpuBackend;
pub use bandwidth::read_bandwidth;
pub use device::{Counts, FAULT_VARIABLE};
use jitllm_model::BackendError as Error;
pub use loader::WeightReader;
