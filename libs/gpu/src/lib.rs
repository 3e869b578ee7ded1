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
mod check;
mod device;
mod epilogue;
mod experts;
mod faults;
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
mod requests;
mod select;
mod tasks;
#[cfg(test)]
mod tests;
mod timer;
mod variants;
mod vulkan;
mod work;

pub use adapter::{FEATURES_VARIABLE, adapters};
pub use backend::{ExpertHost, GpuBackend, Purpose};
pub use bandwidth::read_bandwidth;
pub use check::check_kernels;
pub use device::Counts;
pub use faults::FAULT_VARIABLE;
use jitllm_model::BackendError as Error;
pub use loader::WeightReader;
