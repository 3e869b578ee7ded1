//! A model's recent deaths, which decide how soon its next worker starts.

use std::time::Duration;

use tokio::time::Instant;

use super::process::Death;
use crate::ApiError;

/// A worker that works for this long, or completes a request, ends a run of deaths.
pub const PROVEN_AFTER: Duration = Duration::from_secs(10);
/// One more than it takes to find a request that kills workers.
const LOOP_DEATHS: u32 = 5;
const HOPELESS_DEATHS: u32 = 14;
const HOPELESS_STARTS: u32 = 3;
const FIRST_REST: Duration = Duration::from_millis(125);
const LONGEST_REST: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Crashes {
    in_a_row: u32,
    failed_starts: u32,
    last: String,
    /// When the present worker became ready, and how many requests had been completed then.
    ready: Option<(Instant, u64)>,
}

impl Crashes {
    pub fn note_ready(&mut self, completed: u64) {
        self.ready = Some((Instant::now(), completed));
        self.failed_starts = 0;
    }

    fn is_proven(&self, completed: u64, silent_for: Duration) -> bool {
        self.ready.is_some_and(|(since, before)| {
            completed > before || since.elapsed() > PROVEN_AFTER + silent_for
        })
    }

    /// The worker that was ready has gone, however that came about.
    pub fn note_end(&mut self, completed: u64, silent_for: Duration) {
        self.in_a_row = if self.is_proven(completed, silent_for) {
            0
        } else {
            self.in_a_row
        };
        self.ready = None;
    }

    pub fn note_death(&mut self, death: &Death, while_loading: bool) {
        self.in_a_row = self.in_a_row + 1;
        self.failed_starts = self.failed_starts + u32::from(while_loading);
        self.last.clone_from(&death.how);
    }

    pub fn lose_hope(&mut self) {
        self.failed_starts = HOPELESS_STARTS;
    }

    pub fn rest(&self) -> Duration {
        self.in_a_row.checked_sub(3).map_or(Duration::ZERO, |more| {
            (FIRST_REST * (1 << more.min(8))).min(LONGEST_REST)
        })
    }

    /// Whether requests should fail rather than wait for another worker.
    pub fn is_hopeless(&self) -> bool {
        self.ready.is_none()
            && (self.failed_starts >= HOPELESS_STARTS || self.in_a_row >= HOPELESS_DEATHS)
    }

    pub fn is_looping(&self, completed: u64) -> bool {
        self.is_hopeless()
            || self.in_a_row >= LOOP_DEATHS && !self.is_proven(completed, Duration::ZERO)
    }

    pub fn error(&self, id: &str) -> ApiError {
        let count = self.in_a_row;
        let last = &self.last;
        let rest = self.rest();
        let message = format!(
            "{id} is in a crash loop: {count} worker(s) in a row failed, and the last {last}; \
             {}the server's log has each cause",
            if rest.is_zero() {
                String::new()
            } else {
                format!("restarts now wait {rest:?}, and ")
            }
        );
        ApiError::unavailable("crash_loop", message, rest.as_secs().max(1))
    }
}
