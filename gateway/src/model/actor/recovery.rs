//! Replaces a worker that has crashed or cannot start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Actor;
use super::state::WorkerState;
use crate::error::ApiError;
use crate::model::files::OpenedFiles;
use crate::model::process::{Crash, Fault};
use crate::model::queue::in_flight::InFlight;
use crate::model::ready::ReadyModel;
use crate::model::worker::Worker;
use crate::observe::model_metrics::CrashReason;

impl Actor {
    pub(super) fn lose_worker(&mut self, fault: Fault) {
        let WorkerState::Ready(worker) =
            std::mem::replace(&mut self.state, WorkerState::Unloaded(None))
        else {
            return;
        };
        let silent_for = if matches!(fault, Fault::Silence) {
            self.config.settings.worker.stall_timeout
        } else {
            Duration::ZERO
        };
        let now = Instant::now();
        let completed = self.queue.outcomes.completed;
        self.crashes.worker_lost(completed, silent_for, now);
        self.queue.interrupt(now);
        self.predecessor = Some(worker.as_dead());
        self.resume_with = Some(worker.loaded.model.clone());
        self.state = WorkerState::Reaping(tokio::spawn(worker.reap(fault)));
    }

    pub(super) fn handle_crash(&mut self, crash: &Crash) {
        let while_loading = matches!(self.state, WorkerState::Loading(_));
        self.crashes.count_crash(&crash.cause, while_loading);
        if let Some(dead) = &mut self.predecessor {
            // Keeping the memory of a worker that ran out of it would only end the next.
            dead.state.is_trusted &=
                self.crashes.is_first_crash() && crash.reason != CrashReason::OutOfMemory;
        }
        let id = &self.config.id;
        let backoff = self.crashes.backoff();
        let what = format!("the worker of {id} {}", crash.cause);
        if backoff.is_zero() {
            tracing::error!("{what}; the next starts now");
        } else {
            tracing::error!("{what}; the next starts in {backoff:?}");
        }
        self.metrics.add_crashes(crash.reason, 1);
        let observer = &self.config.observer;
        observer.record_change("worker_restart", id, "worker", String::new(), what);
        self.queue.count_crash(crash.reason, &crash.cause);
        if self.crashes.has_given_up() {
            self.fail_all(&self.crashes.error(&self.config.id));
        }
        self.state = WorkerState::BackingOff {
            until: Instant::now() + backoff,
        };
    }

    /// A model that nobody waits for is loaded again too, or its health would never return.
    pub(super) fn replace_worker(&mut self, until: Instant) {
        let is_awaited =
            self.queue.uses_worker() || self.queue.awaits_worker() || !self.load_waiters.is_empty();
        let is_due_to_go = self.pending_stop.reason().is_some()
            || self
                .idle_limit()
                .is_some_and(|limit| self.last_used.elapsed() >= limit);
        if !is_awaited && is_due_to_go {
            self.state = WorkerState::Unloaded(None);
            self.crashes = Default::default();
            self.start_or_stop_worker();
        } else if until <= Instant::now() || !self.load_waiters.is_empty() {
            self.start_worker();
        }
    }

    pub(super) fn retire(&mut self, loaded: &Arc<ReadyModel>) {
        if let WorkerState::Ready(worker) = &self.state {
            self.pending_stop.outdated |= Arc::ptr_eq(&worker.loaded, loaded);
        }
    }

    pub(super) fn start_worker(&mut self) {
        self.resume_with.take_if(|_| !self.queue.uses_worker());
        self.pending_stop.outdated &= self.resume_with.is_some();
        if self.resume_with.is_none() {
            self.opened_files = OpenedFiles::now(&self.config);
        }
        self.state = WorkerState::Loading(tokio::spawn(Worker::start(
            self.config.clone(),
            self.resume_with.clone(),
            self.predecessor.take(),
        )));
    }

    pub(super) fn give_up_loading(&mut self, error: ApiError) {
        if self.load_waiters.is_empty() {
            tracing::error!("cannot load {}: {error}", self.config.id);
        }
        self.crashes = Default::default();
        if self.resume_with.take().is_some() {
            // The file may have been replaced, which is no harm to those who have not begun.
            self.queue.fail_where(
                InFlight::uses_worker,
                &error.prefixed("its worker ended, and no other can go on"),
            );
            self.state = WorkerState::BackingOff {
                until: Instant::now(),
            };
        } else {
            self.fail_all(&error);
            self.state = WorkerState::Unloaded(Some(error));
        }
    }

    fn fail_all(&mut self, error: &ApiError) {
        self.queue
            .fail_where(|request| !request.is_complete(), error);
        self.answer_load_waiters(Err(error.clone()));
    }
}
