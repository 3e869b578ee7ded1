//! The HTTP server's life: listen, serve, drain.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::{Registry, http};

/// Time for the last replies to reach their clients.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

pub struct Server {
    pub(crate) registry: Registry,
    draining: AtomicBool,
}

impl Server {
    /// Serves until `signal` resolves. Held requests then have `drain` to finish, or until a second signal.
    pub async fn run(
        registry: Registry,
        listener: TcpListener,
        drain: Duration,
        mut signal: impl AsyncFnMut(),
    ) -> io::Result<()> {
        let server = Arc::new(Self { registry, draining: AtomicBool::new(false) });
        let (close, closed) = oneshot::channel::<()>();
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let http = axum::serve(listener, http::router(server.clone()))
            .with_graceful_shutdown(async { _ = closed.await });
        let http = tokio::spawn(http.into_future());

        signal().await;
        server.draining.store(true, Ordering::Relaxed);
        let held = async || {
            server.registry.snapshots().await.iter().map(|(_, now)| now.requests.len()).sum::<usize>()
        };
        if let count @ 1.. = held().await {
            tracing::info!("finishing {count} request(s), for up to {drain:?}; signal again to stop now");
        }
        tokio::select! {
            () = async { while held().await > 0 { sleep(Duration::from_millis(20)).await } } => {}
            () = sleep(drain) => {}
            () = signal() => {}
        }
        server.registry.stop().await;
        drop(close);
        timeout(FLUSH_DEADLINE, http).await.map_or(Ok(()), |served| served?)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }
}
