//! One worker, as the ledger knows it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_container::Digest;
use jitllm_paging::{Claim, Geometry, IDLE_KV_SHARE, LeaseTable};
use jitllm_proto::pager::WeightLimits;
use tokio::net::UnixStream;

use super::devices::Tenancy;

/// A client that sends one request after another keeps its model busy across the gaps.
const LINGER: Duration = Duration::from_millis(200);
/// Frames move with demand, and moving them costs reads, so demand is sampled no more often than this.
const DEMAND_HOLDS: Duration = Duration::from_secs(2);
/// A worker repeats its call for KV for as long as it lacks some.
const LACK_HOLDS: Duration = Duration::from_secs(2);
const ASK_AGAIN: Duration = Duration::from_millis(500);

/// What a session opens.
#[derive(Clone)]
pub struct Wish {
    pub name: String,
    pub digest: Digest,
    pub geometry: Arc<Geometry>,
    pub terms: WeightLimits,
    /// Scratch, and the first page of KV.
    pub fixed_bytes: u64,
}

impl Wish {
    pub fn floor(&self, budget: u64) -> u64 {
        self.geometry.floor(
            self.terms.maxmem_bytes,
            self.terms.pin,
            budget.saturating_sub(self.fixed_bytes),
        )
    }

    /// Whether an operator has asked for its memory to be kept.
    pub fn is_firm(&self) -> bool {
        self.terms.pin || self.terms.maxmem_bytes.is_some()
    }

    pub fn claim(&self, budget: u64, reserved: u64) -> Claim {
        Claim {
            digest: self.digest,
            floor: self.floor(budget),
            reserved,
        }
    }
}

/// A session that has been let in.
pub struct Resident {
    pub wish: Wish,
    pub model: u64,
    pub lease_table: Arc<LeaseTable>,
    pub socket: Arc<UnixStream>,
    pub turn_slot: Option<usize>,
    /// KV and scratch that it may allocate.
    pub reserved: u64,
    /// More of that, for which frames are making way.
    pub promised: u64,
    /// KV without which it can do nothing, and which it was refused.
    pub lacks: u64,
    pub asked_for_kv_at: Instant,
    pub demand: (u64, Instant),
    /// Work that ended before this does not linger, or it would undo the rebalancing.
    pub rebalanced_at: Option<Instant>,
    /// Until its open has returned, the socket is for descriptors.
    pub may_be_asked_at: Option<Instant>,
    pub gpus: Tenancy,
    /// Its geometry with all blocks on the host.
    pub whole: Arc<Geometry>,
}

impl Resident {
    pub fn claim(&self, budget: u64) -> Claim {
        self.wish.claim(budget, self.reserved + self.promised)
    }

    /// Without the KV that it gives up when it is idle and memory is short.
    pub fn lasting_claim(&self, budget: u64) -> Claim {
        let reserved =
            (self.reserved + self.promised).min(self.steady_bytes() + budget / IDLE_KV_SHARE);
        self.wish.claim(budget, reserved)
    }

    pub fn is_busy(&self) -> bool {
        self.lease_table.activity().idle_for
            <= self
                .rebalanced_at
                .map_or(LINGER, |at| at.elapsed().min(LINGER))
    }

    pub fn sample_demand(&mut self) {
        let sequences = self.lease_table.activity().sequences;
        if sequences == 0 || self.asked_for_kv_at.elapsed() > LACK_HOLDS {
            self.lacks = 0;
        }
        if sequences > 0 && self.demand.1.elapsed() > DEMAND_HOLDS {
            self.demand = (sequences.next_power_of_two(), Instant::now());
        }
    }

    pub fn tell(&self, notice: u8) {
        let _ = self.socket.try_write(&[notice]);
    }

    pub fn ask(&mut self, notice: u8) {
        if self.may_be_asked_at.is_some_and(|at| at <= Instant::now()) {
            self.may_be_asked_at = Some(Instant::now() + ASK_AGAIN);
            self.tell(notice);
        }
    }
}
