//! Records what the server does: metrics, the request log and the change log.

pub mod fault;
pub mod incident;
mod key_metrics;
pub mod memory_metrics;
pub mod metrics;
pub mod model_metrics;
mod pending_lines;
pub mod trace;
mod worker_condition;
pub mod worker_metrics;
mod writer;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fault::{Faults, ServerFaults};
use incident::Incident;
use jiff::Timestamp;
use jitllm_journal::{Change, Record};
use metrics::Metrics;
use tokio::sync::Semaphore;
use writer::{LogEntry, Writer};

/// A sink is told of each request that ends, with its `traceparent`. It must not block.
pub type Sink = Box<dyn Fn(&Record, Option<&str>) + Send + Sync>;

pub struct Observer {
    pub(crate) metrics: Metrics,
    pub(crate) incident: Incident,
    pub(crate) faults: Arc<ServerFaults>,
    folder: Option<PathBuf>,
    writer: Option<Writer>,
    sink: Option<Sink>,
    /// This has the last value of each setting by model and name, also from before a restart.
    last_settings: Mutex<BTreeMap<String, String>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer {
    /// Without a folder, nothing is stored.
    pub fn new(folder: Option<PathBuf>, sink: Option<Sink>) -> Arc<Self> {
        let last_settings = Mutex::new(
            folder
                .as_deref()
                .map(writer::read_last_settings)
                .unwrap_or_default(),
        );
        let metrics = Metrics::new();
        let faults = Arc::<ServerFaults>::default();
        let start = |folder| Writer::start(folder, faults.clone(), metrics.dropped_log_lines());
        Arc::new(Self {
            writer: folder.clone().and_then(start),
            metrics,
            incident: Incident::default(),
            faults,
            folder,
            sink,
            last_settings,
        })
    }

    pub(crate) fn faults_now(&self) -> Faults {
        if let Some(writer) = &self.writer {
            writer.notice_hang();
        }
        self.faults.now()
    }

    fn write(&self, entry: LogEntry) {
        if let Some(writer) = &self.writer {
            writer.send(entry);
        }
    }

    pub(crate) fn record_change(
        &self,
        kind: &str,
        model: &str,
        setting: &str,
        before: String,
        after: String,
    ) {
        self.write(LogEntry::Change(Change {
            at: Timestamp::now(),
            kind: kind.into(),
            model: model.into(),
            setting: setting.into(),
            before,
            after,
        }));
    }

    /// Takes each setting's kind, name and value, and records those that differ from their last.
    pub fn settings<'a>(
        &self,
        model: &str,
        settings: impl IntoIterator<Item = (&'a str, &'a str, String)>,
    ) {
        let mut last_settings = lock(&self.last_settings);
        let mut changed = BTreeMap::new();
        for (kind, name, value) in settings {
            let key = format!("{model} {name}");
            let before = last_settings.insert(key.clone(), value.clone());
            if before.as_ref() == Some(&value) {
                continue;
            }
            changed.insert(key, value.clone());
            if let Some(before) = before {
                self.record_change(kind, model, name, before, value);
            }
        }
        if !changed.is_empty() {
            self.write(LogEntry::Settings(changed));
        }
    }

    /// Calls `read` with the state folder, once that is up to date. Readers take turns, since each
    /// holds a part of the log in memory.
    pub(crate) async fn read_logs<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        static READERS: Semaphore = Semaphore::const_new(1);
        let observer = self.clone();
        let turn = READERS.acquire().await;
        let reading = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            observer.flush();
            read(observer.folder.as_deref().unwrap_or("".as_ref()))
        });
        reading.await?
    }

    /// Waits a little for all that has ended so far to be on the disk. It blocks.
    pub fn flush(&self) {
        if let Some(writer) = &self.writer {
            writer.flush();
        }
    }
}
