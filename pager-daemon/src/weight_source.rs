//! Chooses the file from which a model's weights are read, and keeps track of what cannot be read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use jitllm_container::Digest;
use jitllm_paging::{LeaseTable, Unit};
use jitllm_sys::mapping::SharedMemory;

use crate::weight_file::WeightFile;

/// A model that is not healthy may get no requests, which would show that it is sound again.
const RECHECK_PAUSE: Duration = Duration::from_secs(1);

struct State {
    /// Each worker's file, the newest last. One may be overwritten while another is sound.
    files: Vec<(Weak<LeaseTable>, Arc<WeightFile>)>,
    /// The units whose last read failed, by their offset, and why.
    unreadable: BTreeMap<u64, (Unit, String)>,
    is_rechecking: bool,
}

pub struct WeightSource {
    pub digest: Digest,
    state: Mutex<State>,
}

impl WeightSource {
    pub fn new(file: Arc<WeightFile>) -> Arc<Self> {
        Arc::new(Self {
            digest: file.model.digest(),
            state: Mutex::new(State {
                files: vec![(Weak::new(), file)],
                unreadable: BTreeMap::new(),
                is_rechecking: false,
            }),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a worker's file, and closes those of workers that have gone.
    pub fn add(&self, worker: &Arc<LeaseTable>, file: Arc<WeightFile>) {
        let mut state = self.state();
        if !state.files.iter().any(|(_, known)| known.is(&file)) {
            state.unreadable.clear();
        }
        state.files.retain(|(worker, _)| worker.strong_count() > 0);
        state.files.push((Arc::downgrade(worker), file));
    }

    /// Why some weights cannot be read, for as long as they cannot.
    pub fn read_error(&self) -> Option<String> {
        let state = self.state();
        state.unreadable.values().next().map(|(_, why)| why.clone())
    }

    /// Reads a unit into the frame that starts at byte `at` of `memory`.
    pub fn read(
        self: &Arc<Self>,
        unit: &Unit,
        memory: &SharedMemory,
        at: usize,
    ) -> Result<(), String> {
        let files = self.state().files.clone();
        let mut first_error = None;
        for (_, file) in files.iter().rev() {
            match file.read(unit, memory, at) {
                Ok(()) => {
                    self.state().unreadable.remove(&unit.offset);
                    return Ok(());
                }
                Err(error) => _ = first_error.get_or_insert(error.to_string()),
            }
        }
        let why = first_error.unwrap_or_default();
        self.note_unreadable(unit, why.clone());
        Err(why)
    }

    fn note_unreadable(self: &Arc<Self>, unit: &Unit, why: String) {
        let mut state = self.state();
        state.unreadable.insert(unit.offset, (unit.clone(), why));
        if !state.is_rechecking {
            let source = Arc::downgrade(self);
            let recheck = move || {
                while source.upgrade().is_some_and(|source| source.recheck()) {
                    std::thread::sleep(RECHECK_PAUSE);
                }
            };
            let thread = std::thread::Builder::new().name("recheck".into());
            state.is_rechecking = thread.spawn(recheck).is_ok();
        }
    }

    /// Reads the unreadable units again, up to the first that still fails. False if none is left.
    fn recheck(self: &Arc<Self>) -> bool {
        loop {
            let mut state = self.state();
            let Some((unit, _)) = state.unreadable.values().next().cloned() else {
                state.is_rechecking = false;
                return false;
            };
            drop(state);
            let memory = SharedMemory::create("jitllm-recheck", unit.len as usize);
            if !memory.is_ok_and(|memory| self.read(&unit, &memory, 0).is_ok()) {
                return true;
            }
        }
    }
}
