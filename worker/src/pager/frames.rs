//! A model's pages, in memory that the pager owns, and the leases that keep them there.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jitllm_container::ModelFile;
use jitllm_paging::turns::Turn;
use jitllm_paging::{FrameMap, Geometry, LeaseTable, Place, Role};
use jitllm_sys::host;
use jitllm_sys::mapping::ReadOnly;

use crate::pace::StepTime;
use crate::{Error, progress};

const PAGE_DEADLINE: Duration = Duration::from_secs(60);
const PAGER_CHECKS: Duration = Duration::from_secs(1);

/// Time that a worker spent on something other than computing.
#[derive(Clone, Copy, Default)]
struct Waits {
    disk: Duration,
    turns: Duration,
}

pub struct Stopwatch(Instant, Waits, Duration);

pub struct Frames {
    memory: ReadOnly,
    frame_map: FrameMap,
    lease_table: LeaseTable,
    turn: Option<Turn>,
    socket: UnixStream,
    geometry: Geometry,
    /// Each page's unit, and its offset in that.
    pages: Vec<(usize, usize)>,
    /// The unit of the ring that the cursor has not yet left.
    ring_unit: Cell<Option<usize>>,
    /// The count of arrivals when all units were last mapped.
    mapped_at: Cell<Option<u32>>,
    waits: Cell<Waits>,
}

/// Keeps a unit in its frame, or asks for it. Never wait for one unit while keeping another: with few
/// frames, that one might be in the way.
pub struct Lease<'a> {
    frames: &'a Frames,
    unit: usize,
    place: Cell<Option<Place>>,
}

impl Frames {
    pub(super) fn map(
        file: &ModelFile,
        [memory, frame_map, lease_table, turns]: [OwnedFd; 4],
        socket: UnixStream,
        turn_slot: Option<u32>,
        threads: usize,
    ) -> io::Result<Self> {
        let geometry = Geometry::of(file);
        let mut pages = Vec::new();
        for (index, unit) in geometry.units.iter().enumerate() {
            let within = file.pages()[unit.pages.clone()]
                .iter()
                .map(|page| page.offset - unit.offset);
            pages.extend(within.map(|offset| (index, offset as usize)));
        }
        let turn = turn_slot.map(|turn_slot| {
            Turn::open(turns, turn_slot as usize, threads, &host::allowed_cores())
        });
        let frames = Self {
            memory: ReadOnly::map(memory)?,
            frame_map: FrameMap::open(frame_map)?,
            lease_table: LeaseTable::open(lease_table)?,
            turn: turn.transpose()?,
            ring_unit: Cell::new(None),
            mapped_at: Cell::new(None),
            waits: Cell::default(),
            socket,
            geometry,
            pages,
        };
        frames.prefault();
        Ok(frames)
    }

    /// Maps all weights as huge pages, if they have all become resident since the last time.
    fn prefault(&self) {
        let units = 0..self.geometry.units.len();
        let arrivals = Some(self.frame_map.arrivals().rings());
        let is_home = |place: Option<Place>| place.is_some_and(|place| !place.in_ring);
        if self.mapped_at.get() != arrivals
            && units
                .clone()
                .all(|unit| is_home(self.frame_map.place(unit)))
        {
            let leases: Vec<_> = units.map(|unit| self.lease_unit(unit)).collect();
            if leases.iter().all(|lease| is_home(lease.place.get())) {
                self.memory.prefault(self.geometry.weight_bytes as usize);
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

    /// The page may not be there yet.
    pub fn request(&self, page: usize) -> Lease<'_> {
        self.lease_unit(self.pages[page].0)
    }

    /// The same for a routed expert, whose use the pager counts.
    pub fn request_expert(&self, page: usize) -> Lease<'_> {
        self.frame_map
            .uses(self.pages[page].0)
            .fetch_add(1, Relaxed);
        self.request(page)
    }

    pub fn lease(&self, page: usize) -> Result<Lease<'_>, Error> {
        let lease = self.request(page);
        self.wait_until(|| lease.is_ready())?;
        Ok(lease)
    }

    /// Leases a page that the pass has reached, which lets the pager reuse the ring behind it.
    pub fn advance_to(&self, page: usize) -> Result<Lease<'_>, Error> {
        let unit = self.pages[page].0;
        if let Role::Cycle(position) = self.geometry.units[unit].role {
            self.lease_table.set_cursor(position);
            if self.ring_unit.get().is_some_and(|behind| behind != unit) {
                self.ring_unit.set(None);
                self.frame_map.work().ring_one();
            }
        }
        self.lease(page)
    }

    /// Tells the pager that units have been requested which are not there.
    pub fn hurry(&self) {
        self.frame_map.work().ring_one();
    }

    /// Waits for requested units, and lends out the cores meanwhile.
    pub fn wait_until(&self, ready: impl Fn() -> bool) -> Result<(), Error> {
        // Each matrix product comes through here.
        progress::mark();
        if ready() {
            return Ok(());
        }
        let began = Instant::now();
        let leased =
            || (0..self.geometry.units.len()).filter(|unit| self.lease_table.leases(*unit));
        if self.frame_map.read_error().is_some() {
            leased().for_each(|unit| self.frame_map.retry(unit));
        }
        self.hurry();
        let wait = || loop {
            let seen = self.frame_map.arrivals().rings();
            if ready() {
                return Ok(());
            } else if let Some(failure) = self.frame_map.failure() {
                return Err(Error::Paging(failure));
            } else if self.frame_map.read_error().is_some()
                && leased().any(|unit| self.frame_map.is_unreadable(unit))
            {
                return Err(Error::Unreadable(
                    self.frame_map.read_error().unwrap_or_default(),
                ));
            } else if began.elapsed() > PAGER_CHECKS
                && self
                    .nudge()
                    .is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            {
                return Err(Error::Paging(
                    "the pager has ended; see the server's log, and retry".into(),
                ));
            } else if began.elapsed() > PAGE_DEADLINE {
                return Err(Error::Paging(format!(
                    "no page came from the pager in {PAGE_DEADLINE:?}; check the disk"
                )));
            }
            self.frame_map.arrivals().wait(seen, PAGER_CHECKS);
        };
        self.lend_cores(wait)?;
        self.waits.update(|waits| Waits {
            disk: waits.disk + began.elapsed(),
            ..waits
        });
        self.take_turn();
        Ok(())
    }

    pub fn lend_cores<T>(&self, wait: impl FnOnce() -> T) -> T {
        match &self.turn {
            Some(turn) => turn.lend(wait),
            None => wait(),
        }
    }

    /// Returns when no other worker has a better right to these cores.
    pub fn take_turn(&self) {
        let waited = self.turn.as_ref().map(Turn::take).unwrap_or_default();
        self.waits.update(|waits| Waits {
            turns: waits.turns + waited,
            ..waits
        });
    }

    /// Since the worker started.
    pub fn paging_time(&self) -> Duration {
        self.waits.get().disk
    }

    pub fn stopwatch(&self) -> Stopwatch {
        Stopwatch(Instant::now(), self.waits.get(), host::thread_time())
    }

    pub fn lap(&self, Stopwatch(began, before, on_core): Stopwatch) -> StepTime {
        let whole = began.elapsed();
        let Waits { disk, turns } = self.waits.get();
        let turns = turns - before.turns;
        let on_core = host::thread_time().saturating_sub(on_core);
        StepTime {
            whole,
            computing: whole.saturating_sub(disk - before.disk + turns),
            turns,
            on_core,
        }
    }

    /// Tells the pager how many sequences want work.
    pub fn set_demand(&self, sequences: usize) {
        let before = self.lease_table.set_sequences(sequences as u64);
        if sequences == 0 {
            self.turn.iter().for_each(Turn::give_up);
            return;
        }
        if before == 0 && self.frame_map.is_short() {
            let _ = self.nudge();
        }
        self.prefault();
    }

    /// Makes the pager look at the budgets again.
    fn nudge(&self) -> io::Result<()> {
        (&self.socket).write_all(&[0])
    }

    pub fn end_loading(&self) {
        self.lease_table.end_loading();
    }

    /// Whether some model, perhaps this one, is waiting for memory or paging for want of it.
    pub fn is_crowded(&self) -> bool {
        self.frame_map.is_crowded()
    }
}

impl Lease<'_> {
    pub fn is_ready(&self) -> bool {
        // Once seen, the place holds, though the board may blink while the pager looks for leases.
        self.place
            .update(|place| place.or_else(|| self.frames.frame_map.place(self.unit)));
        self.place.get().is_some()
    }

    /// Whether the pager is waiting to read another page into this frame, and `page` is in a different one.
    pub fn should_end_before(&self, page: usize) -> bool {
        self.place.get().is_some_and(|place| place.in_ring)
            && self.frames.pages[page].0 != self.unit
    }

    /// `page` must be the one that was leased, and ready.
    pub fn bytes(&self, page: usize, offset: usize, len: usize) -> &[u8] {
        let (unit, within) = self.frames.pages[page];
        let place = self
            .place
            .get()
            .filter(|_| unit == self.unit)
            .expect("a lease on this page");
        if place.in_ring {
            self.frames.ring_unit.set(Some(unit));
        }
        let start = place.offset as usize + within + offset;
        self.frames.memory.get(start..start + len)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.frames.lease_table.release(self.unit);
        if self.frames.frame_map.is_starved() {
            self.frames.frame_map.work().ring_one();
        }
    }
}
