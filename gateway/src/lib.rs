//! The gateway: HTTP, admission, text, and the supervision of pager and workers.

mod access;
pub mod api;
mod error;
mod generation;
mod http;
mod model;
mod observe;
mod pager;
mod registry;
mod request;
mod server;
mod settings;

pub use access::{Access, Key, Keys, Sites};
pub use error::ApiError;
pub use generation::{Delta, Finish, Generation};
pub use http::render_prompt;
pub use observe::{Observer, Sink, read_history};
pub use pager::PagerLink;
pub use registry::{MarksFile, Registry, model_files};
pub use request::{Arrival, Conversation, Ending, Prompt, Request, SamplingOptions, Toolbox};
pub use server::Server;
pub use settings::{
    Alias, Configuration, DeviceSettings, DiskCache, Entry, HttpSettings, ModelSettings,
    PagerSource, Setup, TextSettings, WorkerSettings,
};
