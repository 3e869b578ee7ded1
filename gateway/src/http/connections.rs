//! Accepts connections, and limits their number and how long each may be idle. After an upgrade, it
//! passes them on to the new server.

use std::convert::Infallible;
use std::future::poll_fn;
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
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tower::ServiceExt;

use super::metered_socket::{MeteredSocket, charge_for_task};
use super::sockets::{Entrance, Relay};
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

/// What the server wants of its open connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Course {
    Serve,
    /// Each goes to the new server as soon as it is between two requests.
    HandOver,
    Close,
}

enum Ending {
    /// This has what the client is still to be told.
    Close(Option<ApiError>),
    HandOver,
}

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
    /// The last write has to wait for the client.
    has_unsent: &'a AtomicBool,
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
        self.has_unsent.store(result.is_pending(), Relaxed);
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

async fn serve_connection(
    socket: &mut TcpStream,
    router: Router,
    account: &Account,
    first_phase: Phase,
    course: &mut watch::Receiver<Course>,
) -> Ending {
    let _ = socket.set_nodelay(true);
    jitllm_sys::socket::give_up_after(&*socket, UNREAD_DEADLINE);
    let (phase, phases) = watch::channel(first_phase);
    let has_unsent = &AtomicBool::new(false);
    let socket = WatchedSocket {
        socket,
        phase: phase.clone(),
        has_unsent,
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
    let mut connection = builder
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(socket, service);
    let mut overdue = pin!(overdue(phases.clone()));
    let is_at_rest =
        || matches!(*phases.borrow(), Phase::New | Phase::Idle) && !has_unsent.load(Relaxed);
    let mut is_closing = false;
    loop {
        let now = *course.borrow_and_update();
        if now == Course::Close && !is_closing {
            is_closing = true;
            Pin::new(&mut connection).graceful_shutdown();
        }
        let may_leave = poll_fn(|cx| {
            // If a reply has left some of its request unread, hyper closes only in the next poll.
            for _ in 0..2 {
                if Pin::new(&mut connection).poll(cx).is_ready() {
                    return Poll::Ready(false);
                } else if now != Course::HandOver || !is_at_rest() {
                    return Poll::Pending;
                }
            }
            Poll::Ready(true)
        });
        tokio::select! {
            may_leave = may_leave => {
                // The start of a pipelined request cannot be put back into the socket.
                return match may_leave && connection.into_parts().read_buf.trim_ascii().is_empty() {
                    true => Ending::HandOver,
                    false => Ending::Close(None),
                };
            }
            Ok(()) = course.changed() => {}
            () = sleep(LAST_REPLY_DEADLINE), if is_closing => {
                // A slow reader is worth waiting for, and a stalled upload is not.
                if !has_reply.load(Relaxed) {
                    return Ending::Close(None);
                }
            }
            () = account.evicted() => {
                return Ending::Close((!has_reply.load(Relaxed)).then(memory_full));
            }
            phase = &mut overdue => {
                return Ending::Close((phase == Phase::Headers).then(headers_timeout));
            }
        }
    }
}

/// Never returns. Each connection holds a clone of `course` until its last reply has been sent.
pub async fn accept(
    entrance: Entrance,
    relay: Relay,
    router: Router,
    max_connections: usize,
    memory: Memory,
    course: watch::Receiver<Course>,
) {
    let permits = Arc::new(Semaphore::new(max_connections));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    let relay = Arc::new(relay);
    loop {
        let Ok((mut socket, is_relayed)) = entrance.accept().await else {
            // The process is out of descriptors, or the client has gone already.
            sleep(Duration::from_millis(20)).await;
            continue;
        };
        if let Ok(permit) = permits.clone().try_acquire_owned() {
            let router = router.clone();
            let relay = relay.clone();
            let account = memory.open_account();
            let task_memory = charge_for_task(&memory);
            let mut course = course.clone();
            let phase = if is_relayed { Phase::Idle } else { Phase::New };
            tokio::spawn(async move {
                match serve_connection(&mut socket, router, &account, phase, &mut course).await {
                    Ending::Close(final_error) => {
                        drop(course);
                        close(socket, final_error).await;
                    }
                    Ending::HandOver => {
                        if let Err(error) = relay.pass_on(socket).await {
                            tracing::warn!("an idle connection was closed in the upgrade: {error}");
                        }
                    }
                }
                drop((permit, task_memory));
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
}
