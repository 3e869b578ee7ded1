//! Which frames a model has under a budget.
//!
//! Each unit has a home frame of its own size, and there is a ring for those whose home is not paid for.
//! Steps read in a cycle, in which evicting the least recently used would miss every time.

use crate::{Geometry, Role};

/// One frame to compute on, and one to read into.
const LEAST_RING_FRAMES: usize = 2;
/// Enough to keep a disk busy. Each costs a pinned page, which is then read for every token.
const USUAL_RING_FRAMES: usize = 4;
pub const MOST_RING_FRAMES: usize = 16;
/// A ring grows past the usual size until it is this part of what it streams.
const RING_SHARE: u64 = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Whether each unit's home frame exists. An expert's may hold any expert of its class.
    pub homes: Vec<bool>,
    pub ring_frames: usize,
    pub bytes: u64,
}

impl Plan {
    /// Adds each home frame for which there is room.
    fn take(&mut self, geometry: &Geometry, budget: u64, units: impl IntoIterator<Item = usize>) {
        for unit in units {
            let len = geometry.units[unit].len;
            if !self.homes[unit] && self.bytes + len <= budget {
                self.homes[unit] = true;
                self.bytes = self.bytes + len;
            }
        }
    }
}

impl Geometry {
    fn dense(&self) -> impl Iterator<Item = usize> {
        (0..self.units.len()).filter(|unit| !self.units[*unit].is_expert())
    }

    fn bytes_of(&self, units: impl Iterator<Item = usize>) -> u64 {
        units.map(|unit| self.units[unit].len).sum()
    }

    fn first_experts(&self, count: usize) -> impl Iterator<Item = usize> {
        self.classes
            .iter()
            .flat_map(move |class| class.iter().take(count).copied())
    }

    /// The smallest budget under which the model runs.
    pub fn least_bytes(&self) -> u64 {
        let ring = LEAST_RING_FRAMES as u64 * self.ring_frame_bytes;
        self.bytes_of(self.dense()).min(ring) + self.bytes_of(self.first_experts(1))
    }

    /// Below [`Self::least_bytes`], there are no frames at all.
    pub fn plan(&self, budget: u64) -> Plan {
        let mut plan = Plan {
            homes: vec![false; self.units.len()],
            ring_frames: 0,
            bytes: 0,
        };
        if budget < self.least_bytes() {
            return plan;
        }
        plan.take(self, budget, self.first_experts(1));
        let room = budget - plan.bytes;
        let dense = self.bytes_of(self.dense());
        let lookups = || self.dense().filter(|unit| self.units[*unit].is_looked_up());
        let uploads = self.units.iter().any(|unit| unit.on_device);
        let ring = LEAST_RING_FRAMES as u64 * self.ring_frame_bytes;
        let lookups_fit = self.bytes_of(lookups()) <= ring || budget >= self.weight_bytes;
        if dense <= room && (lookups_fit && !uploads || dense <= ring) {
            plan.take(self, budget, self.dense());
        } else {
            let streamed = self
                .bytes_of(self.cycle.iter().copied())
                .saturating_sub(room);
            let useful = (streamed / RING_SHARE / self.ring_frame_bytes) as usize;
            let usual = if streamed > 0 {
                USUAL_RING_FRAMES
            } else {
                LEAST_RING_FRAMES
            };
            // Most of a small budget is better spent on pinning.
            let affordable = ((room / 2 / self.ring_frame_bytes) as usize).max(LEAST_RING_FRAMES);
            plan.ring_frames = useful.clamp(usual, MOST_RING_FRAMES).min(affordable);
            plan.bytes += plan.ring_frames as u64 * self.ring_frame_bytes;
            // So that a layer's experts can be fetched together.
            plan.take(self, budget, self.first_experts(self.experts.used));
            plan.take(self, budget, self.pinning_order());
        }
        plan.take(self, budget, self.experts_in_proportion());
        plan.take(self, budget, lookups());
        plan
    }

    /// Every start of this order is spread evenly over the layers, so that reading overlaps computing, and
    /// a change of budget moves few pages. The head leads, since its rows may be the embedding too.
    fn pinning_order(&self) -> Vec<usize> {
        const GOLDEN_FRACTION: u32 = 0x9e37_79b9;
        let mut order: Vec<_> = (0u32..).zip(&self.cycle).collect();
        order.sort_by_key(|(position, unit)| {
            self.units[**unit]
                .layer
                .map(|_| position.wrapping_mul(GOLDEN_FRACTION))
        });
        order.into_iter().map(|(_, unit)| *unit).collect()
    }

    /// Every start of this order has the same share of each class.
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
        let mut order: Vec<_> = self.classes.iter().flat_map(ranked).collect();
        order.sort_unstable();
        order.into_iter().map(|(_, unit)| unit).collect()
    }

    /// What one token reads from the disk, if routers and tokens have no favourites.
    pub fn read_per_token(&self, plan: &Plan) -> u64 {
        let lookups = self.units.iter().filter(|unit| unit.is_looked_up()).count();
        let absent = self
            .units
            .iter()
            .zip(&plan.homes)
            .filter(|(unit, home)| !**home && !unit.on_device);
        let read = absent.map(|(unit, _)| match unit.role {
            Role::Cycle(_) => unit.len as f64,
            Role::Lookup => unit.len as f64 / lookups as f64,
            Role::Expert { .. } => unit.len as f64 * self.routed_share(),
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
    fn dense() -> Geometry {
        let layers =
            (0..120).map(|page| (Group::Layer(page / 5), if page % 5 == 4 { 5 } else { 8 }));
        let pages = std::iter::repeat_n((Group::Embedding, 8), 10).chain(layers);
        let pages = pages.map(|(group, mib)| Page {
            group,
            len: mib << 20,
            offset: 0,
            checksum: 0,
        });
        Geometry::new(&pages.collect::<Vec<_>>(), true, None)
    }

    #[test]
    fn a_token_reads_little_more_than_the_budget_leaves_out() {
        let geometry = dense();
        for budget in (geometry.least_bytes()..geometry.weight_bytes).step_by(7 * MIB as usize) {
            let read = geometry.read_per_token(&geometry.plan(budget));
            let left_out = geometry.weight_bytes - budget;
            assert!(
                (left_out..left_out + geometry.weight_bytes / 12).contains(&read),
                "{budget}"
            );
        }
        assert_eq!(
            geometry.read_per_token(&geometry.plan(geometry.weight_bytes)),
            0
        );
    }

    #[test]
    fn blocks_on_a_device_need_only_the_ring() {
        let geometry = dense().with_host_blocks(3);
        assert_eq!(geometry.host_bytes, (80 + 3 * 37 + 2 * 8) * MIB);
        assert_eq!(
            geometry.read_per_token(&geometry.plan(geometry.host_bytes)),
            0
        );
        assert_eq!(
            geometry.plan(geometry.least_bytes()).ring_frames,
            LEAST_RING_FRAMES
        );
        assert_eq!(
            dense().with_host_blocks(24).host_bytes,
            geometry.weight_bytes
        );
    }

    #[test]
    fn pinned_pages_are_spread_over_the_layers() {
        let geometry = dense();
        let plan = geometry.plan(geometry.weight_bytes * 3 / 5);
        let longest_run = plan.homes[10..]
            .chunk_by(|a, b| a == b)
            .map(<[_]>::len)
            .max();
        assert!(longest_run <= Some(3), "{:?}", plan.homes);
    }
}
