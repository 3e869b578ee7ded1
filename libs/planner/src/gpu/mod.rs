//! The size of everything that the GPU backend allocates. The backend takes its sizes from here.

mod buffers;
mod footprint;
mod tasks;

pub use buffers::*;
pub use footprint::GpuFootprint;
pub use tasks::*;

/// So many workgroups keep a large GPU busy. Work that has fewer is split.
pub const FILLING_WORKGROUPS: usize = 256;
/// The most arithmetic in one submission, so that a slow card ends it before the driver's watchdog
/// does.
pub const MOST_FLOP: usize = 180_000_000_000;
