//! How much memory a worker takes beside its weights.

use jitllm_container::{ModelFile, ModelSpec};
use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::worker::Load;

use crate::disk_cache::DiskCache;
use crate::model::{Capacity, Scratch, chunk_tokens, kv_shape};
use crate::placement::{Placer, Wish, least_pages};

/// Steps are made smaller until their buffers take this part of the budget, but not below a page of tokens.
const SCRATCH_SHARE: u64 = 8;

#[derive(Clone, Copy)]
pub struct Footprint {
    pub(crate) capacity: Capacity,
    /// Scratch, and the first page of KV.
    pub fixed_bytes: u64,
    budget: u64,
}

impl Footprint {
    /// `budget` is the pager's.
    pub fn of(spec: &ModelSpec, load: &Load, budget: u64) -> Self {
        let context = load.context as usize;
        let threads = load.threads as usize;
        let tokens = (load.max_batch as usize + chunk_tokens(spec)).min(
            load.max_batch_tokens
                .map_or(usize::MAX, |most| most as usize),
        );
        // An encoder takes each text in one step.
        let least = if spec.traits.encoder { context } else { 1 };
        let mut capacity = Capacity {
            tokens: tokens.max(least),
            context,
            threads,
        };
        while capacity.tokens > least.max(PAGE_TOKENS)
            && Scratch::bytes(spec, capacity) as u64 > budget / SCRATCH_SHARE
        {
            capacity.tokens = least.max((capacity.tokens - 1) / PAGE_TOKENS * PAGE_TOKENS);
        }
        let page_bytes = kv_shape(spec).page_bytes();
        let fixed_bytes = Scratch::bytes(spec, capacity)
            + load
                .disk_cache
                .as_ref()
                .map_or(0, |_| DiskCache::bytes(page_bytes, context))
            + page_bytes;
        Self {
            capacity,
            fixed_bytes: fixed_bytes as u64,
            budget,
        }
    }

    /// The most pages that the KV pool may have, and a placer that leaves room for a start on them.
    pub(crate) fn pool(
        &self,
        file: &ModelFile,
        load: &Load,
        floor_bytes: u64,
        wish: Wish,
    ) -> (usize, Placer) {
        let page_bytes = kv_shape(file.spec()).page_bytes();
        let context = self.capacity.context;
        let weight_bytes = file
            .weight_bytes()
            .min(load.maxmem_bytes.unwrap_or(u64::MAX));
        let [spare, unclaimed] = [weight_bytes, floor_bytes]
            .map(|bytes| self.budget.saturating_sub(self.fixed_bytes + bytes));
        let stated_pages = load.kv_bytes.map(|bytes| bytes as usize / page_bytes);
        let on_devices = wish.own_bytes().saturating_sub(file.weight_bytes()) as usize / page_bytes;
        let most_pages = match stated_pages {
            Some(pages) => pages.min(on_devices.max(unclaimed as usize / page_bytes + 1)),
            None => default_pages(spare, unclaimed, page_bytes, context)
                .max(on_devices.min(useful_pages(context))),
        };
        let on_device = jitllm_gpu::Footprint::of(file, self.capacity.on_device());
        (
            most_pages,
            Placer::new(
                on_device,
                wish,
                least_pages(context, stated_pages).min(most_pages),
            ),
        )
    }
}

/// A third of what the weights leave. Less than one context would refuse prompts for which there is memory, so for
/// that much, up to half of `unclaimed` may come from frames.
fn default_pages(spare: u64, unclaimed: u64, page_bytes: usize, context: usize) -> usize {
    let [spare, unclaimed] = [spare, unclaimed].map(|bytes| bytes as usize / page_bytes + 1);
    (spare / 3)
        .clamp(context.div_ceil(PAGE_TOKENS), useful_pages(context))
        .min(spare.max(unclaimed / 2))
        .min(unclaimed)
}

/// More than 32 contexts would only hoard old prompts.
fn useful_pages(context: usize) -> usize {
    32 * context.div_ceil(PAGE_TOKENS).max(64)
}
