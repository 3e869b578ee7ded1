//! The server diagnoses itself every minute, and exports what it finds.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use jitllm_api::WorkerStats;
use jitllm_journal::{CAUSE_NAMES, Diagnosis, DiagnosisQuery, Scope, SlowWorker};
use metrics_exporter_prometheus::formatting::sanitize_label_value;

use super::{Observer, lock, worker_condition};

const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Incident {
    ongoing: Mutex<Option<Diagnosis>>,
    slow_workers: Mutex<Vec<SlowWorker>>,
    /// Without new requests, a quiet server stays quiet, and its log need not be read.
    has_news: AtomicBool,
}

impl Incident {
    pub(super) fn note_request(&self) {
        self.has_news.store(true, Relaxed);
    }

    pub fn judge_workers(&self, model: &str, workers: &mut [WorkerStats]) {
        worker_condition::judge(model, workers, &lock(&self.slow_workers));
    }

    /// An incident keeps its first verdict while its causes stay, so that its series do too.
    fn update(&self, found: Diagnosis) {
        let identity = |one: &Diagnosis| {
            let causes = one.causes.iter();
            let mut causes =
                Vec::from_iter(causes.map(|one| format!("{} {}", one.cause, one.scope)));
            causes.sort();
            (one.model.clone(), causes)
        };
        lock(&self.slow_workers).clone_from(&found.slow_workers);
        let mut ongoing = lock(&self.ongoing);
        if !found.ongoing {
            if ongoing.take().is_some() {
                tracing::info!("the incident is over");
            }
        } else if ongoing.as_ref().map(identity) != Some(identity(&found)) {
            tracing::warn!("{}", found.verdict);
            *ongoing = Some(found);
        }
    }

    /// The recorder never forgets a series, so these are written here.
    pub fn render(&self) -> String {
        let ongoing = lock(&self.ongoing);
        let mut text = String::from(
            "# HELP jitllm_incident 1 while the server's own diagnosis finds this cause.\n\
             # TYPE jitllm_incident gauge\n",
        );
        for cause in CAUSE_NAMES {
            let mut causes = ongoing.iter().flat_map(|found| &found.causes);
            let value = u8::from(causes.any(|one| one.cause == cause));
            let _ = writeln!(text, "jitllm_incident{{cause=\"{cause}\"}} {value}");
        }
        let info = ongoing.as_ref().map_or(" 0".into(), |found| {
            let labels = [
                ("model", &found.model[..]),
                ("cause", &found.cause),
                ("key", found.scope.key.as_deref().unwrap_or_default()),
                ("verdict", &found.verdict),
            ];
            let labels =
                labels.map(|(name, value)| format!("{name}=\"{}\"", sanitize_label_value(value)));
            format!("{{{}}} 1", labels.join(","))
        });
        let _ = writeln!(
            text,
            "# HELP jitllm_incident_info 1 during an incident, whose verdict is a label.\n\
             # TYPE jitllm_incident_info gauge\n\
             jitllm_incident_info{info}"
        );
        text
    }
}

/// Never returns. Its first look is at once, so that a restart does not hide an incident.
pub async fn watch(observer: Arc<Observer>) {
    let incident = &observer.incident;
    incident.note_request();
    loop {
        if incident.has_news.swap(false, Relaxed) || lock(&incident.ongoing).is_some() {
            let query = DiagnosisQuery {
                filter: Scope::default(),
                since: None,
                split: None,
                now: Timestamp::now(),
            };
            // The log's writer reports a folder that cannot be used.
            if let Ok(found) = observer.read_logs(move |folder| query.answer(folder)).await {
                incident.update(found);
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
