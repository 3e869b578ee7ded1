//! The stream to a worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_proto::worker::{
    Command, Load, LogitsSettings, Move, Report, Submit, command::Kind, worker_client::WorkerClient,
};
use jitllm_proto::{MAX_MESSAGE_BYTES, channel};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::process::{Death, Fault, Process, Reason};
use super::{Description, Loaded, Source};
use crate::ApiError;
use crate::api::Whereabouts;

/// Time for a worker to finish its step and write out its disk cache.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

pub enum FailedStart {
    /// Another try would end the same way.
    Refused(ApiError),
    Interrupted(Death),
    /// None came within `-stall-timeout`.
    NoPager(ApiError),
}

pub struct Worker {
    pub loaded: Arc<Loaded>,
    pub first_report: Report,
    /// Moves that have not been answered, and who waits for the last of them.
    moves: usize,
    move_waiters: Vec<oneshot::Sender<()>>,
    has_vocabulary: bool,
    process: Process,
    commands: mpsc::Sender<Command>,
    reports: Streaming<Report>,
    /// Commands wait here, so that the actor never blocks on a worker that is waiting for it to read.
    /// There are a few for each held sequence at most.
    outbox: VecDeque<Kind>,
}

impl Worker {
    /// With `known`, it must be a worker for just those weights.
    pub async fn start(
        source: Arc<Source>,
        known: Option<Arc<Description>>,
    ) -> Result<Self, FailedStart> {
        let began = Instant::now();
        let model = match known {
            Some(model) => model,
            None => Description::read(&source)
                .await
                .map_err(FailedStart::Refused)?,
        };
        source.observer.model_settings(&source, &model);
        let tenancy = source
            .pager
            .tenancy(source.settings.worker.stall_timeout)
            .await
            .map_err(FailedStart::NoPager)?;
        let no_process = |error| {
            FailedStart::Interrupted(Death::new(Reason::Died, format!("did not start ({error})")))
        };
        let (mut process, socket) = Process::spawn(&source, tenancy).map_err(no_process)?;

        let (commands, outgoing) = mpsc::channel(256);
        let digest = model.digest.clone();
        let end_tokens = model.end_tokens.clone();
        let load = Load {
            digest,
            end_tokens,
            ..source.load_command(&model.spec)
        };
        let _ = commands.try_send(Command {
            kind: Some(Kind::Load(load)),
        });
        let call = async {
            let mut client = WorkerClient::new(
                channel(socket)
                    .await
                    .map_err(|error| Status::unknown(error.to_string()))?,
            )
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
            Ok(client
                .run(ReceiverStream::new(outgoing))
                .await?
                .into_inner())
        };
        let greet = async {
            let mut reports = process.hear(call).await?;
            loop {
                let mut report = process.hear(read(&mut reports)).await?;
                if let Some(ready) = report.ready.take() {
                    return Ok((ready, report, reports));
                }
            }
        };
        let (ready, first_report, reports) = match greet.await {
            Ok(greeting) => greeting,
            Err(fault) => {
                let mut death = process.bury(fault).await;
                return Err(death
                    .last_words
                    .take()
                    .map_or(FailedStart::Interrupted(death), FailedStart::Refused));
            }
        };
        let blocks = first_report.blocks.clone().unwrap_or_default();
        let context = model.context.min(ready.kv_tokens as usize);
        tracing::info!(
            "loaded {} in {:.2?}: {}, {}, context {context}{}",
            source.id,
            began.elapsed(),
            model.spec.architecture,
            Whereabouts::from(&blocks).describe(&ready.cpu_tier, source.settings.worker.threads),
            if context < model.context {
                ", as -kv-mem or -host-mem has room for no more"
            } else {
                ""
            },
        );
        blocks
            .note
            .iter()
            .for_each(|note| tracing::warn!("{}: {note}", source.id));
        let loaded = Arc::new(Loaded {
            reuses_prefixes: source.settings.worker.prefix_cache && !model.spec.traits.encoder,
            model,
            ready,
            worker_pid: process.pid(),
            recent: Arc::default(),
            meters: source.observer.meters.of(&source.id),
        });
        Ok(Self {
            loaded,
            first_report,
            moves: 0,
            move_waiters: Vec::new(),
            has_vocabulary: false,
            process,
            commands,
            reports,
            outbox: VecDeque::new(),
        })
    }

    pub fn send(&mut self, command: Kind) {
        // Only a worker that meets a grammar pays for the vocabulary.
        if matches!(
            &command,
            Kind::Submit(Submit {
                steering: Some(LogitsSettings {
                    grammar: Some(_),
                    ..
                }),
                ..
            })
        ) && !std::mem::replace(&mut self.has_vocabulary, true)
        {
            self.outbox
                .push_back(Kind::Vocabulary(self.loaded.model.vocabulary()));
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
            self.move_waiters
                .drain(..)
                .for_each(|waiter| _ = waiter.send(()));
        }
    }

    /// Passes on commands until a report comes. Safe to cancel.
    pub async fn next_report(&mut self) -> Result<Report, Fault> {
        loop {
            tokio::select! {
                biased;
                Ok(permit) = self.commands.reserve(), if !self.outbox.is_empty() => {
                    permit.send(Command { kind: self.outbox.pop_front() });
                }
                report = self.process.hear(read(&mut self.reports)) => return report,
            }
        }
    }

    pub async fn bury(self, fault: Fault) -> Death {
        self.process.bury(fault).await
    }

    pub async fn stop(self) {
        let Self {
            mut process,
            commands,
            mut reports,
            ..
        } = self;
        drop(commands);
        process
            .end(EXIT_DEADLINE, async {
                while read(&mut reports).await.is_ok() {}
            })
            .await;
    }
}

async fn read(reports: &mut Streaming<Report>) -> Result<Report, Status> {
    reports
        .message()
        .await?
        .ok_or_else(|| Status::unknown("its stream ended"))
}
