//! From a worker's death to its successor.

use std::time::Duration;

use tokio::time::Instant;

use super::{Actor, State};
use crate::ApiError;
use crate::model::held::Held;
use crate::model::process::{Death, Fault};
use crate::model::worker::Worker;

impl Actor {
    pub(super) fn lose_worker(&mut self, fault: Fault) {
        let State::Ready(worker) = std::mem::replace(&mut self.state, State::Unloaded(None)) else {
            return;
        };
        let silent_for = if matches!(fault, Fault::Silence) {
            self.source.settings.worker.stall_timeout
        } else {
            Duration::ZERO
        };
        self.crashes
            .note_end(self.queue.outcomes.completed, silent_for);
        self.queue.interrupt();
        self.predecessor = Some(worker.loaded.model.clone());
        self.state = State::Burying(tokio::spawn(worker.bury(fault)));
    }

    pub(super) fn mourn(&mut self, death: &Death) {
        self.crashes
            .note_death(death, matches!(self.state, State::Loading(_)));
        let id = &self.source.id;
        let rest = self.crashes.rest();
        let what = format!("the worker of {id} {}", death.how);
        tracing::error!(
            "{what}; the next starts {}",
            if rest.is_zero() {
                "now".into()
            } else {
                format!("in {rest:?}")
            }
        );
        self.queue.meters.add(
            "worker_restarts_total",
            &[("reason", death.reason.label())],
            1,
        );
        self.source
            .observer
            .event("worker_restart", id, "worker", String::new(), what);
        self.queue.blame(death);
        if self.crashes.is_hopeless() {
            self.fail_all(&self.crashes.error(&self.source.id));
        }
        self.state = State::Resting {
            until: Instant::now() + rest,
        };
    }

    /// A model that nobody waits for is loaded again too, or its health would never return.
    pub(super) fn replace_worker(&mut self, until: Instant) {
        let is_awaited =
            self.queue.uses_worker() || self.queue.awaits_worker() || !self.load_waiters.is_empty();
        let is_due_to_go = self.departure.reason().is_some()
            || self
                .idle_limit()
                .is_some_and(|limit| self.last_used.elapsed() >= limit);
        if !is_awaited && is_due_to_go {
            self.state = State::Unloaded(None);
            self.crashes = Default::default();
            self.start_or_stop_worker();
        } else if until <= Instant::now() || !self.load_waiters.is_empty() {
            self.start_worker();
        }
    }

    /// The pager holds a damaged file open, so only another load sees the one that has taken its place.
    pub(super) fn notice_repair(&mut self) {
        if let (State::Ready(worker), true) = (&self.state, self.queue.has_met_damage) {
            self.departure.outdated |= worker.loaded.model.is_replaced_at(&self.source.path);
        }
    }

    pub(super) fn start_worker(&mut self) {
        self.predecessor.take_if(|_| !self.queue.uses_worker());
        self.departure.outdated &= self.predecessor.is_some();
        self.state = State::Loading(tokio::spawn(Worker::start(
            self.source.clone(),
            self.predecessor.clone(),
        )));
    }

    pub(super) fn give_up_loading(&mut self, error: ApiError) {
        if self.load_waiters.is_empty() {
            tracing::error!("cannot load {}: {error}", self.source.id);
        }
        self.crashes = Default::default();
        if self.predecessor.take().is_some() {
            // The file may have been replaced, which is no harm to those who have not begun.
            self.queue.fail_where(
                Held::uses_worker,
                &error.prefixed("its worker ended, and no other can go on"),
            );
            self.state = State::Resting {
                until: Instant::now(),
            };
        } else {
            self.fail_all(&error);
            self.state = State::Unloaded(Some(error));
        }
    }

    fn fail_all(&mut self, error: &ApiError) {
        self.queue.fail_where(|held| !held.is_complete(), error);
        self.load_waiters
            .drain(..)
            .for_each(|waiter| _ = waiter.send(Err(error.clone())));
    }
}
