//! Which blocks go to which device, given the room on each.

use jitllm_gpu::Footprint;

use crate::site::{Layout, Part};

/// What one adapter has for this model.
#[derive(Clone, Copy)]
pub struct Offer {
    pub adapter: usize,
    pub free_bytes: u64,
    /// With those models gone that would give way.
    pub attainable_bytes: u64,
    pub binding_bytes: u64,
}

pub struct Planner<'a> {
    pub footprint: &'a Footprint,
    pub offers: &'a [Offer],
    /// Whether all offers are to be used, though fewer would do.
    pub spread: bool,
}

pub type Room = fn(&Offer) -> u64;
pub const FREE: Room = |offer| offer.free_bytes;
pub const ATTAINABLE: Room = |offer| offer.attainable_bytes;

impl Planner<'_> {
    fn part_fits(&self, part: &Part, pages: usize, room: Room) -> bool {
        self.offers
            .iter()
            .find(|offer| offer.adapter == part.adapter)
            .is_some_and(|offer| {
                self.footprint.bytes(part.layers.clone(), pages) <= room(offer)
                    && self.footprint.binding_bytes(pages) <= offer.binding_bytes
            })
    }

    pub fn fits(&self, parts: &[Part], pages: usize, room: Room) -> bool {
        parts.iter().all(|part| self.part_fits(part, pages, room))
    }

    /// The largest pool, up to `most`, beside these parts.
    pub fn most_pages(&self, parts: &[Part], most: usize, room: Room) -> usize {
        let mut fitting = 0;
        let mut too_many = most + 1;
        while fitting + 1 < too_many {
            let pages = fitting.midpoint(too_many);
            *if self.fits(parts, pages, room) {
                &mut fitting
            } else {
                &mut too_many
            } = pages;
        }
        fitting
    }

    /// As many of `blocks` as fit. No other model has to give way unless that gains one.
    pub fn plan(&self, blocks: usize, pages: usize) -> Layout {
        let tries = [FREE, ATTAINABLE]
            .into_iter()
            .flat_map(|room| [(room, self.spread), (room, false)]);
        let layouts = tries.map(|(room, evenly)| self.fill(blocks, pages, room, evenly));
        let better = |best: Layout, next: Layout| {
            if next.device_blocks() > best.device_blocks() {
                next
            } else {
                best
            }
        };
        layouts.fold(Layout::default(), better)
    }

    /// From the last block backwards, since that one brings the output head.
    fn fill(&self, blocks: usize, pages: usize, room: Room, evenly: bool) -> Layout {
        let mut offers: Vec<_> = self.offers.iter().filter(|offer| room(offer) > 0).collect();
        if !self.spread {
            offers.sort_by_key(|offer| (room(offer), std::cmp::Reverse(offer.adapter)));
        }
        let mut parts = Vec::new();
        let mut end = self.footprint.layers();
        let mut left = blocks;
        while let Some(offer) = offers.pop() {
            let others: f64 = offers.iter().map(|other| room(other) as f64).sum();
            let share =
                (left as f64 * room(offer) as f64 / (others + room(offer) as f64)).round() as usize;
            let most = if evenly {
                share
                    .min(left.saturating_sub(offers.len()))
                    .max(1)
                    .min(left)
            } else {
                left
            };
            let mut choices = (1..=most).rev().map(|count| Part {
                adapter: offer.adapter,
                layers: end - count..end,
            });
            if let Some(part) = choices.find(|part| self.part_fits(part, pages, room)) {
                end = part.layers.start;
                left = left - part.layers.len();
                parts.insert(0, part);
            }
        }
        Layout { parts, pages }
    }
}

#[cfg(test)]
mod tests {
    use jitllm_gpu::Capacity;

    use super::*;

    const GIB: u64 = 1 << 30;

    /// Twelve blocks and a head of 1 GiB each. Rooms are free and attainable GiB, with a little over for scratch.
    fn shares(rooms: &[(u64, u64)], spread: bool, blocks: usize) -> Vec<(usize, usize)> {
        let capacity = Capacity {
            tokens: 8,
            context: 64,
        };
        let footprint = Footprint::with_weights(
            &jitllm_container::seeded::llama("1b").unwrap(),
            capacity,
            vec![GIB; 12],
            GIB,
        );
        let offer = |(adapter, (free, attainable)): (usize, &(u64, u64))| Offer {
            adapter,
            free_bytes: free * GIB + GIB / 8,
            attainable_bytes: attainable * GIB + GIB / 8,
            binding_bytes: GIB,
        };
        let offers: Vec<_> = rooms.iter().enumerate().map(offer).collect();
        let Layout { parts, .. } = Planner {
            footprint: &footprint,
            offers: &offers,
            spread,
        }
        .plan(blocks, 2);
        assert!(
            parts
                .windows(2)
                .all(|pair| pair[0].layers.end == pair[1].layers.start)
        );
        assert!(parts.last().is_none_or(|part| part.layers.end == 12));
        parts
            .iter()
            .map(|part| (part.adapter, part.layers.len()))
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
    fn named_devices_share_by_their_room() {
        assert_eq!(shares(&[(8, 8), (16, 16)], true, 12), [(0, 4), (1, 8)]);
        assert_eq!(shares(&[(2, 2), (99, 99)], true, 5), [(0, 1), (1, 4)]);
        assert_eq!(shares(&[(16, 16), (1, 1)], true, 12), [(0, 12)]);
    }
}
