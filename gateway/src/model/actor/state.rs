//! These types say where a model's worker is in its life, and what may happen to it next.

use std::future::pending;
use std::time::Instant;

use jitllm_proto::worker::Report;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep_until;

use crate::error::ApiError;
use crate::model::process::{Crash, Fault};
use crate::model::worker::{FailedStart, Worker};
use crate::observe::model_metrics::CrashReason;

pub enum WorkerState {
    /// This has the reason if the last load failed.
    Unloaded(Option<ApiError>),
    Loading(JoinHandle<Result<Worker, FailedStart>>),
    Ready(Box<Worker>),
    Stopping(JoinHandle<()>),
    /// The worker has failed, and its process is being ended.
    Reaping(JoinHandle<Crash>),
    /// The next worker waits for its turn after a crash.
    BackingOff {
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
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready(_))
    }

    /// Waits for what this state is waiting for. It is safe to cancel.
    pub async fn next_event(&mut self) -> WorkerEvent {
        match self {
            Self::Unloaded(_) => pending().await,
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
}

/// Reasons for the worker to stop once it has finished its requests. New requests wait
/// for the next worker.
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
