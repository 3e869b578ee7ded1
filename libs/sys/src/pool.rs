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

use crate::cores::Cores;
use crate::numa::{self, StripeOrder};
use crate::pace::Pace;
use crate::process::{current_core, leave_core};

/// How long an idle thread spins before it sleeps. That bridges the serial parts of a step, and
/// takes little from other processes.
const SPIN: Duration = Duration::from_micros(200);

/// In a virtual machine, the kernel may wake a helper on its caller's core and leave it there for
/// seconds, beside an idle one. The helper then moves itself, but only this often, in case no core
/// is idle.
const MOVE_INTERVAL: Duration = Duration::from_millis(50);

struct Job<'a> {
    items: u32,
    work: &'a (dyn Fn(Range<usize>, usize) + Sync),
}

/// A counter on a cache line of its own, on which threads can sleep.
#[derive(Default)]
#[repr(align(128))]
struct WaitableCounter {
    value: AtomicU32,
    sleepers: AtomicU32,
}

impl WaitableCounter {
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
                // This thread has nothing to do, so now is the cheapest time to let another use its
                // core.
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

/// How many items of one thread's part of a job nobody has taken yet.
#[derive(Default)]
#[repr(align(128))]
struct Unclaimed(AtomicU32);

#[derive(Default)]
struct PoolState {
    /// Counts the jobs so far. Helpers wait for it to change.
    jobs_offered: WaitableCounter,
    /// Counts the items of the current job that are not done. The caller waits for zero.
    unfinished: WaitableCounter,
    parts: Vec<Unclaimed>,
    job: AtomicPtr<()>,
    /// The items in each part. It only sizes claims, so an earlier job's does no harm.
    even_part: AtomicU32,
    caller_core: AtomicI32,
    panicked: AtomicBool,
    stopped: AtomicBool,
}

impl PoolState {
    fn part_end(&self, items: u32, part: usize) -> usize {
        (items as usize * (part + 1)).div_ceil(self.parts.len())
    }

    /// A thread works through its own part, which keeps its reads of memory in one run, and then
    /// helps with the others'.
    fn work(&self, thread: usize, pace: &mut Pace) {
        let mut finished = 0;
        let even_part = self.even_part.load(Relaxed);
        for part in (thread..self.parts.len()).chain(0..thread) {
            let unclaimed = &self.parts[part].0;
            loop {
                let share = |left| pace.claim(left, finished, even_part);
                let claim = |left| (left > 0).then(|| left - share(left));
                let Ok(left) = unclaimed.fetch_update(SeqCst, Relaxed, claim) else {
                    break;
                };
                // SAFETY: `split` stores the job before it offers items, and keeps it alive until
                // every claimed item is counted as finished. We hold a claim, and use `job` only
                // until then.
                let job = unsafe { &*self.job.load(Acquire).cast::<Job>() };
                let first = self.part_end(job.items, part) - left as usize;
                let items = first..first + share(left) as usize;
                finished += items.len() as u32;
                if catch_unwind(AssertUnwindSafe(|| (job.work)(items, thread))).is_err() {
                    self.panicked.store(true, SeqCst);
                }
            }
        }
        pace.note(finished, even_part);
        if finished > 0 && self.unfinished.value.fetch_sub(finished, SeqCst) == finished {
            self.unfinished.wake();
        }
    }

    fn run_helper(&self, thread: usize) {
        let mut moved_at = Instant::now();
        let mut pace = Pace::FULL;
        loop {
            let seen = self.jobs_offered.value.load(SeqCst);
            if self.stopped.load(SeqCst) {
                return;
            }
            let shares_core = current_core() == self.caller_core.load(Relaxed);
            if shares_core && moved_at.elapsed() > MOVE_INTERVAL {
                leave_core();
                moved_at = Instant::now();
            }
            self.work(thread, &mut pace);
            self.jobs_offered.wait_until(|offered| offered != seen);
        }
    }

    fn offer(&self) {
        self.jobs_offered.value.fetch_add(1, SeqCst);
        self.jobs_offered.wake();
    }
}

pub struct Pool {
    state: Arc<PoolState>,
    helpers: Vec<JoinHandle<()>>,
    /// The caller's.
    pace: Pace,
    stripe_order: Option<&'static StripeOrder>,
}

impl Pool {
    /// `threads` counts the caller. On several NUMA nodes, each thread is kept on one of them: the
    /// caller too, until it drops the pool.
    pub fn new(threads: usize) -> io::Result<Self> {
        let parts = (0..threads.max(1)).map(|_| Unclaimed::default()).collect();
        let state = Arc::new(PoolState {
            parts,
            ..PoolState::default()
        });
        let cores = Cores::of_process();
        let nodes = cores.thread_nodes(threads);
        let mut pool = Self {
            state,
            helpers: Vec::new(),
            pace: Pace::FULL,
            stripe_order: (!nodes.is_empty()).then_some(&cores.stripe_order),
        };
        if let Some(node) = nodes.first() {
            numa::run_on(&node.cpus);
        }
        for index in 1..threads {
            let state = Arc::clone(&pool.state);
            let node = nodes.get(index).copied();
            let run = move || {
                if let Some(node) = node {
                    numa::run_on(&node.cpus);
                }
                state.run_helper(index);
            };
            let helper = thread::Builder::new()
                .name(format!("kernel-{index}"))
                .spawn(run)?;
            pool.helpers.push(helper);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.state.parts.len()
    }

    /// `None` unless its threads are kept on NUMA nodes. A job's items then go to those in order.
    pub fn stripe_order(&self) -> Option<&'static StripeOrder> {
        self.stripe_order
    }

    /// Calls `work(range, thread)` on disjoint ranges that cover `0..items`. It waits for the
    /// ranges, not for the threads, so a helper that is asleep or descheduled delays nothing it has
    /// not taken.
    pub fn split(&mut self, items: usize, work: impl Fn(Range<usize>, usize) + Sync) {
        if items <= 1 || self.helpers.is_empty() {
            return work(0..items, 0);
        }
        assert!(u32::try_from(items).is_ok());
        let state = &*self.state;
        let job = Job {
            items: items as u32,
            work: &work,
        };
        state.caller_core.store(current_core(), Relaxed);
        state
            .job
            .store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        state.unfinished.value.store(job.items, Relaxed);
        let even_part = job.items / state.parts.len() as u32;
        state.even_part.store(even_part, Relaxed);
        let mut start = 0;
        for (part, unclaimed) in state.parts.iter().enumerate() {
            let end = state.part_end(job.items, part);
            unclaimed.0.store((end - start) as u32, Release);
            start = end;
        }
        state.offer();
        state.work(0, &mut self.pace);
        state.unfinished.wait_until(|left| left == 0);
        assert!(!state.panicked.swap(false, SeqCst), "a kernel panicked");
    }

    /// Calls `work(item, thread)` on every item. Items may hold exclusive borrows. The same place
    /// in the order tends to go to the same thread, whose cache then still has that item's data.
    pub fn for_each<T: Send>(
        &mut self,
        items: impl ExactSizeIterator<Item = T>,
        work: impl Fn(T, usize) + Sync,
    ) {
        if items.len() <= 1 || self.helpers.is_empty() {
            for item in items {
                work(item, 0);
            }
            return;
        }
        let slots: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
        self.split(slots.len(), |range, thread| {
            for item in slots[range]
                .iter()
                .filter_map(|slot| slot.lock().ok()?.take())
            {
                work(item, thread);
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.state.stopped.store(true, SeqCst);
        self.state.offer();
        for helper in self.helpers.drain(..) {
            let _ = helper.join();
        }
        if self.stripe_order.is_some() {
            numa::run_on(&Cores::of_process().allowed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_whether_helpers_spin_or_sleep() {
        let mut pool = Pool::new(3).unwrap();
        for items in 0..200 {
            if items % 50 == 0 {
                thread::sleep(10 * SPIN);
            }
            let runs: Vec<_> = (0..items).map(|_| AtomicU32::new(0)).collect();
            pool.split(items, |range, _| {
                for run in &runs[range] {
                    run.fetch_add(1, Relaxed);
                }
            });
            assert!(runs.iter().all(|run| run.load(Relaxed) == 1));

            let mut counts = vec![0; items];
            pool.for_each(counts.iter_mut(), |count, _| *count += 1);
            assert_eq!(counts, vec![1; items]);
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
