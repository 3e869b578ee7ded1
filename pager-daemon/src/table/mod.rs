//! One model's frames: which unit each holds, and what to read or to give back next. It does no I/O.

mod choice;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jitllm_paging::{FrameMap, Geometry, LeaseTable, MOST_RING_FRAMES, Place, Plan};
use jitllm_sys::mapping::HUGE_PAGE;

/// The counts of experts' uses are halved after this many reads for each unit, so that favourites can change.
const READS_PER_HALVING: u64 = 8;

struct Frame {
    memory: Range<usize>,
    /// Counted against the budget, from before its memory is touched until after it is given back.
    charged: bool,
    unit: Option<usize>,
    has_job: bool,
    /// Some read into it has ended since it was charged.
    filled: bool,
}

#[derive(Debug)]
pub struct Job {
    frame: usize,
    pub memory: Range<usize>,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    /// `huge` is to be backed by huge pages first.
    Read {
        unit: usize,
        huge: Range<usize>,
    },
    GiveBack,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub page_ins: u64,
    pub evictions: u64,
    pub read_bytes: u64,
    pub reads: u64,
}

pub struct Table {
    geometry: Arc<Geometry>,
    frame_map: Arc<FrameMap>,
    pub seats: Vec<Arc<LeaseTable>>,
    /// The home of each unit, and then the ring.
    frames: Vec<Frame>,
    frame_of: Vec<Option<usize>>,
    plan: Plan,
    charged_bytes: u64,
    /// No frame is left over from an earlier plan.
    tidy: bool,
    /// The last search for a job passed over something because of a lease.
    blocked: bool,
    reading: usize,
    pub counts: Counts,
}

impl Table {
    pub fn new(geometry: Arc<Geometry>, frame_map: Arc<FrameMap>) -> Self {
        let homes = geometry.units.iter().map(|unit| (unit.offset, unit.len));
        let [start, stride] = [geometry.weight_bytes, geometry.ring_frame_bytes]
            .map(|bytes| bytes.next_multiple_of(HUGE_PAGE as u64));
        let ring = (0..MOST_RING_FRAMES as u64)
            .map(|index| (start + index * stride, geometry.ring_frame_bytes));
        let frame = |(offset, len): (u64, u64)| Frame {
            memory: offset as usize..(offset + len) as usize,
            charged: false,
            unit: None,
            has_job: false,
            filled: false,
        };
        Self {
            frames: homes.chain(ring).map(frame).collect(),
            frame_of: vec![None; geometry.units.len()],
            plan: geometry.plan(0),
            seats: Vec::new(),
            charged_bytes: 0,
            tidy: true,
            blocked: false,
            reading: 0,
            counts: Counts::default(),
            geometry,
            frame_map,
        }
    }

    /// The size of the sparse memory in which all frames lie.
    pub fn span(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.memory.end)
    }

    /// The same units, of which others are on a device.
    pub fn set_geometry(&mut self, geometry: Arc<Geometry>, budget: u64) {
        self.geometry = geometry;
        self.set_budget(budget);
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.plan = self.geometry.plan(bytes);
        self.tidy = false;
    }

    pub fn resident_bytes(&self) -> u64 {
        self.charged_bytes
    }

    /// The most memory that the frames can take until the budget changes.
    pub fn committed_bytes(&self) -> u64 {
        self.charged_bytes.max(self.plan.bytes)
    }

    pub fn is_reading(&self) -> bool {
        self.reading > 0
    }

    /// Whether every home frame of the plan has been read into, or that may never be so.
    pub fn is_filled(&self) -> bool {
        let mut homes = self
            .plan
            .homes
            .iter()
            .zip(&self.frames)
            .zip(&self.geometry.units);
        let is_whole = homes.all(|((home, frame), unit)| !home || frame.filled || unit.on_device);
        self.plan.bytes > 0
            && (is_whole || (0..self.frame_of.len()).any(|unit| self.frame_map.is_unreadable(unit)))
    }

    /// How many pages are in frames, and how many layers have all of theirs in home frames.
    pub fn resident_pages_and_blocks(&self) -> (usize, usize) {
        let arrived = self
            .frame_of
            .iter()
            .map(|frame| frame.filter(|frame| !self.frames[*frame].has_job));
        let units: Vec<_> = self.geometry.units.iter().zip(arrived).collect();
        let pages = units
            .iter()
            .filter(|(_, frame)| frame.is_some())
            .map(|(unit, _)| unit.pages.len())
            .sum();
        let layers = units
            .chunk_by(|a, b| a.0.layer == b.0.layer)
            .filter(|units| units[0].0.layer.is_some());
        let at_home = |frame: &Option<usize>| frame.is_some_and(|frame| !self.is_ring(frame));
        (
            pages,
            layers
                .filter(|units| units.iter().all(|(_, frame)| at_home(frame)))
                .count(),
        )
    }

    fn is_ring(&self, frame: usize) -> bool {
        frame >= self.frame_of.len()
    }

    fn is_planned(&self, frame: usize) -> bool {
        self.plan
            .homes
            .get(frame)
            .copied()
            .unwrap_or_else(|| frame - self.frame_of.len() < self.plan.ring_frames)
    }

    fn is_leased(&self, unit: usize) -> bool {
        self.seats
            .iter()
            .any(|lease_table| lease_table.leases(unit))
    }

    /// Pass each job to [`Self::finish`]. After `None`, the board's bell rings when there may be another.
    pub fn next_job(&mut self) -> Option<Job> {
        // Raised before any lease is looked at, so that none can end unnoticed.
        self.frame_map.set_starved(true);
        self.blocked = false;
        let job = match self.frame_to_give_back() {
            // A huge page that a read has pinned cannot be split, and then nothing would be freed.
            Some(_) if self.is_reading() => None,
            Some(frame) => Some(self.begin(frame, Action::GiveBack)),
            None => self
                .next_read()
                .map(|(unit, frame)| self.begin_read(unit, frame)),
        };
        self.frame_map.set_starved(self.blocked || job.is_some());
        job
    }

    /// Empties what the plan does not want, and finds a frame of that kind which still has memory.
    fn frame_to_give_back(&mut self) -> Option<usize> {
        if std::mem::replace(&mut self.tidy, true) {
            return None;
        }
        for index in 0..self.frames.len() {
            let Frame {
                charged,
                unit,
                has_job,
                ..
            } = self.frames[index];
            let unwanted = charged && !self.is_planned(index);
            let misplaced = self.is_ring(index) && unit.is_some_and(|unit| self.plan.homes[unit]);
            let leaving = has_job && unit.is_none();
            if leaving || (unwanted || misplaced) && (has_job || !self.evict(index)) {
                self.tidy = false;
            } else if unwanted {
                self.tidy = false;
                return Some(index);
            }
        }
        None
    }

    fn evict(&mut self, frame: usize) -> bool {
        let Some(unit) = self.frames[frame].unit else {
            return true;
        };
        if !self.is_leased(unit) {
            self.frame_map.set_place(unit, None);
            if !self.is_leased(unit) {
                self.frames[frame].unit = None;
                self.frame_of[unit] = None;
                self.counts.evictions += self.geometry.units[unit].pages.len() as u64;
                return true;
            }
            self.publish(unit, frame);
        }
        self.blocked = true;
        false
    }

    fn publish(&self, unit: usize, frame: usize) {
        let place = Place {
            offset: self.frames[frame].memory.start as u64,
            in_ring: self.is_ring(frame),
        };
        self.frame_map.set_place(unit, Some(place));
        self.frame_map.arrivals().ring_all();
    }

    fn charge(&mut self, frame: usize) {
        if !std::mem::replace(&mut self.frames[frame].charged, true) {
            self.charged_bytes += self.frames[frame].memory.len() as u64;
        }
    }

    fn begin(&mut self, frame: usize, action: Action) -> Job {
        self.frames[frame].has_job = true;
        Job {
            frame,
            memory: self.frames[frame].memory.clone(),
            action,
        }
    }

    fn begin_read(&mut self, unit: usize, frame: usize) -> Job {
        self.frames[frame].unit = Some(unit);
        self.frame_of[unit] = Some(frame);
        self.reading += 1;
        self.charge(frame);
        let huge = if self.frames[frame].filled {
            0..0
        } else {
            self.charge_huge_pages(frame)
        };
        self.begin(frame, Action::Read { unit, huge })
    }

    /// The huge pages that touch a frame and lie wholly in planned frames, all of which they charge.
    fn charge_huge_pages(&mut self, frame: usize) -> Range<usize> {
        let Range { start, end } = self.frames[frame].memory;
        let low = start / HUGE_PAGE * HUGE_PAGE;
        let high = end.next_multiple_of(HUGE_PAGE);
        // While old frames are still charged, there is no room for a neighbour.
        let adjoins = |a: usize| {
            self.tidy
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
        let huge = self.frames[first]
            .memory
            .start
            .max(low)
            .next_multiple_of(HUGE_PAGE)
            ..self.frames[last].memory.end.min(high) / HUGE_PAGE * HUGE_PAGE;
        if huge.is_empty() {
            return 0..0;
        }
        (first..=last).for_each(|frame| self.charge(frame));
        huge
    }

    /// A read that failed leaves its frame empty.
    pub fn finish(&mut self, Job { frame, action, .. }: Job, succeeded: bool) {
        let entry = &mut self.frames[frame];
        entry.has_job = false;
        let Action::Read { unit, .. } = action else {
            entry.charged = false;
            entry.filled = false;
            self.charged_bytes -= entry.memory.len() as u64;
            return;
        };
        self.reading -= 1;
        if !succeeded {
            entry.unit = None;
            self.frame_of[unit] = None;
            return;
        }
        entry.filled = true;
        self.publish(unit, frame);
        let read = &self.geometry.units[unit];
        let units = self.frame_of.len();
        self.counts.page_ins += read.pages.len() as u64;
        self.counts.read_bytes += read.len;
        self.counts.reads += 1;
        if self
            .counts
            .reads
            .is_multiple_of(READS_PER_HALVING * units as u64)
        {
            (0..units)
                .map(|unit| self.frame_map.uses(unit))
                .for_each(|uses| uses.store(uses.load(Relaxed) / 2, Relaxed));
        }
    }
}
