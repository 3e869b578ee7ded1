//! The CPU backend, which runs ops, and the kernels under it. It knows no model family.
//!
//! Each kernel is written once over [`simd::Simd`]'s sixteen lanes. A lane is always one output,
//! and meets its float operations in one fixed order, so the bits of a result depend on neither the
//! tile, the batch, the threads nor the instruction set.

pub mod attention;
mod backend;
pub mod matmul;
mod recurrent;
mod sampler;
mod simd;
mod tier;
mod vector;

pub use backend::{CpuBackend, CpuSettings, CpuTower, PageLease, PagedWeights, StartError};
use jitllm_model::{LANES, Rows};
pub use tier::{Cpu, TIER_VARIABLE};

/// Part of the disk cache's key. Raise it with any change to the bits that a kernel produces.
pub const KERNEL_VERSION: u32 = 3;
