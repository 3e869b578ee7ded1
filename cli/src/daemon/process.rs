//! The entry points of the pager and worker processes.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::anyhow;
use clap::Args;
use jitllm_gateway::{PagerLink, PagerSource};
use jitllm_sys::process::set_name;
use jitllm_sys::units::{parse_size, size};

use super::signals::StopSignals;
use super::systemd;
use crate::args::{UsageError, budget_or_default};

/// Runs a process's main future.
fn run_to_exit(main: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    jitllm_sys::panics::make_fatal();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(main);
    runtime.shutdown_background();
    result
}

#[derive(Args)]
pub struct Pager {
    /// The socket to listen on; SOCKET.frames is made beside it
    #[arg(long)]
    socket: String,
    /// One cap over all models' weights, KV and scratch [default: 80% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    host_mem: Option<u64>,
}

impl Pager {
    pub fn run(self) -> anyhow::Result<()> {
        set_name(c"jitllm-pager");
        jitllm_sys::process::keep_files_private();
        let socket = self.socket;
        let budget = budget_or_default(self.host_mem);
        run_to_exit(async {
            let mut stop = StopSignals::catch()?;
            let pager = jitllm_pager::Pager::bind(&socket, budget).map_err(|error| {
                anyhow!(
                    "cannot listen on {socket}: {error}; give -socket an unused, short path in a \
                     writable folder"
                )
            })?;
            if !socket.starts_with('@') {
                tracing::info!(
                    "the pager listens on {socket}, with a budget of {}",
                    size(budget)
                );
            }
            systemd::ready(&format!("a budget of {}", size(budget)));
            tokio::spawn(systemd::feed_watchdog(move || {
                let itself = PagerSource::Shared {
                    address: socket.clone(),
                };
                async { PagerLink::open(itself).await.is_ok() }
            }));
            tokio::select! {
                result = pager.serve() => Ok(result?),
                () = stop.next() => Ok(()),
            }
        })
    }
}

#[derive(Args)]
pub struct Worker {}

impl Worker {
    pub fn run(self) -> anyhow::Result<()> {
        set_name(c"jitllm-worker");
        // If memory runs out, this is the best process to lose, because the gateway resumes its
        // requests on a new worker.
        jitllm_sys::process::volunteer_for_oom_kill();
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        if io::stdin().is_terminal() || socket.peer_addr().is_err() {
            return Err(UsageError(
                "a worker is started by the server; run `jitllmd serve`".into(),
            )
            .into());
        }
        run_to_exit(async { Ok(jitllm_worker::serve(socket).await?) })
    }
}

/// Prints the adapters, for a process that must not load a driver itself.
#[derive(Args)]
pub struct Probe {
    #[arg(long)]
    measure: bool,
    /// Print the checks of this adapter's kernels instead
    #[arg(long)]
    check: Option<usize>,
}

impl Probe {
    pub fn run(self) -> anyhow::Result<()> {
        if let Some(adapter) = self.check {
            let checks = jitllm_gpu::check_kernels(adapter).map_err(|error| error.to_string());
            crate::output::line(serde_json::to_string(&checks)?);
            return Ok(());
        }
        let mut adapters = jitllm_gpu::adapters();
        for adapter in adapters.iter_mut().filter(|_| self.measure) {
            adapter.read_bytes_per_second = jitllm_gpu::read_bandwidth(adapter.index).ok();
        }
        crate::output::line(serde_json::to_string(&adapters)?);
        Ok(())
    }
}
