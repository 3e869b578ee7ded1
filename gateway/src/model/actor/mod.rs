//! The actor is the one owner of a model's queue and worker, and it never waits on either.

mod recovery;
mod state;
mod worker_events;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_journal::Outcome;
use jitllm_proto::worker::Move;
use state::{PendingStop, WorkerState};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval, sleep_until};

use super::commands::{CheckedWorker, Command, RequestHandle};
use super::config::ModelConfig;
use super::crash_policy::CrashPolicy;
use super::events::{Demand, Event};
use super::files::OpenedFiles;
use super::info::ModelInfo;
use super::queue::in_flight::{InFlight, Stage};
use super::queue::{Queue, QueueLimits};
use super::ready::ReadyModel;
use super::snapshot::{Snapshot, Status};
use super::worker::DeadWorker;
use crate::error::ApiError;
use crate::observe::model_metrics::ModelMetrics;
use crate::request::Arrival;
use crate::settings::ModelSettings;

const DEADLINE_CHECKS: Duration = Duration::from_millis(50);
/// A longer time could overflow the clock.
const FOR_EVER: Duration = Duration::from_secs(1 << 32);

pub struct Actor {
    config: Arc<ModelConfig>,
    /// Each request's handle gets a clone of this.
    commands: mpsc::Sender<Command>,
    state: WorkerState,
    queue: Queue,
    metrics: Arc<ModelMetrics>,
    load_waiters: Vec<oneshot::Sender<Result<(), ApiError>>>,
    pending_stop: PendingStop,
    /// Set when the actor is to end with its last request. It says whether the model's
    /// frames should stay cached.
    closing: Option<bool>,
    last_used: Instant,
    /// What the last request asked for in place of `-idle-unload`.
    keep_alive: Option<Duration>,
    crashes: CrashPolicy,
    /// What a crashed worker served, which its requests must resume on.
    resume_with: Option<Arc<ModelInfo>>,
    opened_files: OpenedFiles,
    predecessor: Option<DeadWorker>,
}

fn queue_limits(settings: &ModelSettings) -> QueueLimits {
    QueueLimits {
        places: settings.max_queue,
        timeout: settings.queue_timeout,
    }
}

impl Actor {
    pub fn new(config: Arc<ModelConfig>, commands: mpsc::Sender<Command>) -> Self {
        Self {
            queue: Queue::new(config.id.clone(), queue_limits(&config.settings)),
            metrics: config.observer.metrics.for_model(&config.id),
            config,
            commands,
            state: WorkerState::Unloaded(None),
            load_waiters: Vec::new(),
            pending_stop: PendingStop::default(),
            closing: None,
            last_used: Instant::now(),
            keep_alive: None,
            crashes: CrashPolicy::default(),
            resume_with: None,
            opened_files: OpenedFiles::default(),
            predecessor: None,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Command>, status: watch::Sender<Status>) {
        let mut checks = interval(DEADLINE_CHECKS);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_closed() {
            let idle_deadline = self.idle_deadline();
            let wake_at = idle_deadline.unwrap_or(self.last_used);
            let was_in_use = !self.queue.is_empty();
            tokio::select! {
                Some(command) = inbox.recv() => match command {
                    Command::Stop(done) => {
                        self.stop().await;
                        let _ = done.send(());
                        return;
                    }
                    command => self.handle_command(command),
                },
                event = self.state.next_event() => self.handle_worker_event(event).await,
                _ = checks.tick(), if was_in_use || !self.load_waiters.is_empty() => {
                    self.queue.enforce_deadlines(self.state.is_ready(), jitllm_clock::awake_since);
                }
                () = sleep_until(wake_at.into()), if idle_deadline.is_some() => {}
            }
            if was_in_use {
                self.last_used = Instant::now();
            }
            self.dispatch();
            self.start_or_stop_worker();
            status.send_replace(Status {
                has_worker: self.state.is_ready(),
                opened_files: self.opened_files,
            });
        }
    }

    fn is_closed(&self) -> bool {
        self.closing.is_some()
            && self.queue.is_empty()
            && matches!(self.state, WorkerState::Unloaded(_))
    }

    fn dispatch(&mut self) {
        let WorkerState::Ready(worker) = &mut self.state else {
            // These were meant for a worker that is gone.
            self.queue.commands.clear();
            return;
        };
        let room_after = |tokens| worker.loaded.room_after(tokens, "prompt");
        self.queue.dispatch(room_after, Instant::now());
        for command in self.queue.commands.drain(..) {
            worker.send(command);
        }
    }

    fn answer_load_waiters(&mut self, result: Result<(), ApiError>) {
        for waiter in self.load_waiters.drain(..) {
            let _ = waiter.send(result.clone());
        }
    }

    fn idle_limit(&self) -> Option<Duration> {
        let settings = &self.config.settings;
        // A disabled model has a limit of zero, which no request may lift.
        let asked = self
            .keep_alive
            .filter(|_| settings.idle_unload != Some(Duration::ZERO));
        let limit = asked.or(settings.idle_unload).filter(|_| !settings.pin);
        self.closing.map(|_| Duration::ZERO).or(limit)
    }

    fn idle_deadline(&self) -> Option<Instant> {
        let limit = self.idle_limit().filter(|limit| *limit < FOR_EVER)?;
        (self.queue.is_empty() && self.state.is_ready()).then(|| self.last_used + limit)
    }

    fn start_or_stop_worker(&mut self) {
        let is_idle = self
            .idle_deadline()
            .is_some_and(|deadline| deadline <= Instant::now());
        match (&self.state, self.pending_stop.reason()) {
            (WorkerState::Unloaded(_), _) => {
                for waiter in std::mem::take(&mut self.pending_stop).unload_waiters {
                    let _ = waiter.send(());
                }
                if self.queue.awaits_worker() || !self.load_waiters.is_empty() {
                    self.start_worker();
                }
            }
            (&WorkerState::BackingOff { until }, _) => self.replace_worker(until),
            (WorkerState::Ready(_), Some(reason)) if !self.queue.uses_worker() => {
                self.stop_worker(reason, self.pending_stop.unload_waiters.is_empty());
            }
            (WorkerState::Ready(worker), None) => {
                self.queue.announce_loaded(&worker.loaded);
                self.answer_load_waiters(Ok(()));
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
        let WorkerState::Ready(worker) =
            std::mem::replace(&mut self.state, WorkerState::Unloaded(None))
        else {
            return;
        };
        tracing::info!("unloading {} {reason}", self.config.id);
        let pager = self.config.pager.clone();
        let digests = worker.loaded.model.digests();
        self.keep_alive = None;
        self.queue.end_worker();
        self.crashes = CrashPolicy::default();
        self.state = WorkerState::Stopping(tokio::spawn(async move {
            worker.stop().await;
            if !keeps_frames {
                for digest in digests {
                    pager.forget(digest).await;
                }
            }
        }));
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Load(reply) => self.load_waiters.push(reply),
            Command::Unload(reply) => self.pending_stop.unload_waiters.push(reply),
            Command::Retire(loaded) => self.retire(&loaded),
            Command::Reconfigure { config, checked } => self.reconfigure(config, checked),
            Command::MoveLayers { evict_idle, done } => {
                let place = Some((&self.config.settings.devices).into());
                match &mut self.state {
                    WorkerState::Ready(worker) => {
                        worker.await_move(Move { place, evict_idle }, done)
                    }
                    _ => _ = done.send(()),
                }
            }
            Command::Close { keeps_frames } => self.closing = Some(keeps_frames),
            Command::Admit {
                arrival,
                demand,
                reply,
            } => _ = reply.send(self.admit(arrival, demand)),
            Command::Submit { key, job } => self.queue.submit(key, *job, Instant::now()),
            Command::EndChoice { key, choice } => self.queue.end_choice(key, choice),
            Command::Resume { key } => self.queue.resume(key),
            Command::Release { key, outcome } => _ = self.queue.release(key, outcome),
            Command::Cancel { id, reply } => {
                let _ = reply.send(self.queue.cancel(&id, Instant::now()));
            }
            Command::KeepAlive(limit) => {
                let is_in_use = self.state.is_ready() || !self.queue.is_empty();
                self.keep_alive = limit.filter(|_| is_in_use);
                self.last_used = Instant::now();
            }
            Command::Snapshot(reply) => _ = reply.send(self.snapshot()),
            Command::Stop(_) => {}
        }
    }

    fn reconfigure(&mut self, config: Arc<ModelConfig>, checked: Option<CheckedWorker>) {
        let has_new_files = self.opened_files.have_changed(&config);
        let is_same = config.settings == self.config.settings && !has_new_files;
        let has_new_text = config.settings.text != self.config.settings.text;
        if self.resume_with.is_some() && (has_new_text || has_new_files) {
            // The resumed requests keep the old template, so the next worker must not take new
            // ones.
            self.pending_stop.outdated = true;
        }
        let has_moved = config.settings.devices != self.config.settings.devices;
        self.queue.limits = queue_limits(&config.settings);
        self.config = config;
        match (&mut self.state, checked) {
            (WorkerState::Ready(worker), Some(checked))
                if Arc::ptr_eq(&checked.loaded, &worker.loaded) =>
            {
                self.config.record_settings(&checked.info);
                worker.loaded = Arc::new(ReadyModel {
                    model: checked.info,
                    ..ReadyModel::clone(&checked.loaded)
                });
                if has_moved {
                    worker.move_layers(Move {
                        place: Some((&self.config.settings.devices).into()),
                        evict_idle: true,
                    });
                }
            }
            (WorkerState::Ready(_), _) => self.pending_stop.outdated |= !is_same,
            (WorkerState::Loading(task), _) if !is_same => {
                task.abort();
                self.start_worker();
            }
            (WorkerState::Unloaded(problem), _) => *problem = None,
            _ => {}
        }
    }

    fn admit(&mut self, arrival: Arrival, demand: Demand) -> Result<RequestHandle, ApiError> {
        if self.crashes.has_given_up() {
            return Err(self.crashes.error(&self.config.id));
        }
        self.keep_alive = None;
        let (mut request, events) = InFlight::new(arrival, demand);
        if let WorkerState::Ready(worker) = &self.state
            && self.pending_stop.reason().is_none()
        {
            // The reason for which others were held back may just have lapsed, and they came first.
            self.queue.announce_loaded(&worker.loaded);
            request.stage = Stage::Tokenize;
            request.send(Event::Loaded(worker.loaded.clone()));
        }
        let in_flight_on_entry = self.queue.len();
        let waiting_on_entry = self.queue.count(|other| !other.has_started());
        Ok(RequestHandle {
            key: self.queue.admit(request)?,
            commands: self.commands.clone(),
            events,
            outcome: Outcome::Cancelled,
            in_flight_on_entry,
            waiting_on_entry,
            stalled: Duration::ZERO,
            worker_restarts: 0,
            image_seconds: 0.0,
            key_permit: None,
        })
    }

    fn snapshot(&self) -> Snapshot {
        let now = Instant::now();
        let completed = self.queue.outcomes.completed;
        let loaded = match &self.state {
            WorkerState::Ready(worker) => Some(worker.loaded.clone()),
            _ => None,
        };
        let problem = match &self.state {
            // The file that failed may have been repaired since.
            WorkerState::Unloaded(problem) => problem
                .clone()
                .filter(|_| !self.opened_files.have_changed(&self.config)),
            _ if self.crashes.is_crash_loop(completed, now) => {
                Some(self.crashes.error(&self.config.id))
            }
            _ => None,
        };
        Snapshot {
            loaded,
            is_loading: matches!(self.state, WorkerState::Loading(_)) || self.resume_with.is_some(),
            problem,
            faults: self.queue.faults.clone(),
            is_outgoing: self.closing.is_some(),
            unloads_in: self
                .idle_limit()
                .map(|limit| limit.saturating_sub(now - self.last_used)),
            counters: self.queue.counters,
            placement: self.queue.placement.clone(),
            outcomes: self.queue.outcomes,
            requests: self.queue.describe(now),
            running_requests: self.queue.count(InFlight::is_running),
        }
    }

    async fn stop(mut self) {
        self.queue
            .fail_where(|request| !request.is_complete(), &ApiError::draining());
        match self.state {
            WorkerState::Ready(worker) => worker.stop().await,
            WorkerState::Loading(task) => {
                task.abort();
                _ = task.await;
            }
            WorkerState::Stopping(task) => _ = task.await,
            WorkerState::Reaping(task) => _ = task.await,
            WorkerState::Unloaded(_) | WorkerState::BackingOff { .. } => {}
        }
    }
}
