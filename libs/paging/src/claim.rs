//! Adds up the memory that loaded models hold on to, and checks whether it fits in the budget.

use std::collections::HashMap;

use jitllm_container::Digest;
use jitllm_sys::units::{size, size_at_least};

use crate::WeightLayout;

/// While memory is short, an idle worker trims its KV cache to the budget divided by this.
pub const IDLE_KV_DIVISOR: u64 = 8;
/// A worker is admitted beside others only if the budget divided by this is left for its KV cache.
pub const HEADROOM_DIVISOR: u64 = 16;

/// Memory that the pager can get back only by ending a worker.
#[derive(Clone, Copy)]
pub struct Claim {
    pub digest: Digest,
    /// The NUMA node, if the weights are that node's own copy.
    pub node: Option<u32>,
    /// The least that its weights keep.
    pub floor: u64,
    /// Its KV cache and scratch memory.
    pub reserved: u64,
}

/// The sum of some claims. Workers of one file share its frames, so those count only once.
pub fn claimed_bytes(claims: impl IntoIterator<Item = Claim>) -> u64 {
    let mut floors = HashMap::new();
    let mut reserved = 0;
    for claim in claims {
        let floor = floors.entry((claim.digest, claim.node)).or_insert(0);
        *floor = claim.floor.max(*floor);
        reserved += claim.reserved;
    }
    reserved + floors.values().sum::<u64>()
}

impl WeightLayout {
    /// What the weights keep for as long as the model is loaded. `room` is the budget less its
    /// scratch.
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
                "-maxmem is below the smallest workable budget of {name}; raise it to {least} or \
                 more"
            ));
        }
        let needed = claimed_bytes(others.iter().copied().chain([own]));
        if needed <= budget {
            return Ok(());
        }
        let or_else = if own.floor > self.least_bytes() {
            ", or give it a lower -maxmem"
        } else {
            ""
        };
        let rest = match claimed_bytes(others.iter().copied()) {
            // Scratch memory grows with the budget, and may take an eighth of what is added.
            0 => format!(
                "; raise -host-mem to {}{or_else}",
                size_at_least(needed.div_ceil(7) * 8)
            ),
            // No figure is suggested here, because a pinned model that pages would take most of
            // what is added.
            kept => format!(
                ", beside {} that pins and -maxmem keep for other models; give those a lower \
                 -maxmem, or raise -host-mem{or_else}",
                size(kept)
            ),
        };
        let budget = size(budget);
        let floor = size(own.floor);
        let reserved = size(own.reserved);
        Err(format!(
            "the budget of {budget} has no room for {name}, which needs {floor} for weights and \
             {reserved} to compute{rest}"
        ))
    }
}
