//! Serves the control API behind `jitllm-cli`. Its types are in `jitllm_api`.

pub mod history;
pub mod models;
pub mod placement;
pub mod requests;
pub mod stats;
pub mod upgrade;
