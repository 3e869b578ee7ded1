//! The memory that a loaded model holds on to, and whether several can hold theirs together.

use std::collections::HashMap;

use jitllm_container::Digest;
use jitllm_sys::units::{size, size_at_least};

use crate::Geometry;

/// While memory is short, an idle worker cuts its KV to this part of the budget.
pub const IDLE_KV_SHARE: u64 = 8;

/// Memory that can be had only by ending a worker.
#[derive(Clone, Copy)]
pub struct Claim {
    pub digest: Digest,
    /// For weights.
    pub floor: u64,
    /// For KV and scratch.
    pub reserved: u64,
}

/// Workers of one file share its frames.
pub fn total(claims: impl IntoIterator<Item = Claim>) -> u64 {
    let mut floors = HashMap::new();
    let mut reserved = 0;
    for claim in claims {
        floors
            .entry(claim.digest)
            .and_modify(|floor| *floor = claim.floor.max(*floor))
            .or_insert(claim.floor);
        reserved += claim.reserved;
    }
    reserved + floors.values().sum::<u64>()
}

impl Geometry {
    /// What the weights keep for as long as the model is loaded. `room` is the budget less its scratch.
    pub fn floor(&self, maxmem: Option<u64>, pin: bool, room: u64) -> u64 {
        // A pinned model that does not fit must still leave its KV some room.
        let kept = maxmem.unwrap_or(if pin { room / 8 * 7 } else { 0 });
        kept.clamp(self.least_bytes(), self.host_bytes)
    }

    /// Says what to change if this model cannot have its claim beside those of `others`.
    pub fn check_room(
        &self,
        name: &str,
        maxmem: Option<u64>,
        own: Claim,
        others: &[Claim],
        budget: u64,
    ) -> Result<(), String> {
        if maxmem.is_some_and(|bytes| bytes < self.least_bytes()) {
            let least = size_at_least(self.least_bytes());
            return Err(format!(
                "-maxmem is below the smallest workable budget of {name}; raise it to {least} or more"
            ));
        }
        let needed = total(others.iter().copied().chain([own]));
        if needed <= budget {
            return Ok(());
        }
        let or_else = if own.floor > self.least_bytes() {
            ", or give it a lower -maxmem"
        } else {
            ""
        };
        let rest = match total(others.iter().copied()) {
            // Scratch may take an eighth of whatever is added.
            0 => format!(
                "; raise -host-mem to {}{or_else}",
                size_at_least(needed.div_ceil(7) * 8)
            ),
            // There is no such figure here, since a pin that pages takes most of what is added.
            kept => format!(
                ", beside {} that pins and -maxmem keep for other models; give those a lower -maxmem, or raise \
                 -host-mem{or_else}",
                size(kept)
            ),
        };
        let [budget, floor, reserved] = [budget, own.floor, own.reserved].map(size);
        Err(format!(
            "the budget of {budget} has no room for {name}, which needs {floor} for weights and {reserved} to compute{rest}"
        ))
    }
}
