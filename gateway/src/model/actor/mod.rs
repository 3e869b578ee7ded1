//! The actor is the one owner of a model's queue and workers, and it never waits on any of them.

mod recovery;
mod slots;
mod snapshot;
mod state;
mod worker_events;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use jitllm_journal::Outcome;
use jitllm_planner::WorkerPlan;
use slots::{Planned, Shared};
use state::{PendingStop, Slot, WorkerState};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, sleep_until};

use super::commands::{CheckedWorker, Command, RequestHandle};
use super::config::ModelConfig;
use super::events::{Demand, Event};
use super::files::OpenedFiles;
use super::queue::in_flight::{InFlight, Stage};
use super::queue::workers::WorkerId;
use super::queue::{Queue, QueueLimits};
use super::ready::ReadyModel;
use super::snapshot::Status;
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
    /// From when the model has been read until it is unloaded.
    shared: Option<Shared>,
    planning: Option<JoinHandle<Planned>>,
    slots: Vec<Slot>,
    /// The workers to go back to, until those of a change are ready.
    before_change: Vec<(WorkerId, WorkerPlan)>,
    last_worker_id: WorkerId,
    /// From when its first workers are all there until it is unloaded.
    loaded: Option<Arc<ReadyModel>>,
    /// Ends the workers of the last load.
    stopping: Option<JoinHandle<()>>,
    /// Why the last load failed.
    problem: Option<ApiError>,
    /// It is loaded again even if nobody waits, or its health would never return.
    must_load: bool,
    queue: Queue,
    metrics: Arc<ModelMetrics>,
    load_waiters: Vec<oneshot::Sender<Result<(), ApiError>>>,
    /// Each with whether idle models are to give way.
    move_waiters: Vec<(bool, oneshot::Sender<Result<(), ApiError>>)>,
    pending_stop: PendingStop,
    /// Set when the actor is to end with its last request. It says whether the model's
    /// frames should stay cached.
    closing: Option<bool>,
    last_used: Instant,
    /// What the last request asked for in place of `-idle-unload`.
    keep_alive: Option<Duration>,
    opened_files: OpenedFiles,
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
            shared: None,
            planning: None,
            slots: Vec::new(),
            before_change: Vec::new(),
            last_worker_id: 0,
            loaded: None,
            stopping: None,
            problem: None,
            must_load: false,
            move_waiters: Vec::new(),
            load_waiters: Vec::new(),
            pending_stop: PendingStop::default(),
            closing: None,
            last_used: Instant::now(),
            keep_alive: None,
            opened_files: OpenedFiles::default(),
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Command>, status: watch::Sender<Status>) {
        let mut checks = interval(DEADLINE_CHECKS);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for turn in 0.. {
            if self.closing.is_some() && self.queue.is_empty() && self.is_unloaded() {
                return;
            }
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
                (index, event) = state::next_event(&mut self.slots, turn) => {
                    self.handle_worker_event(index, event).await;
                }
                planned = state::outcome(&mut self.planning) => self.take_plans(planned.flatten()),
                _ = state::outcome(&mut self.stopping) => {}
                _ = checks.tick(), if was_in_use || !self.load_waiters.is_empty() => {
                    self.queue.enforce_deadlines(self.serving().is_some(), jitllm_clock::awake_since);
                }
                () = sleep_until(wake_at.into()), if idle_deadline.is_some() => {}
            }
            if was_in_use {
                self.last_used = Instant::now();
            }
            self.load_or_unload();
            self.tend_slots();
            self.answer_move_waiters();
            self.dispatch();
            status.send_replace(Status {
                has_worker: self.serving().is_some(),
                opened_files: self.opened_files,
            });
        }
    }

    /// `None` while no worker could take a request.
    fn serving(&self) -> Option<&Arc<ReadyModel>> {
        self.loaded.as_ref().filter(|_| self.has_ready_worker())
    }

    fn is_unloaded(&self) -> bool {
        self.slots.is_empty() && self.planning.is_none() && self.stopping.is_none()
    }

    fn is_awaited(&self) -> bool {
        self.queue.uses_worker() || self.queue.awaits_worker() || !self.load_waiters.is_empty()
    }

    fn dispatch(&mut self) {
        let Some(loaded) = &self.loaded else {
            return;
        };
        let room_after = |tokens| loaded.room_after(tokens, "prompt");
        self.queue.dispatch(room_after, Instant::now());
        for slot in &mut self.slots {
            if let Some(view) = self.queue.workers.get_mut(&slot.id)
                && let Some(worker) = slot.worker_mut()
            {
                view.commands
                    .drain(..)
                    .for_each(|command| worker.send(command));
            }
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
        let is_idle = self.queue.is_empty() && self.load_waiters.is_empty();
        (is_idle && !self.slots.is_empty()).then(|| self.last_used + limit)
    }

    fn load_or_unload(&mut self) {
        if self.is_unloaded() {
            for waiter in std::mem::take(&mut self.pending_stop).unload_waiters {
                let _ = waiter.send(());
            }
            if std::mem::take(&mut self.must_load) && self.closing.is_none() || self.is_awaited() {
                self.problem = None;
                self.start_planning();
            }
            return;
        }
        let is_first_load = self.loaded.is_none() && self.is_awaited();
        if self.slots.is_empty() || is_first_load {
            return;
        }
        if let Some(reason) = self.pending_stop.reason() {
            if !self.queue.uses_worker() {
                let is_asked = !self.pending_stop.unload_waiters.is_empty();
                self.must_load =
                    !is_asked && self.pending_stop.outdated && !self.has_ready_worker();
                self.unload(reason, !is_asked);
            }
            return;
        }
        if let Some(loaded) = self.serving().cloned() {
            self.queue.announce_loaded(&loaded);
            self.answer_load_waiters(Ok(()));
        }
        if self
            .idle_deadline()
            .is_some_and(|deadline| deadline <= Instant::now())
        {
            match self.closing {
                Some(keeps_frames) => self.unload("as it was replaced or removed", keeps_frames),
                None => self.unload("as it is idle or disabled", false),
            }
        }
    }

    fn unload(&mut self, reason: &str, keeps_frames: bool) {
        tracing::info!("unloading {} {reason}", self.config.id);
        self.keep_alive = None;
        self.stop_workers(keeps_frames);
    }

    /// No request may be using them.
    fn stop_workers(&mut self, keeps_frames: bool) {
        if let Some(planning) = self.planning.take() {
            planning.abort();
        }
        self.loaded = None;
        self.before_change.clear();
        self.queue.workers.clear();
        let digests = self.shared.take().map(|shared| shared.info.digests());
        let to_forget = digests.filter(|_| !keeps_frames).unwrap_or_default();
        let pager = self.config.pager.clone();
        let slots = std::mem::take(&mut self.slots);
        let earlier = self.stopping.take();
        self.stopping = Some(tokio::spawn(async move {
            join_all(slots.into_iter().map(|slot| slot.state.end())).await;
            join_all(earlier).await;
            for digest in to_forget {
                pager.forget(digest).await;
            }
        }));
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Load(reply) => self.load_waiters.push(reply),
            Command::Unload(reply) => self.pending_stop.unload_waiters.push(reply),
            Command::Retire(loaded) => self.pending_stop.outdated |= self.is_serving(&loaded),
            Command::Reconfigure { config, checked } => self.reconfigure(config, checked),
            Command::MoveLayers { evict_idle, done } => self.move_waiters.push((evict_idle, done)),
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
                let is_in_use = self.serving().is_some() || !self.queue.is_empty();
                self.keep_alive = limit.filter(|_| is_in_use);
                self.last_used = Instant::now();
            }
            Command::Snapshot(reply) => _ = reply.send(self.snapshot()),
            Command::Stop(_) => {}
        }
    }

    /// Whether no worker has come since this was described.
    fn is_serving(&self, loaded: &ReadyModel) -> bool {
        let is_known = |pid| loaded.pids.contains(pid);
        self.serving()
            .is_some_and(|own| own.pids.iter().all(is_known))
    }

    fn reconfigure(&mut self, config: Arc<ModelConfig>, checked: Option<CheckedWorker>) {
        let has_new_files = self.opened_files.have_changed(&config);
        let (old, new) = (&self.config.settings, &config.settings);
        let is_same = new == old && !has_new_files;
        let has_new_text = new.text != old.text;
        let has_moved = new.devices != old.devices || new.workers != old.workers;
        self.queue.limits = queue_limits(new);
        self.config = config;
        self.problem = None;
        if let Some(checked) = checked.filter(|checked| self.is_serving(&checked.loaded)) {
            self.config.record_settings(&checked.info);
            if let Some(shared) = &mut self.shared {
                shared.info = checked.info;
            }
            self.describe_workers();
        } else if is_same || self.slots.is_empty() && self.planning.is_none() {
            return;
        } else if self.loaded.is_none() {
            self.stop_workers(true);
            self.must_load = true;
            return;
        } else {
            // Requests that resume keep the old template, so their worker must take no new ones.
            self.pending_stop.outdated |= self.has_ready_worker() || has_new_text || has_new_files;
        }
        for index in 0..self.slots.len() {
            if !is_same && matches!(self.slots[index].state, WorkerState::Loading(_)) {
                self.start_worker(index);
            }
        }
        if has_moved {
            self.start_planning();
        }
    }

    fn admit(&mut self, arrival: Arrival, demand: Demand) -> Result<RequestHandle, ApiError> {
        if let Some(error) = self.crash_loop_error() {
            return Err(error);
        }
        self.keep_alive = None;
        let (mut request, events) = InFlight::new(arrival, demand);
        if let Some(loaded) = self.serving().cloned()
            && self.pending_stop.reason().is_none()
        {
            // The reason for which others were held back may just have lapsed, and they came first.
            self.queue.announce_loaded(&loaded);
            request.stage = Stage::Tokenize;
            request.send(Event::Loaded(loaded));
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
            worker: None,
            hand_over: None,
            image_seconds: 0.0,
            key_permit: None,
        })
    }

    async fn stop(mut self) {
        self.queue
            .fail_where(|request| !request.is_complete(), &ApiError::draining());
        self.stop_workers(true);
        let _ = state::outcome(&mut self.stopping).await;
    }
}
