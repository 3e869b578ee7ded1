//! Describes a model and its workers, for the control API and the metrics.

use std::time::Instant;

use jitllm_api::WorkerStats;
use jitllm_devices::Role;
use jitllm_proto::worker::Faults;

use super::Actor;
use super::state::{Slot, WorkerState};
use crate::error::ApiError;
use crate::model::queue::in_flight::InFlight;
use crate::model::snapshot::Snapshot;

impl Actor {
    /// The one that stands for the model where only one placement is shown.
    pub(super) fn main_slot(&self) -> Option<&Slot> {
        self.wanted_slots()
            .find(|slot| slot.plan.role != Role::Prefill)
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let now = Instant::now();
        let views = || self.queue.workers.values();
        let faults = views()
            .map(|view| view.faults.clone())
            .reduce(|a, b| Faults {
                disk_cache: a.disk_cache.or(b.disk_cache),
                draft: a.draft.or(b.draft),
            });
        let main = self.main_slot().map(|slot| &self.queue.workers[&slot.id]);
        let loaded = self.serving().cloned();
        Snapshot {
            is_loading: loaded.is_none() && !self.is_unloaded(),
            loaded,
            problem: self.problem(now),
            faults: faults.unwrap_or_default(),
            is_outgoing: self.closing.is_some(),
            unloads_in: self
                .idle_limit()
                .map(|limit| limit.saturating_sub(now - self.last_used)),
            counters: self.queue.counters(),
            placement: main.map(|view| view.placement.clone()).unwrap_or_default(),
            devices: views()
                .flat_map(|view| view.placement.devices.clone())
                .collect(),
            workers: self
                .slots
                .iter()
                .map(|slot| self.describe_slot(slot, now))
                .collect(),
            outcomes: self.queue.outcomes,
            requests: self.queue.describe(now),
            running_requests: self.queue.count(InFlight::is_running),
        }
    }

    fn problem(&self, now: Instant) -> Option<ApiError> {
        let Some(first) = self.slots.first() else {
            // The file that failed may have been repaired since.
            let problem = self.problem.clone();
            return problem.filter(|_| !self.opened_files.have_changed(&self.config));
        };
        let are_looping = self.slots.iter().all(|slot| self.is_looping(slot, now));
        are_looping.then(|| first.crashes.error(&self.config.id))
    }

    fn is_looping(&self, slot: &Slot, now: Instant) -> bool {
        slot.crashes
            .is_crash_loop(self.queue.workers[&slot.id].completed, now)
    }

    fn describe_slot(&self, slot: &Slot, now: Instant) -> WorkerStats {
        let view = &self.queue.workers[&slot.id];
        let counters = &view.counters;
        let state = match slot.state {
            _ if self.is_looping(slot, now) => "crash_loop",
            WorkerState::Ready(_) if view.is_draining => "draining",
            WorkerState::Ready(_) => "ready",
            WorkerState::Loading(_) if !slot.has_been_ready => "starting",
            WorkerState::Stopping(_) => "stopping",
            WorkerState::Parked { .. } => "displaced",
            _ => "restarting",
        };
        let mut devices = Vec::from_iter(
            view.placement
                .devices
                .iter()
                .map(|device| device.id.clone()),
        );
        if view.placement.host_layers + view.placement.host_expert_layers > 0 {
            devices.insert(0, "cpu".into());
        }
        WorkerStats {
            name: slot.plan.name.clone(),
            pid: slot.worker().map_or(0, |worker| worker.pid()),
            role: slot.plan.role.name().into(),
            devices,
            state: state.into(),
            threads: slot.plan.threads,
            cpus: slot.plan.cpus.clone(),
            weights_node: slot.plan.node,
            requests: self.queue.load_of(slot.id),
            requests_completed: view.completed,
            live: counters.live,
            waiting: counters.waiting,
            kv_bytes: counters.kv_used_bytes,
            tokens_generated: counters.tokens_generated,
            tokens_prefilled: counters.tokens_prefilled,
            decode_step_ms: counters.decode_step_seconds * 1e3,
            prefill_token_ms: counters.prefill_token_seconds * 1e3,
            condition: None,
        }
    }
}
