//! The one owner of a model's queue and worker. It never waits on either.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use jitllm_proto::worker::Report;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval};
use tonic::Status;

use super::held::{EVENT_BACKLOG, Held, Stage};
use super::queue::Queue;
use super::worker::Worker;
use super::{Command, Event, Outcome, Snapshot, Source, Ticket};
use crate::{ApiError, Arrival};

const DEADLINE_CHECKS: Duration = Duration::from_millis(50);

enum State {
    /// With the reason, if the last load failed.
    Unloaded(Option<ApiError>),
    Loading(JoinHandle<Result<Worker, ApiError>>),
    Ready(Box<Worker>),
}

enum News {
    Loaded(Result<Box<Worker>, ApiError>),
    Report(Result<Report, Status>),
}

impl State {
    async fn news(&mut self) -> News {
        match self {
            Self::Unloaded(_) => pending().await,
            Self::Loading(task) => News::Loaded(
                task.await.unwrap_or_else(|error| Err(ApiError::engine(error.to_string()))).map(Box::new),
            ),
            Self::Ready(worker) => News::Report(worker.next_report().await),
        }
    }
}

pub struct Actor {
    source: Arc<Source>,
    /// For tickets.
    commands: mpsc::Sender<Command>,
    state: State,
    queue: Queue,
    load_waiters: Vec<oneshot::Sender<Result<(), ApiError>>>,
}

impl Actor {
    pub fn new(source: Arc<Source>, commands: mpsc::Sender<Command>) -> Self {
        let queue = Queue::new(source.clone());
        Self { source, commands, state: State::Unloaded(None), queue, load_waiters: Vec::new() }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Command>, has_worker: watch::Sender<bool>) {
        let mut checks = interval(DEADLINE_CHECKS);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(command) = inbox.recv() => match command {
                    Command::Stop(done) => {
                        self.stop().await;
                        let _ = done.send(());
                        return;
                    }
                    command => self.obey(command),
                },
                news = self.state.news() => self.learn(news).await,
                _ = checks.tick(), if self.queue.len() > 0 => self.queue.enforce_deadlines(),
            }
            has_worker.send_replace(matches!(self.state, State::Ready(_)));
            for command in self.queue.commands.drain(..) {
                if let State::Ready(worker) = &mut self.state {
                    worker.send(command);
                }
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Load(reply) if matches!(self.state, State::Ready(_)) => _ = reply.send(Ok(())),
            Command::Load(reply) => {
                self.load_waiters.push(reply);
                self.start_loading();
            }
            Command::Admit { arrival, priority, reply } => _ = reply.send(self.admit(arrival, priority)),
            Command::Submit { key, job } => self.queue.submit(key, job),
            Command::EndChoice { key, choice } => self.queue.end_choice(key, choice),
            Command::Resume { key } => self.queue.resume(key),
            Command::Release { key, outcome } => _ = self.queue.release(key, outcome),
            Command::Cancel { id, reply } => _ = reply.send(self.queue.cancel(&id)),
            Command::Snapshot(reply) => _ = reply.send(self.snapshot()),
            Command::Stop(_) => {}
        }
    }

    fn admit(&mut self, arrival: Arrival, priority: i32) -> Result<Ticket, ApiError> {
        let (sender, events) = mpsc::channel(EVENT_BACKLOG);
        let mut held = Held::new(arrival, priority, sender, Stage::Load);
        if let State::Ready(worker) = &self.state {
            held.stage = Stage::Tokenize;
            held.tell(Event::Loaded(worker.loaded.clone()));
        }
        let (held_on_entry, waiting_on_entry) = (self.queue.len(), self.queue.waiting());
        let key = self.queue.admit(held)?;
        self.start_loading();
        let (commands, outcome) = (self.commands.clone(), Outcome::Cancelled);
        Ok(Ticket {
            key,
            commands,
            events,
            outcome,
            held_on_entry,
            waiting_on_entry,
            stalled: Duration::ZERO,
        })
    }

    fn start_loading(&mut self) {
        if matches!(self.state, State::Unloaded(_)) {
            self.state = State::Loading(tokio::spawn(Worker::start(self.source.clone())));
        }
    }

    async fn learn(&mut self, news: News) {
        match news {
            News::Report(Ok(report)) => {
                self.queue.route(report);
                // Reports that have piled up are read without a wait. Readers must get their turn
                // between them, or they would be paused for a backlog that is not their doing.
                tokio::task::yield_now().await;
            }
            News::Report(Err(status)) => {
                if let State::Ready(worker) = std::mem::replace(&mut self.state, State::Unloaded(None)) {
                    let error = worker.bury(status).await;
                    tracing::error!("{error}");
                    self.queue.fail_all(&error);
                }
            }
            News::Loaded(Ok(worker)) => {
                self.queue.announce(&worker.loaded);
                self.load_waiters.drain(..).for_each(|waiter| _ = waiter.send(Ok(())));
                self.state = State::Ready(worker);
            }
            News::Loaded(Err(error)) => {
                if self.load_waiters.is_empty() {
                    tracing::error!("cannot load {}: {error}", self.source.id);
                }
                self.queue.fail_all(&error);
                self.load_waiters.drain(..).for_each(|waiter| _ = waiter.send(Err(error.clone())));
                self.state = State::Unloaded(Some(error));
            }
        }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            loaded: if let State::Ready(worker) = &self.state { Some(worker.loaded.clone()) } else { None },
            problem: if let State::Unloaded(problem) = &self.state { problem.clone() } else { None },
            counters: self.queue.counters,
            outcomes: self.queue.outcomes,
            requests: self.queue.describe(),
        }
    }

    async fn stop(mut self) {
        self.queue.fail_all(&ApiError::draining());
        match self.state {
            State::Ready(worker) => worker.stop().await,
            State::Loading(task) => task.abort(),
            State::Unloaded(_) => {}
        }
    }
}
