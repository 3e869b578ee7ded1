//! What the verbs share that can read a state folder in place of a server.

use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jiff::{SignedDuration, Timestamp};
use jitllm_journal::{REQUESTS, Record, Scope};

/// Lines are logged when requests end, so the latest to arrive is among the last few.
const LAST_LINES: usize = 1000;

pub fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    jitllm_journal::earlier(time, by.try_into().unwrap_or(SignedDuration::MAX))
}

pub fn unreadable(error: std::io::Error) -> anyhow::Error {
    anyhow!("cannot read the request log: {error}; check -state")
}

/// When the last request of a scope arrived. It takes the place of the present.
pub fn last_arrival(folder: &Path, scope: &Scope) -> anyhow::Result<Timestamp> {
    let is_wanted = |record: &Record| scope.contains(record);
    let last = REQUESTS.read(folder, LAST_LINES, scope.needle(), is_wanted);
    let last = last.map_err(unreadable)?;
    if last.is_empty() && !REQUESTS.paths(folder).any(|path| path.exists()) {
        bail!(
            "{} holds no requests.jsonl; name the server's -state folder",
            folder.display()
        );
    }
    let arrivals = last.iter().map(|record| record.timings.received_at);
    Ok(arrivals.max().unwrap_or_default())
}
