//! Tells the pager which units one worker is using, and how busy that worker is.
//!
//! Each worker has a table of its own. If they shared one count for each unit, the leases of a
//! killed worker could not be taken out of it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use jitllm_sys::shared_atomics::SharedAtomics;

// The indexes of the shared words. From `LEASES` on, there is one count for each unit.
const CURSOR: usize = 0;
const SEQUENCES: usize = 1;
const UPDATED_AT: usize = 2;
const RECENT_DEMAND: usize = 3;
const LEASES: usize = 8;
/// A flag above a unit's count.
const EXPECTED: u64 = 1 << 32;

const DEMAND_HALF_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Activity {
    pub sequences: u64,
    /// Zero while there are sequences.
    pub idle_for: Duration,
    /// The seconds that its sequences have run, summed. Older work counts for less and less.
    pub recent_demand: f64,
}

pub struct LeaseTable(SharedAtomics);

impl LeaseTable {
    pub fn create(units: usize) -> io::Result<(Self, OwnedFd)> {
        SharedAtomics::create(LEASES + units).map(|(words, fd)| (Self(words), fd))
    }

    pub fn open(fd: OwnedFd) -> io::Result<Self> {
        SharedAtomics::open(fd).map(Self)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.words()[index]
    }

    /// Keeps a unit in its frame, or asks for it to be read if it has none. Leases on one unit
    /// nest.
    pub fn lease(&self, unit: usize) {
        self.word(LEASES + unit).fetch_add(1, SeqCst);
    }

    pub fn release(&self, unit: usize) {
        self.word(LEASES + unit).fetch_sub(1, SeqCst);
    }

    pub fn leases(&self, unit: usize) -> bool {
        self.word(LEASES + unit).load(SeqCst) & !EXPECTED != 0
    }

    /// Says that an expert will probably be leased soon. Unlike a lease, that binds the pager to
    /// nothing.
    pub fn set_expected(&self, unit: usize, is_expected: bool) {
        let word = self.word(LEASES + unit);
        if is_expected {
            word.fetch_or(EXPECTED, SeqCst);
        } else {
            word.fetch_and(!EXPECTED, SeqCst);
        }
    }

    pub fn expects(&self, unit: usize) -> bool {
        self.word(LEASES + unit).load(SeqCst) & EXPECTED != 0
    }

    /// The position in the cycle that a busy worker has reached.
    pub fn cursor(&self) -> Option<usize> {
        (self.word(SEQUENCES).load(SeqCst) > 0).then(|| self.word(CURSOR).load(SeqCst) as usize)
    }

    pub fn set_cursor(&self, position: usize) {
        self.word(CURSOR).store(position as u64, SeqCst);
    }

    /// `now` is the machine's uptime, here and below.
    pub fn activity(&self, now: Duration) -> Activity {
        let sequences = self.word(SEQUENCES).load(SeqCst);
        let since = now.saturating_sub(Duration::from_micros(self.word(UPDATED_AT).load(Relaxed)));
        let fade = 0.5f64.powf(since.div_duration_f64(DEMAND_HALF_LIFE));
        Activity {
            sequences,
            idle_for: if sequences > 0 { Duration::ZERO } else { since },
            recent_demand: f64::from_bits(self.word(RECENT_DEMAND).load(Relaxed)) * fade
                + sequences as f64 * since.as_secs_f64(),
        }
    }

    /// Marks the worker idle after its load, and keeps the time of loading out of its recent
    /// demand.
    pub fn end_loading(&self, now: Duration) {
        self.set_sequences(0, now);
        self.word(RECENT_DEMAND).store(0, Relaxed);
    }

    /// Notes how many sequences want work from now on, and returns how many did until now.
    pub fn set_sequences(&self, sequences: u64, now: Duration) -> u64 {
        let before = self.activity(now);
        if sequences > 0 || before.sequences > 0 {
            self.word(RECENT_DEMAND)
                .store(before.recent_demand.to_bits(), Relaxed);
            self.word(UPDATED_AT).store(now.as_micros() as u64, Relaxed);
            self.word(SEQUENCES).store(sequences, SeqCst);
        }
        before.sequences
    }
}
