//! End-to-end tests. They are one binary, because each binary costs a link and runs after the last.

mod admission;
mod cancellation;
mod clients;
mod completions;
mod config;
mod container;
mod disk_cache;
mod errors;
mod gpu;
mod gpu_placement;
mod harness;
mod loadtest;
mod local_verbs;
mod many_models;
mod memory_recipe;
mod models;
mod paging;
mod prefix_cache;
mod processes;
mod quick_start;
mod references;
mod same_bits;
mod server_verbs;
mod steering;
mod tools;
mod usage;
