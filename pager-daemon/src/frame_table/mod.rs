//! Tracks which unit each of a model's frames holds, and decides what to read or free next.
//!
//! It does no I/O itself, but hands out [`ReadJob`]s, so its tests can try any order of events.

mod next_read;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jitllm_paging::{
    FrameLocation, FrameMap, FramePlan, LeaseTable, MAX_RING_FRAMES, WeightLayout,
};
use jitllm_sys::mapping::HUGE_PAGE;

/// The use counts of experts are halved after this many reads for each unit, so that experts which
/// were popular long ago do not stay for ever.
const READS_PER_HALVING: u64 = 8;

struct Frame {
    memory: Range<usize>,
    /// Whether it counts against the budget. That holds from before its memory is touched until
    /// after it is freed.
    charged: bool,
    unit: Option<usize>,
    has_job: bool,
    /// Whether some read into it has succeeded since it was charged.
    filled: bool,
}

/// Work for a reader thread, on the frame at `memory`.
#[derive(Debug)]
pub struct ReadJob {
    frame: usize,
    pub memory: Range<usize>,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    /// Backs the range `huge` with huge pages, and then reads the unit.
    Read {
        unit: usize,
        huge: Range<usize>,
        /// Whether the frame's memory is still to be allocated.
        is_first: bool,
    },
    /// Returns the frame's memory to the system.
    Free,
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub page_ins: u64,
    pub evictions: u64,
    pub read_bytes: u64,
    pub reads: u64,
}

pub struct FrameTable {
    weight_layout: Arc<WeightLayout>,
    frame_map: Arc<FrameMap>,
    pub lease_tables: Vec<Arc<LeaseTable>>,
    /// First each unit's home frame, at the unit's own index, and then the ring's frames.
    frames: Vec<Frame>,
    /// For each unit, the frame that holds it or is being filled with it.
    frame_of: Vec<Option<usize>>,
    plan: FramePlan,
    charged_bytes: u64,
    /// Whether all frames that only an earlier plan needed have been freed.
    is_tidy: bool,
    /// Whether the last search for a job had to skip a frame because a worker has leased it.
    blocked_by_lease: bool,
    reads_in_flight: usize,
    pub counters: Counters,
}

impl FrameTable {
    pub fn new(weight_layout: Arc<WeightLayout>, frame_map: Arc<FrameMap>) -> Self {
        let homes = weight_layout
            .units
            .iter()
            .map(|unit| (unit.offset, unit.len));
        let start = weight_layout
            .weight_bytes
            .next_multiple_of(HUGE_PAGE as u64);
        let stride = weight_layout
            .ring_frame_bytes
            .next_multiple_of(HUGE_PAGE as u64);
        let ring = (0..MAX_RING_FRAMES as u64)
            .map(|index| (start + index * stride, weight_layout.ring_frame_bytes));
        let frame = |(offset, len): (u64, u64)| Frame {
            memory: offset as usize..(offset + len) as usize,
            charged: false,
            unit: None,
            has_job: false,
            filled: false,
        };
        Self {
            frames: homes.chain(ring).map(frame).collect(),
            frame_of: vec![None; weight_layout.units.len()],
            plan: weight_layout.plan(0),
            lease_tables: Vec::new(),
            charged_bytes: 0,
            is_tidy: true,
            blocked_by_lease: false,
            reads_in_flight: 0,
            counters: Counters::default(),
            weight_layout,
            frame_map,
        }
    }

    /// The size of the sparse memory in which all frames lie.
    pub fn address_space_bytes(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.memory.end)
    }

    /// Takes a weight_layout of the same model, with a different set of layers on GPUs.
    pub fn set_geometry(&mut self, weight_layout: Arc<WeightLayout>, budget: u64) {
        self.weight_layout = weight_layout;
        self.set_budget(budget);
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.plan = self.weight_layout.plan(bytes);
        self.is_tidy = false;
    }

    pub fn resident_bytes(&self) -> u64 {
        self.charged_bytes
    }

    /// The most memory that the frames can take until the budget changes.
    pub fn committed_bytes(&self) -> u64 {
        self.charged_bytes.max(self.plan.bytes)
    }

    pub fn is_reading(&self) -> bool {
        self.reads_in_flight > 0
    }

    /// Whether every home frame of the plan has been filled. An unreadable unit also counts,
    /// because waiting for it would never end.
    pub fn is_filled(&self) -> bool {
        let units = 0..self.frame_of.len();
        let is_whole = units.clone().all(|unit| {
            !self.plan.has_home[unit]
                || self.frames[unit].filled
                || self.weight_layout.units[unit].is_on_demand()
        });
        let has_unreadable = || {
            units
                .into_iter()
                .any(|unit| self.frame_map.is_unreadable(unit))
        };
        self.plan.bytes > 0 && (is_whole || has_unreadable())
    }

    /// How many pages are in frames, and how many layers have all of theirs in home frames.
    pub fn resident_pages_and_layers(&self) -> (usize, usize) {
        let arrived = self
            .frame_of
            .iter()
            .map(|frame| frame.filter(|frame| !self.frames[*frame].has_job));
        let units: Vec<_> = self.weight_layout.units.iter().zip(arrived).collect();
        let pages = units
            .iter()
            .filter(|(_, frame)| frame.is_some())
            .map(|(unit, _)| unit.pages.len())
            .sum();
        let layers = units
            .chunk_by(|a, b| a.0.layer == b.0.layer)
            .filter(|units| units[0].0.layer.is_some());
        let at_home = |frame: &Option<usize>| frame.is_some_and(|frame| !self.is_ring(frame));
        let whole_layers = layers.filter(|units| units.iter().all(|(_, frame)| at_home(frame)));
        (pages, whole_layers.count())
    }

    /// The bytes that one token reads from the disk, given which experts have been popular of late.
    pub fn read_per_token(&self) -> u64 {
        let weight_layout = &self.weight_layout;
        let with_even_routing = weight_layout.read_per_token(&self.plan) as f64;
        let mut expert_bytes = 0.0;
        let mut homeless_bytes = 0.0;
        // These two weigh each expert by how often it was used.
        let mut used_bytes = 0.0;
        let mut missed_bytes = 0.0;
        for &unit in weight_layout.expert_classes.iter().flatten() {
            if weight_layout.units[unit].on_device {
                continue;
            }
            let len = weight_layout.units[unit].len as f64;
            let uses = self.uses(unit) as f64;
            expert_bytes += len;
            used_bytes += len * uses;
            if !self.plan.has_home[unit] {
                homeless_bytes += len;
            }
            if self.frame_of[unit].is_none() {
                missed_bytes += len * uses;
            }
        }
        if homeless_bytes == 0.0 || used_bytes == 0.0 {
            return with_even_routing as u64;
        }
        // Even routing assumes that the homeless bytes are missed, so put the observed misses in
        // their place.
        let correction = expert_bytes * missed_bytes / used_bytes - homeless_bytes;
        (with_even_routing + correction * weight_layout.routed_share()) as u64
    }

    fn uses(&self, unit: usize) -> u64 {
        self.frame_map.uses(unit).load(Relaxed)
    }

    fn is_ring(&self, frame: usize) -> bool {
        frame >= self.frame_of.len()
    }

    fn is_planned(&self, frame: usize) -> bool {
        if self.is_ring(frame) {
            frame - self.frame_of.len() < self.plan.ring_frames
        } else {
            self.plan.has_home[frame]
        }
    }

    fn is_leased(&self, unit: usize) -> bool {
        self.lease_tables
            .iter()
            .any(|lease_table| lease_table.leases(unit))
    }

    /// Each job must be passed to [`Self::finish`]. After `None`, the frame map's `work` doorbell
    /// rings when there may be another.
    pub fn next_job(&mut self) -> Option<ReadJob> {
        // The flag is set before any lease is read, so a worker that ends one now is sure to ring.
        self.frame_map.set_awaits_release(true);
        self.blocked_by_lease = false;
        let job = match self.frame_to_free() {
            // Freeing waits for reads. The kernel cannot split a huge page that a read has pinned,
            // and would free nothing.
            Some(_) if self.is_reading() => None,
            Some(frame) => Some(self.begin(frame, Action::Free)),
            None => self
                .next_read()
                .map(|(unit, frame)| self.begin_read(unit, frame)),
        };
        self.frame_map
            .set_awaits_release(self.blocked_by_lease || job.is_some());
        job
    }

    /// Evicts units from frames that the plan no longer has, and returns one such frame that still
    /// holds memory.
    fn frame_to_free(&mut self) -> Option<usize> {
        if self.is_tidy {
            return None;
        }
        self.is_tidy = true;
        for index in 0..self.frames.len() {
            let Frame {
                charged,
                unit,
                has_job,
                ..
            } = self.frames[index];
            let unwanted = charged && !self.is_planned(index);
            // A unit in the ring whose home frame now exists must move there.
            let misplaced =
                self.is_ring(index) && unit.is_some_and(|unit| self.plan.has_home[unit]);
            let leaving = has_job && unit.is_none();
            if leaving || (unwanted || misplaced) && (has_job || !self.evict(index)) {
                self.is_tidy = false;
            } else if unwanted {
                self.is_tidy = false;
                return Some(index);
            }
        }
        None
    }

    /// Empties a frame, and returns false if a lease prevents that.
    fn evict(&mut self, frame: usize) -> bool {
        let Some(unit) = self.frames[frame].unit else {
            return true;
        };
        if !self.is_leased(unit) {
            self.frame_map.set_place(unit, None);
            // A worker may have leased the unit and read its place just before that was cleared.
            if !self.is_leased(unit) {
                self.frames[frame].unit = None;
                self.frame_of[unit] = None;
                self.counters.evictions += self.weight_layout.units[unit].pages.len() as u64;
                return true;
            }
            self.publish(unit, frame);
        }
        self.blocked_by_lease = true;
        false
    }

    fn publish(&self, unit: usize, frame: usize) {
        let place = FrameLocation {
            offset: self.frames[frame].memory.start as u64,
            in_ring: self.is_ring(frame),
        };
        self.frame_map.set_place(unit, Some(place));
        self.frame_map.arrivals().ring_all();
    }

    fn charge(&mut self, frame: usize) {
        let frame = &mut self.frames[frame];
        if !frame.charged {
            frame.charged = true;
            self.charged_bytes += frame.memory.len() as u64;
        }
    }

    fn begin(&mut self, frame: usize, action: Action) -> ReadJob {
        self.frames[frame].has_job = true;
        ReadJob {
            frame,
            memory: self.frames[frame].memory.clone(),
            action,
        }
    }

    fn begin_read(&mut self, unit: usize, frame: usize) -> ReadJob {
        self.frames[frame].unit = Some(unit);
        self.frame_of[unit] = Some(frame);
        self.reads_in_flight += 1;
        self.charge(frame);
        let is_first = !self.frames[frame].filled;
        let huge = if is_first {
            self.charge_huge_pages(frame)
        } else {
            0..0
        };
        let action = Action::Read {
            unit,
            huge,
            is_first,
        };
        self.begin(frame, action)
    }

    /// Returns the huge pages that overlap this frame and lie wholly within planned frames. Making
    /// them allocates parts of the neighbouring frames too, so those are charged.
    fn charge_huge_pages(&mut self, frame: usize) -> Range<usize> {
        let Range { start, end } = self.frames[frame].memory;
        let low = start / HUGE_PAGE * HUGE_PAGE;
        let high = end.next_multiple_of(HUGE_PAGE);
        // While frames of an earlier plan are still charged, the budget has no room for a
        // neighbour.
        let adjoins = |a: usize| {
            self.is_tidy
                && self
                    .frames
                    .get(a + 1)
                    .is_some_and(|next| self.frames[a].memory.end == next.memory.start)
                && self.is_planned(a)
                && self.is_planned(a + 1)
        };
        let mut first = frame;
        let mut last = frame;
        while self.frames[first].memory.start > low && first > 0 && adjoins(first - 1) {
            first -= 1;
        }
        while self.frames[last].memory.end < high && adjoins(last) {
            last += 1;
        }
        let start = self.frames[first].memory.start.max(low);
        let end = self.frames[last].memory.end.min(high);
        let huge = start.next_multiple_of(HUGE_PAGE)..end / HUGE_PAGE * HUGE_PAGE;
        if huge.is_empty() {
            return 0..0;
        }
        for neighbour in first..=last {
            self.charge(neighbour);
        }
        huge
    }

    /// A read that failed leaves its frame empty.
    pub fn finish(&mut self, ReadJob { frame, action, .. }: ReadJob, succeeded: bool) {
        let entry = &mut self.frames[frame];
        entry.has_job = false;
        let Action::Read { unit, .. } = action else {
            entry.charged = false;
            entry.filled = false;
            self.charged_bytes -= entry.memory.len() as u64;
            return;
        };
        self.reads_in_flight -= 1;
        if !succeeded {
            entry.unit = None;
            self.frame_of[unit] = None;
            return;
        }
        entry.filled = true;
        self.publish(unit, frame);
        let read = &self.weight_layout.units[unit];
        let units = self.frame_of.len();
        self.counters.page_ins += read.pages.len() as u64;
        self.counters.read_bytes += read.len;
        self.counters.reads += 1;
        if self
            .counters
            .reads
            .is_multiple_of(READS_PER_HALVING * units as u64)
        {
            for unit in 0..units {
                let uses = self.frame_map.uses(unit);
                uses.store(uses.load(Relaxed) / 2, Relaxed);
            }
        }
    }
}
