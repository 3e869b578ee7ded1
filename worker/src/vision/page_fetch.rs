//! Has the pager read a tower's pages between steps, so that no stream waits for all of them.

use std::ops::Range;
use std::time::{Duration, Instant};

use jitllm_container::Tensor;
use jitllm_cpu::{PageLease, PagedWeights};

const POLL: Duration = Duration::from_millis(1);
/// A page without a home frame may be evicted before it is seen, so it is not awaited for ever.
const MAX_TRIES: usize = 4;

pub struct PageFetch {
    pages: Range<usize>,
    next: usize,
    tries: usize,
}

impl PageFetch {
    /// A tower's pages follow each other.
    pub fn of(tensors: &[Tensor]) -> Self {
        let extents = tensors.iter().flat_map(|tensor| &tensor.extents);
        let pages = extents.map(|extent| extent.page);
        let first = pages.clone().min().unwrap_or(0);
        Self {
            pages: first..pages.max().map_or(0, |last| last + 1),
            next: first,
            tries: 0,
        }
    }

    pub fn start_over(&mut self) {
        self.next = self.pages.start;
    }

    /// False if it needs more than this `time`. A read that has begun goes on meanwhile.
    pub fn advance(&mut self, pages: &impl PagedWeights, time: Duration) -> bool {
        let began = Instant::now();
        while self.next < self.pages.end {
            let lease = pages.request(self.next);
            while !lease.is_ready() && self.tries < MAX_TRIES {
                pages.wake_pager();
                std::thread::sleep(POLL);
                if began.elapsed() > time {
                    self.tries += 1;
                    return false;
                }
            }
            self.next += 1;
            self.tries = 0;
        }
        true
    }
}
