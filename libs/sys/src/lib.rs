//! Safe wrappers around the Linux calls that the other crates need.

pub mod bandwidth;
pub mod cache_folder;
pub mod cores;
pub mod doorbell;
pub mod host;
mod huge_pages;
pub mod mapping;
pub mod numa;
mod pace;
pub mod panics;
pub mod pool;
pub mod process;
pub mod shared_atomics;
pub mod socket;
pub mod units;
