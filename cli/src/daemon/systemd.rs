//! Tells systemd how the process is doing. Without `NOTIFY_SOCKET`, all of this does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

/// Time to end the workers and write the logs, after a drain.
const CLOSING_TIME: Duration = Duration::from_secs(15);

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}

pub fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

/// Also keeps the unit's stop timeout from cutting the drain short.
pub fn draining(drain: Duration) {
    // The crate's own variant holds 32 bits of microseconds, which is only 71 minutes.
    let extension = format!(
        "EXTEND_TIMEOUT_USEC={}",
        drain.saturating_add(CLOSING_TIME).as_micros()
    );
    notify(&[
        NotifyState::Stopping,
        NotifyState::Status("draining"),
        NotifyState::Custom(&extension),
    ]);
}

/// Keeps notifying systemd's watchdog, but only while `responds` returns true.
pub async fn feed_watchdog<F: Future<Output = bool>>(responds: impl Fn() -> F) {
    let Some(timeout) = sd_notify::watchdog_enabled() else {
        return;
    };
    loop {
        if responds().await {
            notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(timeout / 4).await;
    }
}
