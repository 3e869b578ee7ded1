//! How much memory a worker takes beside its weights.

use jitllm_container::ModelSpec;
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::worker::Load;

use crate::disk_cache::DiskCache;
use crate::model::{Capacity, Scratch, chunk_tokens, kv_shape};

/// Steps are made smaller until their buffers take this part of the budget, but not below a page of tokens.
const SCRATCH_SHARE: u64 = 8;

pub struct Footprint {
    pub(crate) capacity: Capacity,
    /// Scratch, and the first page of KV.
    pub fixed_bytes: u64,
}

impl Footprint {
    /// `budget` is the pager's.
    pub fn of(spec: &ModelSpec, load: &Load, budget: u64) -> Self {
        let (context, threads) = (load.context as usize, load.threads as usize);
        let tokens = (load.max_batch as usize + chunk_tokens(spec))
            .min(load.max_batch_tokens.map_or(usize::MAX, |most| most as usize));
        // An encoder takes each text in one step.
        let least = if spec.traits.encoder { context } else { 1 };
        let mut capacity = Capacity { tokens: tokens.max(least), context, threads };
        while capacity.tokens > least.max(PAGE_TOKENS)
            && Scratch::bytes(spec, capacity) as u64 > budget / SCRATCH_SHARE
        {
            capacity.tokens = least.max((capacity.tokens - 1) / PAGE_TOKENS * PAGE_TOKENS);
        }
        let page_bytes = kv_shape(spec).page_bytes();
        let fixed_bytes = Scratch::bytes(spec, capacity)
            + load.disk_cache.as_ref().map_or(0, |_| DiskCache::bytes(page_bytes, context))
            + page_bytes;
        Self { capacity, fixed_bytes: fixed_bytes as u64 }
    }
}
