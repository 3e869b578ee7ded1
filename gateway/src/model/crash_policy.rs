//! Decides from a model's recent crashes how soon its next worker starts, and when to give up.

use std::time::{Duration, Instant};

use crate::error::{ApiError, ErrorCode};

/// A worker that runs for this long, or completes a request, ends a streak of crashes.
pub const STABLE_AFTER: Duration = Duration::from_secs(10);
/// One more than it takes to find a request that crashes workers.
const CRASH_LOOP_STREAK: u32 = 5;
const GIVE_UP_STREAK: u32 = 14;
const GIVE_UP_FAILED_STARTS: u32 = 3;
const FIRST_DELAYED_CRASH: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(125);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

struct RunningWorker {
    ready_at: Instant,
    completed_before: u64,
}

/// The methods take the model's count of `completed` requests, to see whether a worker added any.
#[derive(Default)]
pub struct CrashPolicy {
    streak: u32,
    failed_starts: u32,
    last_cause: String,
    worker: Option<RunningWorker>,
}

impl CrashPolicy {
    pub fn worker_ready(&mut self, completed: u64, now: Instant) {
        self.worker = Some(RunningWorker {
            ready_at: now,
            completed_before: completed,
        });
        self.failed_starts = 0;
    }

    fn is_stable(&self, completed: u64, silent_for: Duration, now: Instant) -> bool {
        self.worker.as_ref().is_some_and(|worker| {
            completed > worker.completed_before || now - worker.ready_at > STABLE_AFTER + silent_for
        })
    }

    /// The ready worker is gone. The time that it was `silent_for` does not count as running.
    pub fn worker_lost(&mut self, completed: u64, silent_for: Duration, now: Instant) {
        if self.is_stable(completed, silent_for, now) {
            self.streak = 0;
        }
        self.worker = None;
    }

    pub fn count_crash(&mut self, cause: &str, while_loading: bool) {
        self.streak += 1;
        self.failed_starts += u32::from(while_loading);
        self.last_cause = cause.to_owned();
    }

    /// After a second crash, the state that the last worker took over may be the cause.
    pub fn is_first_crash(&self) -> bool {
        self.streak == 1
    }

    pub fn give_up(&mut self) {
        self.failed_starts = GIVE_UP_FAILED_STARTS;
    }

    /// Returns how long to wait before the next worker starts.
    pub fn backoff(&self) -> Duration {
        let Some(doublings) = self.streak.checked_sub(FIRST_DELAYED_CRASH) else {
            return Duration::ZERO;
        };
        (FIRST_BACKOFF * (1 << doublings.min(8))).min(MAX_BACKOFF)
    }

    /// Returns whether requests should fail rather than wait for another worker.
    pub fn has_given_up(&self) -> bool {
        self.worker.is_none()
            && (self.failed_starts >= GIVE_UP_FAILED_STARTS || self.streak >= GIVE_UP_STREAK)
    }

    /// Returns whether the model should be reported as unhealthy.
    pub fn is_crash_loop(&self, completed: u64, now: Instant) -> bool {
        let is_stable = self.is_stable(completed, Duration::ZERO, now);
        self.has_given_up() || self.streak >= CRASH_LOOP_STREAK && !is_stable
    }

    pub fn error(&self, id: &str) -> ApiError {
        let count = self.streak;
        let last = &self.last_cause;
        let backoff = self.backoff();
        let wait = if backoff.is_zero() {
            String::new()
        } else {
            format!("restarts now wait {backoff:?}, and ")
        };
        let message = format!(
            "{id} is in a crash loop: {count} worker(s) in a row failed, and the last {last}; \
             {wait}the server's log has each cause"
        );
        ApiError::new(ErrorCode::CrashLoop, message).retry_after(backoff.as_secs().max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(1);

    /// Each of the workers becomes ready and crashes at once.
    fn after_crashes(count: u32, now: Instant) -> CrashPolicy {
        let mut policy = CrashPolicy::default();
        for _ in 0..count {
            policy.worker_ready(0, now);
            policy.worker_lost(0, Duration::ZERO, now);
            policy.count_crash("ended", false);
        }
        policy
    }

    #[test]
    fn the_backoff_starts_at_the_third_crash_and_doubles_up_to_its_limit() {
        let now = Instant::now();
        let backoff_ms = |count| after_crashes(count, now).backoff().as_millis();
        assert_eq!(
            [1, 2, 3, 4, 10, 11, 100].map(backoff_ms),
            [0, 0, 125, 250, 16_000, 30_000, 30_000]
        );
    }

    #[test]
    fn a_completed_request_or_a_long_run_ends_a_streak_but_silence_does_not() {
        let start = Instant::now();
        let ends_streak = |completed, lifetime, silent_for| {
            let mut policy = after_crashes(4, start);
            policy.worker_ready(7, start);
            policy.worker_lost(completed, silent_for, start + lifetime);
            policy.backoff().is_zero()
        };
        assert!(!ends_streak(7, STABLE_AFTER, Duration::ZERO));
        assert!(ends_streak(7, STABLE_AFTER + TICK, Duration::ZERO));
        assert!(ends_streak(8, TICK, Duration::ZERO));
        assert!(!ends_streak(7, 2 * STABLE_AFTER, STABLE_AFTER));
    }

    #[test]
    fn five_crashes_are_a_loop_until_a_worker_is_stable() {
        let now = Instant::now();
        assert!(!after_crashes(4, now).is_crash_loop(0, now));
        let mut policy = after_crashes(5, now);
        policy.worker_ready(0, now);
        assert!(policy.is_crash_loop(0, now));
        assert!(!policy.is_crash_loop(1, now));
        assert!(!policy.is_crash_loop(0, now + STABLE_AFTER + TICK));
    }

    #[test]
    fn requests_fail_after_fourteen_crashes_while_no_worker_is_ready() {
        let now = Instant::now();
        assert!(!after_crashes(13, now).has_given_up());
        let mut policy = after_crashes(14, now);
        assert!(policy.has_given_up());
        policy.worker_ready(0, now);
        assert!(!policy.has_given_up());
    }

    #[test]
    fn requests_fail_after_three_failed_starts_in_a_row() {
        let now = Instant::now();
        let mut policy = CrashPolicy::default();
        for _ in 0..2 {
            policy.count_crash("did not start", true);
            policy.count_crash("did not start", true);
            assert!(!policy.has_given_up());
            policy.count_crash("did not start", true);
            assert!(policy.has_given_up());
            policy.worker_ready(0, now);
            policy.worker_lost(0, Duration::ZERO, now);
        }
    }
}
