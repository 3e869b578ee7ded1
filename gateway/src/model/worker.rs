//! A worker process and the stream to it.

use std::collections::VecDeque;
use std::error::Error;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_proto::worker::{
    Command, Load, Move, Report, Steering, Submit, command::Kind, worker_client::WorkerClient,
};
use jitllm_proto::{MAX_MESSAGE_BYTES, channel};
use jitllm_sys::process::tied_child;
use tokio::process::Child;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use super::{Description, Loaded, Source};
use crate::ApiError;
use crate::api::Whereabouts;

/// Time for a worker to finish its step and write out its disk cache.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);
/// A dying process closes its socket before it can be waited for.
const DEATH_DEADLINE: Duration = Duration::from_secs(2);

pub struct Worker {
    pub loaded: Arc<Loaded>,
    pub first_report: Report,
    /// Moves that have not been answered, and who waits for the last of them.
    moves: usize,
    move_waiters: Vec<oneshot::Sender<()>>,
    has_vocabulary: bool,
    child: Child,
    commands: mpsc::Sender<Command>,
    reports: Streaming<Report>,
    /// Commands wait here, so that the actor never blocks on a worker that is waiting for it to read.
    /// There are a few for each held sequence at most.
    outbox: VecDeque<Kind>,
}

impl Worker {
    pub async fn start(source: Arc<Source>) -> Result<Self, ApiError> {
        let (began, model) = (Instant::now(), Description::read(&source).await?);
        source.observer.model_settings(&source, &model);
        source.pager.stats().await?;

        let spawn = async {
            // The worker's standard input is its socket, so there is no address to guard or to clean up.
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = tokio::process::Command::from(tied_child());
            let child = command.arg("worker").stdin(OwnedFd::from(theirs)).kill_on_drop(true).spawn()?;
            drop(command);
            std::io::Result::Ok((child, channel(ours).await?))
        };
        let (mut child, channel) =
            spawn.await.map_err(|e| ApiError::engine(format!("cannot start a worker: {e}")))?;
        let (commands, outgoing) = mpsc::channel(256);
        let (digest, end_tokens) = (model.digest.clone(), model.end_tokens.clone());
        let load = Load { digest, end_tokens, ..source.load_command(&model.spec) };
        let _ = commands.try_send(Command { kind: Some(Kind::Load(load)) });
        let greet = async {
            let mut client = WorkerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let mut reports = client.run(ReceiverStream::new(outgoing)).await?.into_inner();
            let ready = reports.message().await?.and_then(|mut report| Some((report.ready.take()?, report)));
            Ok((ready.ok_or_else(|| Status::unknown("no reply"))?, reports))
        };
        let ((ready, first_report), reports) = match greet.await {
            Ok(greeting) => greeting,
            Err(status) => return Err(explain(&mut child, &source.id, status).await),
        };
        let blocks = first_report.blocks.clone().unwrap_or_default();
        let context = model.context.min(ready.kv_tokens as usize);
        tracing::info!(
            "loaded {} in {:.2?}: {}, {}, context {context}{}",
            source.id,
            began.elapsed(),
            model.spec.architecture,
            Whereabouts::from(&blocks).describe(&ready.cpu_tier, source.settings.worker.threads),
            if context < model.context { ", as -kv-mem or -host-mem has room for no more" } else { "" },
        );
        blocks.note.iter().for_each(|note| tracing::warn!("{}: {note}", source.id));
        let loaded = Arc::new(Loaded {
            reuses_prefixes: source.settings.worker.prefix_cache && !model.spec.traits.encoder,
            model,
            ready,
            worker_pid: child.id().unwrap_or(0),
            recent: Arc::default(),
            meters: source.observer.meters.of(&source.id),
        });
        Ok(Self {
            loaded,
            first_report,
            moves: 0,
            move_waiters: Vec::new(),
            has_vocabulary: false,
            child,
            commands,
            reports,
            outbox: VecDeque::new(),
        })
    }

    pub fn send(&mut self, command: Kind) {
        // Only a worker that meets a grammar pays for the vocabulary.
        if matches!(&command, Kind::Submit(Submit { steering: Some(Steering { grammar: Some(_), .. }), .. }))
            && !std::mem::replace(&mut self.has_vocabulary, true)
        {
            self.outbox.push_back(Kind::Vocabulary(self.loaded.model.vocabulary()));
        }
        self.outbox.push_back(command);
    }

    pub fn move_blocks(&mut self, order: Move) {
        self.moves += 1;
        self.send(Kind::Move(order));
    }

    /// Tells `waiter` when the moves on their way have ended. If there are none, it gives this order first.
    pub fn await_move(&mut self, order: Move, waiter: oneshot::Sender<()>) {
        if self.moves == 0 {
            self.move_blocks(order);
        }
        self.move_waiters.push(waiter);
    }

    pub fn end_move(&mut self) {
        self.moves = self.moves.saturating_sub(1);
        if self.moves == 0 {
            self.move_waiters.drain(..).for_each(|waiter| _ = waiter.send(()));
        }
    }

    /// Passes on commands until a report comes. Safe to cancel.
    pub async fn next_report(&mut self) -> Result<Report, Status> {
        loop {
            tokio::select! {
                biased;
                Ok(permit) = self.commands.reserve(), if !self.outbox.is_empty() => {
                    permit.send(Command { kind: self.outbox.pop_front() });
                }
                report = self.reports.message() => return report?.ok_or_else(|| Status::unknown("its stream ended")),
            }
        }
    }

    /// Ends a worker whose stream failed with `status`, and says why that happened.
    pub async fn bury(mut self, status: Status) -> ApiError {
        explain(&mut self.child, &self.loaded.model.id, status).await
    }

    pub async fn stop(self) {
        let Self { mut child, commands, mut reports, .. } = self;
        drop(commands);
        let exit = async {
            while let Ok(Some(_)) = reports.message().await {}
            child.wait().await
        };
        if timeout(EXIT_DEADLINE, exit).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

/// A worker that lives is explained by its own words, and one whose stream broke by its exit status.
async fn explain(child: &mut Child, id: &str, status: Status) -> ApiError {
    if status.source().is_none() && status.code() != Code::Unknown {
        let _ = child.kill().await;
        return status.into();
    }
    let how = match timeout(DEATH_DEADLINE, child.wait()).await {
        Ok(Ok(exit)) => exit.to_string(),
        _ => status.message().to_owned(),
    };
    let _ = child.kill().await;
    ApiError::engine(format!("the worker of {id} ended ({how}); see the server's log, and retry"))
}
