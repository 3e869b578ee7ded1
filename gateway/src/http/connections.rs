//! Accepts connections, and bounds their number and the time that each may take over nothing.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::ApiError;

const HEAD_DEADLINE: Duration = Duration::from_secs(10);
/// Above the minute for which proxies keep an unused connection, so that they close it first.
const IDLE_DEADLINE: Duration = Duration::from_secs(120);
/// A little above the time after which an unread reply is cancelled.
const UNREAD_DEADLINE: Duration = Duration::from_secs(660);
const LINGER: Duration = Duration::from_secs(2);
/// Checked between reads, so a head that is somewhat larger may pass.
const MOST_HEAD_BYTES: usize = 128 << 10;
/// Connections beyond the limit that are being told so. Further ones are just closed.
const MOST_REFUSALS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing has come yet.
    New,
    Head,
    Busy,
    Idle,
}

/// A socket that tells when a request begins to arrive.
struct Watched<'a> {
    socket: &'a mut TcpStream,
    phase: watch::Sender<Phase>,
}

impl AsyncRead for Watched<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut self.socket).poll_read(cx, buffer);
        if buffer.filled().len() > before
            && matches!(*self.phase.borrow(), Phase::New | Phase::Idle)
        {
            self.phase.send_replace(Phase::Head);
        }
        result
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.socket).poll_write(cx, bytes);
        // The end of a large reply is still being read, which is not idleness.
        self.phase
            .send_if_modified(|phase| *phase == Phase::Idle && result.is_ready());
        result
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Lives as long as a reply's body.
struct Replying(watch::Sender<Phase>);

impl Drop for Replying {
    fn drop(&mut self) {
        self.0.send_replace(Phase::Idle);
    }
}

/// Returns the phase that has lasted too long.
async fn overdue(mut phase: watch::Receiver<Phase>) -> Phase {
    loop {
        let now = *phase.borrow_and_update();
        let limit = match now {
            Phase::New | Phase::Head => HEAD_DEADLINE,
            Phase::Busy => Duration::MAX,
            Phase::Idle => IDLE_DEADLINE,
        };
        if !matches!(timeout(limit, phase.changed()).await, Ok(Ok(()))) {
            return now;
        }
    }
}

/// A close with bytes unread is a reset, which may take the last reply with it. So this reads on for a moment.
async fn close(mut socket: TcpStream, last_words: Option<ApiError>) {
    let linger = async {
        if let Some(error) = last_words {
            socket.write_all(error.raw_response().as_bytes()).await?;
        }
        let _ = socket.shutdown().await;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, linger).await;
}

/// Returns what the client is still to be told.
async fn converse(
    socket: &mut TcpStream,
    router: Router,
    mut closing: watch::Receiver<()>,
) -> Option<ApiError> {
    let _ = socket.set_nodelay(true);
    jitllm_sys::socket::give_up_after(&*socket, UNREAD_DEADLINE);
    let (phase, phases) = watch::channel(Phase::New);
    let socket = TokioIo::new(Watched {
        socket,
        phase: phase.clone(),
    });
    let service = hyper::service::service_fn(move |request| {
        phase.send_replace(Phase::Busy);
        let replying = Replying(phase.clone());
        let response = router.clone().oneshot(request);
        async move {
            let keep = move |error| (&replying, error).1;
            Ok::<_, Infallible>(response.await?.map(|body| body.map_err(keep)))
        }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    let mut connection = pin!(
        builder
            .max_buf_size(MOST_HEAD_BYTES)
            .serve_connection(socket, service)
    );
    let mut overdue = pin!(overdue(phases));
    let mut is_closing = false;
    loop {
        tokio::select! {
            _ = &mut connection => return None,
            _ = closing.changed(), if !is_closing => {
                is_closing = true;
                connection.as_mut().graceful_shutdown();
            }
            phase = &mut overdue => return (phase == Phase::Head).then(|| {
                let message = format!("the headers did not arrive within {HEAD_DEADLINE:?}; send them at once");
                ApiError::new(StatusCode::REQUEST_TIMEOUT, "headers_timeout", message)
            }),
        }
    }
}

/// Serves until the sender of `closing` is dropped, and then until the last reply has been sent.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    most: usize,
    closing: watch::Receiver<()>,
) {
    let [room, refusals] = [most, MOST_REFUSALS].map(|count| Arc::new(Semaphore::new(count)));
    let (talking, _) = watch::channel(());
    let accept = async {
        loop {
            let Ok((mut socket, _)) = listener.accept().await else {
                // Out of descriptors, or the client has gone already.
                sleep(Duration::from_millis(20)).await;
                continue;
            };
            if let Ok(place) = room.clone().try_acquire_owned() {
                let router = router.clone();
                let closing = closing.clone();
                let talks = talking.subscribe();
                tokio::spawn(async move {
                    let last_words = converse(&mut socket, router, closing).await;
                    drop(talks);
                    close(socket, last_words).await;
                    drop(place);
                });
            } else if let Ok(place) = refusals.clone().try_acquire_owned() {
                let message = format!(
                    "the server already has {most} connections; retry later, or raise -max-connections"
                );
                tokio::spawn(async move {
                    close(
                        socket,
                        Some(ApiError::unavailable("too_many_connections", message, 1)),
                    )
                    .await;
                    drop(place);
                });
            }
        }
    };
    let mut end = closing.clone();
    tokio::select! {
        () = accept => {}
        _ = end.changed() => {}
    }
    talking.closed().await;
}
