//! The verbs of `jitllmd`, which run the server and its child processes.

mod access_flags;
mod config_file;
mod configuration;
mod listener;
mod otlp;
pub mod process;
mod serve;
mod serve_flags;
mod signals;
mod systemd;
pub mod upgrade;

use clap::Parser;

use crate::Program;
use crate::flags::GivenFlags;

/// The jitllm server, and the verbs that talk to it. Flags take one dash or two.
#[derive(Parser)]
#[command(name = "jitllmd", version, args_override_self = true)]
pub enum Daemon {
    /// Serve models over HTTP
    Serve(GivenFlags<serve_flags::ServeFlags>),
    /// Run a pager on its own, for `serve -pager`
    Pager(process::Pager),
    /// Run one model; `serve` starts this
    Worker(process::Worker),
    #[command(hide = true)]
    Probe(process::Probe),
    #[command(flatten)]
    Client(Box<crate::Client>),
}

impl Program for Daemon {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(given) => serve::run(&given.0),
            Self::Pager(pager) => pager.run(),
            Self::Worker(worker) => worker.run(),
            Self::Probe(probe) => probe.run(),
            Self::Client(client) => client.run(),
        }
    }
}
