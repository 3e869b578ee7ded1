//! Owns one model's shared memory, and the threads that read weights into it and free it again.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jitllm_paging::{FrameMap, LeaseTable, WeightLayout};
use jitllm_proto::pager::ModelStats;
use jitllm_sys::cores::Cores;
use jitllm_sys::mapping::SharedMemory;
use jitllm_sys::numa;
use tokio::sync::Notify;

use crate::frame_table::{Action, FrameTable, ReadJob};
use crate::weight_file::WeightFile;
use crate::weight_source::WeightSource;

/// This many reader threads keep a disk busy while some of them verify checksums.
pub const READERS: usize = 4;
/// A shorter time of reading says little about the disk's rate.
const MIN_RATE_SAMPLE: Duration = Duration::from_secs(1);

struct State {
    table: FrameTable,
    /// Bytes that were read after the frames were first filled, which is what paging reads.
    paged_bytes: u64,
    /// The time during which at least one of those reads was under way.
    paging_time: Duration,
    last_event: Instant,
    /// Whether every home frame that the budget pays for has been read.
    filled: bool,
    /// Once a worker has been given the frames, a failed read fails only the sequences that need
    /// that unit. Before that, it fails the load.
    has_served: bool,
    closed: bool,
}

impl State {
    fn count_reading_time(&mut self) {
        let since = std::mem::replace(&mut self.last_event, Instant::now());
        if self.filled && self.table.is_reading() {
            self.paging_time += self.last_event - since;
        }
    }
}

/// What the store shares with its reader threads.
struct Inner {
    weight_layout: Arc<WeightLayout>,
    frame_map: Arc<FrameMap>,
    memory: SharedMemory,
    /// The NUMA node that holds all of it. Otherwise it is striped over the nodes.
    node: Option<u32>,
    source: Arc<WeightSource>,
    state: Mutex<State>,
    /// A huge page can span two frames, and cannot be made once a read into either has begun. So
    /// readers wait here for each other.
    making_huge: Mutex<()>,
    /// Wakes the ledger when memory has been freed, the frames are filled, or a read has failed.
    changed: Arc<Notify>,
}

/// The threads end when this is dropped.
pub struct FrameStore {
    inner: Arc<Inner>,
    /// The weight_layout of the worker that has the most layers on the host.
    weight_layout: Arc<WeightLayout>,
    frame_map_fd: OwnedFd,
}

impl FrameStore {
    /// The store has no frames until it is given a budget.
    pub fn start(
        file: Arc<WeightFile>,
        weight_layout: Arc<WeightLayout>,
        node: Option<u32>,
        readers: usize,
        changed: Arc<Notify>,
    ) -> io::Result<Self> {
        let (frame_map, frame_map_fd) = FrameMap::create(weight_layout.units.len())?;
        let frame_map = Arc::new(frame_map);
        let table = FrameTable::new(weight_layout.clone(), frame_map.clone());
        let memory = SharedMemory::create("jitllm-frames", table.address_space_bytes())?;

        let state = Mutex::new(State {
            table,
            paged_bytes: 0,
            paging_time: Duration::ZERO,
            last_event: Instant::now(),
            filled: false,
            has_served: false,
            closed: false,
        });
        let inner = Inner {
            weight_layout: weight_layout.clone(),
            frame_map,
            memory,
            node,
            source: WeightSource::new(file),
            state,
            making_huge: Mutex::default(),
            changed,
        };
        let store = Self {
            inner: Arc::new(inner),
            weight_layout,
            frame_map_fd,
        };
        for _ in 0..readers {
            let inner = store.inner.clone();
            std::thread::Builder::new()
                .name("reader".into())
                .spawn(move || inner.run_reader())?;
        }
        Ok(store)
    }

    pub fn weight_layout(&self) -> &WeightLayout {
        &self.weight_layout
    }

    pub fn set_geometry(&mut self, weight_layout: &Arc<WeightLayout>, budget: u64) {
        if !Arc::ptr_eq(&self.weight_layout, weight_layout) {
            self.weight_layout = weight_layout.clone();
            self.update(|state| {
                state.table.set_geometry(weight_layout.clone(), budget);
                state.filled = state.table.is_filled();
            });
        }
    }

    pub fn frame_map(&self) -> &FrameMap {
        &self.inner.frame_map
    }

    /// The frames' memory and the frame map, for a worker to map.
    pub fn descriptors(&self) -> [&OwnedFd; 2] {
        [self.inner.memory.descriptor(), &self.frame_map_fd]
    }

    /// Changes the state, and wakes the readers to act on it.
    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.inner.state());
        self.frame_map().work().ring_all();
    }

    /// Adds a worker. Its file is read from now on, because an earlier file with the same digest
    /// may be gone or overwritten.
    pub fn attach(&self, lease_table: Arc<LeaseTable>, file: Arc<WeightFile>) {
        self.inner.source.add(&lease_table, file);
        self.update(|state| {
            state.table.lease_tables.push(lease_table);
            for unit in 0..self.weight_layout.units.len() {
                self.frame_map().retry(unit);
            }
        });
    }

    pub fn begin_serving(&self) {
        self.inner.state().has_served = true;
    }

    pub fn detach(&self, lease_table: &Arc<LeaseTable>) {
        self.update(|state| {
            state
                .table
                .lease_tables
                .retain(|other| !Arc::ptr_eq(other, lease_table))
        });
    }

    pub fn set_budget(&self, bytes: u64) {
        self.update(|state| {
            state.table.set_budget(bytes);
            state.filled = state.table.is_filled();
        });
    }

    /// For a store without readers: takes its next job as done, and touches no memory. False if
    /// there is none.
    pub fn pretend_next_job(&self) -> bool {
        let job = self.inner.state().table.next_job();
        job.map(|job| self.inner.finish(job, Ok(0))).is_some()
    }

    pub fn committed_bytes(&self) -> u64 {
        self.inner.state().table.committed_bytes()
    }

    pub fn is_filled(&self) -> bool {
        self.inner.state().filled
    }

    /// The disk's bytes a second while this model pages, once it has paged for long enough.
    pub fn disk_rate(&self) -> Option<f64> {
        let state = self.inner.state();
        let bytes = state.paged_bytes;
        let time = state.paging_time;
        (time >= MIN_RATE_SAMPLE).then(|| bytes as f64 / time.as_secs_f64())
    }

    /// The ledger fills in the fields that are left at their defaults.
    pub fn stats(&self) -> ModelStats {
        let state = self.inner.state();
        let (pages, layers) = state.table.resident_pages_and_layers();
        let counters = state.table.counters;
        ModelStats {
            digest: self.inner.source.digest.to_string(),
            read_error: self.inner.source.read_error(),
            resident_bytes: state.table.resident_bytes(),
            resident_layers: layers as u32,
            frames: pages as u32,
            page_ins: counters.page_ins,
            evictions: counters.evictions,
            read_bytes: counters.read_bytes,
            read_requests: counters.reads,
            read_bytes_per_token: state.table.read_per_token(),
            least_bytes: self.weight_layout.least_bytes(),
            host_bytes: self.weight_layout.host_bytes,
            ..ModelStats::default()
        }
    }
}

impl Drop for FrameStore {
    fn drop(&mut self) {
        self.update(|state| state.closed = true);
    }
}

impl Inner {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_reader(&self) {
        // The disk is idle for as long as a reader waits for a core.
        jitllm_sys::process::wake_promptly();
        loop {
            let seen = self.frame_map.work().rings();
            let mut state = self.state();
            if state.closed {
                return;
            }
            state.count_reading_time();
            let job = state.table.next_job();
            drop(state);
            match job {
                Some(job) => {
                    // Workers wake one reader, and each that finds a job wakes the next.
                    self.frame_map.work().ring_one();
                    let result = self.run_job(&job);
                    self.finish(job, result);
                }
                None => self.frame_map.work().wait(seen, Duration::from_secs(3600)),
            }
        }
    }

    /// Returns the bytes that it read.
    fn run_job(&self, job: &ReadJob) -> Result<u64, String> {
        let Action::Read {
            unit,
            huge,
            is_first,
        } = &job.action
        else {
            let refused = |error| {
                format!("cannot give memory back: {error}; check the sandbox's system calls")
            };
            return self
                .memory
                .punch_hole(job.memory.clone())
                .map(|()| 0)
                .map_err(refused);
        };
        if *is_first {
            self.allocate(job.memory.clone(), huge.clone());
        }
        let unit = &self.weight_layout.units[*unit];
        self.source.read(unit, &self.memory, job.memory.start)?;
        Ok(unit.len)
    }

    /// Memory comes from the node of the thread that first touches it, so this thread visits each
    /// stripe's. Setting a memory policy instead is forbidden in Docker.
    fn allocate(&self, frame: Range<usize>, huge: Range<usize>) {
        let Cores {
            nodes,
            allowed,
            stripe_order,
            ..
        } = Cores::of_process();
        let own = nodes
            .iter()
            .position(|node| Some(node.id as u32) == self.node);
        let visit = |stripe: &Range<usize>| {
            if !nodes.is_empty() {
                numa::run_on(&nodes[own.unwrap_or(stripe_order.node_of(stripe.start))].cpus);
            }
        };
        let alone = (!huge.is_empty()).then(|| self.making_huge.lock());
        for stripe in numa::stripes(huge) {
            visit(&stripe);
            self.memory.make_huge(stripe);
        }
        drop(alone);
        if !nodes.is_empty() {
            for stripe in numa::stripes(frame) {
                visit(&stripe);
                self.memory.populate(stripe);
            }
            numa::run_on(allowed);
        }
    }

    fn finish(&self, job: ReadJob, result: Result<u64, String>) {
        let mut state = self.state();
        let was_filled = state.filled;
        state.count_reading_time();
        let unit_in_service = match job.action {
            Action::Read { unit, .. } if state.has_served => Some(unit),
            _ => None,
        };
        state.table.finish(job, result.is_ok());
        match (&result, unit_in_service) {
            (Ok(bytes), _) if was_filled => state.paged_bytes += bytes,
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
            self.changed.notify_one();
        }
    }
}
