//! Starts a worker, sends it commands and reads its reports.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_planner::WorkerPlan;
use jitllm_proto::pager::Predecessor;
use jitllm_proto::worker::{
    Command, LayerPlacement, Load, Move, Ready, Report, command::Kind, worker_client::WorkerClient,
};
use jitllm_proto::{MAX_MESSAGE_BYTES, channel};
use jitllm_sys::numa::pin_process;
use jitllm_sys::socket::send_descriptors;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::config::ModelConfig;
use super::exchange::ExchangePart;
use super::info::ModelInfo;
use super::process::{Crash, Fault, Process};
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

/// All that a worker is started with.
pub struct Launch {
    pub config: Arc<ModelConfig>,
    /// It must serve exactly these weights.
    pub model: Arc<ModelInfo>,
    pub plan: WorkerPlan,
    /// How many workers the model has, and how many copies of its weights.
    pub workers: usize,
    pub copies: usize,
    pub foreign_state: String,
    pub spare_cpus: Vec<usize>,
    pub exchange: ExchangePart,
    pub predecessor: Option<DeadWorker>,
}

impl Launch {
    fn load_command(&self, pager_run: u64) -> Load {
        let Self { model, plan, .. } = self;
        // Another pager has given the same id to another session.
        let predecessor = self.predecessor.filter(|dead| dead.pager_run == pager_run);
        let mut load = Load {
            digest: model.digest.clone(),
            end_tokens: model.end_tokens.clone(),
            fork_tokens: model.fork_tokens.clone(),
            predecessor: predecessor.map(|dead| dead.state),
            threads: plan.threads as u32,
            place: Some((&plan.devices).into()),
            node: plan.node.map(|node| node as u32),
            workers: self.workers as u32,
            copies: self.copies as u32,
            exchange_offset: self.exchange.offset,
            foreign_state: self.foreign_state.clone(),
            spare_cpus: self.spare_cpus.iter().map(|cpu| *cpu as u32).collect(),
            ..self.config.load_command(&model.spec)
        };
        if let Some(draft) = &model.draft {
            draft.complete(&mut load, &plan.devices);
        }
        load
    }

    fn log_start(&self, ready: &Ready, placement: &LayerPlacement, took: Duration) {
        let who = match self.workers {
            1 => self.config.id.clone(),
            _ => format!("{} of {}", self.plan.name, self.config.id),
        };
        let context = self.model.context.min(ready.kv_tokens as usize);
        tracing::info!(
            "loaded {who} in {took:.2?}: {}, {}, context {context}{}",
            self.model.spec.architecture,
            layer_split(placement).describe(&ready.cpu_tier, self.plan.threads as u32),
            if context < self.model.context {
                ", as -kv-mem or -host-mem has room for no more"
            } else {
                ""
            },
        );
        if let Some(note) = &placement.note {
            tracing::warn!("{who}: {note}");
        }
    }
}

pub struct Worker {
    pager_run: u64,
    model: Arc<ModelInfo>,
    pub ready: Ready,
    pub threads: usize,
    exchange: ExchangePart,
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
    pub async fn start(launch: Launch) -> Result<Self, FailedStart> {
        let began = Instant::now();
        let config = &launch.config;
        let pager = config
            .pager
            .attach(config.settings.worker.stall_timeout)
            .await
            .map_err(FailedStart::NoPager)?;
        let pager_run = pager.run();
        let no_process = |error| {
            FailedStart::Interrupted(Crash::new(
                CrashReason::Died,
                format!("did not start ({error})"),
            ))
        };
        let (mut process, socket) = Process::spawn(config, pager).map_err(no_process)?;
        send_descriptors(&socket, &[launch.exchange.file()]).map_err(no_process)?;
        // The worker looks at its cores only once it has the load.
        if !launch.plan.cpus.is_empty() {
            pin_process(process.pid(), &launch.plan.cpus);
        }

        let (commands, outgoing) = mpsc::channel(256);
        let _ = commands.try_send(Command {
            kind: Some(Kind::Load(launch.load_command(pager_run))),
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
        launch.log_start(&ready, &placement, began.elapsed());
        Ok(Self {
            pager_run,
            model: launch.model,
            ready,
            threads: launch.plan.threads,
            exchange: launch.exchange,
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
                .push_back(Kind::Vocabulary(self.model.vocabulary()));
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

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn as_dead(&self) -> DeadWorker {
        DeadWorker {
            pager_run: self.pager_run,
            state: Predecessor {
                session: self.ready.pager_session,
                is_trusted: true,
            },
        }
    }

    pub async fn reap(self, fault: Fault) -> Crash {
        let crash = self.process.reap(fault).await;
        drop(self.exchange);
        crash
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
