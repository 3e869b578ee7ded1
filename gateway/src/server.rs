//! The HTTP server's life: listen, serve, drain.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api::Reloaded;
use crate::registry::Operator;
use crate::{ApiError, Configuration, HttpSettings, MarksFile, Registry, http};

/// Time for the last replies to reach their clients.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

pub struct Server {
    pub(crate) registry: Arc<Registry>,
    pub(crate) operator: Operator,
    pub(crate) last_read: http::LastRead,
    pub(crate) http: HttpSettings,
    draining: AtomicBool,
}

impl Server {
    /// Checks the configured models, and loads those in `load` and the pinned ones.
    pub async fn prepare(
        registry: Arc<Registry>,
        configuration: Arc<dyn Configuration>,
        marks: MarksFile,
        load: Vec<String>,
        http: HttpSettings,
    ) -> Result<Arc<Self>, ApiError> {
        registry.observer.event(
            "start",
            "",
            "start",
            String::new(),
            format!("jitllm {}", env!("CARGO_PKG_VERSION")),
        );
        let operator = Operator::new(registry.clone(), configuration, marks).await?;
        for id in operator.pinned().chain(load) {
            match registry.directory().check_enabled(&id) {
                Ok(()) => registry.load(&id).await?,
                Err(disabled) => tracing::warn!("{disabled}"),
            }
        }
        Ok(Arc::new(Self {
            registry,
            operator,
            http,
            last_read: Default::default(),
            draining: AtomicBool::new(false),
        }))
    }

    /// Reads the configuration again, and applies all of it or nothing. Either is logged.
    pub async fn reload(&self) -> Result<Reloaded, ApiError> {
        let result = self.operator.reload().await;
        match &result {
            Ok(reloaded) => {
                tracing::info!("{reloaded}");
                reloaded
                    .warnings
                    .iter()
                    .for_each(|warning| tracing::warn!("{warning}"));
            }
            Err(error) => tracing::error!("cannot reload: {error}"),
        }
        result
    }

    /// Serves until `signal` resolves. Held requests then have the drain to finish, or until a second signal.
    pub async fn run(self: Arc<Self>, listener: TcpListener, mut signal: impl AsyncFnMut()) {
        let HttpSettings {
            most_connections,
            drain,
            ..
        } = self.http;
        let (close, closing) = watch::channel(());
        let http = tokio::spawn(http::connections::serve(
            listener,
            http::router(self.clone()),
            most_connections,
            closing,
        ));

        signal().await;
        self.draining.store(true, Ordering::Relaxed);
        let held = async || {
            self.registry
                .snapshots()
                .await
                .iter()
                .map(|(_, now)| now.requests.len())
                .sum::<usize>()
        };
        if let count @ 1.. = held().await {
            tracing::info!(
                "finishing {count} request(s), for up to {drain:?}; signal again to stop now"
            );
        }
        tokio::select! {
            () = async { while held().await > 0 { sleep(Duration::from_millis(20)).await } } => {}
            () = sleep(drain) => {}
            () = signal() => {}
        }
        self.registry.stop().await;
        drop(close);
        let _ = timeout(FLUSH_DEADLINE, http).await;
        tokio::task::block_in_place(|| self.registry.observer.flush());
    }

    /// Returns once every model's actor has answered, which none of them waits on a worker or the pager to do.
    pub async fn responds(&self) -> bool {
        self.registry.snapshots().await;
        true
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }
}
