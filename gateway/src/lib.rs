//! The gateway serves HTTP, queues requests, turns text into tokens and back, and supervises the
//! pager and the workers.
//!
//! Each module uses only those that are listed after it, and `tests/module_order.rs` checks that.
//!
//! - `server` listens, serves and drains.
//! - `http` has the routes and each API's wire format.
//! - `generation` follows one request from admission to its last token.
//! - `upgrades` asks for an upgrade, and keeps changes out during one.
//! - `registry` maps names to models, and applies reloads.
//! - `images` fetches and decodes a request's images.
//! - `model` has one actor for each model, which owns its queue and its worker.
//! - `pager` starts the pager and calls it.
//! - `to_api` turns the pager's and the workers' figures into the control API's types.
//! - `settings` holds what the operator has configured.
//! - `request` is the one internal request that every route produces.
//! - `content` holds a message's text and attachments.
//! - `observe` records metrics, the request log and the change log.
//! - `state_folder` names the files that outlast a restart.
//! - `access` checks keys, hosts and origins.
//! - `memory` keeps the gateway within its own memory limit.
//! - `task` runs work away from a request's own task.
//! - `error` is the error that every route returns.

mod access;
mod content;
mod error;
mod generation;
mod http;
mod images;
mod memory;
mod model;
mod observe;
mod pager;
mod registry;
mod request;
mod server;
mod settings;
mod state_folder;
mod task;
pub mod to_api;
mod upgrades;

pub use access::Access;
pub use access::image_hosts::ImageHosts;
pub use access::keys::{Key, Keys};
pub use access::sites::AllowedSites;
pub use error::ApiError;
pub use generation::choice::Finish;
pub use generation::{Delta, Generation};
pub use http::render_prompt::render_prompt;
pub use http::sockets::Sockets;
pub use jitllm_proto::worker::Speculate;
pub use observe::{Observer, Sink};
pub use pager::PagerLink;
pub use registry::Registry;
pub use registry::directory::model_files;
pub use registry::inheritance::Inheritance;
pub use registry::overrides::OverridesFile;
pub use request::{
    Arrival, Conversation, Ending, Prompt, Query, Request, SamplingOptions, ToolSettings,
};
pub use server::{Server, Serving, Succession};
pub use settings::{
    Alias, ConfigLoader, DiskCache, HttpSettings, ModelEntry, ModelSettings, PagerSource,
    ServerConfig, Speculation, TextSettings, WorkerSettings,
};
pub use upgrades::Upgrader;

/// The parts that the simulator drives.
pub mod parts {
    pub use crate::error::ErrorCode;
    pub use crate::model::events::{Demand, Event, Job, JobPrompt};
    pub use crate::model::queue::in_flight::InFlight;
    pub use crate::model::queue::workers::WorkerId;
    pub use crate::model::queue::{Queue, QueueLimits, RequestKey};
    pub use crate::observe::model_metrics::CrashReason;
}
