//! Chooses which unit to read next, and into which frame.

use std::cmp::Reverse;

use jitllm_paging::ReadPattern;

use super::FrameTable;

/// The ring is read ahead with one read for this many frames. Reads that start together also end
/// together, so if the whole ring were read at once, the disk and the worker would take turns.
const FRAMES_PER_READ_AHEAD: usize = 3;
/// A guess is read only while fewer reads than this are under way. That keeps the disk busy, and an
/// expert that nobody guessed does not queue behind many that may be wrong.
const READS_BESIDE_GUESSES: usize = 2;

impl FrameTable {
    /// Returns a unit to read, and an empty frame for it.
    pub(super) fn next_read(&mut self) -> Option<(usize, usize)> {
        let mut cursors: Vec<_> = self
            .lease_tables
            .iter()
            .filter_map(|lease_table| lease_table.cursor())
            .collect();
        if cursors.is_empty() {
            cursors.push(0);
        }
        self.awaited_read(&cursors)
            .or_else(|| self.read_ahead(&cursors))
            .or_else(|| self.expected_read(&cursors))
            .or_else(|| self.fill_vacant_home())
    }

    /// A unit that a worker has leased, and so is waiting for.
    fn awaited_read(&mut self, cursors: &[usize]) -> Option<(usize, usize)> {
        for unit in 0..self.frame_of.len() {
            if self.needs_reading(unit) && self.is_leased(unit) {
                match self.frame_for(unit, cursors, None) {
                    Some(frame) => return Some((unit, frame)),
                    None => self.blocked_by_lease = true,
                }
            }
        }
        None
    }

    /// The unit that some worker will need soonest. `cursors` are the workers' positions in the
    /// cycle.
    fn read_ahead(&mut self, cursors: &[usize]) -> Option<(usize, usize)> {
        let weight_layout = self.weight_layout.clone();
        let ring = &self.frames[self.frame_of.len()..];
        let ring_reads = ring.iter().filter(|frame| frame.has_job).count();
        let ring_is_busy = ring_reads >= (self.plan.ring_frames / FRAMES_PER_READ_AHEAD).max(1);
        for distance in 0..weight_layout.cycle.len() {
            for cursor in cursors {
                let unit =
                    weight_layout.cycle[cursor.wrapping_add(distance) % weight_layout.cycle.len()];
                if self.needs_reading(unit)
                    && (self.plan.has_home[unit] || !ring_is_busy)
                    && let Some(frame) = self.frame_for(unit, cursors, Some(distance))
                {
                    return Some((unit, frame));
                }
            }
        }
        None
    }

    /// An expert that a worker will probably choose in its next layers.
    fn expected_read(&mut self, cursors: &[usize]) -> Option<(usize, usize)> {
        if self.reads_in_flight >= READS_BESIDE_GUESSES {
            return None;
        }
        for unit in 0..self.frame_of.len() {
            if self.needs_reading(unit)
                && self.is_expected(unit)
                && let Some(frame) = self.frame_for(unit, cursors, Some(0))
            {
                return Some((unit, frame));
            }
        }
        None
    }

    fn is_expected(&self, unit: usize) -> bool {
        let mut tables = self.lease_tables.iter();
        tables.any(|lease_table| lease_table.expects(unit))
    }

    /// The owner of an empty home frame, or for an expert's frame the most used expert that fits
    /// it.
    fn fill_vacant_home(&self) -> Option<(usize, usize)> {
        let units = &self.weight_layout.units;
        for frame in (0..units.len()).filter(|frame| self.is_vacant(*frame)) {
            let candidates = match units[frame].role {
                ReadPattern::Expert { class } => &self.weight_layout.expert_classes[class][..],
                _ => &[frame],
            };
            let best = candidates
                .iter()
                .filter(|unit| self.needs_reading(**unit) && !units[**unit].is_on_demand())
                .max_by_key(|unit| (self.uses(**unit), **unit == frame));
            if let Some(unit) = best {
                return Some((*unit, frame));
            }
        }
        None
    }

    fn needs_reading(&self, unit: usize) -> bool {
        self.frame_of[unit].is_none() && !self.frame_map.is_unreadable(unit)
    }

    fn is_vacant(&self, index: usize) -> bool {
        let frame = &self.frames[index];
        let affordable =
            frame.charged || self.charged_bytes + frame.memory.len() as u64 <= self.plan.bytes;
        frame.unit.is_none() && !frame.has_job && affordable && self.is_planned(index)
    }

    /// Finds an empty frame for a unit, or empties one. A unit that is read `ahead` of its use by
    /// so many positions evicts only a unit that is needed later still.
    fn frame_for(&mut self, unit: usize, cursors: &[usize], ahead: Option<usize>) -> Option<usize> {
        let weight_layout = self.weight_layout.clone();
        let units = self.frame_of.len();
        let ring: Vec<_>;
        let candidates = match weight_layout.units[unit].role {
            ReadPattern::Expert { class } => &weight_layout.expert_classes[class][..],
            _ if self.plan.has_home[unit] => &[unit],
            _ => {
                ring = (units..units + self.plan.ring_frames).collect();
                &ring
            }
        };
        if let Some(frame) = candidates.iter().find(|frame| self.is_vacant(**frame)) {
            return Some(*frame);
        }
        let cycle = weight_layout.cycle.len();
        let distance = |unit: usize| match weight_layout.units[unit].role {
            ReadPattern::Cycle(position) => cursors
                .iter()
                .map(|at| (position + cycle - at % cycle) % cycle)
                .min(),
            ReadPattern::Expert { .. } if self.is_expected(unit) => Some(0),
            ReadPattern::Lookup | ReadPattern::Expert { .. } => Some(usize::MAX),
        };
        let ready = candidates
            .iter()
            .filter(|frame| self.is_planned(**frame) && !self.frames[**frame].has_job);
        let holders = ready.filter_map(|frame| Some((*frame, self.frames[*frame].unit?)));
        // Evict the unit that is needed last, or among experts the least used. A leased unit is
        // chosen only if all are leased. Evicting it then fails, and notes that the pager waits for
        // a lease.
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
}
