//! The worker's one gRPC stream, and the thread behind it.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use jitllm_proto::pager::{LEAVE_WHEN_DONE, RECONSIDER_DEVICES, TRIM_KV};
use jitllm_proto::worker::{
    Command, Leave, LogitsSettings, Reconsider, Report, Submit, Trim, command::Kind, worker_server,
};
use jitllm_proto::{MAX_MESSAGE_BYTES, check_protocol};
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::engine::{Engine, Order};
use crate::grammar::Compiler;
use crate::{Error, progress};

const COMMAND_BACKLOG: usize = 4096;
/// The compiler recurses once for each object of a schema, whose number the gateway bounds.
const COMPILER_STACK_BYTES: usize = 512 << 20;
const REPORT_BACKLOG: usize = 64;

/// Serves the gateway at the other end of `socket`, until it or the pager goes.
pub async fn serve(socket: UnixStream) -> Result<(), Error> {
    let lost = |error| Error::System("lost the gateway", error);
    socket.set_nonblocking(true).map_err(lost)?;
    let socket = tokio::net::UnixStream::from_std(socket).map_err(lost)?;
    let (ended, mut end) = mpsc::channel(1);
    let service = worker_server::WorkerServer::new(Service { ended })
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let incoming = tokio_stream::once(io::Result::Ok(socket)).chain(tokio_stream::pending());
    tokio::select! {
        result = tonic::transport::Server::builder().serve_with_incoming(service, incoming) => {
            result.map_err(|error| lost(io::Error::other(error)))
        }
        result = end.recv() => result.unwrap_or(Ok(())),
    }
}

struct Service {
    ended: mpsc::Sender<Result<(), Error>>,
}

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type RunStream = ReceiverStream<Result<Report, Status>>;

    async fn run(
        &self,
        request: Request<Streaming<Command>>,
    ) -> Result<Response<Self::RunStream>, Status> {
        let mut incoming = request.into_inner();
        let Some(Command {
            kind: Some(Kind::Load(load)),
        }) = incoming.message().await?
        else {
            return Err(Status::invalid_argument("the first command must be a load"));
        };
        check_protocol(load.protocol)?;
        let (commands, queue) = mpsc::channel(COMMAND_BACKLOG);
        let wake = commands.downgrade();
        tokio::spawn(pass_on_commands(
            incoming,
            commands,
            load.end_tokens.clone(),
        ));

        let (reports, outgoing) = mpsc::channel(REPORT_BACKLOG);
        tokio::spawn(send_heartbeats(
            Duration::try_from_secs_f64(load.heartbeat_seconds).unwrap_or(Duration::MAX),
            reports.downgrade(),
        ));
        let runtime = Handle::current();
        let ended = self.ended.clone();
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || {
                let serve = || {
                    let (engine, ready) = progress::excused(progress::DRIVER_PATIENCE, || {
                        Engine::load(runtime.clone(), load)
                    })?;
                    let notices = engine.pager.notices().map_err(pager_lost)?;
                    let _ = reports.blocking_send(Ok(Report {
                        ready: Some(ready),
                        blocks: Some(engine.blocks.clone()),
                        counters: Some(engine.counters()),
                        ..Report::default()
                    }));
                    runtime.spawn(pass_on_notices(
                        notices,
                        wake,
                        reports.downgrade(),
                        ended.clone(),
                    ));
                    engine.run(queue, &reports)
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

async fn send_heartbeats(
    pause: Duration,
    reports: mpsc::WeakSender<Result<Report, Status>>,
) -> Option<()> {
    let mut has_progressed = progress::watch();
    loop {
        tokio::time::sleep(pause).await;
        if has_progressed() {
            reports.upgrade()?.send(Ok(Report::default())).await.ok()?;
        }
    }
}

/// A submit with a grammar takes a detour, so that neither steps nor other commands wait for the compiler.
async fn pass_on_commands(
    mut incoming: Streaming<Command>,
    commands: mpsc::Sender<Order>,
    end_tokens: Vec<u32>,
) -> Option<()> {
    let mut detour = None;
    let mut last_detoured = 0;
    loop {
        match incoming.message().await.ok()??.kind? {
            Kind::Vocabulary(vocabulary) => {
                let (sender, queue) = mpsc::channel(COMMAND_BACKLOG);
                let end_tokens = end_tokens.clone();
                let commands = commands.clone();
                let thread = std::thread::Builder::new()
                    .name("grammar".into())
                    .stack_size(COMPILER_STACK_BYTES);
                thread
                    .spawn(move || {
                        compile_all(
                            Compiler::new(vocabulary.tokens, &end_tokens),
                            queue,
                            &commands,
                        )
                    })
                    .ok()?;
                detour = Some(sender);
            }
            Kind::Submit(
                submit @ Submit {
                    steering:
                        Some(LogitsSettings {
                            grammar: Some(_), ..
                        }),
                    ..
                },
            ) => {
                last_detoured = last_detoured.max(submit.sequence);
                detour.as_ref()?.send(Kind::Submit(submit)).await.ok()?;
            }
            command => {
                // Its submit may still be on the way. A cancel that comes twice does no harm.
                if matches!(command, Kind::Cancel(id) if id <= last_detoured) {
                    detour.as_ref()?.send(command.clone()).await.ok()?;
                }
                commands.send(command.into()).await.ok()?;
            }
        }
    }
}

fn compile_all(
    mut compiler: Compiler,
    mut queue: mpsc::Receiver<Kind>,
    commands: &mpsc::Sender<Order>,
) -> Option<()> {
    loop {
        let mut command = queue.blocking_recv()?;
        let mut grammar = None;
        if let Kind::Submit(Submit {
            steering:
                Some(LogitsSettings {
                    grammar: Some(lark),
                    ..
                }),
            ..
        }) = &mut command
        {
            grammar = Some(compiler.compile(&std::mem::take(lark)));
        }
        commands.blocking_send(Order { command, grammar }).ok()?;
    }
}

/// Only the gateway knows whether a request is on its way, so it is the one to end this worker.
async fn pass_on_notices(
    mut notices: tokio::net::UnixStream,
    wake: mpsc::WeakSender<Order>,
    reports: mpsc::WeakSender<Result<Report, Status>>,
    ended: mpsc::Sender<Result<(), Error>>,
) {
    while let Ok(notice) = notices.read_u8().await {
        let leave = if notice == LEAVE_WHEN_DONE {
            Leave::WhenDone
        } else {
            Leave::IfIdle
        };
        if notice == TRIM_KV {
            let _ = wake
                .upgrade()
                .map(|commands| commands.try_send(Kind::Trim(Trim {}).into()).is_ok());
        } else if notice == RECONSIDER_DEVICES {
            // Unlike the others, this notice is not repeated.
            if let Some(commands) = wake.upgrade() {
                let _ = commands.send(Kind::Reconsider(Reconsider {}).into()).await;
            }
        } else if let Some(reports) = reports.upgrade() {
            let _ = reports
                .send(Ok(Report {
                    leave: Some(leave.into()),
                    ..Report::default()
                }))
                .await;
        }
    }
    // Without the pager, nobody accounts for these frames, and a new pager would hold a second copy.
    let _ = ended.try_send(Err(pager_lost(io::ErrorKind::UnexpectedEof.into())));
}

fn pager_lost(error: io::Error) -> Error {
    Error::System("lost the pager", error)
}
