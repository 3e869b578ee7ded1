//! Whether the engine is getting anywhere. The gateway hears from a worker only while it is.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jitllm_clock::awake_since;

/// For a load or a move, where a GPU's driver may compile for long without a sign.
pub const DRIVER_PATIENCE: Duration = Duration::from_secs(600);

// A process has one engine.
static MARKS: AtomicU64 = AtomicU64::new(0);
static WAITING_UNTIL_SECOND: AtomicU64 = AtomicU64::new(0);

fn uptime() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    awake_since(*START)
}

pub fn mark() {
    MARKS.fetch_add(1, Relaxed);
}

/// Counts a wait as progress, for up to `limit`.
pub fn while_waiting<T>(limit: Duration, wait: impl FnOnce() -> T) -> T {
    let before = WAITING_UNTIL_SECOND.fetch_max(uptime().saturating_add(limit).as_secs(), Relaxed);
    let result = wait();
    mark();
    WAITING_UNTIL_SECOND.store(before, Relaxed);
    result
}

/// Each call of the result says whether there has been progress since the last.
pub fn watch() -> impl FnMut() -> bool {
    let mut seen = 0;
    move || {
        let marks = MARKS.load(Relaxed);
        std::mem::replace(&mut seen, marks) != marks
            || uptime().as_secs() < WAITING_UNTIL_SECOND.load(Relaxed)
    }
}
