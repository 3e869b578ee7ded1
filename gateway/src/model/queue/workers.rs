//! What the queue knows of each of its model's workers.

use std::sync::Arc;

use jitllm_devices::Role;
use jitllm_proto::worker::{Counters, Faults, LayerPlacement, command};

use super::Queue;
use super::prefix_index::PrefixIndex;
use crate::model::events::StepInfo;

/// It stays the same when a worker is replaced after a crash.
pub type WorkerId = u32;

pub struct WorkerView {
    pub name: Arc<str>,
    pub role: Role,
    pub is_ready: bool,
    /// It finishes its requests, and gets no others.
    pub is_draining: bool,
    /// It has died, and its successor is expected to take over its state.
    pub(super) awaits_successor: bool,
    /// These are the present process's.
    pub counters: Counters,
    pub faults: Faults,
    pub placement: LayerPlacement,
    pub(super) kv_bytes: u64,
    /// The requests that it has completed.
    pub completed: u64,
    pub(super) prefixes: PrefixIndex,
    /// The last request that was routed to it.
    pub(super) last_routed: u64,
    /// These wait to be sent to it.
    pub commands: Vec<command::Kind>,
}

impl WorkerView {
    pub(super) fn takes_requests(&self) -> bool {
        self.is_ready && !self.is_draining
    }

    pub(super) fn send(&mut self, commands: impl IntoIterator<Item = command::Kind>) {
        if self.is_ready {
            self.commands.extend(commands);
        }
    }

    /// The totals are left for each request to fill in.
    pub(super) fn step_at(&self, at: std::time::Instant) -> StepInfo {
        StepInfo {
            at,
            totals: Default::default(),
            kv_usage: self.counters.kv_used_bytes as f64 / self.kv_bytes.max(1) as f64,
            device_layers: self
                .placement
                .devices
                .iter()
                .map(|device| device.layers)
                .sum(),
            host_expert_layers: self.placement.host_expert_layers,
        }
    }
}

impl Queue {
    /// It gets no request until it is ready.
    pub fn add_worker(&mut self, id: WorkerId, name: &str, role: Role) {
        let view = WorkerView {
            name: name.into(),
            role,
            is_ready: false,
            is_draining: false,
            awaits_successor: false,
            counters: Counters::default(),
            faults: Faults::default(),
            placement: LayerPlacement::default(),
            kv_bytes: 0,
            completed: 0,
            prefixes: PrefixIndex::default(),
            last_routed: 0,
            commands: Vec::new(),
        };
        self.workers.insert(id, view);
    }

    /// Call it after the worker's first report. Its prefix cache holds so many tokens, and its
    /// pool so many bytes.
    pub fn worker_ready(&mut self, id: WorkerId, kv_tokens: usize, kv_bytes: u64) {
        if let Some(view) = self.workers.get_mut(&id) {
            view.is_ready = true;
            view.awaits_successor = false;
            view.kv_bytes = kv_bytes;
            if view.counters.kv_cached_bytes == 0 {
                view.prefixes = PrefixIndex::new(kv_tokens);
            }
        }
        self.needs_dispatch = true;
    }

    pub fn set_draining(&mut self, id: WorkerId, is_draining: bool) {
        if let Some(view) = self.workers.get_mut(&id) {
            self.needs_dispatch |= view.is_draining != is_draining;
            view.is_draining = is_draining;
        }
    }

    /// It must run no request.
    pub fn remove_worker(&mut self, id: WorkerId) {
        self.workers.remove(&id);
        self.needs_dispatch = true;
    }

    /// How many requests the worker is computing, or has yet to.
    pub fn load_of(&self, id: WorkerId) -> usize {
        self.count(|request| request.is_on(id))
    }

    /// Of all workers together. A cost is that of the slowest.
    pub fn counters(&self) -> Counters {
        let all = self.workers.values().map(|view| view.counters);
        all.reduce(add_counters).unwrap_or_default()
    }
}

fn add_counters(a: Counters, b: Counters) -> Counters {
    macro_rules! joined {
        (sum: $($sum:ident)*; max: $($max:ident)*) => {
            Counters { $($sum: a.$sum + b.$sum,)* $($max: a.$max.max(b.$max),)* }
        };
    }
    joined! {
        sum: steps joint_steps tokens_generated tokens_prefilled tokens_restored preemptions live
            waiting kv_used_bytes kv_cached_bytes paging_seconds device_submissions
            device_read_backs device_allocations device_fallbacks decode_steps decode_rows
            interference_seconds turn_seconds cpu_wait_seconds kv_full_seconds batch_full_seconds
            tokens_drafted tokens_accepted;
        max: decode_step_seconds prefill_token_seconds token_compute_seconds
    }
}
