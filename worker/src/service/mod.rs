//! The worker's one gRPC stream, and the engine's thread behind it.

mod commands;

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub use commands::{decode_parcel, decode_submit};
use jitllm_proto::pager::{LEAVE_WHEN_DONE, RECONSIDER_DEVICES, TRIM_KV};
use jitllm_proto::worker::worker_server::{Worker, WorkerServer};
use jitllm_proto::worker::{self as proto, Leave, Report, command::Kind};
use jitllm_proto::{MAX_MESSAGE_BYTES, PROTOCOL, check_protocol};
use jitllm_sys::socket::receive_descriptors;
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use crate::engine::{Command, Engine, Reporter};
use crate::{Error, faults, progress};

const REPORT_BACKLOG: usize = 64;

type WeakReports = mpsc::WeakSender<Result<Report, Status>>;

/// Serves the gateway at the other end of `socket`, until it or the pager goes.
pub async fn serve(socket: UnixStream) -> Result<(), Error> {
    let lost = |error| Error::System("lost the gateway", error);
    let [exchange] = receive_descriptors(&socket).map_err(lost)?;
    let exchange = File::from(exchange);
    socket.set_nonblocking(true).map_err(lost)?;
    let socket = tokio::net::UnixStream::from_std(socket).map_err(lost)?;
    let (ended, mut end) = mpsc::channel(1);
    let service =
        WorkerServer::new(Service { ended, exchange }).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let incoming = tokio_stream::once(io::Result::Ok(socket)).chain(tokio_stream::pending());
    tokio::select! {
        result = Server::builder().serve_with_incoming(service, incoming) => {
            result.map_err(|error| lost(io::Error::other(error)))
        }
        result = end.recv() => result.unwrap_or(Ok(())),
    }
}

struct Service {
    exchange: File,
    ended: mpsc::Sender<Result<(), Error>>,
}

#[tonic::async_trait]
impl Worker for Service {
    type RunStream = ReceiverStream<Result<Report, Status>>;

    async fn run(
        &self,
        request: Request<Streaming<proto::Command>>,
    ) -> Result<Response<Self::RunStream>, Status> {
        let mut incoming = request.into_inner();
        let Some(proto::Command {
            kind: Some(Kind::Load(load)),
        }) = incoming.message().await?
        else {
            return Err(Status::invalid_argument("the first command must be a load"));
        };
        check_protocol(load.protocol, PROTOCOL)?;
        let (commands, queue) = mpsc::channel(commands::BACKLOG);
        let weak_commands = commands.downgrade();
        tokio::spawn(commands::forward(
            incoming,
            commands,
            load.end_tokens.clone(),
        ));

        let (reports, outgoing) = mpsc::channel(REPORT_BACKLOG);
        let pause = Duration::try_from_secs_f64(load.heartbeat_seconds).unwrap_or(Duration::MAX);
        tokio::spawn(send_heartbeats(pause, reports.downgrade()));
        let runtime = Handle::current();
        let ended = self.ended.clone();
        let exchange = self.exchange.try_clone()?;
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || {
                let serve = || {
                    let start = || {
                        Engine::load(
                            runtime.clone(),
                            load,
                            Reporter::new(reports.clone()),
                            exchange,
                        )
                    };
                    let (mut engine, ready) =
                        progress::while_waiting(progress::DRIVER_PATIENCE, start)?;
                    let mut notices = vec![engine.pager.notices()];
                    notices.extend(engine.draft_engine().map(|draft| draft.pager.notices()));
                    engine.report_ready(ready);
                    runtime.spawn(faults::report_changes(reports.downgrade()));
                    for notices in notices {
                        runtime.spawn(forward_notices(
                            notices.map_err(pager_lost)?,
                            weak_commands.clone(),
                            reports.downgrade(),
                            ended.clone(),
                        ));
                    }
                    engine.run(queue)
                };
                match serve() {
                    Ok(()) => _ = ended.try_send(Ok(())),
                    // The gateway passes this on, and then ends the process.
                    Err(error) => _ = reports.blocking_send(Err(error.into())),
                }
            })?;
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

async fn send_heartbeats(pause: Duration, reports: WeakReports) -> Option<()> {
    let mut has_progressed = progress::watch();
    loop {
        tokio::time::sleep(pause).await;
        if has_progressed() {
            reports.upgrade()?.send(Ok(Report::default())).await.ok()?;
        }
    }
}

/// Passes on the pager's requests for memory.
async fn forward_notices(
    mut notices: tokio::net::UnixStream,
    commands: mpsc::WeakSender<Command>,
    reports: WeakReports,
    ended: mpsc::Sender<Result<(), Error>>,
) {
    while let Ok(notice) = notices.read_u8().await {
        let Some((commands, reports)) = commands.upgrade().zip(reports.upgrade()) else {
            continue;
        };
        match notice {
            TRIM_KV => _ = commands.try_send(Command::Wake),
            // Unlike the others, this notice is not repeated.
            RECONSIDER_DEVICES => _ = commands.send(Command::Reconsider).await,
            // Only the gateway knows whether a request is on its way, so it ends the worker.
            _ => {
                let leave = if notice == LEAVE_WHEN_DONE {
                    Leave::WhenDone
                } else {
                    Leave::IfIdle
                };
                let report = Report {
                    leave: Some(leave.into()),
                    ..Report::default()
                };
                let _ = reports.send(Ok(report)).await;
            }
        }
    }
    // Without the pager, nobody accounts for these frames, and a new pager would hold a second
    // copy.
    let _ = ended.try_send(Err(pager_lost(io::ErrorKind::UnexpectedEof.into())));
}

fn pager_lost(error: io::Error) -> Error {
    Error::System("lost the pager", error)
}
