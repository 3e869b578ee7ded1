//! Starts the server for `jitllmd serve`, and runs it until a signal stops it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::anyhow;
use jitllm_gateway::{
    HttpSettings, Observer, OverridesFile, PagerLink, PagerSource, Registry, Server, model_files,
};
use jitllm_sys::host::xdg_folder;
use jitllm_sys::units::size;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};

use super::access_flags::AccessFlags;
use super::configuration::ServeConfig;
use super::otlp::TraceExporter;
use super::process::stop_signals;
use super::serve_flags::ServeFlags;
use super::systemd;
use crate::args;
use crate::flags::Flags;
use crate::models_folder::{pull, stored};

/// Descriptors that connections must leave for workers, files and refusals.
const SPARE_DESCRIPTORS: u64 = 384;

pub fn run(given: &Flags) -> anyhow::Result<()> {
    let config = Arc::new(ServeConfig::read(given).map_err(|why| anyhow!(why))?);
    let serve = &config.serve;
    let folder = config.folder();

    // Everything that can be checked is checked before `-pull`, whose download may take hours.
    serve.check_usage()?;
    serve.access.read(serve.addr).map_err(|why| anyhow!(why))?;
    jitllm_cpu::Cpu::select().map_err(|why| anyhow!(why))?;
    let sources = serve.sources()?;
    let to_load = config.models_to_load().map_err(|why| anyhow!(why))?;
    let load = to_load.into_iter().map(|(id, _)| id).collect();
    // Binding now makes a taken port fail at once. The socket listens only when the models are
    // loaded.
    let cannot_listen = |error| {
        anyhow!(
            "cannot listen on {}: {error}; stop what holds it, or use another -addr",
            serve.addr
        )
    };
    let socket = bind(serve.addr).map_err(cannot_listen)?;

    for source in &sources {
        let path = stored::model_path(&source.model_id(), &folder);
        pull::pull(source, serve.quant, &path)?;
    }
    let setup = config.setup().map_err(|why| anyhow!(why))?;
    AccessFlags::warn_of_empty_keys();
    setup.access.keys.warn_of_quotes();
    if setup.models.is_empty() && model_files(&folder).is_empty() {
        tracing::warn!(
            "{} has no model yet; add one with `jitllm pull` or `jitllm convert`",
            folder.display()
        );
    }
    let http = http_settings(serve);
    jitllm_sys::process::keep_files_private();
    let pager = match serve.pager.clone() {
        Some(address) => PagerSource::Shared { address },
        None => PagerSource::Private {
            budget_bytes: args::budget_or_default(serve.host_mem),
        },
    };
    let overrides = OverridesFile {
        folder: serve
            .state
            .clone()
            .unwrap_or_else(|| xdg_folder("XDG_STATE_HOME", ".local/state")),
    };
    let exporter = serve.otlp.clone().map(TraceExporter::start).transpose()?;
    let observer = Observer::new(
        Some(overrides.folder.clone()),
        exporter.as_ref().map(TraceExporter::sink),
    );
    // The default budget depends on how much memory happens to be free. Recording its size would
    // log a change at every start, although nobody made one.
    let host_mem = serve.host_mem.map_or("default".into(), size);
    observer.settings("", [("budget", "-host-mem", host_mem)]);

    let result = crate::runtime()?.block_on(async {
        let mut hangups = signal(SignalKind::hangup())?;
        let mut stop = stop_signals()?;
        let pager = PagerLink::open(pager).await?;
        let registry = Arc::new(Registry::new(setup, pager, observer));
        let prepare = Server::prepare(registry.clone(), config.clone(), overrides, load, http);
        let prepared = tokio::select! {
            result = prepare => result.map(Some),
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
        let listener = socket.listen(4096).map_err(cannot_listen)?;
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
    });
    // The runtime has been dropped, and with it every request, so no more spans can come.
    if let Some(exporter) = exporter {
        exporter.shut_down();
    }
    result
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// Raises the limit on open files, and allows only as many connections as fit within it.
fn http_settings(serve: &ServeFlags) -> HttpSettings {
    let descriptors = jitllm_sys::process::raise_open_file_limit();
    let for_connections = descriptors
        .saturating_sub(SPARE_DESCRIPTORS)
        .max(descriptors / 2);
    HttpSettings {
        max_connections: serve.max_connections.min(for_connections) as usize,
        memory_bytes: serve.gateway_mem as usize,
        keep_alive: serve.keep_alive,
        drain: serve.drain,
    }
}
