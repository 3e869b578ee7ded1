//! Reacts to a worker's reports, and to the end of its start or stop.

use std::time::{Duration, Instant};

use jitllm_proto::worker::{LayerPlacement, Leave, Report};

use super::Actor;
use super::state::{WorkerEvent, WorkerState};
use crate::model::process::Crash;
use crate::model::worker::FailedStart;
use crate::observe::model_metrics::CrashReason;
use crate::to_api::layer_split;

/// The pager repeats its request for a worker's memory for as long as it means it.
const DISPLACEMENT_LASTS: Duration = Duration::from_secs(2);

impl Actor {
    pub(super) async fn handle_worker_event(&mut self, event: WorkerEvent) {
        match event {
            WorkerEvent::Report(Ok(report)) => {
                if report.leave.is_some()
                    && (report.leave() == Leave::WhenDone || self.queue.is_empty())
                {
                    self.pending_stop.displaced_until = Some(Instant::now() + DISPLACEMENT_LASTS);
                }
                if let Some(placement) = &report.placement {
                    self.log_move(placement);
                }
                if report.placed
                    && let WorkerState::Ready(worker) = &mut self.state
                {
                    worker.end_move();
                }
                self.apply_report(report);
                // Reports that have piled up are read without a wait. Readers must get their turn
                // between them, or they would be paused for a backlog that is not their doing.
                tokio::task::yield_now().await;
            }
            WorkerEvent::Report(Err(fault)) => self.lose_worker(fault),
            // Whoever waited for this worker is served by it, even if it is to leave.
            WorkerEvent::Loaded(Ok(mut worker)) => {
                self.apply_report(std::mem::take(&mut worker.first_report));
                self.queue.announce_loaded(&worker.loaded);
                self.answer_load_waiters(Ok(()));
                self.crashes
                    .worker_ready(self.queue.outcomes.completed, Instant::now());
                self.state = WorkerState::Ready(worker);
                self.last_used = Instant::now();
                self.resume_with = None;
            }
            WorkerEvent::Loaded(Err(FailedStart::Refused(error))) => self.give_up_loading(error),
            WorkerEvent::Loaded(Err(FailedStart::Interrupted(crash)))
            | WorkerEvent::Reaped(crash) => self.handle_crash(&crash),
            WorkerEvent::Loaded(Err(FailedStart::NoPager(error))) => {
                self.crashes.give_up();
                self.handle_crash(&Crash::new(
                    CrashReason::Pager,
                    format!("has no pager ({error})"),
                ));
            }
            WorkerEvent::BackoffEnded => {}
            WorkerEvent::Stopped => self.state = WorkerState::Unloaded(None),
        }
    }

    fn apply_report(&mut self, report: Report) {
        if let Some(counters) = &report.counters {
            self.metrics.add_counters(&self.queue.counters, counters);
        }
        for busy in &report.busy {
            self.metrics.add_busy_time(busy);
        }
        if let Some(placement) = &report.placement {
            self.config.record_placement(&layer_split(placement));
        }
        self.queue.apply_report(report, Instant::now());
    }

    fn log_move(&self, new: &LayerPlacement) {
        let WorkerState::Ready(worker) = &self.state else {
            return;
        };
        let id = &self.config.id;
        let old = &self.queue.placement;
        let tier = &worker.loaded.ready.cpu_tier;
        let threads = self.config.settings.worker.threads;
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
