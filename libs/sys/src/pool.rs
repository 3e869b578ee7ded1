//! A persistent thread pool on futexes, in which the caller works too.
#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr};

use crate::process::{current_core, leave_core};

/// Long enough to bridge the serial parts of a step, short enough not to rob other processes.
const SPIN: Duration = Duration::from_micros(200);

/// In a virtual machine, the kernel may wake a helper on its caller's core and leave it there for seconds,
/// beside an idle one. The helper then moves itself, but only this often, in case no core is idle.
const MOVE_INTERVAL: Duration = Duration::from_millis(50);

struct Job<'a> {
    units: u32,
    work: &'a (dyn Fn(Range<usize>, usize) + Sync),
}

/// A counter on a cache line of its own, on which threads can sleep.
#[derive(Default)]
#[repr(align(128))]
struct Signal {
    value: AtomicU32,
    sleepers: AtomicU32,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn(u32) -> bool) {
        let mut since = None;
        for round in 1u64.. {
            let seen = self.value.load(Acquire);
            if ready(seen) {
                return;
            }
            if round % 64 != 0 {
                hint::spin_loop();
            } else if since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                // If another thread wants this core, this is the time when losing it delays nobody.
                if round > 256 {
                    thread::yield_now();
                }
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                self.futex(libc::FUTEX_WAIT, seen);
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            self.futex(libc::FUTEX_WAKE, i32::MAX as u32);
        }
    }

    fn futex(&self, operation: i32, argument: u32) {
        let word = self.value.as_ptr();
        let forever = ptr::null::<libc::timespec>();
        // SAFETY: `word` is a live, aligned u32, and neither operation writes to it.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                word,
                operation | libc::FUTEX_PRIVATE_FLAG,
                argument,
                forever,
            )
        };
    }
}

/// How many units of one thread's part of a job nobody has taken yet.
#[derive(Default)]
#[repr(align(128))]
struct Unclaimed(AtomicU32);

#[derive(Default)]
struct Shared {
    /// Counts the jobs offered.
    offered: Signal,
    unfinished: Signal,
    parts: Vec<Unclaimed>,
    job: AtomicPtr<()>,
    caller_core: AtomicI32,
    panicked: AtomicBool,
    stopped: AtomicBool,
}

impl Shared {
    fn part_end(&self, units: u32, part: usize) -> usize {
        (units as usize * (part + 1)).div_ceil(self.parts.len())
    }

    /// A thread works through its own part, which keeps its reads of memory in one run, and then helps
    /// with the others'. Each claim takes half of what is left, so that all finish together.
    fn work(&self, thread: usize) {
        let share = |left: u32| left.div_ceil(2);
        let mut finished = 0;
        for part in (thread..self.parts.len()).chain(0..thread) {
            let claim = |left| (left > 0).then(|| left - share(left));
            while let Ok(left) = self.parts[part].0.fetch_update(SeqCst, Relaxed, claim) {
                // SAFETY: `split` stores the job before it offers units, and keeps it alive until every
                // claimed unit is counted as finished. We hold a claim, and use `job` only until then.
                let job = unsafe { &*self.job.load(Acquire).cast::<Job>() };
                let first = self.part_end(job.units, part) - left as usize;
                let units = first..first + share(left) as usize;
                if catch_unwind(AssertUnwindSafe(|| (job.work)(units, thread))).is_err() {
                    self.panicked.store(true, SeqCst);
                }
                finished += share(left);
            }
        }
        if finished > 0 && self.unfinished.value.fetch_sub(finished, SeqCst) == finished {
            self.unfinished.wake();
        }
    }

    fn offer(&self) {
        self.offered.value.fetch_add(1, SeqCst);
        self.offered.wake();
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> io::Result<Self> {
        let parts = (0..threads.max(1)).map(|_| Unclaimed::default()).collect();
        let shared = Arc::new(Shared {
            parts,
            ..Shared::default()
        });
        let mut pool = Self {
            shared,
            helpers: Vec::new(),
        };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.helpers.push(
                thread::Builder::new()
                    .name(format!("kernel-{index}"))
                    .spawn(move || {
                        let mut moved = Instant::now();
                        while let seen = shared.offered.value.load(SeqCst)
                            && !shared.stopped.load(SeqCst)
                        {
                            if current_core() == shared.caller_core.load(Relaxed)
                                && moved.elapsed() > MOVE_INTERVAL
                            {
                                leave_core();
                                moved = Instant::now();
                            }
                            shared.work(index);
                            shared.offered.wait_until(|offered| offered != seen);
                        }
                    })?,
            );
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.parts.len()
    }

    /// Calls `work(range, thread)` on disjoint ranges that cover `0..units`. It waits for the ranges,
    /// not for the threads, so a helper that is asleep or descheduled delays nothing it has not taken.
    pub fn split(&mut self, units: usize, work: impl Fn(Range<usize>, usize) + Sync) {
        if units <= 1 || self.helpers.is_empty() {
            return work(0..units, 0);
        }
        assert!(u32::try_from(units).is_ok());
        let shared = &*self.shared;
        let job = Job {
            units: units as u32,
            work: &work,
        };
        shared.caller_core.store(current_core(), Relaxed);
        shared
            .job
            .store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.value.store(job.units, Relaxed);
        let mut start = 0;
        for (part, unclaimed) in shared.parts.iter().enumerate() {
            let end = shared.part_end(job.units, part);
            unclaimed.0.store((end - start) as u32, Release);
            start = end;
        }
        shared.offer();
        shared.work(0);
        shared.unfinished.wait_until(|left| left == 0);
        assert!(!shared.panicked.swap(false, SeqCst), "a kernel panicked");
    }

    /// Calls `work(item, thread)` on every item. Items may hold exclusive borrows. The same place in the
    /// order tends to go to the same thread, whose cache then still has that item's data.
    pub fn for_each<T: Send>(
        &mut self,
        items: impl ExactSizeIterator<Item = T>,
        work: impl Fn(T, usize) + Sync,
    ) {
        if items.len() <= 1 || self.helpers.is_empty() {
            return items.for_each(|item| work(item, 0));
        }
        let slots: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
        self.split(slots.len(), |range, thread| {
            let items = slots[range]
                .iter()
                .filter_map(|slot| slot.lock().ok()?.take());
            items.for_each(|item| work(item, thread));
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.shared.offer();
        for helper in self.helpers.drain(..) {
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_runs_once_whether_helpers_spin_or_sleep() {
        let mut pool = Pool::new(3).unwrap();
        for units in 0..200 {
            if units % 50 == 0 {
                thread::sleep(10 * SPIN);
            }
            let runs: Vec<_> = (0..units).map(|_| AtomicU32::new(0)).collect();
            pool.split(units, |range, _| {
                runs[range]
                    .iter()
                    .for_each(|run| _ = run.fetch_add(1, Relaxed))
            });
            assert!(runs.iter().all(|run| run.load(Relaxed) == 1));

            let mut items = vec![0; units];
            pool.for_each(items.iter_mut(), |item, _| *item += 1);
            assert_eq!(items, vec![1; units]);
        }
    }

    #[test]
    #[should_panic(expected = "a kernel panicked")]
    fn a_panic_in_any_thread_reaches_the_caller() {
        Pool::new(2)
            .unwrap()
            .split(8, |range, _| assert!(!range.contains(&7)));
    }
}
