//! Decides where a model's layers should be, from the settings and the memory that devices have.

use std::collections::BTreeMap;

use jitllm_devices::{Adapter, Candidate};

use crate::gpu::GpuFootprint;
use crate::selection::DeviceSelection;
use crate::split::{Offer, Placement, RoomToUse, Splitter};

/// Unless `-kv-mem` says more, layers leave room for the KV of this many tokens. A longer sequence
/// takes room from layers in steps of this size, so that they do not move for each turn of a chat.
pub(crate) const RESERVED_KV_TOKENS: usize = 4096;

/// What a device has for one model, including what that model already holds.
#[derive(Clone, Copy)]
pub struct DeviceMemory {
    pub free_bytes: u64,
    /// With those models gone that would give way.
    pub attainable_bytes: u64,
}

pub struct DeviceFailure {
    pub cause: String,
    /// The most that the device may be asked for from now on.
    pub ceiling: u64,
}

pub struct Placer {
    pub selection: DeviceSelection,
    /// By adapter.
    pub failures: BTreeMap<usize, DeviceFailure>,
    pub(crate) footprint: GpuFootprint,
    pub(crate) offers: Vec<Offer>,
    /// The KV pool that layers must leave room for.
    least_blocks: usize,
}

impl Placer {
    pub fn new(footprint: GpuFootprint, selection: DeviceSelection, least_blocks: usize) -> Self {
        Self {
            selection,
            failures: BTreeMap::new(),
            footprint,
            offers: Vec::new(),
            least_blocks,
        }
    }

    /// `memory` has an entry for each of the selection's candidates.
    pub fn set_memory(&mut self, memory: &[DeviceMemory]) {
        self.offers = self.offers_from(memory);
    }

    /// Notes that an adapter has less than it seemed to.
    pub fn lower_memory(&mut self, adapter: usize, bytes: u64) {
        for offer in self
            .offers
            .iter_mut()
            .filter(|offer| offer.adapter == adapter)
        {
            offer.attainable_bytes = offer.attainable_bytes.min(bytes);
            offer.free_bytes = offer.free_bytes.min(offer.attainable_bytes);
        }
    }

    /// Notes that so much of an adapter's memory is of no use to layers.
    pub fn set_aside(&mut self, adapter: usize, bytes: u64) {
        for offer in self
            .offers
            .iter_mut()
            .filter(|offer| offer.adapter == adapter)
        {
            offer.attainable_bytes = offer.attainable_bytes.saturating_sub(bytes);
            offer.free_bytes = offer.free_bytes.saturating_sub(bytes);
        }
    }

    /// The first adapter in use that has so much free beside its layers.
    pub fn adapter_with_room(&self, placement: &Placement, bytes: u64) -> Option<usize> {
        let mut used = self
            .device_bytes(placement)
            .map(|(adapter, own)| (adapter.index, own));
        let has_room = |(adapter, own): &(usize, u64)| {
            let mut offers = self.offers.iter();
            offers.any(|offer| offer.adapter == *adapter && own + bytes <= offer.free_bytes)
        };
        used.find(has_room).map(|(adapter, _)| adapter)
    }

    /// The fastest placement, while sequences need `needed_blocks` of KV.
    pub fn best(&self, needed_blocks: usize) -> Placement {
        self.best_of(&self.offers, needed_blocks)
    }

    fn best_of(&self, offers: &[Offer], needed_blocks: usize) -> Placement {
        let splitter = self.splitter(offers);
        let layers = self.wanted_layers();
        let blocks = self.pool_blocks(needed_blocks);
        match self.stated_host_experts() {
            Some(host_experts) => splitter.split(layers, blocks, host_experts),
            None => splitter.fastest_split(layers, blocks),
        }
    }

    pub fn is_faster(&self, placement: &Placement, other: &Placement) -> bool {
        match self.stated_host_experts() {
            Some(_) => placement.gpu_layers() > other.gpu_layers(),
            None => self.footprint.host_cost(placement) < self.footprint.host_cost(other),
        }
    }

    pub(crate) fn stated_host_experts(&self) -> Option<usize> {
        match self.footprint.has_experts() {
            true => self.selection.settings.stated_host_experts(),
            false => Some(0),
        }
    }

    /// Whether the devices can hold this placement, if need be by other models giving way.
    pub fn fits(&self, placement: &Placement) -> bool {
        self.splitter(&self.offers).fits(
            &placement.stages,
            placement.kv_blocks,
            RoomToUse::Attainable,
        )
    }

    /// The largest KV pool beside the same layers. Other models give way only for `needed`.
    pub fn largest_pool(&self, placement: &Placement, needed: usize, wanted: usize) -> usize {
        let splitter = self.splitter(&self.offers);
        let from_free = splitter.most_blocks(&placement.stages, wanted, RoomToUse::Free);
        from_free.max(splitter.most_blocks(&placement.stages, needed, RoomToUse::Attainable))
    }

    /// Whether, with this memory, only other models keep layers on the host.
    pub fn is_blocked_by_others(&self, memory: &[DeviceMemory], needed_blocks: usize) -> bool {
        let offers = self.offers_from(memory);
        !self.is_short(&self.best_of(&offers, needed_blocks))
            && offers
                .iter()
                .any(|offer| offer.free_bytes < offer.attainable_bytes)
    }

    /// Whether less is on GPUs than was asked for.
    pub fn is_short(&self, placement: &Placement) -> bool {
        placement.gpu_layers() < self.wanted_layers()
            || self.stated_host_experts().is_none() && placement.host_expert_layers() > 0
    }

    /// Whether more free memory would move layers to GPUs.
    pub fn may_gain(&self, placement: &Placement) -> bool {
        self.is_short(placement) && !self.selection.candidates().is_empty()
    }

    /// Whether `-require-gpu` forbids computing like this.
    pub fn forbids(&self, placement: &Placement) -> bool {
        self.selection.settings.require_gpu && self.is_short(placement)
    }

    pub fn host_layers(&self, placement: &Placement) -> usize {
        self.footprint.layers() - placement.gpu_layers()
    }

    /// Each adapter in use, with the bytes that it holds.
    pub fn device_bytes<'a>(
        &'a self,
        placement: &'a Placement,
    ) -> impl Iterator<Item = (&'a Adapter, u64)> {
        placement.stages.iter().filter_map(|stage| {
            let adapter = self
                .selection
                .adapters()
                .find(|adapter| adapter.index == stage.adapter)?;
            Some((adapter, self.footprint.bytes(stage, placement.kv_blocks)))
        })
    }

    /// The KV pool to leave room for, while sequences need `needed_blocks`.
    pub fn pool_blocks(&self, needed_blocks: usize) -> usize {
        let mut blocks = self.least_blocks;
        if needed_blocks > blocks {
            blocks = needed_blocks.next_multiple_of(self.footprint.blocks_for(RESERVED_KV_TOKENS));
        }
        let can_bind = |blocks| {
            let bytes = self.footprint.binding_bytes(blocks);
            self.offers.iter().all(|offer| bytes <= offer.binding_bytes)
        };
        while blocks > needed_blocks && !can_bind(blocks) {
            blocks = blocks * 7 / 8;
        }
        blocks.max(needed_blocks).max(self.footprint.blocks_for(1))
    }

    pub(crate) fn wanted_layers(&self) -> usize {
        let settings = &self.selection.settings;
        let asked = settings
            .gpu_layers
            .map_or(usize::MAX, |layers| layers as usize);
        if settings.uses_gpus() {
            // Layers that share keys and values move together, or not at all.
            let all = self.footprint.layers();
            let mut counts = (0..=asked.min(all)).rev();
            counts
                .find(|count| self.footprint.can_split_at(all - count))
                .unwrap_or(0)
        } else {
            0
        }
    }

    fn offers_from(&self, memory: &[DeviceMemory]) -> Vec<Offer> {
        let offer = |(candidate, memory): (&Candidate, &DeviceMemory)| {
            let failure = self.failures.get(&candidate.adapter.index);
            let ceiling = failure.map_or(u64::MAX, |failure| failure.ceiling);
            let ceiling = ceiling.min(candidate.stated_bytes.unwrap_or(u64::MAX));
            Offer {
                adapter: candidate.adapter.index,
                free_bytes: memory.free_bytes.min(ceiling),
                attainable_bytes: memory.attainable_bytes.min(ceiling),
                binding_bytes: candidate.adapter.binding_bytes,
            }
        };
        self.selection
            .candidates()
            .iter()
            .zip(memory)
            .map(offer)
            .collect()
    }

    fn splitter<'a>(&'a self, offers: &'a [Offer]) -> Splitter<'a> {
        Splitter {
            footprint: &self.footprint,
            offers,
            spread: self.selection.found.spread,
        }
    }
}
