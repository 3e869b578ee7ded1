//! One model's memory, and the threads that carry out its table's jobs.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jitllm_paging::{FrameMap, Geometry, LeaseTable};
use jitllm_proto::pager::ModelStats;
use jitllm_sys::mapping::Shared;
use tokio::sync::Notify;

use crate::source::Source;
use crate::table::{Action, Job, Table};

/// Enough reads in flight to keep a disk busy while other threads check sums.
const READERS: usize = 4;
/// Less reading than this says little about the disk.
const TELLING_TIME: Duration = Duration::from_secs(1);

struct State {
    table: Table,
    source: Arc<Source>,
    /// Bytes read since the frames were filled, and the time during which some read was under way.
    streamed: (u64, Duration),
    last_event: Instant,
    filled: bool,
    /// From then on, a failed read fails only the sequences that need that unit.
    has_served: bool,
    closed: bool,
}

impl State {
    fn count_time(&mut self) {
        let since = std::mem::replace(&mut self.last_event, Instant::now());
        if self.filled && self.table.is_reading() {
            self.streamed.1 += self.last_event - since;
        }
    }
}

struct Common {
    geometry: Arc<Geometry>,
    frame_map: Arc<FrameMap>,
    memory: Shared,
    state: Mutex<State>,
    /// A huge page can span two frames, and cannot be made once a read into either has begun.
    making_huge: Mutex<()>,
    /// Told when memory has been given back, the frames are filled, or a read has failed.
    progress: Arc<Notify>,
}

/// The threads end when this is dropped.
pub struct Store {
    common: Arc<Common>,
    /// That of the worker which has the most blocks on the host.
    geometry: Arc<Geometry>,
    board_fd: OwnedFd,
}

impl Store {
    /// It has no frames until it is given a budget.
    pub fn start(
        source: Arc<Source>,
        geometry: Arc<Geometry>,
        progress: Arc<Notify>,
    ) -> io::Result<Self> {
        let (frame_map, board_fd) = FrameMap::create(geometry.units.len())?;
        let frame_map = Arc::new(frame_map);
        let table = Table::new(geometry.clone(), frame_map.clone());
        let memory = Shared::create("jitllm-frames", table.span())?;
        let streamed = Default::default();
        let last_event = Instant::now();
        let state = Mutex::new(State {
            table,
            source,
            streamed,
            last_event,
            filled: false,
            has_served: false,
            closed: false,
        });
        let common = Common {
            geometry: geometry.clone(),
            frame_map,
            memory,
            state,
            making_huge: Mutex::default(),
            progress,
        };
        let store = Self {
            common: Arc::new(common),
            geometry,
            board_fd,
        };
        for _ in 0..READERS {
            let common = store.common.clone();
            std::thread::Builder::new()
                .name("reader".into())
                .spawn(move || common.work())?;
        }
        Ok(store)
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    pub fn set_geometry(&mut self, geometry: &Arc<Geometry>, budget: u64) {
        if !Arc::ptr_eq(&self.geometry, geometry) {
            self.geometry = geometry.clone();
            self.change(|state| {
                state.table.set_geometry(geometry.clone(), budget);
                state.filled = state.table.is_filled();
            });
        }
    }

    pub fn frame_map(&self) -> &FrameMap {
        &self.common.frame_map
    }

    pub fn descriptors(&self) -> [&OwnedFd; 2] {
        [self.common.memory.descriptor(), &self.board_fd]
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.common.state());
        self.frame_map().work().ring_all();
    }

    /// Reads from `source` from now on, since an earlier file with this digest may be gone or overwritten.
    pub fn attach(&self, lease_table: Arc<LeaseTable>, source: Arc<Source>) {
        self.change(|state| {
            state.table.seats.push(lease_table);
            state.source = source;
            (0..self.geometry.units.len()).for_each(|unit| self.frame_map().retry(unit));
        });
    }

    pub fn begin_serving(&self) {
        self.common.state().has_served = true;
    }

    pub fn detach(&self, lease_table: &Arc<LeaseTable>) {
        self.change(|state| {
            state
                .table
                .seats
                .retain(|other| !Arc::ptr_eq(other, lease_table))
        });
    }

    pub fn set_budget(&self, bytes: u64) {
        self.change(|state| {
            state.table.set_budget(bytes);
            state.filled = state.table.is_filled();
        });
    }

    pub fn committed_bytes(&self) -> u64 {
        self.common.state().table.committed_bytes()
    }

    pub fn is_filled(&self) -> bool {
        self.common.state().filled
    }

    /// Bytes a second while paging, once there has been enough of that.
    pub fn disk_rate(&self) -> Option<f64> {
        let (bytes, time) = self.common.state().streamed;
        (time >= TELLING_TIME).then(|| bytes as f64 / time.as_secs_f64())
    }

    /// All but what only the ledger knows.
    pub fn stats(&self) -> ModelStats {
        let state = self.common.state();
        let (pages, blocks) = state.table.resident_pages_and_blocks();
        let counts = state.table.counts;
        ModelStats {
            digest: state.source.model.digest().to_string(),
            resident_bytes: state.table.resident_bytes(),
            resident_blocks: blocks as u32,
            frames: pages as u32,
            page_ins: counts.page_ins,
            evictions: counts.evictions,
            read_bytes: counts.read_bytes,
            read_requests: counts.reads,
            read_bytes_per_token: state.table.read_per_token(),
            least_bytes: self.geometry.least_bytes(),
            host_bytes: self.geometry.host_bytes,
            ..ModelStats::default()
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.change(|state| state.closed = true);
    }
}

impl Common {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        // The disk stands idle for as long as a reader waits for a core.
        jitllm_sys::process::wake_promptly();
        loop {
            let seen = self.frame_map.work().rings();
            let mut state = self.state();
            if state.closed {
                return;
            }
            state.count_time();
            let job = state.table.next_job();
            let source = state.source.clone();
            drop(state);
            match job {
                Some(job) => {
                    // Workers wake one reader, and each that finds a job wakes the next.
                    self.frame_map.work().ring_one();
                    let result = self.carry_out(&job, &source);
                    self.finish(job, result);
                }
                None => self.frame_map.work().wait(seen, Duration::from_secs(3600)),
            }
        }
    }

    /// Returns the bytes that it read.
    fn carry_out(&self, job: &Job, source: &Source) -> Result<u64, String> {
        let Action::Read { unit, huge } = &job.action else {
            let refused = |error| {
                format!("cannot give memory back: {error}; check the sandbox's system calls")
            };
            return self
                .memory
                .punch(job.memory.clone())
                .map(|()| 0)
                .map_err(refused);
        };
        if !huge.is_empty() {
            let _alone = self.making_huge.lock();
            self.memory.make_huge(huge.clone());
        }
        let unit = &self.geometry.units[*unit];
        source
            .read(unit, &self.memory, job.memory.start)
            .map(|()| unit.len)
            .map_err(|error| error.to_string())
    }

    fn finish(&self, job: Job, result: Result<u64, String>) {
        let mut state = self.state();
        let was_filled = state.filled;
        state.count_time();
        let in_service = match job.action {
            Action::Read { unit, .. } if state.has_served => Some(unit),
            _ => None,
        };
        state.table.finish(job, result.is_ok());
        match (&result, in_service) {
            (Ok(bytes), _) if was_filled => state.streamed.0 += bytes,
            (Ok(_), _) => state.filled = state.table.is_filled(),
            (Err(message), Some(unit)) => {
                self.frame_map.fail_unit(unit, message);
                state.filled = state.table.is_filled();
            }
            (Err(message), None) => {
                state.table.set_budget(0);
                if self.frame_map.failure().is_none() {
                    self.frame_map.fail(message);
                }
            }
        }
        if state.filled != was_filled || !matches!(result, Ok(1..)) {
            self.progress.notify_one();
        }
    }
}
