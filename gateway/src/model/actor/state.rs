//! These types say where each of a model's workers is in its life, and what may happen to it next.

use std::future::pending;
use std::time::Instant;

use futures_util::future::select_all;
use jitllm_planner::WorkerPlan;
use jitllm_proto::worker::Report;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep_until;

use crate::error::ApiError;
use crate::model::crash_policy::CrashPolicy;
use crate::model::process::{Crash, Fault};
use crate::model::queue::workers::WorkerId;
use crate::model::worker::{DeadWorker, FailedStart, Worker};
use crate::observe::model_metrics::CrashReason;

/// The place of one worker, and of those that succeed it after crashes.
pub struct Slot {
    pub id: WorkerId,
    pub plan: WorkerPlan,
    /// Describes the workers whose state it may receive, if their arithmetic may differ.
    pub foreign_state: String,
    pub state: WorkerState,
    pub crashes: CrashPolicy,
    pub predecessor: Option<DeadWorker>,
    pub has_been_ready: bool,
    /// `-workers` no longer has it. It serves until those that it has are ready.
    pub is_outgoing: bool,
    /// The pager wants its memory until this time.
    pub displaced_until: Option<Instant>,
}

impl Slot {
    pub fn worker(&self) -> Option<&Worker> {
        match &self.state {
            WorkerState::Ready(worker) => Some(worker),
            _ => None,
        }
    }

    pub fn worker_mut(&mut self) -> Option<&mut Worker> {
        match &mut self.state {
            WorkerState::Ready(worker) => Some(worker),
            _ => None,
        }
    }

    /// Leaves the slot without a process.
    pub fn take_worker(&mut self) -> Option<Box<Worker>> {
        self.worker()?;
        match std::mem::replace(
            &mut self.state,
            WorkerState::Parked {
                until: Instant::now(),
            },
        ) {
            WorkerState::Ready(worker) => Some(worker),
            _ => None,
        }
    }

    /// Whether nobody should wait for its first worker any longer.
    pub fn has_settled(&self) -> bool {
        self.has_been_ready || self.crashes.has_given_up()
    }

    pub fn is_displaced(&self) -> bool {
        self.displaced_until
            .is_some_and(|until| Instant::now() < until)
    }
}

pub enum WorkerState {
    Loading(JoinHandle<Result<Worker, FailedStart>>),
    Ready(Box<Worker>),
    Stopping(JoinHandle<()>),
    /// The worker has failed, and its process is being ended.
    Reaping(JoinHandle<Crash>),
    /// The next worker waits for its turn after a crash.
    BackingOff {
        until: Instant,
    },
    /// It gave its memory to another model. After this time, the next request starts it again.
    Parked {
        until: Instant,
    },
}

#[allow(
    clippy::large_enum_variant,
    reason = "nearly every event is a report, and none is stored"
)]
pub enum WorkerEvent {
    Loaded(Result<Box<Worker>, FailedStart>),
    Report(Result<Report, Fault>),
    Stopped,
    Reaped(Crash),
    BackoffEnded,
}

impl WorkerState {
    /// Waits for what this state is waiting for. It is safe to cancel.
    async fn next_event(&mut self) -> WorkerEvent {
        match self {
            Self::Parked { .. } => pending().await,
            Self::Loading(task) => WorkerEvent::Loaded(match task.await {
                Ok(started) => started.map(Box::new),
                Err(error) => Err(FailedStart::Refused(ApiError::engine(error.to_string()))),
            }),
            Self::Ready(worker) => WorkerEvent::Report(worker.next_report().await),
            Self::Stopping(task) => {
                let _ = task.await;
                WorkerEvent::Stopped
            }
            Self::Reaping(task) => WorkerEvent::Reaped(
                task.await
                    .unwrap_or_else(|error| Crash::new(CrashReason::Died, error.to_string())),
            ),
            Self::BackingOff { until } => {
                sleep_until((*until).into()).await;
                WorkerEvent::BackoffEnded
            }
        }
    }

    /// Returns when its process has gone.
    pub async fn end(self) {
        match self {
            Self::Ready(worker) => worker.stop().await,
            Self::Loading(task) => {
                task.abort();
                _ = task.await;
            }
            Self::Stopping(task) => _ = task.await,
            Self::Reaping(task) => _ = task.await,
            Self::BackingOff { .. } | Self::Parked { .. } => {}
        }
    }
}

/// Waits for an event of any slot, and returns it with the slot's index. `turn` says which is asked
/// first, so that a busy worker cannot drown out the others. It is safe to cancel.
pub async fn next_event(slots: &mut [Slot], turn: usize) -> (usize, WorkerEvent) {
    match slots {
        [] => pending().await,
        [only] => (0, only.state.next_event().await),
        _ => {
            let count = slots.len();
            let events = slots
                .iter_mut()
                .map(|slot| Box::pin(slot.state.next_event()));
            let mut events = Vec::from_iter(events);
            events.rotate_left(turn % count);
            let (event, index, _) = select_all(events).await;
            ((index + turn % count) % count, event)
        }
    }
}

/// Waits for a task, if there is one, and then forgets it. It is safe to cancel.
pub async fn outcome<T>(task: &mut Option<JoinHandle<T>>) -> Result<T, ApiError> {
    let Some(running) = task else {
        return pending().await;
    };
    let result = running.await;
    *task = None;
    result.map_err(|error| ApiError::engine(error.to_string()))
}

/// Reasons for all workers to stop once they have finished their requests. New requests wait for
/// the next.
#[derive(Default)]
pub struct PendingStop {
    pub unload_waiters: Vec<oneshot::Sender<()>>,
    /// Another model wants its memory until this time.
    pub displaced_until: Option<Instant>,
    /// Its settings, or its damaged file, have been replaced.
    pub outdated: bool,
}

impl PendingStop {
    pub fn reason(&self) -> Option<&'static str> {
        let is_displaced = self
            .displaced_until
            .is_some_and(|until| Instant::now() < until);
        if !self.unload_waiters.is_empty() {
            Some("as asked")
        } else if self.outdated {
            Some("to apply its new settings or file")
        } else if is_displaced {
            Some("to make room for another model")
        } else {
            None
        }
    }
}
