//! Transformer blocks on a GPU. A [`Stage`] is a run of them on one device, with their KV.
//!
//! Kernels are WGSL templates, filled in for a model's shapes and types and for the adapter's features.

mod adapter;
mod adjust;
mod bandwidth;
mod block;
mod cache;
mod device;
mod footprint;
mod kernel;
mod plan;
mod product;
mod recorder;
mod scratch;
mod stage;
#[cfg(test)]
mod tests;
mod vulkan;

pub use adapter::{FEATURES_VARIABLE, Features, adapters};
pub use bandwidth::read_bandwidth;
pub use device::{Counts, FAULT_VARIABLE};
pub use footprint::{Capacity, Footprint};
pub use plan::{MOST_ALTERNATIVES, Pick, Picked, Step};
pub use product::Source;
pub use scratch::RAW_ROWS;
pub use stage::Stage;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("it ran out of memory")]
    OutOfMemory,
    /// The device is of no more use.
    #[error("{0}")]
    Failed(String),
    /// The weights did not arrive, which is no fault of the device.
    #[error("{0}")]
    Source(String),
}
