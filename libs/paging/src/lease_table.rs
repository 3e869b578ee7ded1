//! What one worker tells the pager. Each has its own, since a shared count could not be undone after SIGKILL.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use jitllm_sys::control::Segment;
use jitllm_sys::host::uptime;

const CURSOR: usize = 0;
const SEQUENCES: usize = 1;
const NOTED_AT: usize = 2;
const RECENT: usize = 3;
const LEASES: usize = 8;

const DEMAND_HALF_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Activity {
    pub sequences: u64,
    /// Zero while there are sequences.
    pub idle_for: Duration,
    /// Seconds spent on each sequence, summed, with the past fading.
    pub recent_demand: f64,
}

pub struct LeaseTable(Segment);

impl LeaseTable {
    pub fn create(units: usize) -> io::Result<(Self, OwnedFd)> {
        Segment::create(LEASES + units).map(|(segment, fd)| (Self(segment), fd))
    }

    pub fn open(fd: OwnedFd) -> io::Result<Self> {
        Segment::open(fd).map(Self)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.words()[index]
    }

    /// A lease on a unit that has no place is a request for it. Leases on one unit nest.
    pub fn lease(&self, unit: usize) {
        self.word(LEASES + unit).fetch_add(1, SeqCst);
    }

    pub fn release(&self, unit: usize) {
        self.word(LEASES + unit).fetch_sub(1, SeqCst);
    }

    pub fn leases(&self, unit: usize) -> bool {
        self.word(LEASES + unit).load(SeqCst) != 0
    }

    /// The position in the cycle that a busy worker has reached.
    pub fn cursor(&self) -> Option<usize> {
        (self.word(SEQUENCES).load(SeqCst) > 0).then(|| self.word(CURSOR).load(SeqCst) as usize)
    }

    pub fn set_cursor(&self, position: usize) {
        self.word(CURSOR).store(position as u64, SeqCst);
    }

    pub fn activity(&self) -> Activity {
        let sequences = self.word(SEQUENCES).load(SeqCst);
        let since =
            uptime().saturating_sub(Duration::from_micros(self.word(NOTED_AT).load(Relaxed)));
        let fade = 0.5f64.powf(since.div_duration_f64(DEMAND_HALF_LIFE));
        Activity {
            sequences,
            idle_for: if sequences > 0 { Duration::ZERO } else { since },
            recent_demand: f64::from_bits(self.word(RECENT).load(Relaxed)) * fade
                + sequences as f64 * since.as_secs_f64(),
        }
    }

    /// Loading counts as being busy, but says nothing about demand.
    pub fn end_loading(&self) {
        self.set_sequences(0);
        self.word(RECENT).store(0, Relaxed);
    }

    /// Notes how many sequences want work from now on, and returns how many did until now.
    pub fn set_sequences(&self, sequences: u64) -> u64 {
        let before = self.activity();
        if sequences > 0 || before.sequences > 0 {
            self.word(RECENT)
                .store(before.recent_demand.to_bits(), Relaxed);
            self.word(NOTED_AT)
                .store(uptime().as_micros() as u64, Relaxed);
            self.word(SEQUENCES).store(sequences, SeqCst);
        }
        before.sequences
    }
}
