//! Decides which frames a model gets under a memory budget.
//!
//! Every step reads the layers in the same cycle, so evicting the least recently used unit would
//! miss every time. Instead, as many units as the budget allows get a *home* frame and stay in it.
//! The rest are streamed from the disk through a small *ring* of frames.

use crate::{ReadPattern, WeightLayout};

/// One frame to compute on, and one to read into.
const MIN_RING_FRAMES: usize = 2;
/// This many keep a disk busy. Each takes the memory of one home frame, whose page must then be
/// read for every token.
const USUAL_RING_FRAMES: usize = 4;
pub const MAX_RING_FRAMES: usize = 16;
/// A ring grows past the usual size until it holds the streamed bytes divided by this.
const RING_DIVISOR: u64 = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct FramePlan {
    /// Whether each unit's home frame exists. An expert's may hold any expert of its class.
    pub has_home: Vec<bool>,
    pub ring_frames: usize,
    pub bytes: u64,
}

impl FramePlan {
    /// Adds each home frame for which there is room.
    fn add_homes(
        &mut self,
        weight_layout: &WeightLayout,
        budget: u64,
        units: impl IntoIterator<Item = usize>,
    ) {
        for unit in units {
            let len = weight_layout.units[unit].len;
            if !self.has_home[unit] && self.bytes + len <= budget {
                self.has_home[unit] = true;
                self.bytes += len;
            }
        }
    }
}

impl WeightLayout {
    /// The units that are not experts.
    fn dense(&self) -> impl Iterator<Item = usize> {
        (0..self.units.len()).filter(|unit| !self.units[*unit].is_expert())
    }

    fn bytes_of(&self, units: impl Iterator<Item = usize>) -> u64 {
        units.map(|unit| self.units[unit].len).sum()
    }

    /// The first `count` experts of each size.
    fn first_experts(&self, count: usize) -> impl Iterator<Item = usize> {
        self.expert_classes
            .iter()
            .flat_map(move |class| class.iter().take(count).copied())
    }

    /// The smallest budget under which the model runs.
    pub fn least_bytes(&self) -> u64 {
        let ring = MIN_RING_FRAMES as u64 * self.ring_frame_bytes;
        self.bytes_of(self.dense()).min(ring) + self.bytes_of(self.first_experts(1))
    }

    /// Below [`Self::least_bytes`], there are no frames at all.
    pub fn plan(&self, budget: u64) -> FramePlan {
        let mut plan = FramePlan {
            has_home: vec![false; self.units.len()],
            ring_frames: 0,
            bytes: 0,
        };
        if budget < self.least_bytes() {
            return plan;
        }
        plan.add_homes(self, budget, self.first_experts(1));
        let room = budget - plan.bytes;
        let dense = self.bytes_of(self.dense());
        let lookups = || self.dense().filter(|unit| self.units[*unit].is_looked_up());
        let uploads = self.units.iter().any(|unit| unit.on_device);
        let ring = MIN_RING_FRAMES as u64 * self.ring_frame_bytes;
        let lookups_fit = self.bytes_of(lookups()) <= ring || budget >= self.weight_bytes;
        if dense <= room && (lookups_fit && !uploads || dense <= ring) {
            plan.add_homes(self, budget, self.dense());
        } else {
            let streamed = self
                .bytes_of(self.cycle.iter().copied())
                .saturating_sub(room);
            let useful = (streamed / RING_DIVISOR / self.ring_frame_bytes) as usize;
            let usual = if streamed > 0 {
                USUAL_RING_FRAMES
            } else {
                MIN_RING_FRAMES
            };
            // Most of a small budget is better spent on home frames.
            let affordable = ((room / 2 / self.ring_frame_bytes) as usize).max(MIN_RING_FRAMES);
            plan.ring_frames = useful.clamp(usual, MAX_RING_FRAMES).min(affordable);
            plan.bytes += plan.ring_frames as u64 * self.ring_frame_bytes;
            // There must be enough frames to read all of a token's experts in one layer together.
            plan.add_homes(self, budget, self.first_experts(self.experts.used));
            plan.add_homes(self, budget, self.home_order());
        }
        plan.add_homes(self, budget, self.experts_in_proportion());
        plan.add_homes(self, budget, lookups());
        plan
    }

    /// The order in which units of the cycle get home frames.
    ///
    /// Every prefix of it is spread evenly over the layers, so that reading overlaps computing, and
    /// a change of budget moves few pages. The output head comes first, because it may be the
    /// embedding too.
    fn home_order(&self) -> Vec<usize> {
        const GOLDEN_FRACTION: u32 = 0x9e37_79b9;
        let mut order: Vec<_> = (0u32..).zip(&self.cycle).collect();
        order.sort_by_key(|(position, unit)| {
            self.units[**unit]
                .layer
                .map(|_| position.wrapping_mul(GOLDEN_FRACTION))
        });
        order.into_iter().map(|(_, unit)| *unit).collect()
    }

    /// The order in which experts get home frames. Every prefix of it has the same share of each
    /// size.
    fn experts_in_proportion(&self) -> Vec<usize> {
        let ranked = |class: &Vec<usize>| -> Vec<_> {
            let class: Vec<_> = class
                .iter()
                .filter(|unit| !self.units[**unit].on_device)
                .collect();
            class
                .iter()
                .enumerate()
                .map(|(rank, unit)| ((rank << 32) / class.len(), **unit))
                .collect()
        };
        let mut order: Vec<_> = self.expert_classes.iter().flat_map(ranked).collect();
        order.sort_unstable();
        order.into_iter().map(|(_, unit)| unit).collect()
    }

    /// The bytes that one token reads from the disk, if all experts and all tokens are equally
    /// likely.
    pub fn read_per_token(&self, plan: &FramePlan) -> u64 {
        let for_tokens = self.units.iter().filter(|unit| !unit.is_deferred);
        let lookups = for_tokens.filter(|unit| unit.is_looked_up()).count();
        let absent = self
            .units
            .iter()
            .zip(&plan.has_home)
            .filter(|(unit, home)| !**home && !unit.is_on_demand());
        let read = absent.map(|(unit, _)| match unit.role {
            ReadPattern::Cycle(_) => unit.len as f64,
            ReadPattern::Lookup => unit.len as f64 / lookups as f64,
            ReadPattern::Expert { .. } => unit.len as f64 * self.routed_share(),
        });
        read.sum::<f64>().ceil() as u64
    }
}

#[cfg(test)]
mod tests {
    use jitllm_container::{Group, Page};

    use super::*;

    const MIB: u64 = 1 << 20;

    /// 24 layers of five pages, the last of them short, after a tied embedding of ten.
    fn dense() -> WeightLayout {
        let layers =
            (0..120).map(|page| (Group::Layer(page / 5), if page % 5 == 4 { 5 } else { 8 }));
        let pages = std::iter::repeat_n((Group::Embedding, 8), 10).chain(layers);
        let pages = pages.map(|(group, mib)| Page {
            group,
            len: mib << 20,
            offset: 0,
            checksum: 0,
        });
        WeightLayout::new(&pages.collect::<Vec<_>>(), true, None)
    }

    #[test]
    fn a_token_reads_little_more_than_the_budget_leaves_out() {
        let weight_layout = dense();
        for budget in
            (weight_layout.least_bytes()..weight_layout.weight_bytes).step_by(7 * MIB as usize)
        {
            let read = weight_layout.read_per_token(&weight_layout.plan(budget));
            let left_out = weight_layout.weight_bytes - budget;
            assert!(
                (left_out..left_out + weight_layout.weight_bytes / 12).contains(&read),
                "{budget}"
            );
        }
        assert_eq!(
            weight_layout.read_per_token(&weight_layout.plan(weight_layout.weight_bytes)),
            0
        );
    }

    #[test]
    fn layers_on_a_device_need_only_the_ring() {
        let weight_layout = dense().with_host_layers(3, 0);
        assert_eq!(weight_layout.host_bytes, (80 + 3 * 37 + 2 * 8) * MIB);
        assert_eq!(
            weight_layout.read_per_token(&weight_layout.plan(weight_layout.host_bytes)),
            0
        );
        assert_eq!(
            weight_layout.plan(weight_layout.least_bytes()).ring_frames,
            MIN_RING_FRAMES
        );
        assert_eq!(
            dense().with_host_layers(24, 0).host_bytes,
            weight_layout.weight_bytes
        );
    }

    #[test]
    fn resident_pages_are_spread_over_the_layers() {
        let weight_layout = dense();
        let plan = weight_layout.plan(weight_layout.weight_bytes * 3 / 5);
        let longest_run = plan.has_home[10..]
            .chunk_by(|a, b| a == b)
            .map(<[_]>::len)
            .max();
        assert!(longest_run <= Some(3), "{:?}", plan.has_home);
    }
}
