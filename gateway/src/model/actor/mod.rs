//! The one owner of a model's queue and worker. It never waits on either.

mod recovery;
mod state;

use std::sync::Arc;
use std::time::Duration;

use jitllm_proto::worker::{LayerPlacement, Leave, Move};
use state::{Departure, News, State};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::crashes::Crashes;
use super::held::{EVENT_BACKLOG, Held, Stage};
use super::process::{Death, Reason};
use super::queue::Queue;
use super::worker::FailedStart;
use super::{Command, Description, Event, Loaded, Outcome, Snapshot, Source, Ticket};
use crate::api::Whereabouts;
use crate::{ApiError, Arrival};

const DEADLINE_CHECKS: Duration = Duration::from_millis(50);
/// The pager repeats its request for a worker's memory for as long as it means it.
const REQUEST_HOLDS: Duration = Duration::from_secs(2);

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
    crashes: Crashes,
    /// What a dead worker served, which its requests must go on with.
    predecessor: Option<Arc<Description>>,
}

impl Actor {
    pub fn new(source: Arc<Source>, commands: mpsc::Sender<Command>) -> Self {
        let queue = Queue::new(source.clone());
        let (load_waiters, departure, closing) = Default::default();
        let state = State::Unloaded(None);
        let last_used = Instant::now();
        Self {
            source,
            commands,
            state,
            queue,
            load_waiters,
            departure,
            closing,
            last_used,
            crashes: Crashes::default(),
            predecessor: None,
        }
    }

    pub async fn run(
        mut self,
        mut inbox: mpsc::Receiver<Command>,
        has_worker: watch::Sender<bool>,
    ) {
        let mut checks = interval(DEADLINE_CHECKS);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !(self.closing.is_some()
            && self.queue.len() == 0
            && matches!(self.state, State::Unloaded(_)))
        {
            let idle_deadline = self.idle_deadline();
            let was_in_use = self.queue.len() > 0;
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
            if let State::Ready(worker) = &mut self.state {
                self.queue.dispatch(&worker.loaded);
                self.queue
                    .commands
                    .drain(..)
                    .for_each(|command| worker.send(command));
            }
            self.queue.commands.clear();
            self.start_or_stop_worker();
            has_worker.send_replace(matches!(self.state, State::Ready(_)));
        }
    }

    fn idle_limit(&self) -> Option<Duration> {
        let settings = &self.source.settings;
        self.closing
            .map(|_| Duration::ZERO)
            .or(settings.idle_unload.filter(|_| !settings.pin))
    }

    fn idle_deadline(&self) -> Option<Instant> {
        let limit = self.idle_limit()?;
        (self.queue.len() == 0 && matches!(self.state, State::Ready(_)))
            .then(|| self.last_used + limit)
    }

    fn start_or_stop_worker(&mut self) {
        let is_idle = self
            .idle_deadline()
            .is_some_and(|deadline| deadline <= Instant::now());
        match (&self.state, self.departure.reason()) {
            (State::Unloaded(_), _) => {
                std::mem::take(&mut self.departure)
                    .unload_waiters
                    .into_iter()
                    .for_each(|waiter| _ = waiter.send(()));
                if self.queue.awaits_worker() || !self.load_waiters.is_empty() {
                    self.start_worker();
                }
            }
            (&State::Resting { until }, _) => self.replace_worker(until),
            (State::Ready(_), Some(reason)) if !self.queue.uses_worker() => {
                self.stop_worker(reason, self.departure.unload_waiters.is_empty());
            }
            (State::Ready(worker), None) => {
                self.queue.announce(&worker.loaded);
                self.load_waiters
                    .drain(..)
                    .for_each(|waiter| _ = waiter.send(Ok(())));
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
        let State::Ready(worker) = std::mem::replace(&mut self.state, State::Unloaded(None)) else {
            return;
        };
        tracing::info!("unloading {} {reason}", self.source.id);
        let pager = self.source.pager.clone();
        let digest = worker.loaded.model.digest.clone();
        self.queue.end_worker();
        self.crashes = Crashes::default();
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
                State::Ready(worker) => worker.await_move(
                    Move {
                        place: Some(self.source.settings.devices.place()),
                        insist,
                    },
                    done,
                ),
                _ => _ = done.send(()),
            },
            Command::Close { keeps_frames } => self.closing = Some(keeps_frames),
            Command::Admit {
                arrival,
                priority,
                reply,
            } => _ = reply.send(self.admit(arrival, priority)),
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
        self.departure.outdated |=
            self.predecessor.is_some() && source.settings.text != self.source.settings.text;
        let has_moved = source.settings.devices != self.source.settings.devices;
        self.queue.source = source.clone();
        self.source = source;
        match (&mut self.state, checked) {
            (State::Ready(worker), Some((loaded, model)))
                if Arc::ptr_eq(&loaded, &worker.loaded) =>
            {
                self.source.observer.model_settings(&self.source, &model);
                worker.loaded = Arc::new(Loaded {
                    model,
                    ..Loaded::clone(&loaded)
                });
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
                self.start_worker();
            }
            (State::Unloaded(problem), _) => *problem = None,
            _ => {}
        }
    }

    fn admit(&mut self, arrival: Arrival, priority: i32) -> Result<Ticket, ApiError> {
        if self.crashes.is_hopeless() {
            return Err(self.crashes.error(&self.source.id));
        }
        self.notice_repair();
        let (sender, events) = mpsc::channel(EVENT_BACKLOG);
        let mut held = Held::new(arrival, priority, sender, Stage::Load);
        if let (State::Ready(worker), None) = (&self.state, self.departure.reason()) {
            // The reason for which others were held back may just have lapsed, and they came first.
            self.queue.announce(&worker.loaded);
            held.stage = Stage::Tokenize;
            held.tell(Event::Loaded(worker.loaded.clone()));
        }
        let held_on_entry = self.queue.len();
        let waiting_on_entry = self.queue.waiting();
        let key = self.queue.admit(held)?;
        let commands = self.commands.clone();
        let outcome = Outcome::Cancelled;
        Ok(Ticket {
            key,
            commands,
            events,
            outcome,
            held_on_entry,
            waiting_on_entry,
            stalled: Duration::ZERO,
            worker_restarts: 0,
            slot: None,
        })
    }

    async fn learn(&mut self, news: News) {
        match news {
            News::Report(Ok(report)) => {
                if report.leave.is_some()
                    && (report.leave() == Leave::WhenDone || self.queue.len() == 0)
                {
                    self.departure.displaced_until = Some(Instant::now() + REQUEST_HOLDS);
                }
                report
                    .blocks
                    .iter()
                    .for_each(|blocks| self.log_move(blocks));
                if let (State::Ready(worker), true) = (&mut self.state, report.placed) {
                    worker.end_move();
                }
                self.queue.route(report);
                // Reports that have piled up are read without a wait. Readers must get their turn
                // between them, or they would be paused for a backlog that is not their doing.
                tokio::task::yield_now().await;
            }
            News::Report(Err(fault)) => self.lose_worker(fault),
            // Whoever waited for this worker is served by it, even if it is to leave.
            News::Loaded(Ok(mut worker)) => {
                self.queue.route(std::mem::take(&mut worker.first_report));
                self.queue.announce(&worker.loaded);
                self.load_waiters
                    .drain(..)
                    .for_each(|waiter| _ = waiter.send(Ok(())));
                self.crashes.note_ready(self.queue.outcomes.completed);
                self.state = State::Ready(worker);
                self.last_used = Instant::now();
                self.predecessor = None;
            }
            News::Loaded(Err(FailedStart::Refused(error))) => self.give_up_loading(error),
            News::Loaded(Err(FailedStart::Interrupted(death))) | News::Buried(death) => {
                self.mourn(&death)
            }
            News::Loaded(Err(FailedStart::NoPager(error))) => {
                self.crashes.lose_hope();
                self.mourn(&Death::new(
                    Reason::Pager,
                    format!("has no pager ({error})"),
                ));
            }
            News::Rested => {}
            News::Stopped => self.state = State::Unloaded(None),
        }
    }

    fn log_move(&self, now: &LayerPlacement) {
        let (State::Ready(worker), id) = (&self.state, &self.source.id) else {
            return;
        };
        let describe = |blocks| {
            Whereabouts::from(blocks).describe(
                &worker.loaded.ready.cpu_tier,
                self.source.settings.worker.threads,
            )
        };
        let has_moved = describe(now) != describe(&self.queue.blocks);
        if has_moved {
            tracing::info!("{id} now has {}", describe(now));
        }
        // The figures in a note change with every model that comes or goes.
        let words = |blocks: &LayerPlacement| {
            blocks
                .note()
                .split(' ')
                .filter(|word| word.chars().all(char::is_lowercase))
                .collect::<String>()
        };
        if let Some(note) = now
            .note
            .as_ref()
            .filter(|_| has_moved || words(now) != words(&self.queue.blocks))
        {
            tracing::warn!("{id}: {note}");
        }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            loaded: if let State::Ready(worker) = &self.state {
                Some(worker.loaded.clone())
            } else {
                None
            },
            problem: match &self.state {
                State::Unloaded(problem) => problem.clone(),
                _ => self
                    .crashes
                    .is_looping(self.queue.outcomes.completed)
                    .then(|| self.crashes.error(&self.source.id)),
            },
            is_outgoing: self.closing.is_some(),
            counters: self.queue.counters,
            blocks: self.queue.blocks.clone(),
            outcomes: self.queue.outcomes,
            requests: self.queue.describe(),
        }
    }

    async fn stop(mut self) {
        self.queue
            .fail_where(|held| !held.is_complete(), &ApiError::draining());
        match self.state {
            State::Ready(worker) => worker.stop().await,
            State::Loading(task) => {
                task.abort();
                _ = task.await;
            }
            State::Stopping(task) => _ = task.await,
            State::Burying(task) => _ = task.await,
            State::Unloaded(_) | State::Resting { .. } => {}
        }
    }
}
