//! The server listens, serves until it is stopped or replaced, and then drains its requests.

use std::collections::BTreeSet;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jitllm_api::Reloaded;
use jitllm_clock::sleep;
use tokio::sync::{RwLockWriteGuard, watch};
use tokio::task::JoinSet;

use crate::error::ApiError;
use crate::http;
use crate::http::connections::{self, Course};
use crate::http::sockets::Sockets;
use crate::http::state::AppState;
use crate::memory::release::release_freed_memory;
use crate::observe::incident;
use crate::pager::PagerLink;
use crate::registry::Registry;
use crate::registry::inheritance::Inheritance;
use crate::registry::operator::Operator;
use crate::registry::overrides::OverridesFile;
use crate::settings::{ConfigLoader, HttpSettings};
use crate::upgrades::{Upgrader, Upgrades};

/// Replies get this long to reach their clients even after the drain's end.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

pub struct Server {
    app: Arc<AppState>,
}

/// How a server stands to those before and after it.
pub struct Succession {
    /// What it has from the server that it is to replace, if there is one.
    pub inheritance: Option<Inheritance>,
    pub upgrader: Upgrader,
}

impl Server {
    /// Checks the configured models, and loads those in `load`, the pinned and the inherited ones.
    pub async fn prepare(
        registry: Arc<Registry>,
        configuration: Arc<dyn ConfigLoader>,
        overrides: OverridesFile,
        load: Vec<String>,
        http: HttpSettings,
        succession: Succession,
    ) -> Result<Arc<Self>, ApiError> {
        // A successor may yet fail, so its start is recorded when it takes over.
        if succession.inheritance.is_none() {
            record_start(&registry, "start");
        }
        let inheritance = succession.inheritance.unwrap_or_default();
        inheritance.add_models(&registry, &*configuration)?;
        let operator = Operator::new(registry.clone(), configuration, overrides).await?;
        let inherited = inheritance.models_to_load(&registry)?;
        let load_all = async {
            let mut seen = BTreeSet::new();
            let ids = operator.pinned().chain(load).chain(inherited);
            for id in ids.filter(|id| seen.insert(id.clone())) {
                match registry.directory().check_enabled(&id) {
                    Ok(()) => registry.load(&id).await?,
                    Err(disabled) => tracing::warn!("{disabled}"),
                }
            }
            Ok::<_, ApiError>(())
        };
        tokio::select! {
            result = load_all => result?,
            () = watch_pager(registry.clone()) => {}
        }
        let upgrades = Upgrades::new(succession.upgrader);
        let app = Arc::new(AppState::new(registry, operator, http, upgrades));
        Ok(Arc::new(Self { app }))
    }

    pub fn record_upgrade(&self) {
        record_start(&self.app.registry, "upgrade");
    }

    pub fn pager(&self) -> Arc<PagerLink> {
        self.app.registry.pager.clone()
    }

    pub async fn loaded_models(&self) -> Vec<String> {
        Inheritance::of(&self.app.registry).await.loaded_ids()
    }

    /// Reads the configuration again, and applies all of it or nothing. Either is logged.
    pub async fn reload(&self) -> Result<Reloaded, ApiError> {
        let _turn = self.app.upgrades.changes.read().await;
        self.app.operator.reload().await
    }

    /// Waits for the operators' changes to end, and keeps further ones out while the guard lives.
    pub async fn freeze(&self) -> (RwLockWriteGuard<'_, ()>, Inheritance) {
        let guard = self.app.upgrades.changes.write().await;
        (guard, Inheritance::of(&self.app.registry).await)
    }

    /// Returns once every model's actor has answered, which none of them waits on a worker or the
    /// pager to do.
    pub async fn respond(&self) {
        self.app.registry.snapshots().await;
    }

    pub fn start(&self, sockets: Sockets) -> io::Result<Serving> {
        let app = self.app.clone();
        let (entrance, relay) = sockets.open()?;
        let (course, followed) = watch::channel(Course::Serve);
        let mut accepting = JoinSet::new();
        accepting.spawn(connections::accept(
            entrance,
            relay,
            http::router(app.clone()),
            app.settings.max_connections,
            app.memory.clone(),
            followed,
        ));
        tokio::spawn(release_freed_memory(app.memory.clone()));
        let mut diagnosing = JoinSet::new();
        diagnosing.spawn(incident::watch(app.registry.observer.clone()));
        let mut watching_pager = JoinSet::new();
        watching_pager.spawn(watch_pager(app.registry.clone()));
        Ok(Serving {
            app,
            course,
            accepting,
            diagnosing,
            watching_pager,
        })
    }
}

fn record_start(registry: &Registry, how: &str) {
    let version = format!("jitllm {}", env!("CARGO_PKG_VERSION"));
    let observer = &registry.observer;
    observer.record_change("start", "", how, String::new(), version);
}

async fn watch_pager(registry: Arc<Registry>) {
    let stall_timeout = || registry.directory().config.defaults.worker.stall_timeout;
    registry.pager.watch(stall_timeout).await
}

/// A server that has begun to accept connections.
pub struct Serving {
    app: Arc<AppState>,
    course: watch::Sender<Course>,
    accepting: JoinSet<()>,
    diagnosing: JoinSet<()>,
    watching_pager: JoinSet<()>,
}

impl Serving {
    pub async fn stop_accepting(&mut self) {
        self.accepting.shutdown().await;
    }

    /// Leaves new connections to another server. Each open one follows after its present request,
    /// however long that takes.
    pub async fn hand_over(&mut self) {
        self.stop_accepting().await;
        self.diagnosing.abort_all();
        self.course.send_replace(Course::HandOver);
    }

    /// Returns when it accepts no connections, and has none left.
    pub async fn until_unused(&self) {
        self.course.closed().await;
    }

    /// Refuses new requests. Those in flight have until the drain's end, or until `signal`, to finish.
    pub async fn drain(mut self, signal: impl Future<Output = ()>) {
        let app = self.app.clone();
        let drain = app.settings.drain;
        let registry = &app.registry;
        self.diagnosing.abort_all();
        app.start_draining();
        let in_flight = async || {
            let snapshots = registry.snapshots().await;
            snapshots
                .iter()
                .map(|(_, snapshot)| snapshot.requests.len())
                .sum::<usize>()
        };
        if let count @ 1.. = in_flight().await {
            tracing::info!(
                "finishing {count} request(s), for up to {drain:?}; signal again to stop now"
            );
        }
        let drained = async {
            while in_flight().await > 0 {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let mut end = pin!(async {
            tokio::select! {
                () = sleep(drain) => {}
                () = signal => {}
            }
        });
        let has_time_left = tokio::select! {
            () = drained => true,
            () = &mut end => false,
        };
        self.watching_pager.shutdown().await;
        if *self.course.borrow() == Course::HandOver {
            // The pager has the new server's weights.
            registry.stop_workers().await;
        } else {
            registry.stop().await;
        }
        self.stop_accepting().await;
        self.course.send_replace(Course::Close);
        // A slow client may still be reading a reply that its model has finished.
        let out_of_time = async {
            if has_time_left {
                end.await;
            }
            sleep(FLUSH_DEADLINE).await;
        };
        tokio::select! {
            () = self.until_unused() => {}
            () = out_of_time => {}
        }
        tokio::task::block_in_place(|| registry.observer.flush());
    }
}
