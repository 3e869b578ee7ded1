//! One actor for each model owns its queue and its worker. This is the handle to it.

mod actor;
mod crashes;
mod description;
mod dispatch;
mod held;
mod loaded;
mod prediction;
mod process;
mod queue;
mod recent;
mod reports;
mod source;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use description::{Description, Tokenized};
use jitllm_proto::worker::{Counters, LayerPlacement, Submit, Token};
pub use loaded::Loaded;
pub use prediction::predict;
pub use process::Reason;
pub use queue::Outcomes;
pub use recent::{Kinship, Recent};
pub use source::{Source, survey};
use tokio::sync::{mpsc, oneshot, watch};

use crate::access::Slot;
use crate::api::HeldRequest;
use crate::{ApiError, Arrival};

/// The move goes on after this, and only its caller stops waiting.
const MOVE_DEADLINE: Duration = Duration::from_secs(600);

/// A request as the worker will run it. Its choices are numbered through all prompts.
pub struct Job {
    /// Each with the most tokens that may follow it.
    pub prompts: Vec<(Vec<u32>, u32)>,
    /// For each prompt.
    pub choices: u32,
    /// What all its sequences have in common.
    pub submit: Submit,
    /// The field that its grammar comes from.
    pub grammar_field: &'static str,
}

/// When a worker's report came, with the model's totals and its blocks on GPUs.
#[derive(Clone, Copy)]
pub struct Moment {
    pub at: Instant,
    pub counters: Counters,
    pub device_blocks: u32,
}

/// What happens to a held request, in order.
pub enum Event {
    Loaded(Arc<Loaded>),
    /// Once for each prompt.
    Started {
        moment: Moment,
        prompt: usize,
        restored_tokens: usize,
        /// The seconds since its submission in which the KV pool was full, and the batch.
        blocked: [f64; 2],
    },
    /// One step's tokens, each with its choice.
    Tokens {
        moment: Moment,
        tokens: Vec<(u32, Token)>,
    },
    /// Each prompt token but the first, before the choice's first token.
    Scored {
        choice: u32,
        tokens: Vec<Token>,
    },
    Preempted,
    /// Its worker has gone, and another will go on with it.
    Interrupted,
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
    /// Why the last load failed, or that its workers keep ending.
    pub problem: Option<ApiError>,
    /// It has been replaced or removed, and is finishing its requests.
    pub is_outgoing: bool,
    pub counters: Counters,
    pub blocks: LayerPlacement,
    pub outcomes: Outcomes,
    pub requests: Vec<HeldRequest>,
}

enum Command {
    Load(oneshot::Sender<Result<(), ApiError>>),
    Unload(oneshot::Sender<()>),
    Adjust {
        source: Arc<Source>,
        checked: Option<(Arc<Loaded>, Arc<Description>)>,
    },
    Place {
        insist: bool,
        done: oneshot::Sender<()>,
    },
    Close {
        keeps_frames: bool,
    },
    Admit {
        arrival: Arrival,
        priority: i32,
        reply: oneshot::Sender<Result<Ticket, ApiError>>,
    },
    Submit {
        key: u64,
        job: Box<Job>,
    },
    EndChoice {
        key: u64,
        choice: u32,
    },
    Resume {
        key: u64,
    },
    Release {
        key: u64,
        outcome: Outcome,
    },
    Cancel {
        id: String,
        reply: oneshot::Sender<Vec<HeldRequest>>,
    },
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
        let source = Arc::new(source);
        let (commands, inbox) = mpsc::channel(1024);
        let (announce, has_worker) = watch::channel(false);
        tokio::spawn(actor::Actor::new(source.clone(), commands.clone()).run(inbox, announce));
        Self {
            source,
            commands,
            has_worker,
        }
    }

    pub fn has_worker(&self) -> bool {
        *self.has_worker.borrow()
    }

    pub fn has_ended(&self) -> bool {
        self.commands.is_closed()
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, ApiError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply)).await;
        answer.await.map_err(|_| ApiError::draining())
    }

    pub async fn load(&self) -> Result<(), ApiError> {
        self.ask(Command::Load).await?
    }

    /// Returns when the worker has finished its requests and gone. Later ones wait, and load it again.
    pub async fn unload(&self) {
        let _ = self.ask(Command::Unload).await;
    }

    /// Puts this handle's source in force. `checked` is the worker that the pager knows the new terms of,
    /// and its new description.
    pub async fn adjust(&self, checked: Option<(Arc<Loaded>, Arc<Description>)>) {
        let _ = self
            .commands
            .send(Command::Adjust {
                source: self.source.clone(),
                checked,
            })
            .await;
    }

    /// Returns when the blocks of a loaded model are where its settings say, as far as there is room. With `insist`,
    /// idle models give way to it even while it is idle itself.
    pub async fn place(&self, insist: bool) -> Result<(), ApiError> {
        let why = match tokio::time::timeout(
            MOVE_DEADLINE,
            self.ask(|done| Command::Place { insist, done }),
        )
        .await
        {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(_)) => {
                "its worker ended during the move; the setting holds for the next, and the server's log says more"
            }
            Err(_) => "its blocks are still moving; watch `jitllm-cli models`",
        };
        Err(ApiError::engine(why).concerning(&self.source.id))
    }

    /// Lets the actor end with its last request.
    pub async fn close(&self, keeps_frames: bool) {
        let _ = self.commands.send(Command::Close { keeps_frames }).await;
    }

    /// Takes a place in the queue or refuses, at once, whatever the worker is doing. `None` if the actor has ended.
    pub async fn admit(&self, arrival: Arrival, priority: i32) -> Option<Result<Ticket, ApiError>> {
        self.ask(|reply| Command::Admit {
            arrival,
            priority,
            reply,
        })
        .await
        .ok()
    }

    /// Cancels the requests with this id, and returns them.
    pub async fn cancel(&self, id: &str) -> Vec<HeldRequest> {
        self.ask(|reply| Command::Cancel {
            id: id.to_owned(),
            reply,
        })
        .await
        .unwrap_or_default()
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
    pub worker_restarts: u32,
    /// Its place among the requests of its key.
    pub slot: Option<Slot>,
}

impl Ticket {
    pub async fn next(&mut self) -> Event {
        let event = self
            .events
            .recv()
            .await
            .unwrap_or_else(|| Event::Failed(ApiError::draining()));
        if let Event::Paused { at } = event {
            self.stalled += at.elapsed();
            self.tell(Command::Resume { key: self.key });
        }
        self.worker_restarts += u32::from(matches!(event, Event::Interrupted));
        event
    }

    pub fn submit(&self, job: Job) {
        self.tell(Command::Submit {
            key: self.key,
            job: Box::new(job),
        });
    }

    pub fn end_choice(&self, choice: u32) {
        self.tell(Command::EndChoice {
            key: self.key,
            choice,
        });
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
        self.tell(Command::Release {
            key: self.key,
            outcome: self.outcome,
        });
    }
}
