//! Starts the server for `jitllmd serve`, and runs it until a signal stops it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{anyhow, bail};
use jitllm_gateway::{
    HttpSettings, Inheritance, Observer, OverridesFile, PagerLink, PagerSource, Registry, Server,
    Sockets, Succession, Upgrader, model_files,
};
use jitllm_proto::PAGER_PROTOCOL;
use jitllm_sys::host::xdg_folder;
use jitllm_sys::units::size;

use super::access_flags::AccessFlags;
use super::configuration::ServeConfig;
use super::listener::{self, Listener};
use super::otlp::TraceExporter;
use super::serve_flags::ServeFlags;
use super::signals::ServerSignals;
use super::systemd;
use super::upgrade::follower::Follower;
use super::upgrade::keeper::{Keeper, Setup};
use super::upgrade::messages::{self, Terms};
use super::upgrade::requests;
use super::upgrade::successor::{self, Successor};
use crate::args::{self, DEFAULT_ADDRESS, UsageError};
use crate::flags::Flags;
use crate::models_folder::{pull, stored};

/// Descriptors that connections must leave for workers, files and refusals.
const SPARE_DESCRIPTORS: u64 = 384;

/// Where this process gets its connections from.
enum Role {
    First(Listener),
    Successor(Successor),
}

pub fn run(given: &Flags) -> anyhow::Result<()> {
    if successor::is_successor() {
        return succeed(given).inspect_err(successor::report_failure);
    }
    let activated = listener::activated()?;
    let address = activated.as_ref().map(|socket| socket.local_addr());
    let config = read_config(given, address.transpose()?)?;
    let role = |serve: &ServeFlags| match activated {
        Some(socket) => Ok(Role::First(Listener::Activated(socket))),
        None => Listener::bind(serve.addr).map(Role::First),
    };
    serve(config, role, None)
}

fn succeed(given: &Flags) -> anyhow::Result<()> {
    // `pkill jitllmd` should find only the first process, which passes signals on.
    jitllm_sys::process::set_name(c"jitllm-gateway");
    let (successor, inheritance) = Successor::receive()?;
    let config = read_config(given, successor.terms.activated)?;
    let role = |serve: &ServeFlags| {
        successor.check(&fixed_values(serve))?;
        Ok(Role::Successor(successor))
    };
    serve(config, role, Some(inheritance))
}

/// The address of systemd's socket stands for `-addr`, so that it decides whether keys are needed.
fn read_config(given: &Flags, activated: Option<SocketAddr>) -> anyhow::Result<ServeConfig> {
    let read = |flags| ServeConfig::read(flags).map_err(|why| anyhow!(why));
    let config = read(given)?;
    let Some(address) = activated else {
        return Ok(config);
    };
    let wanted = config.serve.addr;
    if wanted != address && wanted.to_string() != DEFAULT_ADDRESS {
        bail!(UsageError(format!(
            "-addr is {wanted}, but systemd's socket listens on {address}; leave -addr out, or \
             change ListenStream="
        )));
    }
    let mut given = given.clone();
    given.insert("addr".into(), vec![address.to_string().into()]);
    read(&given)
}

/// What all generations of a server must agree on, since they share a socket and a pager.
fn fixed_values(serve: &ServeFlags) -> BTreeMap<String, String> {
    let host_mem = serve.host_mem.map(|bytes| format!("{bytes} bytes"));
    let values = [
        ("the pager's protocol", PAGER_PROTOCOL.to_string()),
        ("the protocol of upgrades", messages::PROTOCOL.to_string()),
        ("-addr", serve.addr.to_string()),
        ("-pager", serve.pager.clone().unwrap_or("none".into())),
        ("-host-mem", host_mem.unwrap_or("the default".into())),
    ];
    values.map(|(name, value)| (name.into(), value)).into()
}

/// `role` is called once the flags have been checked.
fn serve(
    config: ServeConfig,
    role: impl FnOnce(&ServeFlags) -> anyhow::Result<Role>,
    inheritance: Option<Inheritance>,
) -> anyhow::Result<()> {
    let config = Arc::new(config);
    let serve = &config.serve;
    let folder = config.folder();

    // Everything that can be checked is checked before `-pull`, whose download may take hours.
    serve.check_usage()?;
    serve.access.read(serve.addr).map_err(|why| anyhow!(why))?;
    jitllm_cpu::Cpu::select().map_err(|why| anyhow!(why))?;
    let sources = serve.sources()?;
    let to_load = config.models_to_load().map_err(|why| anyhow!(why))?;
    let load = to_load.into_iter().map(|(id, _)| id).collect();
    let role = role(serve)?;

    for source in &sources {
        let path = stored::model_path(&source.model_id(), &folder);
        pull::pull(source, serve.quant, &path)?;
    }
    let setup = config.setup().map_err(|why| anyhow!(why))?;
    AccessFlags::warn_of_empty_keys();
    serve.access.warn_of_split_numbers();
    setup.access.keys.warn_of_punctuation();
    if setup.models.is_empty() && model_files(&folder).is_empty() {
        tracing::warn!(
            "{} has no model yet; add one with `jitllm pull` or `jitllm convert`",
            folder.display()
        );
    }
    let http = http_settings(serve);
    jitllm_sys::process::keep_files_private();
    let pager = match (serve.pager.clone(), &role) {
        (Some(address), _) => PagerSource::Shared { address },
        (None, Role::Successor(successor)) => PagerSource::Inherited {
            address: successor.terms.pager_address.clone(),
        },
        (None, Role::First(_)) => PagerSource::Private {
            budget_bytes: args::budget_or_default(serve.host_mem),
        },
    };
    let succession = Succession {
        inheritance,
        upgrader: upgrader(&role),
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
        let mut signals = ServerSignals::catch()?;
        let pager = PagerLink::open(pager).await?;
        let registry = Arc::new(Registry::new(setup, pager, observer));
        let prepare = Server::prepare(
            registry.clone(),
            config.clone(),
            overrides,
            load,
            http,
            succession,
        );
        let prepared = tokio::select! {
            result = prepare => result.map(Some),
            () = signals.stop.next() => Ok(None),
        };
        let Ok(Some(server)) = prepared else {
            registry.stop().await;
            return Ok(prepared.map(drop)?);
        };
        drop(registry);
        match role {
            Role::First(listener) => run_first(server, listener, serve, signals).await,
            Role::Successor(successor) => Ok(successor.run(server, serve.drain, signals).await?),
        }
    });
    // The runtime has been dropped, and with it every request, so no more spans can come.
    if let Some(exporter) = exporter {
        exporter.shut_down();
    }
    result
}

fn upgrader(role: &Role) -> Upgrader {
    let keeper_pid = match role {
        Role::First(_) => std::process::id(),
        Role::Successor(successor) => successor.terms.keeper_pid,
    };
    Box::new(move |request| {
        Box::pin(async move {
            let outcome = requests::ask(keeper_pid, request).await;
            outcome.map_err(|failure| failure.why)
        })
    })
}

/// Runs the first generation beside the keeper, and then the keeper until the last one has ended.
async fn run_first(
    server: Arc<Server>,
    listener: Listener,
    serve: &ServeFlags,
    signals: ServerSignals,
) -> anyhow::Result<()> {
    let is_activated = matches!(listener, Listener::Activated(_));
    let listener = listener.listen()?;
    let status = format!("listening on http://{}", listener.local_addr()?);
    let sockets = Sockets::around(listener)?;
    let pager = server.pager();
    let (keeper, link) = Keeper::new(Setup {
        terms: Terms {
            keeper_pid: std::process::id(),
            pager_address: pager.address().to_owned(),
            activated: is_activated.then_some(serve.addr),
            fixed: fixed_values(serve),
        },
        sockets: sockets.try_clone()?,
        pager,
        drain: serve.drain,
    })?;
    tracing::info!("{status}");
    systemd::ready(&status);
    let keeping = tokio::spawn(keeper.run(signals));
    let follower = Follower::new(server, link, None);
    follower.run(sockets, is_activated).await?;
    jitllm_sys::process::release_free_memory();
    keeping.await?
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
