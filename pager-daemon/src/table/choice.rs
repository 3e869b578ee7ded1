//! What to read next, and into which frame.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

use jitllm_paging::Role;

use super::Table;

/// Reads that run together also end together, so if all of the ring were read at once, the disk and the
/// worker would take turns.
const FRAMES_PER_READ_AHEAD: usize = 3;

impl Table {
    /// A unit and an empty frame for it: what a worker waits for, then what one will need soonest, then the rest.
    pub(super) fn next_read(&mut self) -> Option<(usize, usize)> {
        let geometry = self.geometry.clone();
        let units = self.frame_of.len();
        let mut cursors: Vec<_> = self
            .seats
            .iter()
            .filter_map(|lease_table| lease_table.cursor())
            .collect();
        if cursors.is_empty() {
            cursors.push(0);
        }
        for unit in 0..units {
            if self.is_lacking(unit) && self.is_leased(unit) {
                match self.frame_for(unit, &cursors, None) {
                    Some(frame) => return Some((unit, frame)),
                    None => self.blocked = true,
                }
            }
        }
        let filling = self.frames[units..]
            .iter()
            .filter(|frame| frame.has_job)
            .count();
        let ring_is_busy = filling >= (self.plan.ring_frames / FRAMES_PER_READ_AHEAD).max(1);
        for distance in 0..geometry.cycle.len() {
            for cursor in &cursors {
                let unit = geometry.cycle[cursor.wrapping_add(distance) % geometry.cycle.len()];
                if self.is_lacking(unit)
                    && (self.plan.homes[unit] || !ring_is_busy)
                    && let Some(frame) = self.frame_for(unit, &cursors, Some(distance))
                {
                    return Some((unit, frame));
                }
            }
        }
        (0..units)
            .filter(|frame| self.is_vacant(*frame))
            .find_map(|frame| {
                let candidates = match geometry.units[frame].role {
                    Role::Expert { class } => &geometry.classes[class][..],
                    _ => &[frame],
                };
                let absent = candidates
                    .iter()
                    .filter(|unit| self.is_lacking(**unit) && !geometry.units[**unit].on_device);
                absent
                    .max_by_key(|unit| (self.uses(**unit), **unit == frame))
                    .map(|unit| (*unit, frame))
            })
    }

    fn is_lacking(&self, unit: usize) -> bool {
        self.frame_of[unit].is_none() && !self.frame_map.is_unreadable(unit)
    }

    fn uses(&self, unit: usize) -> u64 {
        self.frame_map.uses(unit).load(Relaxed)
    }

    fn is_vacant(&self, index: usize) -> bool {
        let frame = &self.frames[index];
        let affordable =
            frame.charged || self.charged_bytes + frame.memory.len() as u64 <= self.plan.bytes;
        frame.unit.is_none() && !frame.has_job && affordable && self.is_planned(index)
    }

    /// A unit that is read `ahead` by so many positions evicts only one that is needed later.
    fn frame_for(&mut self, unit: usize, cursors: &[usize], ahead: Option<usize>) -> Option<usize> {
        let geometry = self.geometry.clone();
        let units = self.frame_of.len();
        let ring: Vec<_>;
        let pool = match geometry.units[unit].role {
            Role::Expert { class } => &geometry.classes[class][..],
            _ if self.plan.homes[unit] => &[unit],
            _ => {
                ring = (units..units + self.plan.ring_frames).collect();
                &ring
            }
        };
        if let Some(frame) = pool.iter().find(|frame| self.is_vacant(**frame)) {
            return Some(*frame);
        }
        let cycle = geometry.cycle.len();
        let distance = |unit: usize| match geometry.units[unit].role {
            Role::Cycle(position) => cursors
                .iter()
                .map(|at| (position + cycle - at % cycle) % cycle)
                .min(),
            Role::Lookup | Role::Expert { .. } => Some(usize::MAX),
        };
        let settled = pool
            .iter()
            .filter(|frame| self.is_planned(**frame) && !self.frames[**frame].has_job);
        let holders = settled.filter_map(|frame| Some((*frame, self.frames[*frame].unit?)));
        // The one that is needed last, or among experts the one that is used least. If that is leased,
        // the attempt to evict it notes that its release is awaited.
        let (frame, _) = holders
            .filter(|(_, held)| distance(*held) > ahead)
            .max_by_key(|(_, held)| {
                (
                    !self.is_leased(*held),
                    distance(*held),
                    Reverse(self.uses(*held)),
                )
            })?;
        self.evict(frame).then_some(frame)
    }

    /// What one token reads from the disk, given how the routers have chosen of late.
    pub fn read_per_token(&self) -> u64 {
        let geometry = &self.geometry;
        let even = self.geometry.read_per_token(&self.plan) as f64;
        let mut homeless = 0.0;
        let mut all = 0.0;
        let mut missed = 0.0;
        let mut used = 0.0;
        for &unit in geometry
            .classes
            .iter()
            .flatten()
            .filter(|unit| !geometry.units[**unit].on_device)
        {
            let len = geometry.units[unit].len as f64;
            let uses = self.uses(unit) as f64;
            homeless += if self.plan.homes[unit] { 0.0 } else { len };
            missed += if self.frame_of[unit].is_some() {
                0.0
            } else {
                len * uses
            };
            all = all + len;
            used = used + len * uses;
        }
        if homeless == 0.0 || used == 0.0 {
            return even as u64;
        }
        (even + (all * missed / used - homeless) * geometry.routed_share()) as u64
    }
}
