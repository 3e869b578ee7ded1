//! Splits a model's layers among devices, given the memory that each offers.

use std::cmp::Reverse;
use std::ops::Range;

use crate::gpu::GpuFootprint;

/// The consecutive layers that one GPU runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub adapter: usize,
    pub layers: Range<usize>,
    /// So many of its first layers leave their routed experts on the host.
    pub host_experts: usize,
}

impl Stage {
    /// In a model whose first `host_experts` layers have their experts on the host.
    pub(crate) fn new(adapter: usize, layers: Range<usize>, host_experts: usize) -> Self {
        Self {
            adapter,
            host_experts: host_experts.clamp(layers.start, layers.end) - layers.start,
            layers,
        }
    }

    pub fn host_expert_layers(&self) -> Range<usize> {
        self.layers.start..self.layers.start + self.host_experts
    }
}

/// Where the layers run. Those before the first stage's are on the CPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// In the order of their layers, which reach the model's last.
    pub stages: Vec<Stage>,
    /// The size of each device's KV pool.
    pub kv_blocks: usize,
}

impl Placement {
    pub fn gpu_layers(&self) -> usize {
        self.stages.iter().map(|stage| stage.layers.len()).sum()
    }

    /// So many of the first layers on GPUs have their experts on the host.
    pub fn host_expert_layers(&self) -> usize {
        self.stages.iter().map(|stage| stage.host_experts).sum()
    }
}

/// What one adapter has for this model.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub adapter: usize,
    pub free_bytes: u64,
    /// With those models gone that would give way.
    pub attainable_bytes: u64,
    pub binding_bytes: u64,
}

/// Which of an offer's figures to plan with.
#[derive(Clone, Copy)]
pub(crate) enum RoomToUse {
    Free,
    Attainable,
}

impl Offer {
    fn bytes(&self, room: RoomToUse) -> u64 {
        match room {
            RoomToUse::Free => self.free_bytes,
            RoomToUse::Attainable => self.attainable_bytes,
        }
    }
}

pub(crate) struct Splitter<'a> {
    pub footprint: &'a GpuFootprint,
    pub offers: &'a [Offer],
    /// Whether all offers are to be used, though fewer would do.
    pub spread: bool,
}

impl Splitter<'_> {
    fn stage_fits(&self, stage: &Stage, blocks: usize, room: RoomToUse) -> bool {
        let offer = self
            .offers
            .iter()
            .find(|offer| offer.adapter == stage.adapter);
        offer.is_some_and(|offer| {
            self.footprint.bytes(stage, blocks) <= offer.bytes(room)
                && self.footprint.binding_bytes(blocks) <= offer.binding_bytes
        })
    }

    pub fn fits(&self, stages: &[Stage], blocks: usize, room: RoomToUse) -> bool {
        stages
            .iter()
            .all(|stage| self.stage_fits(stage, blocks, room))
    }

    /// The largest KV pool, up to `most`, that fits beside these stages.
    pub fn most_blocks(&self, stages: &[Stage], most: usize, room: RoomToUse) -> usize {
        let mut fitting: usize = 0;
        let mut too_many = most + 1;
        while fitting + 1 < too_many {
            let blocks = fitting.midpoint(too_many);
            if self.fits(stages, blocks, room) {
                fitting = blocks;
            } else {
                too_many = blocks;
            }
        }
        fitting
    }

    /// Of whole layers on the host, and of as few experts there as will do, whichever is faster.
    pub fn fastest_split(&self, layers: usize, blocks: usize) -> Placement {
        let whole = self.split(layers, blocks, 0);
        if whole.gpu_layers() == layers || !self.footprint.has_experts() {
            return whole;
        }
        let counts = Vec::from_iter(0..=self.footprint.layers());
        let fitting = |host_experts| self.split(layers, blocks, host_experts).gpu_layers();
        let most = fitting(self.footprint.layers());
        let fewest = counts.partition_point(|count| fitting(*count) < most);
        let shared = self.split(layers, blocks, fewest);
        match self.footprint.host_cost(&shared) < self.footprint.host_cost(&whole) {
            true => shared,
            false => whole,
        }
    }

    /// As many of `layers` as fit, without the experts of the model's first `host_experts`. No other
    /// model has to give way unless that gains a layer.
    pub fn split(&self, layers: usize, blocks: usize, host_experts: usize) -> Placement {
        let mut best = Placement::default();
        for room in [RoomToUse::Free, RoomToUse::Attainable] {
            for evenly in [self.spread, false] {
                let placement = self.fill(layers, blocks, host_experts, room, evenly);
                if placement.gpu_layers() > best.gpu_layers() {
                    best = placement;
                }
            }
        }
        best
    }

    /// From the last layer backwards, since that one brings the head.
    fn fill(
        &self,
        layers: usize,
        blocks: usize,
        host_experts: usize,
        room: RoomToUse,
        evenly: bool,
    ) -> Placement {
        let mut offers: Vec<_> = self
            .offers
            .iter()
            .filter(|offer| offer.bytes(room) > 0)
            .collect();
        if !self.spread {
            offers.sort_by_key(|offer| (offer.bytes(room), Reverse(offer.adapter)));
        }
        let mut stages = Vec::new();
        let mut end = self.footprint.layers();
        let mut left = layers;
        while let Some(offer) = offers.pop() {
            let own = offer.bytes(room) as f64;
            let others: f64 = offers.iter().map(|other| other.bytes(room) as f64).sum();
            let share = (left as f64 * own / (others + own)).round() as usize;
            let even_share = share
                .min(left.saturating_sub(offers.len()))
                .max(1)
                .min(left);
            let most = if evenly { even_share } else { left };
            let stage_of = |count| Stage::new(offer.adapter, end - count..end, host_experts);
            let mut largest_first = (1..=most)
                .rev()
                .map(stage_of)
                .filter(|stage| self.footprint.can_split_at(stage.layers.start));
            if let Some(stage) = largest_first.find(|stage| self.stage_fits(stage, blocks, room)) {
                end = stage.layers.start;
                left -= stage.layers.len();
                stages.insert(0, stage);
            }
        }
        Placement {
            stages,
            kv_blocks: blocks,
        }
    }
}

#[cfg(test)]
mod tests {
    use jitllm_model::{BatchLimits, Program};

    use super::*;

    const GIB: u64 = 1 << 30;

    const LIMITS: BatchLimits = BatchLimits {
        tokens: 8,
        chunk_tokens: 8,
    };

    /// Twelve layers, and a head of 1 GiB. Each device has some free and attainable GiB, and a
    /// little more for buffers.
    fn fastest(
        shape: &str,
        layer_bytes: [u64; 2],
        memory: &[(u64, u64)],
        spread: bool,
        layers: usize,
    ) -> Placement {
        let program = Program::new(&jitllm_container::seeded::shape(shape).unwrap(), 64);
        let weights = layer_bytes.map(|bytes| vec![bytes; 12]);
        let footprint = GpuFootprint::with_weights(&program, LIMITS, weights, GIB);
        let offer = |(adapter, (free, attainable)): (usize, &(u64, u64))| Offer {
            adapter,
            free_bytes: free * GIB + GIB / 8,
            attainable_bytes: attainable * GIB + GIB / 8,
            binding_bytes: GIB,
        };
        let offers: Vec<_> = memory.iter().enumerate().map(offer).collect();
        let splitter = Splitter {
            footprint: &footprint,
            offers: &offers,
            spread,
        };
        splitter.fastest_split(layers, 2)
    }

    /// Of dense layers of 1 GiB each.
    fn shares(memory: &[(u64, u64)], spread: bool, layers: usize) -> Vec<(usize, usize)> {
        let stages = fastest("1b", [GIB, 0], memory, spread, layers).stages;
        assert!(
            stages
                .windows(2)
                .all(|pair| pair[0].layers.end == pair[1].layers.start)
        );
        assert!(stages.last().is_none_or(|stage| stage.layers.end == 12));
        stages
            .iter()
            .map(|stage| (stage.adapter, stage.layers.len()))
            .collect()
    }

    #[test]
    fn auto_takes_the_fewest_devices_and_spares_other_models() {
        assert_eq!(shares(&[(16, 16), (16, 16)], false, 12), [(0, 12)]);
        assert_eq!(shares(&[(2, 24), (13, 13)], false, 12), [(1, 12)]);
        assert_eq!(shares(&[(2, 24)], false, 12), [(0, 12)]);
        assert_eq!(shares(&[(4, 4), (6, 6)], false, 12), [(0, 4), (1, 5)]);
        assert_eq!(shares(&[(1, 1)], false, 12), []);
    }

    #[test]
    fn experts_stay_on_the_host_only_where_that_is_faster() {
        let counts = |dense: u64, room: u64| {
            let placement = fastest("moe", [dense, GIB], &[(room, room)], false, 12);
            (placement.gpu_layers(), placement.host_expert_layers())
        };
        assert_eq!(counts(GIB / 12, 14), (12, 0));
        assert_eq!(counts(GIB / 12, 7), (12, 7));
        assert_eq!(counts(GIB / 12, 2), (12, 12));
        // A round trip costs more than reading the rest of such a layer.
        assert_eq!(counts(1 << 20, 7), (6, 0));
    }

    #[test]
    fn named_devices_share_by_their_room() {
        assert_eq!(shares(&[(8, 8), (16, 16)], true, 12), [(0, 4), (1, 8)]);
        assert_eq!(shares(&[(2, 2), (99, 99)], true, 5), [(0, 1), (1, 4)]);
        assert_eq!(shares(&[(16, 16), (1, 1)], true, 12), [(0, 12)]);
    }
}
