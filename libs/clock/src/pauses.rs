//! Finds a process's pauses in the gaps between its signs of life.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

pub const TICK: Duration = Duration::from_millis(100);
/// What a gap has beyond this is a pause. A busy machine delays a tick by less.
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// Older ones are forgotten, and count as running.
const KEPT_PAUSES: usize = 1024;

pub struct Pauses {
    last_seen: Instant,
    /// The newest comes first.
    known: VecDeque<Range<Instant>>,
}

impl Pauses {
    pub fn new(now: Instant) -> Self {
        Self {
            last_seen: now,
            known: VecDeque::new(),
        }
    }

    pub fn note_running(&mut self, now: Instant) {
        let due = self.last_seen + LONGEST_GAP;
        if now > due {
            self.known.push_front(due..now);
            self.known.truncate(KEPT_PAUSES);
        }
        self.last_seen = now;
    }

    /// Up to the last sign of life.
    pub fn awake_since(&self, start: Instant) -> Duration {
        let recent = self.known.iter().take_while(|pause| pause.end > start);
        let paused = recent.map(|pause| pause.end - pause.start.max(start));
        (self.last_seen - start).saturating_sub(paused.sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_for_no_more_than_one_gap() {
        let zero = Instant::now();
        let at = |millis| zero + Duration::from_millis(millis);
        let mut pauses = Pauses::new(zero);
        for millis in [100, 300, 11_300, 11_400, 20_000, 20_100] {
            pauses.note_running(at(millis));
        }
        let awake = |millis| pauses.awake_since(at(millis)).as_millis();
        assert_eq!([0, 5000, 20_000, 30_000].map(awake), [1000, 450, 100, 0]);
    }
}
