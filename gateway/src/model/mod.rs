//! One actor for each model owns its queue and its worker. This is the handle to it.

mod actor;
mod held;
mod loaded;
mod queue;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_proto::worker::{Counters, Sampling, Token};
pub use loaded::Loaded;
pub use queue::Outcomes;
use tokio::sync::{mpsc, oneshot, watch};

use crate::api::HeldRequest;
use crate::{ApiError, Arrival, ModelSettings, PagerLink};

/// What a model is loaded from.
pub struct Source {
    pub id: String,
    pub path: PathBuf,
    pub settings: ModelSettings,
    pub pager: Arc<PagerLink>,
}

/// A request as the worker will run it, once for each choice.
pub struct Job {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    pub choices: u32,
    pub max_tokens: u32,
    pub ignore_eos: bool,
}

/// What happens to a held request, in order.
pub enum Event {
    Loaded(Arc<Loaded>),
    Started {
        at: Instant,
        restored_tokens: usize,
    },
    /// One step's tokens, each with its choice.
    Tokens {
        at: Instant,
        tokens: Vec<(u32, Token)>,
    },
    Preempted,
    /// The reader had fallen behind. Reaching this event resumes the work.
    Paused {
        at: Instant,
    },
    Failed(ApiError),
}

/// How a request ended, as its handler saw it.
#[derive(Clone, Copy)]
pub enum Outcome {
    Completed,
    Cancelled,
    Refused,
    Failed,
}

#[derive(Default)]
pub struct Snapshot {
    pub loaded: Option<Arc<Loaded>>,
    /// Why the last load failed.
    pub problem: Option<ApiError>,
    pub counters: Counters,
    pub outcomes: Outcomes,
    pub requests: Vec<HeldRequest>,
}

enum Command {
    Load(oneshot::Sender<Result<(), ApiError>>),
    Admit { arrival: Arrival, priority: i32, reply: oneshot::Sender<Result<Ticket, ApiError>> },
    Submit { key: u64, job: Job },
    EndChoice { key: u64, choice: u32 },
    Resume { key: u64 },
    Release { key: u64, outcome: Outcome },
    Cancel { id: String, reply: oneshot::Sender<Vec<HeldRequest>> },
    Snapshot(oneshot::Sender<Snapshot>),
    Stop(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Model {
    pub source: Arc<Source>,
    commands: mpsc::Sender<Command>,
    has_worker: watch::Receiver<bool>,
}

impl Model {
    /// The worker starts with the first request, or with [`Self::load`].
    pub fn new(source: Source) -> Self {
        let (source, (commands, inbox)) = (Arc::new(source), mpsc::channel(1024));
        let (announce, has_worker) = watch::channel(false);
        tokio::spawn(actor::Actor::new(source.clone(), commands.clone()).run(inbox, announce));
        Self { source, commands, has_worker }
    }

    /// A loaded model outlasts its file.
    pub fn exists(&self) -> bool {
        *self.has_worker.borrow() || self.source.path.exists()
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, ApiError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply)).await;
        answer.await.map_err(|_| ApiError::draining())
    }

    pub async fn load(&self) -> Result<(), ApiError> {
        self.ask(Command::Load).await?
    }

    /// Takes a place in the queue or refuses, at once, whatever the worker is doing.
    pub async fn admit(&self, arrival: Arrival, priority: i32) -> Result<Ticket, ApiError> {
        self.ask(|reply| Command::Admit { arrival, priority, reply }).await?
    }

    /// Cancels the requests with this id, and returns them.
    pub async fn cancel(&self, id: &str) -> Vec<HeldRequest> {
        self.ask(|reply| Command::Cancel { id: id.to_owned(), reply }).await.unwrap_or_default()
    }

    pub async fn snapshot(&self) -> Snapshot {
        self.ask(Command::Snapshot).await.unwrap_or_default()
    }

    pub async fn stop(&self) {
        let _ = self.ask(Command::Stop).await;
    }
}

/// A request's place in the queue. Dropping it cancels whatever is still running.
pub struct Ticket {
    key: u64,
    commands: mpsc::Sender<Command>,
    events: mpsc::Receiver<Event>,
    /// What the request counts as when the ticket is dropped.
    pub outcome: Outcome,
    pub held_on_entry: usize,
    pub waiting_on_entry: usize,
    pub stalled: Duration,
}

impl Ticket {
    pub async fn next(&mut self) -> Event {
        let event = self.events.recv().await.unwrap_or_else(|| Event::Failed(ApiError::draining()));
        if let Event::Paused { at } = event {
            self.stalled += at.elapsed();
            self.tell(Command::Resume { key: self.key });
        }
        event
    }

    pub fn submit(&self, job: Job) {
        self.tell(Command::Submit { key: self.key, job });
    }

    pub fn end_choice(&self, choice: u32) {
        self.tell(Command::EndChoice { key: self.key, choice });
    }

    /// Never waits, so that a drop can use it and a vanished caller cannot lose a command.
    fn tell(&self, command: Command) {
        if let Err(mpsc::error::TrySendError::Full(command)) = self.commands.try_send(command) {
            let commands = self.commands.clone();
            tokio::spawn(async move { commands.send(command).await.is_ok() });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.tell(Command::Release { key: self.key, outcome: self.outcome });
    }
}
