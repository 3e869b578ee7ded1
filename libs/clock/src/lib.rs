//! Deadlines that do not run while this process is paused, as by SIGSTOP or `docker pause`.
//!
//! After such a pause, every ordinary timer fires at once, before the peer that it waits for has
//! had a chance to answer. So whatever blames a peer for being late counts time with this crate.

mod pauses;

use std::pin::pin;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pauses::{Pauses, TICK};

static PAUSES: LazyLock<Mutex<Pauses>> = LazyLock::new(|| {
    let tick = || {
        loop {
            std::thread::sleep(TICK);
            pauses().note_running(Instant::now());
        }
    };
    // Without the thread, each reading is a tick, so deadlines come late and never early.
    let _ = std::thread::Builder::new().name("clock".into()).spawn(tick);
    Mutex::new(Pauses::new(Instant::now()))
});

fn pauses() -> MutexGuard<'static, Pauses> {
    PAUSES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How long this process has been running since `start`. Pauses are known from the first call on.
pub fn awake_since(start: Instant) -> Duration {
    let mut pauses = pauses();
    // A reader may wake from a pause before the thread does.
    pauses.note_running(Instant::now());
    pauses.awake_since(start)
}

/// Returns once this process has been running for `time`.
pub async fn sleep(time: Duration) {
    let began = Instant::now();
    while let Some(rest) = time.checked_sub(awake_since(began)) {
        tokio::time::sleep(rest).await;
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no answer in {0:?}")]
pub struct Late(Duration);

/// Gives `work` up once this process has been running for `limit`.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Late> {
    let work = pin!(work);
    tokio::select! {
        biased;
        result = work => Ok(result),
        () = sleep(limit) => Err(Late(limit)),
    }
}
