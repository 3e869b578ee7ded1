//! Each model has one actor, which owns its request queue and its worker process.
//!
//! The rest of the gateway talks to it through a [`handle::ModelHandle`], and each admitted request
//! through a [`commands::RequestHandle`].

mod actor;
mod arrangement;
mod change_log;
pub mod commands;
pub mod config;
mod crash_policy;
pub mod draft;
pub mod events;
mod exchange;
pub mod files;
pub mod handle;
pub mod info;
pub mod planning;
pub mod prediction;
mod process;
pub mod queue;
pub mod ready;
mod recent_by_key;
pub mod recent_prompts;
pub mod snapshot;
pub mod tokenize;
mod tokenizing_cost;
mod worker;
