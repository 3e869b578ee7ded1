//! The one owner of a model's queue and worker. It never waits on either.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use jitllm_proto::worker::{Blocks, Leave, Move, Report};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tonic::Status;

use super::held::{EVENT_BACKLOG, Held, Stage};
use super::queue::Queue;
use super::worker::Worker;
use super::{Command, Description, Event, Loaded, Outcome, Snapshot, Source, Ticket};
use crate::api::Whereabouts;
use crate::{ApiError, Arrival};

const DEADLINE_CHECKS: Duration = Duration::from_millis(50);
/// The pager repeats its request for a worker's memory for as long as it means it.
const REQUEST_HOLDS: Duration = Duration::from_secs(2);

enum State {
    /// With the reason, if the last load failed.
    Unloaded(Option<ApiError>),
    Loading(JoinHandle<Result<Worker, ApiError>>),
    Ready(Box<Worker>),
    Stopping(JoinHandle<()>),
}

#[allow(clippy::large_enum_variant, reason = "reports are the usual news, and none is stored")]
enum News {
    Loaded(Result<Box<Worker>, ApiError>),
    Report(Result<Report, Status>),
    Stopped,
}

impl State {
    async fn news(&mut self) -> News {
        match self {
            Self::Unloaded(_) => pending().await,
            Self::Loading(task) => News::Loaded(
                task.await.unwrap_or_else(|error| Err(ApiError::engine(error.to_string()))).map(Box::new),
            ),
            Self::Ready(worker) => News::Report(worker.next_report().await),
            Self::Stopping(task) => {
                let _ = task.await;
                News::Stopped
            }
        }
    }
}

/// Reasons for the worker to stop once it has finished its requests. New ones wait for the next worker.
#[derive(Default)]
struct Departure {
    unload_waiters: Vec<oneshot::Sender<()>>,
    /// Until when another model wants its memory.
    displaced_until: Option<Instant>,
    /// It started under settings that have been replaced.
    outdated: bool,
}

impl Departure {
    fn reason(&self) -> Option<&'static str> {
        let reasons = [
            (!self.unload_waiters.is_empty(), "as asked"),
            (self.outdated, "to apply its new settings"),
            (
                self.displaced_until.is_some_and(|until| Instant::now() < until),
                "to make room for another model",
            ),
        ];
        reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason)
    }
}

pub struct Actor {
    source: Arc<Source>,
    /// For tickets.
    commands: mpsc::Sender<Command>,
    state: State,
    queue: Queue,
    load_waiters: Vec<oneshot::Sender<Result<(), ApiError>>>,
    departure: Departure,
    /// Set when the actor is to end with its last request: whether its frames should stay cached.
    closing: Option<bool>,
    last_used: Instant,
}

impl Actor {
    pub fn new(source: Arc<Source>, commands: mpsc::Sender<Command>) -> Self {
        let (queue, (load_waiters, departure, closing)) = (Queue::new(source.clone()), Default::default());
        let (state, last_used) = (State::Unloaded(None), Instant::now());
        Self { source, commands, state, queue, load_waiters, departure, closing, last_used }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Command>, has_worker: watch::Sender<bool>) {
        let mut checks = interval(DEADLINE_CHECKS);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !(self.closing.is_some() && self.queue.len() == 0 && matches!(self.state, State::Unloaded(_))) {
            let (idle_deadline, was_in_use) = (self.idle_deadline(), self.queue.len() > 0);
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
                _ = checks.tick(), if was_in_use || !self.load_waiters.is_empty() => {
                    self.queue.enforce_deadlines(matches!(self.state, State::Ready(_)));
                }
                () = sleep_until(idle_deadline.unwrap_or(self.last_used)), if idle_deadline.is_some() => {}
            }
            if was_in_use {
                self.last_used = Instant::now();
            }
            for command in self.queue.commands.drain(..) {
                if let State::Ready(worker) = &mut self.state {
                    worker.send(command);
                }
            }
            self.start_or_stop_worker();
            has_worker.send_replace(matches!(self.state, State::Ready(_)));
        }
    }

    fn idle_deadline(&self) -> Option<Instant> {
        let settings = &self.source.settings;
        let limit =
            self.closing.map(|_| Duration::ZERO).or(settings.idle_unload.filter(|_| !settings.pin))?;
        (self.queue.len() == 0 && matches!(self.state, State::Ready(_))).then(|| self.last_used + limit)
    }

    fn start_or_stop_worker(&mut self) {
        let is_idle = self.idle_deadline().is_some_and(|deadline| deadline <= Instant::now());
        match (&self.state, self.departure.reason()) {
            (State::Unloaded(_), _) => {
                std::mem::take(&mut self.departure)
                    .unload_waiters
                    .into_iter()
                    .for_each(|waiter| _ = waiter.send(()));
                if self.queue.awaits_worker() || !self.load_waiters.is_empty() {
                    self.state = State::Loading(tokio::spawn(Worker::start(self.source.clone())));
                }
            }
            (State::Ready(_), Some(reason)) if !self.queue.uses_worker() => {
                self.stop_worker(reason, self.departure.unload_waiters.is_empty());
            }
            (State::Ready(worker), None) => {
                self.queue.announce(&worker.loaded);
                self.load_waiters.drain(..).for_each(|waiter| _ = waiter.send(Ok(())));
                match self.closing {
                    Some(keeps_frames) if is_idle => {
                        self.stop_worker("as it was replaced or removed", keeps_frames)
                    }
                    None if is_idle => self.stop_worker("as it is idle or disabled", false),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn stop_worker(&mut self, reason: &str, keeps_frames: bool) {
        let State::Ready(worker) = std::mem::replace(&mut self.state, State::Unloaded(None)) else { return };
        tracing::info!("unloading {} {reason}", self.source.id);
        let (pager, digest) = (self.source.pager.clone(), worker.loaded.model.digest.clone());
        self.queue.counters = Default::default();
        self.state = State::Stopping(tokio::spawn(async move {
            worker.stop().await;
            if !keeps_frames {
                pager.forget(digest).await;
            }
        }));
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Load(reply) => self.load_waiters.push(reply),
            Command::Unload(reply) => self.departure.unload_waiters.push(reply),
            Command::Adjust { source, checked } => self.adjust(source, checked),
            Command::Place { insist, done } => match &mut self.state {
                State::Ready(worker) => worker
                    .await_move(Move { place: Some(self.source.settings.devices.place()), insist }, done),
                _ => _ = done.send(()),
            },
            Command::Close { keeps_frames } => self.closing = Some(keeps_frames),
            Command::Admit { arrival, priority, reply } => _ = reply.send(self.admit(arrival, priority)),
            Command::Submit { key, job } => self.queue.submit(key, *job),
            Command::EndChoice { key, choice } => self.queue.end_choice(key, choice),
            Command::Resume { key } => self.queue.resume(key),
            Command::Release { key, outcome } => _ = self.queue.release(key, outcome),
            Command::Cancel { id, reply } => _ = reply.send(self.queue.cancel(&id)),
            Command::Snapshot(reply) => _ = reply.send(self.snapshot()),
            Command::Stop(_) => {}
        }
    }

    fn adjust(&mut self, source: Arc<Source>, checked: Option<(Arc<Loaded>, Arc<Description>)>) {
        let is_same = source.settings == self.source.settings;
        let has_moved = source.settings.devices != self.source.settings.devices;
        (self.queue.source, self.source) = (source.clone(), source);
        match (&mut self.state, checked) {
            (State::Ready(worker), Some((loaded, model))) if Arc::ptr_eq(&loaded, &worker.loaded) => {
                self.source.observer.model_settings(&self.source, &model);
                worker.loaded = Arc::new(Loaded { model, ..Loaded::clone(&loaded) });
                if has_moved {
                    worker.move_blocks(Move {
                        place: Some(self.source.settings.devices.place()),
                        insist: true,
                    });
                }
            }
            (State::Ready(_), _) => self.departure.outdated |= !is_same,
            (State::Loading(task), _) if !is_same => {
                task.abort();
                *task = tokio::spawn(Worker::start(self.source.clone()));
            }
            (State::Unloaded(problem), _) => *problem = None,
            _ => {}
        }
    }

    fn admit(&mut self, arrival: Arrival, priority: i32) -> Result<Ticket, ApiError> {
        let (sender, events) = mpsc::channel(EVENT_BACKLOG);
        let mut held = Held::new(arrival, priority, sender, Stage::Load);
        if let (State::Ready(worker), None) = (&self.state, self.departure.reason()) {
            // The reason for which others were held back may just have lapsed, and they came first.
            self.queue.announce(&worker.loaded);
            held.stage = Stage::Tokenize;
            held.tell(Event::Loaded(worker.loaded.clone()));
        }
        let (held_on_entry, waiting_on_entry) = (self.queue.len(), self.queue.waiting());
        let key = self.queue.admit(held)?;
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

    async fn learn(&mut self, news: News) {
        match news {
            News::Report(Ok(report)) => {
                if report.leave.is_some() && (report.leave() == Leave::WhenDone || self.queue.len() == 0) {
                    self.departure.displaced_until = Some(Instant::now() + REQUEST_HOLDS);
                }
                report.blocks.iter().for_each(|blocks| self.log_move(blocks));
                if let (State::Ready(worker), true) = (&mut self.state, report.placed) {
                    worker.end_move();
                }
                self.queue.route(report);
                // Reports that have piled up are read without a wait. Readers must get their turn
                // between them, or they would be paused for a backlog that is not their doing.
                tokio::task::yield_now().await;
            }
            News::Report(Err(status)) => {
                if let State::Ready(worker) = std::mem::replace(&mut self.state, State::Unloaded(None)) {
                    let error = worker.bury(status).await;
                    tracing::error!("{error}");
                    self.queue.meters.add("worker_restarts_total", &[("reason", "died")], 1);
                    self.source.observer.event(
                        "worker_restart",
                        &self.source.id,
                        "worker",
                        String::new(),
                        error.to_string(),
                    );
                    self.queue.fail_where(Held::uses_worker, &error);
                }
            }
            // Whoever waited for this worker is served by it, even if it is to leave.
            News::Loaded(Ok(mut worker)) => {
                self.queue.route(std::mem::take(&mut worker.first_report));
                self.queue.announce(&worker.loaded);
                self.load_waiters.drain(..).for_each(|waiter| _ = waiter.send(Ok(())));
                (self.state, self.last_used) = (State::Ready(worker), Instant::now());
            }
            News::Loaded(Err(error)) => {
                if self.load_waiters.is_empty() {
                    tracing::error!("cannot load {}: {error}", self.source.id);
                }
                self.queue.fail_where(|held| !held.is_complete(), &error);
                self.load_waiters.drain(..).for_each(|waiter| _ = waiter.send(Err(error.clone())));
                self.state = State::Unloaded(Some(error));
            }
            News::Stopped => self.state = State::Unloaded(None),
        }
    }

    fn log_move(&self, now: &Blocks) {
        let (State::Ready(worker), id) = (&self.state, &self.source.id) else { return };
        let describe = |blocks| {
            Whereabouts::from(blocks)
                .describe(&worker.loaded.ready.cpu_tier, self.source.settings.worker.threads)
        };
        let has_moved = describe(now) != describe(&self.queue.blocks);
        if has_moved {
            tracing::info!("{id} now has {}", describe(now));
        }
        // The figures in a note change with every model that comes or goes.
        let words = |blocks: &Blocks| {
            blocks.note().split(' ').filter(|word| word.chars().all(char::is_lowercase)).collect::<String>()
        };
        if let Some(note) = now.note.as_ref().filter(|_| has_moved || words(now) != words(&self.queue.blocks))
        {
            tracing::warn!("{id}: {note}");
        }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            loaded: if let State::Ready(worker) = &self.state { Some(worker.loaded.clone()) } else { None },
            problem: if let State::Unloaded(problem) = &self.state { problem.clone() } else { None },
            is_outgoing: self.closing.is_some(),
            counters: self.queue.counters,
            blocks: self.queue.blocks.clone(),
            outcomes: self.queue.outcomes,
            requests: self.queue.describe(),
        }
    }

    async fn stop(mut self) {
        self.queue.fail_where(|held| !held.is_complete(), &ApiError::draining());
        match self.state {
            State::Ready(worker) => worker.stop().await,
            State::Loading(task) => task.abort(),
            State::Stopping(task) => _ = task.await,
            State::Unloaded(_) => {}
        }
    }
}
