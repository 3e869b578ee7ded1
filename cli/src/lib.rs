//! The three programs: `jitllm`, `jitllmd` and `jitllm-cli`.

mod args;
mod client;
mod conversation;
mod conversion;
mod daemon;
mod flags;
mod key_file;
mod local;
mod model_flags;
mod models_folder;
mod other_verbs;
mod output;
mod speculation_flags;
mod text_file;

use std::process::ExitCode;

pub use client::Client;
pub use daemon::Daemon;
pub use local::Local;

/// A program's parsed command line.
pub trait Program: clap::Parser {
    fn run(self) -> anyhow::Result<()>;
}

/// Exits with 0 when done, 1 on failure, 2 on bad usage, and 3 if an upgrade needs a restart. The
/// last line on stderr is the reason.
pub fn main<P: Program>() -> ExitCode {
    // Mesa's layer for choosing a desktop's GPU would look for a display, and may hide adapters.
    jitllm_sys::process::default_variable("NODEVICE_SELECT", "1");
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    match args::parse::<P>(std::env::args_os()).and_then(P::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!(
                "{}: {}",
                P::command().get_name(),
                format!("{error:#}").replace('\n', " ")
            ));
            ExitCode::from(exit_status(&error))
        }
    }
}

fn exit_status(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<daemon::upgrade::messages::Failure>() {
        Some(failure) if failure.needs_restart => 3,
        _ if error.is::<args::UsageError>() => 2,
        _ => 1,
    }
}

fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    // The cores belong to the workers.
    let threads = jitllm_sys::host::threads().div_ceil(4).min(4);
    Ok(tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()?)
}
