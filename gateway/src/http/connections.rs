//! Accepts connections, and limits their number and how long each may be idle.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use jitllm_clock::{sleep, timeout};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tower::ServiceExt;

use super::metered_socket::MeteredSocket;
use crate::error::{ApiError, ErrorCode};
use crate::memory::account::{Account, Memory};
use crate::memory::charge::memory_full;

const HEADERS_DEADLINE: Duration = Duration::from_secs(10);
/// Proxies keep an unused connection for a minute, and should be the ones to close it.
const IDLE_DEADLINE: Duration = Duration::from_secs(120);
/// A little above the time after which an unread reply is cancelled.
const UNREAD_DEADLINE: Duration = Duration::from_secs(660);
/// When the server closes, a request has this long to get its reply begun.
const LAST_REPLY_DEADLINE: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(2);
/// Checked between reads, so headers that are somewhat larger may pass.
const MAX_HEADER_BYTES: usize = 128 << 10;
/// This many connections beyond the limit are told so at a time. Further ones are just closed.
const MAX_REFUSALS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing has come yet.
    New,
    Headers,
    Busy,
    Idle,
}

/// This socket tells when a request begins to arrive.
struct WatchedSocket<'a> {
    socket: &'a mut TcpStream,
    phase: watch::Sender<Phase>,
}

impl AsyncRead for WatchedSocket<'_> {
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
            self.phase.send_replace(Phase::Headers);
        }
        result
    }
}

impl AsyncWrite for WatchedSocket<'_> {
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

/// This lives as long as a reply's body, and then marks the connection idle.
struct ReplyGuard(watch::Sender<Phase>);

impl Drop for ReplyGuard {
    fn drop(&mut self) {
        self.0.send_replace(Phase::Idle);
    }
}

/// Returns the phase that has lasted too long.
async fn overdue(mut phase: watch::Receiver<Phase>) -> Phase {
    loop {
        let now = *phase.borrow_and_update();
        let limit = match now {
            Phase::New | Phase::Headers => HEADERS_DEADLINE,
            Phase::Busy => Duration::MAX,
            Phase::Idle => IDLE_DEADLINE,
        };
        if !matches!(timeout(limit, phase.changed()).await, Ok(Ok(()))) {
            return now;
        }
    }
}

/// A close with bytes unread is a reset, which may take the last reply with it. So this reads on
/// for a moment.
async fn close(mut socket: TcpStream, final_error: Option<ApiError>) {
    let linger = async {
        if let Some(error) = final_error {
            socket.write_all(error.raw_response().as_bytes()).await?;
        }
        let _ = socket.shutdown().await;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, linger).await;
}

fn headers_timeout() -> ApiError {
    let message =
        format!("the headers did not arrive within {HEADERS_DEADLINE:?}; send them at once");
    ApiError::new(ErrorCode::HeadersTimeout, message)
}

/// Returns what the client is still to be told.
async fn serve_connection(
    socket: &mut TcpStream,
    router: Router,
    account: &Account,
    mut closing: watch::Receiver<()>,
) -> Option<ApiError> {
    let _ = socket.set_nodelay(true);
    jitllm_sys::socket::give_up_after(&*socket, UNREAD_DEADLINE);
    let (phase, phases) = watch::channel(Phase::New);
    let socket = WatchedSocket {
        socket,
        phase: phase.clone(),
    };
    let socket = TokioIo::new(MeteredSocket::new(socket, account));
    let has_reply = &AtomicBool::new(false);
    let service = hyper::service::service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(account.clone());
        has_reply.store(false, Relaxed);
        phase.send_replace(Phase::Busy);
        let replying = ReplyGuard(phase.clone());
        let response = router.clone().oneshot(request);
        async move {
            // The body owns this closure, and so keeps the guard until it is dropped.
            let keep = move |error| {
                let _guard = &replying;
                error
            };
            let response = response.await?;
            has_reply.store(true, Relaxed);
            Ok::<_, Infallible>(response.map(|body| body.map_err(keep)))
        }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    let mut connection = pin!(
        builder
            .max_buf_size(MAX_HEADER_BYTES)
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
            () = sleep(LAST_REPLY_DEADLINE), if is_closing => {
                // A slow reader is worth waiting for, and a stalled upload is not.
                if !has_reply.load(Relaxed) {
                    return None;
                }
            }
            () = account.evicted() => return (!has_reply.load(Relaxed)).then(memory_full),
            phase = &mut overdue => return (phase == Phase::Headers).then(headers_timeout),
        }
    }
}

/// Serves until the sender of `closing` is dropped, and then until the last reply has been sent.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    max_connections: usize,
    memory: Memory,
    closing: watch::Receiver<()>,
) {
    let permits = Arc::new(Semaphore::new(max_connections));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    let (open_connections, _) = watch::channel(());
    let accept = async {
        loop {
            let Ok((mut socket, _)) = listener.accept().await else {
                // The process is out of descriptors, or the client has gone already.
                sleep(Duration::from_millis(20)).await;
                continue;
            };
            if let Ok(permit) = permits.clone().try_acquire_owned() {
                let router = router.clone();
                let closing = closing.clone();
                let account = memory.open_account();
                let open = open_connections.subscribe();
                tokio::spawn(async move {
                    let final_error =
                        serve_connection(&mut socket, router, &account, closing).await;
                    drop(open);
                    close(socket, final_error).await;
                    drop(permit);
                });
            } else if let Ok(permit) = refusals.clone().try_acquire_owned() {
                let message = format!(
                    "the server already has {max_connections} connections; retry later, or raise \
                     -max-connections"
                );
                let error = ApiError::new(ErrorCode::TooManyConnections, message).retry_after(1);
                tokio::spawn(async move {
                    close(socket, Some(error)).await;
                    drop(permit);
                });
            }
        }
    };
    let mut end = closing.clone();
    tokio::select! {
        () = accept => {}
        _ = end.changed() => {}
    }
    open_connections.closed().await;
}
