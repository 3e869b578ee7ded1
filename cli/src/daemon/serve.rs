//! `jitllmd serve`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use clap::Args;
use jitllm_convert::Quant;
use jitllm_gateway::{
    HttpSettings, Observer, OverridesFile, PagerLink, PagerSource, Registry, Server, model_files,
};
use jitllm_sys::units::{parse_duration, parse_size, size};
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};

use super::access_flags::AccessFlags;
use super::configuration::Layers;
use super::process::stop_signals;
use super::{files, systemd};
use crate::args::{self, DEFAULT_ADDRESS, Usage};
use crate::flags::Flags;
use crate::model_flags::ModelFlags;

/// Descriptors that connections must leave for workers, files and refusals.
const SPARE_DESCRIPTORS: u64 = 384;

#[derive(Args)]
pub struct Serve {
    /// A TOML file of flags and [models.ID] tables; `jitllm-cli reload` and SIGHUP read it again
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, default_value = DEFAULT_ADDRESS, value_parser = listen_address)]
    pub addr: SocketAddr,
    /// Each NAME.jlm here loads on first request as NAME [default: $XDG_DATA_HOME/jitllm/models]
    #[arg(long, value_name = "DIR")]
    pub models: Option<PathBuf>,
    /// Load a model before the port opens: a path, or a name under -models. Repeatable
    #[arg(long, value_name = "FILE")]
    pub load: Vec<PathBuf>,
    /// Download and convert a model once, then load it. Repeatable
    #[arg(long, value_name = "OWNER/REPO")]
    pub pull: Vec<String>,
    /// The weight type for -pull: f16, q8_0, q4_0 or q4_k [default: q8_0]
    #[arg(long)]
    quant: Option<Quant>,
    /// The id of the single model of -load or -pull [default: the file's stem]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub id: Option<String>,
    /// Where the request log, changes, disabled marks and what `place` sets are kept [default: $XDG_STATE_HOME/jitllm]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// One cap over all models' weights, KV and scratch [default: 80% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "pager")]
    host_mem: Option<u64>,
    /// Use a separately run `jitllmd pager -socket SOCKET`
    #[arg(long, value_name = "SOCKET")]
    pager: Option<String>,
    /// Send each request's spans to this OTLP/HTTP collector, such as http://127.0.0.1:4318
    #[arg(long, value_name = "URL", value_parser = super::otlp::endpoint)]
    otlp: Option<reqwest::Url>,
    /// Time to finish held requests on SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    drain: Duration,
    /// Send a comment in a stream that has been silent for this long, or never with 0
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    keep_alive: Duration,
    /// Open connections; beyond it, 503
    #[arg(long, value_name = "N", default_value_t = 8192, value_parser = args::between::<u64>(1, 1 << 24))]
    max_connections: u64,
    #[command(flatten)]
    pub access: AccessFlags,
    #[command(flatten)]
    model: ModelFlags,
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') {
        format!("0.0.0.0{text}")
    } else {
        text.to_owned()
    };
    let addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; write HOST:PORT, such as {DEFAULT_ADDRESS}"))?;
    addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| "that host has no address".into())
}

pub fn run(given: &Flags) -> anyhow::Result<()> {
    let layers = Arc::new(Layers::read(given).map_err(|why| anyhow!(why))?);
    let serve = &layers.serve;
    let folder = layers.folder();
    serve.check_usage()?;
    // The setup reads the keys again, but only after a download that may take hours.
    serve.access.read(serve.addr).map_err(|why| anyhow!(why))?;
    jitllm_cpu::Cpu::select().map_err(|why| anyhow!(why))?;
    let pulled = serve
        .pull
        .iter()
        .map(|source| files::pulled_path(source, &folder))
        .collect::<Result<Vec<_>, _>>()?;
    let load: Vec<_> = layers
        .loads()
        .map_err(|why| anyhow!(why))?
        .into_iter()
        .map(|(id, _)| id)
        .collect();

    // Bound before the slow work, so that a taken port fails at once. It listens only afterwards.
    let taken = |error| {
        anyhow!(
            "cannot listen on {}: {error}; stop what holds it, or use another -addr",
            serve.addr
        )
    };
    let socket = if serve.addr.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }
    .map_err(taken)?;
    socket
        .set_reuseaddr(true)
        .and_then(|()| socket.bind(serve.addr))
        .map_err(taken)?;
    for (source, path) in serve.pull.iter().zip(&pulled) {
        files::pull(source, serve.quant, path)?;
    }
    let setup = layers.setup().map_err(|why| anyhow!(why))?;
    AccessFlags::warn_of_empty_keys();
    if setup.models.is_empty() && model_files(&folder).is_empty() {
        tracing::warn!(
            "{} has no model yet; add one with `jitllm convert`, or use -pull",
            folder.display()
        );
    }
    let descriptors = jitllm_sys::process::raise_open_file_limit();
    let max_connections = serve.max_connections.min(
        descriptors
            .saturating_sub(SPARE_DESCRIPTORS)
            .max(descriptors / 2),
    ) as usize;
    let http = HttpSettings {
        max_connections,
        keep_alive: serve.keep_alive,
        drain: serve.drain,
    };
    jitllm_sys::process::keep_files_private();
    let pager = match serve.pager.clone() {
        Some(address) => PagerSource::Shared { address },
        None => PagerSource::Private {
            budget_bytes: args::budget_or_default(serve.host_mem),
        },
    };
    let marks = OverridesFile {
        folder: serve
            .state
            .clone()
            .unwrap_or_else(files::default_state_folder),
    };
    let observer = Observer::new(
        Some(marks.folder.clone()),
        serve.otlp.clone().map(super::otlp::exporter).transpose()?,
    );
    // The default cap follows the memory that happens to be free, which is no change by anybody.
    observer.settings(
        "",
        [(
            "budget",
            "-host-mem",
            serve.host_mem.map_or("default".into(), size),
        )],
    );
    crate::runtime()?.block_on(async {
        let mut hangups = signal(SignalKind::hangup())?;
        let mut stop = stop_signals()?;
        let registry = Arc::new(Registry::new(setup, PagerLink::open(pager).await?, observer));
        let prepared = tokio::select! {
            result = Server::prepare(registry.clone(), layers.clone(), marks, load, http) => result.map(Some),
            () = stop() => Ok(None),
        };
        let Ok(Some(server)) = prepared else {
            registry.stop().await;
            return Ok(prepared.map(drop)?);
        };
        let reloaded = server.clone();
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                // The result is in the log, which is all that the sender of a signal can read.
                let _ = reloaded.reload().await;
            }
        });
        let listener = socket.listen(4096).map_err(taken)?;
        let status = format!("listening on http://{}", listener.local_addr()?);
        let watched = server.clone();
        tracing::info!("{status}");
        systemd::ready(&status);
        tokio::spawn(async move { systemd::feed_watchdog(|| watched.responds()).await });
        let stop = async || {
            stop().await;
            systemd::draining(serve.drain);
        };
        server.run(listener, stop).await;
        Ok(())
    })
}

impl Serve {
    pub fn check_usage(&self) -> Result<(), Usage> {
        self.model.devices.settings().map_err(Usage)?;
        if self.id.is_some() && self.load.len() + self.pull.len() != 1 {
            return Err(Usage(
                "-id names one model; give exactly one -load or -pull with it".into(),
            ));
        }
        if self.quant.is_some() && self.pull.is_empty() {
            return Err(Usage(
                "-quant is for -pull; give one, or leave -quant out".into(),
            ));
        }
        self.access.check_usage(self.addr).map_err(Usage)
    }

    /// The first flag that differs, of those that only a restart can change.
    pub fn first_fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("addr", self.addr != other.addr),
            ("no-auth", self.access.no_auth != other.access.no_auth),
            ("keep-alive", self.keep_alive != other.keep_alive),
            (
                "max-connections",
                self.max_connections != other.max_connections,
            ),
            ("pull", self.pull != other.pull),
            ("quant", self.quant != other.quant),
            ("state", self.state != other.state),
            ("host-mem", self.host_mem != other.host_mem),
            ("pager", self.pager != other.pager),
            ("otlp", self.otlp != other.otlp),
            ("drain", self.drain != other.drain),
        ];
        differences
            .into_iter()
            .find(|(_, differs)| *differs)
            .map(|(name, _)| name)
    }
}
