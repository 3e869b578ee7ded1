//! Prefetches weights at an even pace through all passes over a panel.

use jitllm_container::layout::LINE_BYTES;

use crate::simd::prefetch;

/// How far a single pass runs behind its prefetches: the memory's latency times its rate, and more.
const DISTANCE: usize = 8192;

/// Prefetches weights at an even pace while a tile computes, so that memory is never idle.
#[derive(Clone, Copy)]
pub(super) struct ReadAhead {
    next: *const u8,
    step_bytes: usize,
}

impl ReadAhead {
    /// For pass number `pass` of `passes` over a panel, each of which takes `steps` steps.
    /// Several passes share the fetching of the next panel, so that the first does not wait alone.
    pub fn new(panel: &[u8], steps: usize, pass: usize, passes: usize) -> Self {
        let step_bytes = panel.len().div_ceil(steps * passes);
        let start = if passes == 1 {
            DISTANCE
        } else {
            panel.len() + pass * steps * step_bytes
        };
        Self {
            next: panel.as_ptr().wrapping_add(start),
            step_bytes,
        }
    }

    /// For work that moves through a panel only once, in `steps` steps, however many passes they
    /// make.
    pub fn evenly(panel: &[u8], steps: usize, lead: usize) -> Self {
        Self {
            next: panel.as_ptr().wrapping_add(lead + DISTANCE),
            step_bytes: panel.len().div_ceil(steps),
        }
    }

    /// For one of many passes, whose step is seldom more than a line.
    #[inline(always)]
    pub fn advance_a_little(&mut self) {
        let mut line = self.next;
        self.next = line.wrapping_add(self.step_bytes);
        loop {
            prefetch(line);
            line = line.wrapping_add(LINE_BYTES);
            if line >= self.next {
                break;
            }
        }
    }

    /// `most_bytes` is a constant: the step of a single pass, whose prefetches need no loop.
    #[inline(always)]
    pub fn advance(&mut self, most_bytes: usize) {
        let lines = most_bytes.div_ceil(LINE_BYTES);
        if self.step_bytes >= most_bytes {
            for line in 0..lines {
                prefetch(self.next.wrapping_add(line * LINE_BYTES));
            }
        } else {
            for line in 0..lines {
                prefetch(self.next.wrapping_add(line * LINE_BYTES));
                if self.step_bytes <= (line + 1) * LINE_BYTES {
                    break;
                }
            }
        }
        self.next = self.next.wrapping_add(self.step_bytes);
    }
}
