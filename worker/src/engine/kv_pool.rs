//! The size of the KV pool, which is reserved from the pager as it grows.

use std::time::{Duration, Instant};

use jitllm_paging::IDLE_KV_DIVISOR;

use super::Engine;
use crate::Error;
use crate::cache::Shortage;

/// KV is reserved in steps of at least this, so that calls to the pager are rare.
const GROWTH_BYTES: u64 = 16 << 20;
/// How long a refusal by the pager is taken to hold.
const REFUSAL_HOLDS: Duration = Duration::from_millis(100);

pub struct PoolGrowth {
    pub most_blocks: usize,
    /// These were paid for when the worker started.
    pub first_blocks: usize,
    /// For the host's part of the other blocks.
    pub reserved_bytes: u64,
    pub refusal: Option<Refusal>,
    /// Since when some sequence could not run even alone.
    pub starved_since: Option<Instant>,
}

/// The pool got less than was asked for.
#[derive(Clone, Copy)]
pub struct Refusal {
    at: Instant,
    /// Whether that was less than was needed too.
    left_need: bool,
}

impl PoolGrowth {
    pub fn new(most_blocks: usize, first_blocks: usize) -> Self {
        Self {
            most_blocks,
            first_blocks,
            reserved_bytes: 0,
            refusal: None,
            starved_since: None,
        }
    }

    fn is_worth_asking(&self, shortage: Shortage) -> bool {
        let holds = |refusal: Refusal| {
            refusal.at.elapsed() < REFUSAL_HOLDS && (refusal.left_need || shortage.needed == 0)
        };
        shortage.wanted > 0 && !self.refusal.is_some_and(holds)
    }
}

impl Engine {
    pub(super) fn grow_pool(&mut self) -> Result<(), Error> {
        if self.scheduler.cache.total_blocks() >= self.growth.most_blocks {
            return Ok(());
        }
        let mut shortage = self.scheduler.shortage();
        if let Some(speculator) = &self.drafting.speculator {
            let for_drafts = self
                .scheduler
                .cache
                .shortage_for_drafts(speculator.most_tokens());
            shortage.wanted = shortage.wanted.max(for_drafts);
        }
        // No model has to leave, and no request waits, for the sake of a draft.
        if self.is_drafter() {
            shortage.required = 0;
        }
        if shortage.required == 0 {
            self.growth.starved_since = None;
        }
        if !self.growth.is_worth_asking(shortage) {
            return Ok(());
        }
        if self.unused_gpu_blocks() > 0 {
            return self.grow_host_pool(shortage);
        }
        self.grow_gpu_pools(shortage)?;
        let refusal = Refusal {
            at: Instant::now(),
            left_need: shortage.needed > 0,
        };
        self.growth.refusal = (self.unused_gpu_blocks() == 0).then_some(refusal);
        self.grow_pool()
    }

    /// Call it when there is no work. If memory is short, it gives most of the cache back.
    pub(super) fn trim_pool(&mut self) -> Result<(), Error> {
        let block_bytes = self.runner.cpu.block_bytes();
        if block_bytes == 0 || !self.runner.pages().memory_is_contested() {
            return Ok(());
        }
        let further = (self.pager.budget / IDLE_KV_DIVISOR) as usize / block_bytes;
        let kept = self.growth.first_blocks + further;
        if self.scheduler.cache.shrink_to(kept) {
            self.runner.cpu.free_blocks_after(kept);
            self.pager.resize(
                &mut self.growth.reserved_bytes,
                (further * block_bytes) as u64,
            )?;
        }
        Ok(())
    }

    /// Makes the reservation that of a pool of `blocks`. False if it cannot grow that far.
    pub(super) fn reserve_for_blocks(&mut self, blocks: usize) -> Result<bool, Error> {
        let bytes = blocks.saturating_sub(self.growth.first_blocks) * self.runner.cpu.block_bytes();
        self.pager
            .resize(&mut self.growth.reserved_bytes, bytes as u64)
    }

    /// By how much the pool can grow before the GPUs' pools must.
    fn unused_gpu_blocks(&self) -> usize {
        let placement = self.runner.placement();
        if placement.stages.is_empty() {
            return usize::MAX;
        }
        placement
            .kv_blocks
            .saturating_sub(self.scheduler.cache.total_blocks())
    }

    fn grow_host_pool(&mut self, shortage: Shortage) -> Result<(), Error> {
        let room = self
            .unused_gpu_blocks()
            .min(self.growth.most_blocks - self.scheduler.cache.total_blocks());
        let block_bytes = self.runner.cpu.block_bytes();
        if block_bytes == 0 {
            self.scheduler.cache.grow(room);
            return Ok(());
        }
        let least_step = GROWTH_BYTES.min(self.pager.budget / 64) as usize / block_bytes;
        let asked = Shortage {
            wanted: shortage.wanted.max(least_step).min(room),
            needed: shortage.needed.min(room),
            required: shortage.required.min(room),
        };
        let grant = self.pager.reserve_blocks(block_bytes as u64, asked)?;
        self.scheduler.cache.grow(grant.blocks);
        self.growth.reserved_bytes += (grant.blocks * block_bytes) as u64;
        let refusal = Refusal {
            at: Instant::now(),
            left_need: grant.blocks < asked.needed,
        };
        self.growth.refusal = (grant.blocks < asked.wanted).then_some(refusal);
        if grant.blocks >= asked.required {
            self.growth.starved_since = None;
        } else if grant.can_never_fit
            || jitllm_clock::awake_since(
                *self.growth.starved_since.get_or_insert_with(Instant::now),
            ) > self.settings.patience
        {
            self.scheduler.fail_longest(&mut self.runner);
        }
        Ok(())
    }

    /// For the required blocks, layers make room by moving to the host.
    fn grow_gpu_pools(&mut self, shortage: Shortage) -> Result<(), Error> {
        let total = self.scheduler.cache.total_blocks();
        let placement = self.runner.placement().clone();
        let now = placement.kv_blocks;
        // Growing copies the pool, so it doubles.
        let wanted = (total + shortage.wanted)
            .max(2 * now)
            .min(self.growth.most_blocks);
        let needed = total + shortage.needed;
        let needed = if needed > now {
            needed.max(now / 4 * 5).min(wanted)
        } else {
            0
        };
        let blocks = self
            .devices
            .reserve_blocks(&mut self.pager, &placement, needed, wanted)?;
        if blocks < total + shortage.required || !self.devices.placer.fits(&placement) {
            return self.reconsider();
        }
        if blocks > now {
            if let Err(error) = self.runner.grow_gpu_pools(blocks) {
                return self.fall_back(error);
            }
            self.placement = self.devices.placer.report(self.runner.placement(), blocks);
        }
        self.devices
            .commit(&mut self.pager, self.runner.placement())
    }
}
