//! Reacts to a worker's reports, and to the end of its start or stop.

use std::time::{Duration, Instant};

use jitllm_proto::worker::{LayerPlacement, Leave, Report};

use super::Actor;
use super::slots::PARKED_FOR;
use super::state::{Slot, WorkerEvent, WorkerState};
use crate::model::process::Crash;
use crate::model::worker::{FailedStart, Worker};
use crate::observe::model_metrics::CrashReason;
use crate::to_api::layer_split;

/// The pager repeats its request for a worker's memory for as long as it means it.
const DISPLACEMENT_LASTS: Duration = Duration::from_secs(2);

impl Actor {
    pub(super) async fn handle_worker_event(&mut self, index: usize, event: WorkerEvent) {
        match event {
            WorkerEvent::Report(Ok(report)) => {
                if report.leave.is_some()
                    && (report.leave() == Leave::WhenDone || self.queue.is_empty())
                {
                    self.displace(index);
                }
                if let Some(placement) = &report.placement {
                    self.log_move(index, placement);
                }
                if report.placed
                    && let Some(worker) = self.slots[index].worker_mut()
                {
                    worker.end_move();
                }
                self.apply_report(index, report);
                // Reports that have piled up are read without a wait. Readers must get their turn
                // between them, or they would be paused for a backlog that is not their doing.
                tokio::task::yield_now().await;
            }
            WorkerEvent::Report(Err(fault)) => self.lose_worker(index, fault),
            WorkerEvent::Loaded(Ok(worker)) => self.welcome(index, worker),
            WorkerEvent::Loaded(Err(FailedStart::Refused(error))) => {
                self.handle_refusal(index, error)
            }
            WorkerEvent::Loaded(Err(FailedStart::Interrupted(crash)))
            | WorkerEvent::Reaped(crash) => self.handle_crash(index, &crash),
            WorkerEvent::Loaded(Err(FailedStart::NoPager(error))) => {
                self.slots[index].crashes.give_up();
                let cause = format!("has no pager ({error})");
                self.handle_crash(index, &Crash::new(CrashReason::Pager, cause));
            }
            WorkerEvent::BackoffEnded => {}
            WorkerEvent::Stopped => {
                self.slots[index].state = WorkerState::Parked {
                    until: Instant::now() + PARKED_FOR,
                };
            }
        }
    }

    fn welcome(&mut self, index: usize, mut worker: Box<Worker>) {
        self.apply_report(index, std::mem::take(&mut worker.first_report));
        let completed = self.completed_by(index);
        let slot = &mut self.slots[index];
        let ready = &worker.ready;
        let cached_tokens = match self.config.settings.worker.prefix_cache {
            true => ready.kv_tokens as usize,
            false => 0,
        };
        self.queue
            .worker_ready(slot.id, cached_tokens, ready.kv_bytes);
        slot.crashes.worker_ready(completed, Instant::now());
        slot.has_been_ready = true;
        slot.state = WorkerState::Ready(worker);
        self.last_used = Instant::now();
        let was_loaded = self.loaded.is_some();
        self.describe_workers();
        // Whoever waited for this load is served by it, even if it is to leave.
        if let Some(loaded) = self.loaded.as_ref().filter(|_| !was_loaded) {
            self.queue.announce_loaded(loaded);
            self.answer_load_waiters(Ok(()));
        }
    }

    /// One of several workers leaves by itself. With the last, the model is unloaded.
    fn displace(&mut self, index: usize) {
        let until = Some(Instant::now() + DISPLACEMENT_LASTS);
        let own = &self.slots[index];
        let stays =
            |slot: &Slot| slot.id != own.id && slot.worker().is_some() && !slot.is_displaced();
        if own.is_outgoing || self.wanted_slots().any(stays) {
            self.slots[index].displaced_until = until;
        } else {
            self.pending_stop.displaced_until = until;
        }
    }

    fn apply_report(&mut self, index: usize, report: Report) {
        let id = self.slots[index].id;
        if let Some(counters) = &report.counters {
            self.metrics
                .add_counters(&self.queue.workers[&id].counters, counters);
        }
        for busy in &report.busy {
            self.metrics.add_busy_time(busy);
        }
        if let Some(placement) = &report.placement
            && self.main_slot().is_some_and(|main| main.id == id)
        {
            self.config.record_placement(&layer_split(placement));
        }
        self.queue.apply_report(id, report, Instant::now());
    }

    fn log_move(&self, index: usize, new: &LayerPlacement) {
        let slot = &self.slots[index];
        let Some(worker) = slot.worker() else {
            return;
        };
        let id = match self.slots.len() {
            1 => self.config.id.clone(),
            _ => format!("{} of {}", slot.plan.name, self.config.id),
        };
        let old = &self.queue.workers[&slot.id].placement;
        let tier = &worker.ready.cpu_tier;
        let threads = slot.plan.threads as u32;
        let describe = |placement| layer_split(placement).describe(tier, threads);
        let has_moved = describe(new) != describe(old);
        if has_moved {
            tracing::info!("{id} now has {}", describe(new));
        }
        // The figures in a note change with every model that comes or goes.
        let words = |placement: &LayerPlacement| -> String {
            let words = placement.note().split(' ');
            words
                .filter(|word| word.chars().all(char::is_lowercase))
                .collect()
        };
        if let Some(note) = &new.note
            && (has_moved || words(new) != words(old))
        {
            tracing::warn!("{id}: {note}");
        }
    }
}
