//! Tells the operator where the layers are, and why any are on the host.

use jitllm_devices::{Adapter, Kind, NO_GPU};
use jitllm_sys::units::size;

use crate::placer::Placer;
use crate::split::{Placement, Stage};

#[derive(Clone, Default, PartialEq)]
pub struct PlacementReport {
    /// These come first, and then each device's.
    pub host_layers: usize,
    /// So many of the devices' first layers have their experts on the host.
    pub host_expert_layers: usize,
    pub devices: Vec<DeviceLayers>,
    /// Why layers are on the host although a GPU exists, and what to do.
    pub note: Option<String>,
    /// Whether less is on GPUs than was asked for.
    pub is_short: bool,
}

#[derive(Clone, PartialEq)]
pub struct DeviceLayers {
    pub id: String,
    pub name: String,
    pub layers: usize,
    pub bytes: u64,
}

impl Placer {
    pub fn report(&self, placement: &Placement, needed_blocks: usize) -> PlacementReport {
        let stages = self.device_bytes(placement).zip(&placement.stages);
        let devices = stages.map(|((adapter, bytes), stage)| DeviceLayers {
            id: adapter.id(),
            name: adapter.name.clone(),
            layers: stage.layers.len(),
            bytes,
        });
        let notes = self.notes(placement, needed_blocks);
        PlacementReport {
            host_layers: self.host_layers(placement),
            host_expert_layers: placement.host_expert_layers(),
            devices: devices.collect(),
            note: (!notes.is_empty()).then(|| notes.join(". Also, ")),
            is_short: self.is_short(placement),
        }
    }

    fn notes(&self, placement: &Placement, needed_blocks: usize) -> Vec<String> {
        let mut notes = Vec::new();
        for (adapter, failure) in &self.failures {
            notes.push(format!(
                "vulkan:{adapter} failed: {}; it is tried again later, or at once by \
                 `jitllm-cli place -rebalance`",
                failure.cause
            ));
        }
        notes.extend(self.selection.found.note.clone());
        let has_candidates = !self.selection.candidates().is_empty();
        if self.may_gain(placement) && self.failures.is_empty() {
            notes.push(self.lack_of_room(needed_blocks));
        } else if !self.is_short(placement) && has_candidates && self.host_layers(placement) > 0 {
            notes.push(format!(
                "-gpu-layers is {}; raise it to move more",
                placement.gpu_layers()
            ));
        } else if self.forbids(placement) && notes.is_empty() {
            notes.push(NO_GPU.into());
        }
        let mut adapters = self.device_bytes(placement).map(|(adapter, _)| adapter);
        if let Some(adapter) = adapters.find(|adapter| adapter.kind == Kind::Software) {
            notes.push(format!(
                "{} is a software driver; -devices cpu is faster",
                adapter.id()
            ));
        }
        notes
    }

    fn lack_of_room(&self, needed_blocks: usize) -> String {
        let kv_blocks = self.pool_blocks(needed_blocks);
        let buffer = self.footprint.binding_bytes(kv_blocks);
        if let Some(offer) = self
            .offers
            .iter()
            .find(|offer| offer.binding_bytes < buffer)
        {
            return format!(
                "a buffer of {} is more than the {} that vulkan:{} can bind; lower -max-seq or \
                 -max-batch-tokens",
                size(buffer),
                size(offer.binding_bytes),
                offer.adapter
            );
        }
        let wanted = self.wanted_layers();
        let end = self.footprint.layers();
        let host_experts = self.stated_host_experts().unwrap_or(0);
        let stage = Stage::new(0, end - wanted..end, host_experts);
        let needed = size(self.footprint.bytes(&stage, kv_blocks));
        let tokens = self.footprint.tokens_in(kv_blocks);
        let offers = self.offers.iter().map(|offer| {
            format!(
                "vulkan:{} has {}",
                offer.adapter,
                size(offer.attainable_bytes)
            )
        });
        let offers = offers.collect::<Vec<_>>().join(" and ");
        let shares_memory = self.selection.adapters().any(Adapter::shares_host_memory);
        let also = if shares_memory { " and -host-mem" } else { "" };
        format!(
            "{wanted} blocks with KV for {tokens} tokens need {needed}, and {offers} for this \
             model; unload other models, raise the budget in -devices{also}, or lower -kv-mem"
        )
    }
}
