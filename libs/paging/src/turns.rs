//! Turns on the CPU, for workers that would otherwise spin on each other's cores.
//!
//! A worker draws a ticket, and computes while those with earlier tickets leave it enough cores.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use jitllm_sys::control::{Bell, Segment};
use jitllm_sys::host::uptime;

/// Workers beyond this many take no turns.
pub const DESKS: usize = 256;
/// Long beside the cost of a handover, and short beside what a reader of a stream notices.
const SLICE: Duration = Duration::from_millis(20);
/// A worker that is not heard from for this long holds up nobody.
const DEADLINE: Duration = Duration::from_millis(250);

const CHANGES: usize = 0;
const LAST_TICKET: usize = 1;
const DESKS_USED: usize = 2;
const HEADER: usize = 8;

struct TurnSlot<'a> {
    /// Zero for none.
    ticket: &'a AtomicU64,
    heard_at: &'a AtomicU64,
    threads: &'a AtomicU64,
    /// A hash of the cores that the worker may use.
    group: &'a AtomicU64,
}

pub struct Turns(Segment);

impl Turns {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        Segment::create(HEADER + 8 * DESKS).map(|(segment, fd)| (Self(segment), fd))
    }

    fn turn_slot(&self, turn_slot: usize) -> TurnSlot<'_> {
        let [ticket, heard_at, threads, group] =
            std::array::from_fn(|word| &self.0.words()[HEADER + 8 * turn_slot + word]);
        TurnSlot {
            ticket,
            heard_at,
            threads,
            group,
        }
    }

    fn changes(&self) -> Bell<'_> {
        Bell(&self.0.words()[CHANGES])
    }

    /// Takes a desk out of the line.
    pub fn vacate(&self, turn_slot: usize) {
        if self.turn_slot(turn_slot).ticket.swap(0, SeqCst) != 0 {
            self.changes().ring_all();
        }
    }
}

/// One worker's place in the line.
pub struct Turn {
    turns: Turns,
    turn_slot: usize,
    /// What others may use beside this worker.
    spare_cores: u64,
    /// Zero while the worker is idle.
    ticket: Cell<u64>,
    /// When the slice ends, not counting waits from now on.
    until: Cell<Instant>,
}

impl Turn {
    pub fn open(
        fd: OwnedFd,
        turn_slot: usize,
        threads: usize,
        cores: &[usize],
    ) -> io::Result<Self> {
        let turns = Turns(Segment::open(fd)?);
        let listed: Vec<_> = cores.iter().flat_map(|core| core.to_le_bytes()).collect();
        turns
            .turn_slot(turn_slot)
            .group
            .store(xxhash_rust::xxh3::xxh3_64(&listed), SeqCst);
        turns
            .turn_slot(turn_slot)
            .threads
            .store(threads as u64, SeqCst);
        turns.0.words()[DESKS_USED].fetch_max(turn_slot as u64 + 1, SeqCst);
        let spare_cores = cores.len().saturating_sub(threads) as u64;
        Ok(Self {
            turns,
            turn_slot,
            spare_cores,
            ticket: Cell::new(0),
            until: Cell::new(Instant::now()),
        })
    }

    /// Returns when this worker may compute, with the time that it waited. Call it often.
    pub fn take(&self) -> Duration {
        let began = Instant::now();
        let mine = self.turns.turn_slot(self.turn_slot);
        let renewed = self.ticket.get() == 0 || began >= self.until.get();
        if renewed {
            self.ticket
                .set(self.turns.0.words()[LAST_TICKET].fetch_add(1, SeqCst) + 1);
            self.until.set(began + SLICE);
        }
        if mine.ticket.swap(self.ticket.get(), SeqCst) != 0 && renewed {
            self.turns.changes().ring_all();
        }
        loop {
            let seen = self.turns.changes().rings();
            let now = uptime();
            mine.heard_at.store(now.as_micros() as u64, SeqCst);
            if self.threads_ahead(now) <= self.spare_cores {
                let waited = began.elapsed();
                self.until.set(self.until.get() + waited);
                return waited;
            }
            self.turns.changes().wait(seen, DEADLINE / 4);
        }
    }

    fn threads_ahead(&self, now: Duration) -> u64 {
        let group = self.turns.turn_slot(self.turn_slot).group.load(SeqCst);
        let used = (self.turns.0.words()[DESKS_USED].load(SeqCst) as usize).min(DESKS);
        let ahead = (0..used)
            .map(|turn_slot| self.turns.turn_slot(turn_slot))
            .filter(|other| {
                (1..self.ticket.get()).contains(&other.ticket.load(SeqCst))
                    && other.group.load(SeqCst) == group
                    && now < Duration::from_micros(other.heard_at.load(SeqCst)) + DEADLINE
            });
        ahead.map(|other| other.threads.load(SeqCst)).sum()
    }

    /// Lends out the cores during `wait`. The ticket and the rest of the slice are kept, or else a worker
    /// that pages would go to the back of the line for every page.
    pub fn lend<T>(&self, wait: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.turns.vacate(self.turn_slot);
        let result = wait();
        self.until.set(self.until.get() + began.elapsed());
        result
    }

    pub fn give_up(&self) {
        self.ticket.set(0);
        self.turns.vacate(self.turn_slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The threads that a second worker finds ahead of it, now and after the deadline.
    fn ahead(first_cores: &[usize], prepare: impl Fn(&Turn)) -> [u64; 2] {
        let (_turns, fd) = Turns::create().unwrap();
        let first = Turn::open(fd.try_clone().unwrap(), 0, 2, first_cores).unwrap();
        let second = Turn::open(fd, 1, 2, &[0, 1]).unwrap();
        let before = uptime();
        first.take();
        prepare(&first);
        second.ticket.set(u64::MAX);
        [before, uptime() + DEADLINE].map(|now| second.threads_ahead(now))
    }

    #[test]
    fn a_worker_waits_only_for_one_that_is_computing_on_its_cores() {
        assert_eq!(ahead(&[0, 1], |_| {}), [2, 0]);
        assert_eq!(ahead(&[2, 3], |_| {}), [0, 0]);
        assert_eq!(ahead(&[0, 1], Turn::give_up), [0, 0]);
        assert_eq!(ahead(&[0, 1], |turn| turn.lend(|| {})), [0, 0]);
    }
}
