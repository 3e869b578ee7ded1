//! One worker, as the ledger knows it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_container::Digest;
use jitllm_paging::{Geometry, Seat};
use jitllm_proto::pager::Terms;
use tokio::net::UnixStream;

/// A client that sends one request after another keeps its model busy across the gaps.
const LINGER: Duration = Duration::from_millis(200);
/// Frames move with demand, and moving them costs reads, so demand is sampled no more often than this.
const DEMAND_HOLDS: Duration = Duration::from_secs(2);
const ASK_AGAIN: Duration = Duration::from_millis(500);

/// What a session opens.
#[derive(Clone)]
pub struct Wish {
    pub name: String,
    pub digest: Digest,
    pub geometry: Arc<Geometry>,
    pub terms: Terms,
    /// Scratch, and the first page of KV.
    pub fixed_bytes: u64,
}

impl Wish {
    /// The part of the weights' budget that is the model's for as long as it is loaded.
    pub fn floor(&self, budget: u64) -> u64 {
        let kept = match self.terms {
            Terms { maxmem_bytes: Some(bytes), .. } => bytes,
            // A pinned model that does not fit must still leave its KV some room.
            Terms { pin: true, .. } => budget.saturating_sub(self.fixed_bytes) / 8 * 7,
            Terms { pin: false, .. } => 0,
        };
        kept.clamp(self.geometry.least_bytes(), self.geometry.weight_bytes)
    }

    /// Whether an operator has asked for its memory to be kept.
    pub fn is_firm(&self) -> bool {
        self.terms.pin || self.terms.maxmem_bytes.is_some()
    }

    pub fn claim(&self, budget: u64, reserved: u64) -> Claim {
        Claim { digest: self.digest, floor: self.floor(budget), reserved }
    }
}

/// Memory that can be had only by ending a session.
#[derive(Clone, Copy)]
pub struct Claim {
    pub digest: Digest,
    pub floor: u64,
    pub reserved: u64,
}

/// Sessions of one file share its frames.
pub fn total(claims: impl IntoIterator<Item = Claim>) -> u64 {
    let (mut floors, mut reserved) = (HashMap::new(), 0);
    for claim in claims {
        floors
            .entry(claim.digest)
            .and_modify(|floor| *floor = claim.floor.max(*floor))
            .or_insert(claim.floor);
        reserved += claim.reserved;
    }
    reserved + floors.values().sum::<u64>()
}

/// A session that has been let in.
pub struct Resident {
    pub wish: Wish,
    pub model: u64,
    pub seat: Arc<Seat>,
    pub socket: Arc<UnixStream>,
    pub desk: Option<usize>,
    /// KV and scratch that it may allocate.
    pub reserved: u64,
    /// More of that, for which frames are making way.
    pub promised: u64,
    /// KV without which it can do nothing, and which it was refused.
    pub lacks: u64,
    pub demand: (u64, Instant),
    /// Until its open has returned, the socket is for descriptors.
    pub may_be_asked_at: Option<Instant>,
}

impl Resident {
    pub fn claim(&self, budget: u64) -> Claim {
        self.wish.claim(budget, self.reserved + self.promised)
    }

    pub fn is_busy(&self) -> bool {
        self.seat.activity().idle_for < LINGER
    }

    pub fn sample_demand(&mut self) {
        let sequences = self.seat.activity().sequences;
        if sequences == 0 {
            self.lacks = 0;
        } else if self.demand.1.elapsed() > DEMAND_HOLDS {
            self.demand = (sequences.next_power_of_two(), Instant::now());
        }
    }

    pub fn ask_to_leave(&mut self, how: u8) {
        if self.may_be_asked_at.is_some_and(|at| at <= Instant::now()) {
            self.may_be_asked_at = Some(Instant::now() + ASK_AGAIN);
            let _ = self.socket.try_write(&[how]);
        }
    }
}
