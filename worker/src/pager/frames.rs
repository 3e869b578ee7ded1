//! A model's pages, in memory that the pager owns, and the leases that keep them there.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jitllm_clock::awake_since;
use jitllm_container::{Extent, ModelFile};
use jitllm_cpu::{PageLease, PagedWeights};
use jitllm_model::BackendError;
use jitllm_paging::turns::Turn;
use jitllm_paging::{FrameLocation, FrameMap, LeaseTable, ReadPattern, WeightLayout};
use jitllm_sys::cores::Cores;
use jitllm_sys::host;
use jitllm_sys::mapping::ReadOnlyMapping;

use crate::progress;
use crate::step_cost::StepTime;

const PAGE_DEADLINE: Duration = Duration::from_secs(60);
const PAGER_CHECKS: Duration = Duration::from_secs(1);
/// Experts count as paging until this many in a row have been in memory.
const QUIET_EXPERTS: u32 = 1024;

/// Time that a worker spent on something other than computing.
#[derive(Clone, Copy, Default)]
struct Waits {
    disk: Duration,
    turns: Duration,
}

/// The start of a step.
pub struct Stopwatch {
    began: Instant,
    waits: Waits,
    on_core: Duration,
}

pub struct Frames {
    memory: ReadOnlyMapping,
    frame_map: FrameMap,
    lease_table: LeaseTable,
    turn: Option<Turn>,
    socket: UnixStream,
    weight_layout: WeightLayout,
    /// Each page's unit, and its offset in that.
    pages: Vec<(usize, usize)>,
    /// The unit of the ring that the cursor has not yet left.
    ring_unit: Cell<Option<usize>>,
    /// The count of arrivals when all units were last mapped.
    mapped_at: Cell<Option<u32>>,
    /// How many experts in a row have been in memory when they were chosen.
    expert_hits: Cell<u32>,
    /// The units of the latest guess at experts.
    expected: RefCell<Vec<usize>>,
    waits: Cell<Waits>,
}

/// Keeps a unit, which is a page or an expert, in its frame, or asks for it.
pub struct Lease<'a> {
    frames: &'a Frames,
    unit: usize,
    place: Cell<Option<FrameLocation>>,
}

impl Frames {
    pub(super) fn map(
        file: &ModelFile,
        [memory, frame_map, lease_table, turns]: [OwnedFd; 4],
        socket: UnixStream,
        slot_and_threads: Option<(u32, usize)>,
    ) -> io::Result<Self> {
        let weight_layout = WeightLayout::of(file);
        let mut pages = Vec::new();
        for (index, unit) in weight_layout.units.iter().enumerate() {
            let within = file.pages()[unit.pages.clone()]
                .iter()
                .map(|page| page.offset - unit.offset);
            pages.extend(within.map(|offset| (index, offset as usize)));
        }
        let turn = slot_and_threads.map(|(turn_slot, threads)| {
            let cores = Cores::of_process();
            let spare_cores = cores.compute_threads().saturating_sub(threads);
            Turn::open(
                turns,
                turn_slot as usize,
                threads,
                spare_cores,
                &cores.allowed,
            )
        });
        let frames = Self {
            memory: ReadOnlyMapping::map(memory)?,
            frame_map: FrameMap::open(frame_map)?,
            lease_table: LeaseTable::open(lease_table)?,
            turn: turn.transpose()?,
            ring_unit: Cell::new(None),
            mapped_at: Cell::new(None),
            expert_hits: Cell::new(QUIET_EXPERTS),
            expected: RefCell::default(),
            waits: Cell::default(),
            socket,
            weight_layout,
            pages,
        };
        frames.prefault();
        Ok(frames)
    }

    /// Maps all weights as huge pages, if they have all become resident since the last time.
    fn prefault(&self) {
        // A vision tower's units are the last, and may never be read.
        let all = &self.weight_layout.units;
        let units = 0..all.partition_point(|unit| !unit.is_deferred);
        let bytes: u64 = all[units.clone()].iter().map(|unit| unit.len).sum();
        let arrivals = Some(self.frame_map.arrivals().rings());
        let is_home = |place: Option<FrameLocation>| place.is_some_and(|place| !place.in_ring);
        if self.mapped_at.get() != arrivals
            && units
                .clone()
                .all(|unit| is_home(self.frame_map.place(unit)))
        {
            let leases: Vec<_> = units.map(|unit| self.lease_unit(unit)).collect();
            if leases.iter().all(|lease| is_home(lease.place.get())) {
                self.memory.prefault(bytes as usize);
                self.mapped_at.set(arrivals);
            }
        }
    }

    fn lease_unit(&self, unit: usize) -> Lease<'_> {
        self.lease_table.lease(unit);
        Lease {
            frames: self,
            unit,
            place: Cell::new(self.frame_map.place(unit)),
        }
    }

    /// Sleeps until `ready` holds, or it is clear that it never will.
    fn wait_for_arrivals(&self, ready: impl Fn() -> bool) -> Result<(), BackendError> {
        let began = Instant::now();
        loop {
            let seen = self.frame_map.arrivals().rings();
            if ready() {
                return Ok(());
            }
            if let Some(failure) = self.frame_map.failure() {
                return Err(BackendError::WeightsUnavailable(failure));
            }
            if let Some(error) = self.frame_map.read_error()
                && self
                    .leased_units()
                    .any(|unit| self.frame_map.is_unreadable(unit))
            {
                return Err(BackendError::WeightsUnreadable(error));
            }
            if began.elapsed() > PAGER_CHECKS
                && self
                    .request_rebalance()
                    .is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            {
                let why = "the pager has ended; see the server's log, and retry";
                return Err(BackendError::WeightsUnavailable(why.into()));
            }
            if awake_since(began) > PAGE_DEADLINE {
                let why =
                    format!("no page came from the pager in {PAGE_DEADLINE:?}; check the disk");
                return Err(BackendError::WeightsUnavailable(why));
            }
            self.frame_map.arrivals().wait(seen, PAGER_CHECKS);
        }
    }

    fn leased_units(&self) -> impl Iterator<Item = usize> {
        (0..self.weight_layout.units.len()).filter(|unit| self.lease_table.leases(*unit))
    }

    /// Since the worker started.
    pub fn paging_time(&self) -> Duration {
        self.waits.get().disk
    }

    pub fn stopwatch(&self) -> Stopwatch {
        Stopwatch {
            began: Instant::now(),
            waits: self.waits.get(),
            on_core: host::thread_time(),
        }
    }

    pub fn lap(&self, start: Stopwatch) -> StepTime {
        let whole = start.began.elapsed();
        let disk = self.waits.get().disk - start.waits.disk;
        let turns = self.waits.get().turns - start.waits.turns;
        let on_core = host::thread_time().saturating_sub(start.on_core);
        StepTime {
            whole,
            computing: whole.saturating_sub(disk + turns),
            turns,
            on_core,
        }
    }

    /// Tells the pager how many sequences want work.
    pub fn set_demand(&self, sequences: usize) {
        let before = self
            .lease_table
            .set_sequences(sequences as u64, host::uptime());
        if sequences == 0 {
            if let Some(turn) = &self.turn {
                turn.give_up();
            }
            return;
        }
        if before == 0 && self.frame_map.is_short() {
            let _ = self.request_rebalance();
        }
        self.prefault();
    }

    /// Makes the pager look at the budgets again.
    fn request_rebalance(&self) -> io::Result<()> {
        (&self.socket).write_all(&[0])
    }

    pub fn end_loading(&self) {
        self.lease_table.end_loading(host::uptime());
    }

    /// Whether some model, perhaps this one, is waiting for memory or paging for want of it.
    pub fn memory_is_contested(&self) -> bool {
        self.frame_map.memory_is_contested()
    }
}

impl PagedWeights for Frames {
    type Lease<'a> = Lease<'a>;

    fn request(&self, page: usize) -> Lease<'_> {
        self.lease_unit(self.pages[page].0)
    }

    /// The pager counts these, to evict the least used experts.
    fn request_expert(&self, page: usize) -> Lease<'_> {
        self.frame_map
            .uses(self.pages[page].0)
            .fetch_add(1, Relaxed);
        let lease = self.request(page);
        let hits = self.expert_hits.get().saturating_add(1);
        self.expert_hits
            .set(if lease.is_ready() { hits } else { 0 });
        lease
    }

    fn is_paging_experts(&self) -> bool {
        self.expert_hits.get() < QUIET_EXPERTS
    }

    fn expect_experts(&self, pages: &[usize]) {
        let mut expected = self.expected.borrow_mut();
        for unit in expected.drain(..) {
            self.lease_table.set_expected(unit, false);
        }
        expected.extend(pages.iter().map(|page| self.pages[*page].0));
        for unit in expected.iter() {
            self.lease_table.set_expected(*unit, true);
        }
        let is_absent = |unit: &usize| self.frame_map.place(*unit).is_none();
        if expected.iter().any(is_absent) {
            self.wake_pager();
        }
    }

    fn advance_to(&self, page: usize) {
        let unit = self.pages[page].0;
        if let ReadPattern::Cycle(position) = self.weight_layout.units[unit].role {
            self.lease_table.set_cursor(position);
            if self.ring_unit.get().is_some_and(|behind| behind != unit) {
                self.ring_unit.set(None);
                self.wake_pager();
            }
        }
    }

    fn wake_pager(&self) {
        self.frame_map.work().ring_one();
    }

    /// Other models may have the cores meanwhile.
    fn wait_until(&self, ready: impl Fn() -> bool) -> Result<(), BackendError> {
        // Each matrix product comes through here.
        progress::mark();
        if ready() {
            return Ok(());
        }
        let began = Instant::now();
        if self.frame_map.read_error().is_some() {
            for unit in self.leased_units() {
                self.frame_map.retry(unit);
            }
        }
        self.wake_pager();
        self.lend_cores(|| self.wait_for_arrivals(ready))?;
        self.waits.update(|waits| Waits {
            disk: waits.disk + began.elapsed(),
            ..waits
        });
        self.take_turn();
        Ok(())
    }

    fn take_turn(&self) {
        let waited = self.turn.as_ref().map(Turn::take).unwrap_or_default();
        self.waits.update(|waits| Waits {
            turns: waits.turns + waited,
            ..waits
        });
    }

    fn lend_cores<T>(&self, wait: impl FnOnce() -> T) -> T {
        match &self.turn {
            Some(turn) => turn.lend(wait),
            None => wait(),
        }
    }
}

impl PageLease for Lease<'_> {
    fn is_ready(&self) -> bool {
        // Once seen, the place holds, though the pager clears it briefly to check for leases.
        self.place
            .update(|place| place.or_else(|| self.frames.frame_map.place(self.unit)));
        self.place.get().is_some()
    }

    /// Whether the pager is waiting to read another page into this frame, and `page` is in a
    /// different one.
    fn should_end_before(&self, page: usize) -> bool {
        self.place.get().is_some_and(|place| place.in_ring)
            && self.frames.pages[page].0 != self.unit
    }

    fn offset(&self, Extent { page, offset, .. }: Extent) -> usize {
        let (unit, within) = self.frames.pages[page];
        let place = self
            .place
            .get()
            .filter(|_| unit == self.unit)
            .expect("a lease on this page");
        place.offset as usize + within + offset
    }

    fn bytes(&self, extent: Extent, len: usize) -> &[u8] {
        if self.place.get().is_some_and(|place| place.in_ring) {
            self.frames.ring_unit.set(Some(self.unit));
        }
        let start = self.offset(extent);
        self.frames.memory.get(start..start + len)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.frames.lease_table.release(self.unit);
        if self.frames.frame_map.pager_awaits_release() {
            self.frames.frame_map.work().ring_one();
        }
    }
}
