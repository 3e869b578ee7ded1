//! What the ledger knows about one worker.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use jitllm_container::Digest;
use jitllm_paging::{Activity, Claim, IDLE_KV_DIVISOR, LeaseTable, WeightLayout};
use jitllm_proto::pager::{Predecessor, WeightLimits};

use super::ModelId;
use super::device_holdings::DeviceHoldings;
use super::kept_state::StateFiles;

/// A worker counts as busy for this long after its last sequence. A client that sends one request
/// after another thus keeps its model busy across the gaps.
const BUSY_GRACE: Duration = Duration::from_millis(200);
/// Frames follow demand, and moving them costs disk reads, so demand is sampled only this often.
const DEMAND_SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// A worker keeps asking for KV memory while it lacks some, so a refusal is forgotten after this.
const MISSING_KV_EXPIRY: Duration = Duration::from_secs(2);
/// The shortest time between two requests for a worker's memory.
const ASK_INTERVAL: Duration = Duration::from_millis(500);

/// The model that a session opens, and the memory that it needs for that.
#[derive(Clone)]
pub struct ModelNeeds {
    /// The file's path, for messages.
    pub name: String,
    pub digest: Digest,
    /// The NUMA node that is to hold a copy of its own.
    pub node: Option<u32>,
    pub weight_layout: Arc<WeightLayout>,
    pub limits: WeightLimits,
    /// Scratch memory and the first KV block, which the worker holds for as long as it runs.
    pub fixed_bytes: u64,
    /// Whether its KV pool outlives it.
    pub keeps_state: bool,
    pub predecessor: Option<Predecessor>,
    /// The file under a shared lock, which tells `jitllm rm` that it is in use. The session holds
    /// it, because frames and their descriptor stay cached after their last worker has left.
    pub _in_use: Option<Arc<File>>,
}

impl ModelNeeds {
    /// The memory for weights that nothing can take away while the model is loaded.
    pub fn floor(&self, budget: u64) -> u64 {
        let room = budget.saturating_sub(self.fixed_bytes);
        self.weight_layout
            .floor(self.limits.maxmem_bytes, self.limits.pin, room)
    }

    /// Whether an operator has asked for its memory to be kept, with `-pin` or `-maxmem`.
    pub fn is_guaranteed(&self) -> bool {
        self.limits.pin || self.limits.maxmem_bytes.is_some()
    }

    pub fn claim(&self, budget: u64, reserved: u64) -> Claim {
        Claim {
            digest: self.digest,
            node: self.node,
            floor: self.floor(budget),
            reserved,
        }
    }
}

/// A worker that has connected, but has not been admitted yet.
pub struct PendingSession {
    pub socket: UnixStream,
    /// Set once it has asked to open a model, and so is waiting in line.
    pub needs: Option<ModelNeeds>,
}

/// A worker that has been admitted.
pub struct Session {
    pub needs: ModelNeeds,
    pub model: ModelId,
    pub lease_table: Arc<LeaseTable>,
    pub socket: UnixStream,
    pub state_files: StateFiles,
    /// The ledger's time, and what the lease table said then.
    pub now: Duration,
    pub activity: Activity,
    pub turn_slot: Option<usize>,
    /// KV and scratch memory that it may allocate.
    pub reserved_bytes: u64,
    /// What will be added to `reserved_bytes` once enough frames have been freed.
    pub promised_bytes: u64,
    /// KV memory that it was refused, and without which it cannot go on.
    pub missing_kv_bytes: u64,
    pub asked_for_kv_at: Duration,
    /// How many sequences it had at the last sample, rounded up to a power of two.
    pub sampled_demand: u64,
    pub demand_sampled_at: Duration,
    /// Work that ended before this gets no [`BUSY_GRACE`], which would undo the rebalancing.
    pub rebalanced_at: Option<Duration>,
    /// `None` until its `Open` call has returned, because the socket carries descriptors until
    /// then.
    pub may_be_asked_at: Option<Duration>,
    pub devices: DeviceHoldings,
    /// The model's weight_layout with all layers on the host.
    pub full_geometry: Arc<WeightLayout>,
}

impl Session {
    pub fn is_pinned(&self) -> bool {
        self.needs.limits.pin
    }

    pub fn claim(&self, budget: u64) -> Claim {
        self.needs
            .claim(budget, self.reserved_bytes + self.promised_bytes)
    }

    /// Its claim without the KV memory that it gives up when it is idle and memory is short.
    pub fn idle_claim(&self, budget: u64) -> Claim {
        let kept = self.untrimmable_bytes() + budget / IDLE_KV_DIVISOR;
        let reserved = kept.min(self.reserved_bytes + self.promised_bytes);
        self.needs.claim(budget, reserved)
    }

    /// The part of its reservation that trimming the host's KV cache does not free.
    pub fn untrimmable_bytes(&self) -> u64 {
        self.needs.fixed_bytes + self.devices.bytes_in_host_memory()
    }

    pub fn idle_for(&self) -> Duration {
        self.activity.idle_for
    }

    pub fn is_busy(&self) -> bool {
        let grace = match self.rebalanced_at {
            Some(at) => (self.now - at).min(BUSY_GRACE),
            None => BUSY_GRACE,
        };
        self.idle_for() <= grace
    }

    /// Its weight when busy models share memory. Zero if it is idle.
    pub fn current_demand(&self) -> f64 {
        if self.is_busy() {
            self.sampled_demand as f64
        } else {
            0.0
        }
    }

    /// How much it was used in the last minutes.
    pub fn recent_demand(&self) -> f64 {
        self.activity.recent_demand
    }

    /// Its rank when GPUs are contested: busy workers come first, and then the most used.
    pub fn device_priority(&self) -> (bool, f64) {
        (self.is_busy(), self.recent_demand())
    }

    pub fn sample_demand(&mut self) {
        let sequences = self.activity.sequences;
        if sequences == 0 || self.now - self.asked_for_kv_at > MISSING_KV_EXPIRY {
            self.missing_kv_bytes = 0;
        }
        if sequences > 0 && self.now - self.demand_sampled_at > DEMAND_SAMPLE_INTERVAL {
            self.sampled_demand = sequences.next_power_of_two();
            self.demand_sampled_at = self.now;
        }
    }

    /// The prefix cache on a GPU that it would give up even if it is pinned. Zero while it is busy.
    pub fn idle_cache_on(&self, device: &str) -> u64 {
        if self.is_busy() {
            0
        } else {
            self.devices.grown_kv(device)
        }
    }

    /// Sends the worker one of the protocol's notices, such as `TRIM_KV`.
    pub fn notify(&self, notice: u8) {
        let _ = (&self.socket).write(&[notice]);
    }

    /// Sends a notice that asks for memory, unless the worker was asked a moment ago.
    pub fn ask(&mut self, notice: u8) {
        if self.may_be_asked_at.is_some_and(|at| at <= self.now) {
            self.may_be_asked_at = Some(self.now + ASK_INTERVAL);
            self.notify(notice);
        }
    }
}
