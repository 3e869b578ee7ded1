//! An actor takes [`Command`]s, and an admitted request sends its own through a [`RequestHandle`].

use std::sync::Arc;
use std::time::Duration;

use jitllm_api::InFlightRequest;
use jitllm_journal::Outcome;
use tokio::sync::{mpsc, oneshot};

use super::config::ModelConfig;
use super::events::{Demand, Event, HandedOver, Job};
use super::info::ModelInfo;
use super::queue::RequestKey;
use super::ready::ReadyModel;
use super::snapshot::Snapshot;
use crate::access::key_limits::KeyPermit;
use crate::error::ApiError;
use crate::request::Arrival;

pub enum Command {
    Load(oneshot::Sender<Result<(), ApiError>>),
    Unload(oneshot::Sender<()>),
    /// If this is still the worker, it finishes its requests, and new ones wait for the next.
    Retire(Arc<ReadyModel>),
    Reconfigure {
        config: Arc<ModelConfig>,
        checked: Option<CheckedWorker>,
    },
    MoveLayers {
        evict_idle: bool,
        done: oneshot::Sender<Result<(), ApiError>>,
    },
    Close {
        keeps_frames: bool,
    },
    Admit {
        arrival: Arrival,
        demand: Demand,
        reply: oneshot::Sender<Result<RequestHandle, ApiError>>,
    },
    Submit {
        key: RequestKey,
        job: Box<Job>,
    },
    EndChoice {
        key: RequestKey,
        choice: u32,
    },
    Resume {
        key: RequestKey,
    },
    Release {
        key: RequestKey,
        outcome: Outcome,
    },
    Cancel {
        id: String,
        reply: oneshot::Sender<Vec<InFlightRequest>>,
    },
    /// It takes the place of `-idle-unload` until the next request.
    KeepAlive(Option<Duration>),
    Snapshot(oneshot::Sender<Snapshot>),
    Stop(oneshot::Sender<()>),
}

/// New settings were checked against this worker, so it may go on serving with `info`.
pub struct CheckedWorker {
    pub loaded: Arc<ReadyModel>,
    pub info: Arc<ModelInfo>,
}

/// A request's place in the queue. Dropping it cancels whatever is still running.
pub struct RequestHandle {
    pub(super) key: RequestKey,
    pub(super) commands: mpsc::Sender<Command>,
    pub(super) events: mpsc::Receiver<Event>,
    /// The request is counted as this when the handle is dropped.
    pub outcome: Outcome,
    pub in_flight_on_entry: usize,
    pub waiting_on_entry: usize,
    /// The request was paused for this long because its client did not read.
    pub stalled: Duration,
    pub worker_restarts: u32,
    /// The name of the last worker that it was sent to.
    pub worker: Option<Arc<str>>,
    pub hand_over: Option<HandedOver>,
    /// Choices wait for the same tiles, so this is the longest wait of any.
    pub image_seconds: f64,
    pub key_permit: Option<KeyPermit>,
}

impl RequestHandle {
    pub async fn next(&mut self) -> Event {
        let Some(event) = self.events.recv().await else {
            return Event::Failed(ApiError::draining());
        };
        match &event {
            Event::Paused { at } => {
                self.stalled += at.elapsed();
                self.send(Command::Resume { key: self.key });
            }
            Event::Encoded(seconds) => self.image_seconds = self.image_seconds.max(*seconds),
            Event::Routed(name) => self.worker = Some(name.clone()),
            Event::HandedOver(done) => self.hand_over = Some(done.clone()),
            Event::Interrupted => self.worker_restarts += 1,
            _ => {}
        }
        event
    }

    pub fn submit(&self, job: Job) {
        let job = Box::new(job);
        self.send(Command::Submit { key: self.key, job });
    }

    pub fn keep_alive(&self, limit: Duration) {
        self.send(Command::KeepAlive(Some(limit)));
    }

    pub fn end_choice(&self, choice: u32) {
        let key = self.key;
        self.send(Command::EndChoice { key, choice });
    }

    /// Never waits, so that a drop can use it and a vanished caller cannot lose a command.
    fn send(&self, command: Command) {
        if let Err(mpsc::error::TrySendError::Full(command)) = self.commands.try_send(command) {
            let commands = self.commands.clone();
            tokio::spawn(async move { commands.send(command).await.is_ok() });
        }
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.send(Command::Release {
            key: self.key,
            outcome: self.outcome,
        });
    }
}
