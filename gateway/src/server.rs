//! The server listens, serves until a signal, and then drains its requests.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jitllm_api::Reloaded;
use jitllm_clock::sleep;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::error::ApiError;
use crate::http;
use crate::http::state::AppState;
use crate::memory::release::release_freed_memory;
use crate::observe::incident;
use crate::registry::Registry;
use crate::registry::operator::Operator;
use crate::registry::overrides::OverridesFile;
use crate::settings::{ConfigLoader, HttpSettings};

/// Replies get this long to reach their clients even after the drain's end.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

pub struct Server {
    app: Arc<AppState>,
}

impl Server {
    /// Checks the configured models, and loads those in `load` and the pinned ones.
    pub async fn prepare(
        registry: Arc<Registry>,
        configuration: Arc<dyn ConfigLoader>,
        overrides: OverridesFile,
        load: Vec<String>,
        http: HttpSettings,
    ) -> Result<Arc<Self>, ApiError> {
        registry.observer.record_change(
            "start",
            "",
            "start",
            String::new(),
            format!("jitllm {}", env!("CARGO_PKG_VERSION")),
        );
        let operator = Operator::new(registry.clone(), configuration, overrides).await?;
        for id in operator.pinned().chain(load) {
            match registry.directory().check_enabled(&id) {
                Ok(()) => registry.load(&id).await?,
                Err(disabled) => tracing::warn!("{disabled}"),
            }
        }
        let app = Arc::new(AppState::new(registry, operator, http));
        Ok(Arc::new(Self { app }))
    }

    /// Reads the configuration again, and applies all of it or nothing. Either is logged.
    pub async fn reload(&self) -> Result<Reloaded, ApiError> {
        self.app.operator.reload().await
    }

    /// Serves until `signal` resolves. Requests in flight then have until the drain's end, or a
    /// second signal, to finish.
    pub async fn run(self: Arc<Self>, listener: TcpListener, mut signal: impl AsyncFnMut()) {
        let HttpSettings {
            max_connections,
            drain,
            ..
        } = self.app.settings;
        let registry = &self.app.registry;
        let (close, closing) = watch::channel(());
        let http = tokio::spawn(http::connections::serve(
            listener,
            http::router(self.app.clone()),
            max_connections,
            self.app.memory.clone(),
            closing,
        ));
        tokio::spawn(release_freed_memory(self.app.memory.clone()));
        let watching = tokio::spawn(incident::watch(registry.observer.clone()));

        signal().await;
        watching.abort();
        self.app.start_draining();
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
                () = signal() => {}
            }
        });
        let has_time_left = tokio::select! {
            () = drained => true,
            () = &mut end => false,
        };
        registry.stop().await;
        drop(close);
        // A slow client may still be reading a reply that its model has finished.
        let out_of_time = async {
            if has_time_left {
                end.await;
            }
            sleep(FLUSH_DEADLINE).await;
        };
        tokio::select! {
            _ = http => {}
            () = out_of_time => {}
        }
        tokio::task::block_in_place(|| registry.observer.flush());
    }

    /// Returns once every model's actor has answered, which none of them waits on a worker or the
    /// pager to do.
    pub async fn responds(&self) -> bool {
        self.app.registry.snapshots().await;
        true
    }
}
