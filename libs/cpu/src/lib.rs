//! CPU kernels.
//!
//! Each kernel is written once over [`simd::Simd`]'s sixteen lanes. A lane is always one output, and
//! meets its float operations in one fixed order, so the bits of a result depend on neither the
//! tile, the batch, the threads nor the instruction set.

pub mod attention;
mod bandwidth;
pub mod matmul;
mod rows;
mod simd;
mod tier;
mod vector;

pub use rows::Rows;
pub use simd::LANES;
pub use tier::{Cpu, TIER_VARIABLE};

/// Part of the arithmetic id. Raise it with any change to the bits that a kernel produces.
pub const KERNEL_VERSION: u32 = 1;
