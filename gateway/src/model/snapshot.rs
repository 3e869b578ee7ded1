//! A snapshot is a copy of an actor's state, for the control API and the metrics.

use std::sync::Arc;
use std::time::Duration;

use jitllm_api::{InFlightRequest, WorkerStats};
use jitllm_journal::Outcome;
use jitllm_proto::worker::{Counters, DeviceLayers, Faults, LayerPlacement};

use super::files::OpenedFiles;
use super::ready::ReadyModel;
use crate::error::ApiError;

/// The little that can be read without asking the actor.
#[derive(Clone, Copy, Default)]
pub struct Status {
    pub has_worker: bool,
    pub opened_files: OpenedFiles,
}

#[derive(Default)]
pub struct Snapshot {
    pub loaded: Option<Arc<ReadyModel>>,
    pub is_loading: bool,
    /// This says why the last load failed, or that the model's workers keep crashing.
    pub problem: Option<ApiError>,
    pub faults: Faults,
    /// The model has been replaced or removed, and is finishing its requests.
    pub is_outgoing: bool,
    /// If no request comes.
    pub unloads_in: Option<Duration>,
    pub counters: Counters,
    /// That of the first worker that decodes.
    pub placement: LayerPlacement,
    /// Those of all workers.
    pub devices: Vec<DeviceLayers>,
    pub workers: Vec<WorkerStats>,
    pub outcomes: OutcomeCounts,
    pub requests: Vec<InFlightRequest>,
    /// The other requests have not started, or wait to go on after a preemption or a crash.
    pub running_requests: usize,
}

#[derive(Clone, Copy, Default)]
pub struct OutcomeCounts {
    pub completed: u64,
    pub cancelled: u64,
    pub refused: u64,
    pub failed: u64,
}

impl OutcomeCounts {
    pub fn count(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Completed => self.completed += 1,
            Outcome::Cancelled => self.cancelled += 1,
            Outcome::Refused => self.refused += 1,
            Outcome::Failed => self.failed += 1,
        }
    }
}
