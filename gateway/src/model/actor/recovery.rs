//! Replaces a worker that has crashed or cannot start.

use std::time::{Duration, Instant};

use super::Actor;
use super::state::{Slot, WorkerState};
use crate::error::ApiError;
use crate::model::process::{Crash, Fault};
use crate::model::queue::in_flight::InFlight;
use crate::observe::model_metrics::CrashReason;

impl Actor {
    pub(super) fn lose_worker(&mut self, index: usize, fault: Fault) {
        let completed = self.completed_by(index);
        let slot = &mut self.slots[index];
        let Some(worker) = slot.take_worker() else {
            return;
        };
        let silent_for = if matches!(fault, Fault::Silence) {
            self.config.settings.worker.stall_timeout
        } else {
            Duration::ZERO
        };
        let now = Instant::now();
        slot.crashes.worker_lost(completed, silent_for, now);
        self.queue.interrupt(slot.id, now);
        slot.predecessor = Some(worker.as_dead());
        slot.displaced_until = None;
        slot.state = WorkerState::Reaping(tokio::spawn(worker.reap(fault)));
        self.describe_workers();
    }

    pub(super) fn completed_by(&self, index: usize) -> u64 {
        self.queue.workers[&self.slots[index].id].completed
    }

    pub(super) fn handle_crash(&mut self, index: usize, crash: &Crash) {
        let who = match self.slots.len() {
            1 => "the worker",
            _ => &self.slots[index].plan.name,
        };
        let id = &self.config.id;
        let what = format!("{who} of {id} {}", crash.cause);
        let slot = &mut self.slots[index];
        let while_loading = matches!(slot.state, WorkerState::Loading(_));
        slot.crashes.count_crash(&crash.cause, while_loading);
        // Keeping the memory of a worker that ran out of it would only end the next.
        let has_state = matches!(crash.reason, CrashReason::Died | CrashReason::Stalled);
        let is_trusted = has_state && slot.crashes.is_first_crash() && !slot.is_outgoing;
        if let Some(dead) = &mut slot.predecessor {
            dead.state.is_trusted = is_trusted;
        }
        let backoff = slot.crashes.backoff();
        if slot.is_outgoing {
            tracing::error!("{what}");
        } else if backoff.is_zero() {
            tracing::error!("{what}; the next starts now");
        } else {
            tracing::error!("{what}; the next starts in {backoff:?}");
        }
        self.metrics.add_crashes(crash.reason, 1);
        let observer = &self.config.observer;
        observer.record_change("worker_restart", id, "worker", String::new(), what);
        let keeps_state = is_trusted && !while_loading;
        self.queue
            .count_crash(slot.id, crash.reason, &crash.cause, keeps_state);
        slot.state = WorkerState::BackingOff {
            until: Instant::now() + backoff,
        };
        let is_hopeless = !slot.has_been_ready && !slot.is_outgoing && slot.crashes.has_given_up();
        if is_hopeless && !self.before_change.is_empty() {
            let error = self.slots[index].crashes.error(&self.config.id);
            self.give_up_change(error);
        }
        if let Some(error) = self.crash_loop_error() {
            self.fail_all(&error);
        }
        self.describe_workers();
        self.pending_stop.outdated |=
            !self.has_ready_worker() && self.opened_files.have_changed(&self.config);
    }

    /// Set if requests should fail rather than wait for another worker.
    pub(super) fn crash_loop_error(&self) -> Option<ApiError> {
        let first = self.slots.first()?;
        let have_given_up = self.slots.iter().all(|slot| slot.crashes.has_given_up());
        have_given_up.then(|| first.crashes.error(&self.config.id))
    }

    /// A worker has refused to start, and another try would end the same way.
    pub(super) fn handle_refusal(&mut self, index: usize, error: ApiError) {
        let was_replaced = self.opened_files.have_changed(&self.config);
        let own = self.slots[index].id;
        let may_serve = |slot: &Slot| {
            let is_coming = matches!(
                slot.state,
                WorkerState::Loading(_) | WorkerState::Reaping(_)
            );
            slot.worker().is_some() || slot.id != own && slot.has_been_ready && is_coming
        };
        if self.loaded.is_some() && self.slots.iter().any(may_serve) {
            // The others go on, though on a file that is gone only until they have finished.
            self.pending_stop.outdated |= was_replaced;
            self.handle_crash(
                index,
                &Crash::new(CrashReason::Died, format!("did not start ({error})")),
            );
            if !self.slots[index].has_been_ready {
                self.give_up_change(error);
            }
            return;
        }
        self.slots[index].state = WorkerState::Parked {
            until: Instant::now(),
        };
        if !self.queue.uses_worker() {
            return self.give_up_loading(error);
        }
        tracing::error!("cannot load {}: {error}", self.config.id);
        // The file may have been replaced, which is no harm to those who have not begun.
        let error = error.prefixed("its worker ended, and no other can go on");
        self.queue.fail_where(InFlight::uses_worker, &error);
        self.fail_move_waiters(&error);
        self.stop_workers(true);
        self.must_load = true;
    }

    pub(super) fn give_up_loading(&mut self, error: ApiError) {
        if self.load_waiters.is_empty() {
            tracing::error!("cannot load {}: {error}", self.config.id);
        }
        self.fail_all(&error);
        self.fail_move_waiters(&error);
        self.stop_workers(true);
        self.problem = Some(error);
    }

    fn fail_all(&mut self, error: &ApiError) {
        self.queue
            .fail_where(|request| !request.is_complete(), error);
        self.answer_load_waiters(Err(error.clone()));
    }
}
