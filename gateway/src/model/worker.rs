//! Starts a worker, sends it commands and reads its reports.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_proto::pager::Predecessor;
use jitllm_proto::worker::{
    Command, Load, Move, Report, command::Kind, worker_client::WorkerClient,
};
use jitllm_proto::{MAX_MESSAGE_BYTES, channel};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::config::ModelConfig;
use super::info::ModelInfo;
use super::process::{Crash, Fault, Process};
use super::ready::ReadyModel;
use crate::error::ApiError;
use crate::observe::model_metrics::CrashReason;
use crate::to_api::layer_split;

/// A worker gets this long to finish its step and write out its disk cache.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

pub enum FailedStart {
    /// Another try would end the same way.
    Refused(ApiError),
    Interrupted(Crash),
    /// No pager answered within `-stall-timeout`.
    NoPager(ApiError),
}

/// Says where the pager keeps the state of a worker that has died.
#[derive(Clone, Copy)]
pub struct DeadWorker {
    pager_run: u64,
    pub state: Predecessor,
}

pub struct Worker {
    pager_run: u64,
    pub loaded: Arc<ReadyModel>,
    pub first_report: Report,
    /// This counts the moves of layers that the worker has not answered.
    moves: usize,
    move_waiters: Vec<oneshot::Sender<()>>,
    has_vocabulary: bool,
    process: Process,
    commands: mpsc::Sender<Command>,
    reports: Streaming<Report>,
    /// Commands wait here, so that the actor never blocks on a worker that is waiting for it to
    /// read. There are a few for each sequence in flight at most.
    outbox: VecDeque<Kind>,
}

impl Worker {
    /// With `known`, the worker must serve exactly those weights, since requests will resume on it.
    pub async fn start(
        config: Arc<ModelConfig>,
        known: Option<Arc<ModelInfo>>,
        predecessor: Option<DeadWorker>,
    ) -> Result<Self, FailedStart> {
        let began = Instant::now();
        let model = match known {
            Some(model) => model,
            None => ModelInfo::read(&config)
                .await
                .map_err(FailedStart::Refused)?,
        };
        config.record_settings(&model);
        let pager = config
            .pager
            .attach(config.settings.worker.stall_timeout)
            .await
            .map_err(FailedStart::NoPager)?;
        // Another pager has given the same id to another session.
        let predecessor = predecessor.filter(|dead| dead.pager_run == pager.run());
        let pager_run = pager.run();
        let no_process = |error| {
            FailedStart::Interrupted(Crash::new(
                CrashReason::Died,
                format!("did not start ({error})"),
            ))
        };
        let (mut process, socket) = Process::spawn(&config, pager).map_err(no_process)?;

        let (commands, outgoing) = mpsc::channel(256);
        let digest = model.digest.clone();
        let end_tokens = model.end_tokens.clone();
        let mut load = Load {
            digest,
            end_tokens,
            predecessor: predecessor.map(|dead| dead.state),
            fork_tokens: model.fork_tokens.clone(),
            ..config.load_command(&model.spec)
        };
        if let Some(draft) = &model.draft {
            draft.complete(&mut load, &config.settings.devices);
        }
        let _ = commands.try_send(Command {
            kind: Some(Kind::Load(load)),
        });
        let call = async {
            let channel = channel(socket)
                .await
                .map_err(|error| Status::unknown(error.to_string()))?;
            let mut client =
                WorkerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            Ok(client
                .run(ReceiverStream::new(outgoing))
                .await?
                .into_inner())
        };
        let wait_until_ready = async {
            let mut reports = process.receive(call).await?;
            loop {
                let mut report = process.receive(read_report(&mut reports)).await?;
                if let Some(ready) = report.ready.take() {
                    return Ok((ready, report, reports));
                }
            }
        };
        let (ready, first_report, reports) = match wait_until_ready.await {
            Ok(ready) => ready,
            Err(fault) => {
                let mut crash = process.reap(fault).await;
                return Err(match crash.final_error.take() {
                    Some(error) => FailedStart::Refused(error),
                    None => FailedStart::Interrupted(crash),
                });
            }
        };
        let placement = first_report.placement.clone().unwrap_or_default();
        let context = model.context.min(ready.kv_tokens as usize);
        tracing::info!(
            "loaded {} in {:.2?}: {}, {}, context {context}{}",
            config.id,
            began.elapsed(),
            model.spec.architecture,
            layer_split(&placement).describe(&ready.cpu_tier, config.settings.worker.threads),
            if context < model.context {
                ", as -kv-mem or -host-mem has room for no more"
            } else {
                ""
            },
        );
        if let Some(note) = &placement.note {
            tracing::warn!("{}: {note}", config.id);
        }
        let loaded = Arc::new(ReadyModel {
            reuses_prefixes: config.settings.worker.prefix_cache && model.spec.is_causal(),
            model,
            ready,
            worker_pid: process.pid(),
            recent: Arc::default(),
            metrics: config.observer.metrics.for_model(&config.id),
        });
        Ok(Self {
            pager_run,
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
        // Only a worker that meets a grammar or a budget pays for the vocabulary.
        if let Kind::Submit(submit) = &command
            && let Some(logits) = &submit.logits
            && (logits.grammar.is_some() || logits.reasoning_budget.is_some())
            && !self.has_vocabulary
        {
            self.has_vocabulary = true;
            self.outbox
                .push_back(Kind::Vocabulary(self.loaded.model.vocabulary()));
        }
        self.outbox.push_back(command);
    }

    pub fn move_layers(&mut self, order: Move) {
        self.moves += 1;
        self.send(Kind::Move(order));
    }

    /// Tells `waiter` when the moves on their way have ended. If there are none, it gives this
    /// order first.
    pub fn await_move(&mut self, order: Move, waiter: oneshot::Sender<()>) {
        if self.moves == 0 {
            self.move_layers(order);
        }
        self.move_waiters.push(waiter);
    }

    pub fn end_move(&mut self) {
        self.moves = self.moves.saturating_sub(1);
        if self.moves == 0 {
            for waiter in self.move_waiters.drain(..) {
                let _ = waiter.send(());
            }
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
                report = self.process.receive(read_report(&mut self.reports)) => return report,
            }
        }
    }

    pub fn as_dead(&self) -> DeadWorker {
        DeadWorker {
            pager_run: self.pager_run,
            state: Predecessor {
                session: self.loaded.ready.pager_session,
                is_trusted: true,
            },
        }
    }

    pub async fn reap(self, fault: Fault) -> Crash {
        self.process.reap(fault).await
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
                while read_report(&mut reports).await.is_ok() {}
            })
            .await;
    }
}

async fn read_report(reports: &mut Streaming<Report>) -> Result<Report, Status> {
    reports
        .message()
        .await?
        .ok_or_else(|| Status::unknown("its stream ended"))
}
