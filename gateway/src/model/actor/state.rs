//! Where a model's worker is in its life.

use std::future::pending;

use jitllm_proto::worker::Report;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use crate::ApiError;
use crate::model::process::{Death, Fault, Reason};
use crate::model::worker::{FailedStart, Worker};

pub enum State {
    /// With the reason, if the last load failed.
    Unloaded(Option<ApiError>),
    Loading(JoinHandle<Result<Worker, FailedStart>>),
    Ready(Box<Worker>),
    Stopping(JoinHandle<()>),
    Burying(JoinHandle<Death>),
    /// Between a death and the next start.
    Resting {
        until: Instant,
    },
}

#[allow(
    clippy::large_enum_variant,
    reason = "reports are the usual news, and none is stored"
)]
pub enum News {
    Loaded(Result<Box<Worker>, FailedStart>),
    Report(Result<Report, Fault>),
    Stopped,
    Buried(Death),
    Rested,
}

impl State {
    pub async fn news(&mut self) -> News {
        match self {
            Self::Unloaded(_) => pending().await,
            Self::Loading(task) => News::Loaded(
                task.await
                    .unwrap_or_else(|error| {
                        Err(FailedStart::Refused(ApiError::engine(error.to_string())))
                    })
                    .map(Box::new),
            ),
            Self::Ready(worker) => News::Report(worker.next_report().await),
            Self::Stopping(task) => {
                let _ = task.await;
                News::Stopped
            }
            Self::Burying(task) => News::Buried(
                task.await
                    .unwrap_or_else(|error| Death::new(Reason::Died, error.to_string())),
            ),
            Self::Resting { until } => {
                sleep_until(*until).await;
                News::Rested
            }
        }
    }
}

/// Reasons for the worker to stop once it has finished its requests. New ones wait for the next worker.
#[derive(Default)]
pub struct Departure {
    pub unload_waiters: Vec<oneshot::Sender<()>>,
    /// Until when another model wants its memory.
    pub displaced_until: Option<Instant>,
    /// Its settings, or its damaged file, have been replaced.
    pub outdated: bool,
}

impl Departure {
    pub fn reason(&self) -> Option<&'static str> {
        let reasons = [
            (!self.unload_waiters.is_empty(), "as asked"),
            (self.outdated, "to apply its new settings or file"),
            (
                self.displaced_until
                    .is_some_and(|until| Instant::now() < until),
                "to make room for another model",
            ),
        ];
        reasons
            .into_iter()
            .find(|(applies, _)| *applies)
            .map(|(_, reason)| reason)
    }
}
