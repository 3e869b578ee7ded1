//! Lets workers take turns on the CPU when they have more threads together than there are cores.
//! Otherwise their spinning threads would slow each other down.
//!
//! A worker draws a ticket, and computes once the workers with earlier tickets leave it enough
//! cores.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use jitllm_sys::doorbell::Doorbell;
use jitllm_sys::host::uptime;
use jitllm_sys::shared_atomics::SharedAtomics;

/// Workers beyond this many take no turns.
pub const MAX_TURN_SLOTS: usize = 256;
/// A turn is long compared with the cost of a handover, and too short for the reader of a stream to
/// notice.
const TIME_SLICE: Duration = Duration::from_millis(20);
/// A worker that is not heard from for this long holds up nobody.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(250);

// The indexes of the shared words. The slots follow the header, each in a cache line of its own.
const CHANGES: usize = 0;
const LAST_TICKET: usize = 1;
const SLOTS_USED: usize = 2;
const HEADER: usize = 8;
const SLOT_WORDS: usize = 8;

/// One worker's entry in the table.
struct TurnSlot<'a> {
    /// Zero while the worker is not in the queue.
    ticket: &'a AtomicU64,
    /// When the worker last showed that it is alive, in microseconds of [`uptime`].
    heartbeat: &'a AtomicU64,
    threads: &'a AtomicU64,
    /// A hash of the cores that the worker may use.
    core_set: &'a AtomicU64,
}

/// The table of all workers' turns.
pub struct Turns(SharedAtomics);

impl Turns {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        SharedAtomics::create(HEADER + SLOT_WORDS * MAX_TURN_SLOTS)
            .map(|(words, fd)| (Self(words), fd))
    }

    fn turn_slot(&self, turn_slot: usize) -> TurnSlot<'_> {
        let words = &self.0.words()[HEADER + SLOT_WORDS * turn_slot..];
        TurnSlot {
            ticket: &words[0],
            heartbeat: &words[1],
            threads: &words[2],
            core_set: &words[3],
        }
    }

    fn changes(&self) -> Doorbell<'_> {
        Doorbell(&self.0.words()[CHANGES])
    }

    /// Takes a worker out of the queue, and wakes those behind it.
    pub fn leave_queue(&self, turn_slot: usize) {
        if self.turn_slot(turn_slot).ticket.swap(0, SeqCst) != 0 {
            self.changes().ring_all();
        }
    }
}

/// One worker's handle on the table.
pub struct Turn {
    turns: Turns,
    turn_slot: usize,
    /// The cores that other workers may use while this one computes.
    spare_cores: u64,
    /// Zero while the worker is idle.
    ticket: Cell<u64>,
    /// When the turn ends. Time spent waiting moves this later.
    slice_ends_at: Cell<Instant>,
}

impl Turn {
    /// Only workers that may use the same `cores` take turns.
    pub fn open(
        fd: OwnedFd,
        turn_slot: usize,
        threads: usize,
        spare_cores: usize,
        cores: &[usize],
    ) -> io::Result<Self> {
        let turns = Turns(SharedAtomics::open(fd)?);
        let listed: Vec<_> = cores.iter().flat_map(|core| core.to_le_bytes()).collect();
        let slot = turns.turn_slot(turn_slot);
        slot.core_set
            .store(xxhash_rust::xxh3::xxh3_64(&listed), SeqCst);
        slot.threads.store(threads as u64, SeqCst);
        turns.0.words()[SLOTS_USED].fetch_max(turn_slot as u64 + 1, SeqCst);
        Ok(Self {
            turns,
            turn_slot,
            spare_cores: spare_cores as u64,
            ticket: Cell::new(0),
            slice_ends_at: Cell::new(Instant::now()),
        })
    }

    /// Waits until this worker may compute, and returns how long that took. Call it often, since it
    /// is also the heartbeat.
    pub fn take(&self) -> Duration {
        let began = Instant::now();
        let mine = self.turns.turn_slot(self.turn_slot);
        let renewed = self.ticket.get() == 0 || began >= self.slice_ends_at.get();
        if renewed {
            self.ticket
                .set(self.turns.0.words()[LAST_TICKET].fetch_add(1, SeqCst) + 1);
            self.slice_ends_at.set(began + TIME_SLICE);
        }
        if mine.ticket.swap(self.ticket.get(), SeqCst) != 0 && renewed {
            self.turns.changes().ring_all();
        }
        loop {
            let seen = self.turns.changes().rings();
            let now = uptime();
            mine.heartbeat.store(now.as_micros() as u64, SeqCst);
            if self.threads_ahead(now) <= self.spare_cores {
                let waited = began.elapsed();
                self.slice_ends_at.set(self.slice_ends_at.get() + waited);
                return waited;
            }
            self.turns.changes().wait(seen, HEARTBEAT_TIMEOUT / 4);
        }
    }

    fn threads_ahead(&self, now: Duration) -> u64 {
        let core_set = self.turns.turn_slot(self.turn_slot).core_set.load(SeqCst);
        let used = (self.turns.0.words()[SLOTS_USED].load(SeqCst) as usize).min(MAX_TURN_SLOTS);
        let ahead = (0..used)
            .map(|turn_slot| self.turns.turn_slot(turn_slot))
            .filter(|other| {
                (1..self.ticket.get()).contains(&other.ticket.load(SeqCst))
                    && other.core_set.load(SeqCst) == core_set
                    && now < Duration::from_micros(other.heartbeat.load(SeqCst)) + HEARTBEAT_TIMEOUT
            });
        ahead.map(|other| other.threads.load(SeqCst)).sum()
    }

    /// Lends out the cores during `wait`. The ticket and the rest of the slice are kept, or else a
    /// worker that pages would go to the back of the line for every page.
    pub fn lend<T>(&self, wait: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.turns.leave_queue(self.turn_slot);
        let result = wait();
        self.slice_ends_at
            .set(self.slice_ends_at.get() + began.elapsed());
        result
    }

    pub fn give_up(&self) {
        self.ticket.set(0);
        self.turns.leave_queue(self.turn_slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The threads that a second worker finds ahead of it, now and after the deadline.
    fn ahead(first_cores: &[usize], prepare: impl Fn(&Turn)) -> [u64; 2] {
        let (_turns, fd) = Turns::create().unwrap();
        let first = Turn::open(fd.try_clone().unwrap(), 0, 2, 0, first_cores).unwrap();
        let second = Turn::open(fd, 1, 2, 0, &[0, 1]).unwrap();
        let before = uptime();
        first.take();
        prepare(&first);
        second.ticket.set(u64::MAX);
        [before, uptime() + HEARTBEAT_TIMEOUT].map(|now| second.threads_ahead(now))
    }

    #[test]
    fn a_worker_waits_only_for_one_that_is_computing_on_its_cores() {
        assert_eq!(ahead(&[0, 1], |_| {}), [2, 0]);
        assert_eq!(ahead(&[2, 3], |_| {}), [0, 0]);
        assert_eq!(ahead(&[0, 1], Turn::give_up), [0, 0]);
        assert_eq!(ahead(&[0, 1], |turn| turn.lend(|| {})), [0, 0]);
    }
}
