//! The faults in spite of which this worker goes on serving. Any thread may find one, even while
//! the engine is idle.

use std::sync::LazyLock;

use jitllm_proto::worker::{Faults, Report};
use tokio::sync::{mpsc, watch};
use tonic::Status;

// A process has one engine.
static FAULTS: LazyLock<watch::Sender<Faults>> = LazyLock::new(watch::Sender::default);

/// `None` says that the fault has passed.
pub fn set_disk_cache(why: Option<String>) {
    FAULTS.send_modify(|faults| faults.disk_cache = why);
}

pub fn set_draft(why: String) {
    FAULTS.send_modify(|faults| faults.draft = Some(why));
}

/// Tells the gateway of each change.
pub async fn report_changes(reports: mpsc::WeakSender<Result<Report, Status>>) -> Option<()> {
    let mut faults = FAULTS.subscribe();
    let mut sent = Faults::default();
    loop {
        sent = faults.wait_for(|now| *now != sent).await.ok()?.clone();
        let report = Report {
            faults: Some(sent.clone()),
            ..Report::default()
        };
        reports.upgrade()?.send(Ok(report)).await.ok()?;
    }
}
