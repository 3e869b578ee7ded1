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

/// How often to call [`alive`], if systemd watches this process.
pub fn watchdog_pause() -> Option<Duration> {
    let timeout = sd_notify::watchdog_enabled()?;
    Some(timeout / 4).filter(|pause| !pause.is_zero())
}

pub fn alive() {
    notify(&[NotifyState::Watchdog]);
}

/// Keeps notifying systemd's watchdog, but only while `responds` returns true.
pub async fn feed_watchdog<F: Future<Output = bool>>(responds: impl Fn() -> F) {
    let Some(pause) = watchdog_pause() else {
        return;
    };
    loop {
        if responds().await {
            alive();
        }
        tokio::time::sleep(pause).await;
    }
}
