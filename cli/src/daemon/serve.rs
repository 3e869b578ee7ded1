//! `jitllmd serve`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::Args;
use jitllm_convert::Quant;
use jitllm_gateway::{DiskCache, ModelSettings, PagerLink, PagerSource, Registry, Server, model_files};
use jitllm_sys::units::{parse_duration, parse_size};
use tokio::net::TcpSocket;

use super::files;
use super::process::stop_signals;
use crate::args::{self, DEFAULT_ADDRESS, MOST_THREADS, Usage, between};

/// Settings of other releases. An unknown flag is refused by the parser, but a variable would go unnoticed.
const ABSENT_FLAGS: [&str; 14] = [
    "config",
    "gpu-layers",
    "require-gpu",
    "maxmem",
    "idle-unload",
    "revision",
    "state",
    "api-key",
    "api-key-file",
    "admin-key",
    "admin-key-file",
    "allow-origin",
    "allow-host",
    "stall-timeout",
];

#[derive(Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, default_value = DEFAULT_ADDRESS, value_parser = listen_address)]
    addr: SocketAddr,
    /// Allow an address off loopback, where anyone who reaches it can use and control the server
    #[arg(long)]
    no_auth: bool,
    /// Each NAME.jlm here loads on first request as NAME [default: $XDG_DATA_HOME/jitllm/models]
    #[arg(long, value_name = "DIR")]
    models: Option<PathBuf>,
    /// Load a model before the port opens: a path, or a name under -models. Repeatable
    #[arg(long, value_name = "FILE")]
    load: Vec<PathBuf>,
    /// Download and convert a model once, then load it. Repeatable
    #[arg(long, value_name = "OWNER/REPO")]
    pull: Vec<String>,
    /// The weight type for -pull: f16 or q8_0 [default: q8_0]
    #[arg(long, requires = "pull")]
    quant: Option<Quant>,
    /// The id of the single model of -load or -pull [default: the file's stem]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Where blocks run: auto or cpu
    #[arg(long, default_value = "auto", value_parser = args::devices)]
    devices: String,
    /// One cap over all models' weights, KV and scratch [default: 80% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "pager")]
    host_mem: Option<u64>,
    /// Use a separately run `jitllmd pager -socket SOCKET`
    #[arg(long, value_name = "SOCKET")]
    pager: Option<String>,
    /// Time to finish held requests on SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    drain: Duration,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Args)]
#[command(next_help_heading = "For each model")]
struct ModelFlags {
    /// Its KV pool [default: a share of -host-mem]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    kv_mem: Option<u64>,
    /// The longest sequence, prompt and reply together [default: the model's]
    #[arg(long, value_name = "N", value_parser = between::<u32>(2, u32::MAX.into()))]
    max_seq: Option<u32>,
    /// Compute threads [default: the CPUs that affinity and quota allow]
    #[arg(long, value_name = "N", value_parser = between::<usize>(1, MOST_THREADS))]
    threads: Option<usize>,
    /// Sequences in one step
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = between::<u32>(1, 1 << 16))]
    max_batch: u32,
    /// Tokens in one step [default: from -itl-target]
    #[arg(long, value_name = "N", value_parser = between::<u32>(1, u32::MAX.into()))]
    max_batch_tokens: Option<u32>,
    /// Requests held, running plus waiting; beyond it, 429
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = between::<usize>(1, 1 << 20))]
    max_queue: usize,
    /// The longest wait to start; beyond it, 429
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    queue_timeout: Duration,
    /// The longest gap that prefill may cause in a running stream [default: 3 measured decode steps]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    itl_target: Option<Duration>,
    /// Also keep the prefix cache in this folder, across restarts
    #[arg(long, value_name = "DIR", conflicts_with = "no_prefix_cache")]
    kv_cache: Option<PathBuf>,
    /// The cap on that folder, for all models together
    #[arg(long, value_name = "SIZE", default_value = "8G", value_parser = parse_size)]
    kv_cache_max: u64,
    /// Compute every prompt from its start
    #[arg(long)]
    no_prefix_cache: bool,
    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; write HOST:PORT, such as {DEFAULT_ADDRESS}"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "that host has no address".into())
}

impl ModelFlags {
    fn settings(&self) -> anyhow::Result<ModelSettings> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path)
                .map_err(|error| anyhow!("-chat-template {}: {error}; check the path", path.display()))
        };
        Ok(ModelSettings {
            threads: args::threads_or_default(self.threads) as u32,
            max_seq: self.max_seq,
            kv_bytes: self.kv_mem,
            max_batch: self.max_batch,
            max_batch_tokens: self.max_batch_tokens,
            max_queue: self.max_queue,
            queue_timeout: self.queue_timeout,
            itl_target: self.itl_target,
            prefix_cache: !self.no_prefix_cache,
            disk_cache: self
                .kv_cache
                .clone()
                .map(|folder| DiskCache { folder, max_bytes: self.kv_cache_max }),
            chat_template: self.chat_template.as_ref().map(read).transpose()?,
        })
    }
}

impl Serve {
    pub fn run(self) -> anyhow::Result<()> {
        self.check_usage()?;
        jitllm_cpu::Cpu::select().map_err(|why| anyhow!(why))?;
        let (settings, folder) =
            (self.model.settings()?, self.models.clone().unwrap_or_else(files::default_models_folder));
        if self.models.is_some() && self.pull.is_empty() && !folder.is_dir() {
            bail!("-models {}: no such folder; create it, or name another", folder.display());
        }
        let pulled = self
            .pull
            .iter()
            .map(|source| files::pulled_path(source, &folder))
            .collect::<Result<Vec<_>, _>>()?;
        let loaded =
            self.load.iter().map(|name| files::resolve(name, &folder)).collect::<Result<Vec<_>, _>>()?;
        let models = self.name_models(loaded.into_iter().chain(pulled.clone()))?;

        // Bound before the slow work, so that a taken port fails at once. It listens only afterwards.
        let taken = |error| {
            anyhow!("cannot listen on {}: {error}; stop what holds it, or use another -addr", self.addr)
        };
        let socket =
            if self.addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.map_err(taken)?;
        socket.set_reuseaddr(true).and_then(|()| socket.bind(self.addr)).map_err(taken)?;
        for (source, path) in self.pull.iter().zip(&pulled) {
            files::pull(source, self.quant, path)?;
        }
        if models.is_empty() && model_files(&folder).is_empty() {
            tracing::warn!(
                "{} has no model yet; add one with `jitllm convert`, or use -pull",
                folder.display()
            );
        }
        jitllm_sys::process::raise_open_file_limit();
        let pager = match self.pager.clone() {
            Some(address) => PagerSource::Shared { address },
            None => PagerSource::Private { budget_bytes: args::budget_or_default(self.host_mem) },
        };
        crate::runtime()?.block_on(async {
            let registry = Registry::new(Some(folder), settings, PagerLink::open(pager).await?);
            for (id, path) in models {
                if let Err(error) = registry.load(&id, path).await {
                    registry.stop().await;
                    return Err(error.into());
                }
            }
            let (stop, listener) = (stop_signals()?, socket.listen(4096).map_err(taken)?);
            tracing::info!("listening on http://{}", listener.local_addr()?);
            Ok(Server::run(registry, listener, self.drain, stop).await?)
        })
    }

    fn check_usage(&self) -> Result<(), Usage> {
        let is_set = |name: &String| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if let Some(name) = ABSENT_FLAGS.into_iter().map(args::variable).find(is_set) {
            return Err(Usage(format!("{name} is set, but this release has no such setting; unset it")));
        }
        if self.id.is_some() && self.load.len() + self.pull.len() != 1 {
            return Err(Usage("-id names one model; give exactly one -load or -pull with it".into()));
        }
        if !self.addr.ip().is_loopback() && !self.no_auth {
            let address = self.addr;
            return Err(Usage(format!(
                "-addr {address} would let in anyone who can reach it; add -no-auth if that is meant"
            )));
        }
        Ok(())
    }

    fn name_models(&self, paths: impl Iterator<Item = PathBuf>) -> Result<Vec<(String, PathBuf)>, Usage> {
        let mut models: Vec<(String, PathBuf)> = Vec::new();
        for path in paths {
            let id = self
                .id
                .clone()
                .unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into());
            if let Some((_, other)) = models.iter().find(|(taken, other)| *taken == id && *other != path) {
                return Err(Usage(format!(
                    "{} and {} would both be `{id}`; rename one",
                    other.display(),
                    path.display()
                )));
            }
            models.push((id, path));
        }
        Ok(models)
    }
}
