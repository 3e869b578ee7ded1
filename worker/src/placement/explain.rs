//! Where the blocks are or would be, and why.

use jitllm_container::ModelFile;
use jitllm_devices::Kind;
use jitllm_paging::Geometry;
use jitllm_proto::pager::Room;
use jitllm_proto::worker::{DeviceLayers, LayerPlacement, Load};
use jitllm_sys::units::size;

use super::{Placer, Wish};
use crate::Footprint;
use crate::site::Layout;

/// Where a worker would put the blocks. `rooms` is the pager's answer to the wish's views, and `budget` is its own.
pub fn foresee(
    file: &ModelFile,
    load: &Load,
    budget: u64,
    wish: Wish,
    rooms: &[Room],
) -> LayerPlacement {
    let footprint = Footprint::of(file.spec(), load, budget);
    let floor_bytes = Geometry::of(file).floor(
        load.maxmem_bytes,
        load.pin,
        budget.saturating_sub(footprint.fixed_bytes),
    );
    let (_, mut placer) = footprint.pool(file, load, floor_bytes, wish);
    placer.offers = placer.offers(rooms);
    placer.blocks(
        &placer
            .planner(&placer.offers)
            .plan(placer.wanted_blocks(), placer.pool_pages(0)),
        0,
    )
}

impl Placer {
    pub fn blocks(&self, layout: &Layout, needed_pages: usize) -> LayerPlacement {
        let devices = self
            .holdings(layout)
            .zip(&layout.parts)
            .map(|((adapter, bytes), part)| DeviceLayers {
                id: adapter.id(),
                name: adapter.name.clone(),
                blocks: part.layers.len() as u32,
                bytes,
            });
        let on_host = self.footprint.layers() - layout.device_blocks();
        let setbacks = self.setbacks.iter().map(|(adapter, setback)| {
            format!("vulkan:{adapter} failed: {}; it is tried again later, or at once by `jitllm-cli place -rebalance`", setback.what)
        });
        let mut notes: Vec<_> = setbacks.chain(self.wish.selection.note.clone()).collect();
        let has_candidates = !self.wish.selection.candidates.is_empty();
        if self.may_gain(layout) && self.setbacks.is_empty() {
            notes.push(self.lack_of_room(needed_pages));
        } else if !self.is_short(layout) && has_candidates && on_host > 0 {
            notes.push(format!(
                "-gpu-layers is {}; raise it to move more",
                layout.device_blocks()
            ));
        } else if self.forbids(layout) && notes.is_empty() {
            notes.push(jitllm_devices::NO_GPU.into());
        }
        let software = self
            .holdings(layout)
            .filter(|(adapter, _)| adapter.kind == Kind::Software);
        notes.extend(software.take(1).map(|(adapter, _)| {
            format!(
                "{} is a software driver; -devices cpu is faster",
                adapter.id()
            )
        }));
        LayerPlacement {
            on_host: on_host as u32,
            devices: devices.collect(),
            note: (!notes.is_empty()).then(|| notes.join(". Also, ")),
            is_short: self.is_short(layout),
        }
    }

    fn lack_of_room(&self, needed_pages: usize) -> String {
        let layers = self.footprint.layers();
        let blocks = self.wanted_blocks();
        let pages = self.pool_pages(needed_pages);
        let tokens = pages * super::PAGE_TOKENS;
        let buffer = self.footprint.binding_bytes(pages);
        if let Some(offer) = self
            .offers
            .iter()
            .find(|offer| offer.binding_bytes < buffer)
        {
            return format!(
                "a buffer of {} is more than the {} that vulkan:{} can bind; lower -max-seq or -max-batch-tokens",
                size(buffer),
                size(offer.binding_bytes),
                offer.adapter
            );
        }
        let rooms = self.offers.iter().map(|offer| {
            format!(
                "vulkan:{} has {}",
                offer.adapter,
                size(offer.attainable_bytes)
            )
        });
        let shares_memory = self
            .wish
            .selection
            .candidates
            .iter()
            .any(|one| one.adapter.shares_host_memory());
        format!(
            "{blocks} blocks with KV for {tokens} tokens need {}, and {} for this model; unload other models, raise \
             the budget in -devices{}, or lower -kv-mem",
            size(self.footprint.bytes(layers - blocks..layers, pages)),
            rooms.collect::<Vec<_>>().join(" and "),
            if shares_memory { " and -host-mem" } else { "" },
        )
    }
}
