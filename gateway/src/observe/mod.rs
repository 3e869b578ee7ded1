//! What the server records of itself: metrics, the request log and changes.

mod meters;
mod settings;
mod trace;
mod writer;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use jitllm_journal::{CHANGES, Change, Record};
pub use meters::{Meters, ModelMeters, ROUTES};
pub use trace::Trace;
use writer::{Entry, Writer};

/// The most requests that are read for one question.
const MOST_READ: usize = 20_000;

/// Also hears of each request that ends, with its `traceparent`. It must not block.
pub type Sink = Box<dyn Fn(&Record, Option<&str>) + Send + Sync>;

pub struct Observer {
    pub(crate) meters: Meters,
    pub(crate) folder: Option<PathBuf>,
    writer: Option<Writer>,
    sink: Option<Sink>,
    /// The last value of each setting, also from before a restart, by model and name.
    known: Mutex<BTreeMap<String, String>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The requests and changes in a state folder, oldest first. Of very many requests, a sample.
pub fn read_history(
    folder: &Path,
    since: Timestamp,
    model: Option<&str>,
) -> io::Result<(Vec<Record>, Vec<Change>)> {
    Ok((
        jitllm_journal::read_requests(folder, since, model, MOST_READ)?,
        CHANGES.read(folder, MOST_READ, "", |change: &Change| change.at >= since)?,
    ))
}

impl Observer {
    /// Without a folder, nothing is stored.
    pub fn new(folder: Option<PathBuf>, sink: Option<Sink>) -> Arc<Self> {
        let known = Mutex::new(
            folder
                .as_deref()
                .map(writer::read_settings)
                .unwrap_or_default(),
        );
        Arc::new(Self {
            meters: Meters::new(),
            writer: folder.clone().and_then(Writer::start),
            folder,
            sink,
            known,
        })
    }

    fn write(&self, entry: Entry) {
        self.writer
            .iter()
            .zip([entry])
            .for_each(|(writer, entry)| writer.send(entry));
    }

    pub(crate) fn event(
        &self,
        kind: &str,
        model: &str,
        setting: &str,
        before: String,
        after: String,
    ) {
        self.write(Entry::Change(Change {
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
        let mut known = lock(&self.known);
        let mut is_news = false;
        for (kind, name, value) in settings {
            let before = known.insert(format!("{model} {name}"), value.clone());
            is_news |= before.as_ref() != Some(&value);
            if let Some(before) = before.filter(|before| *before != value) {
                self.event(kind, model, name, before, value);
            }
        }
        if is_news {
            self.write(Entry::Settings(known.clone()));
        }
    }

    /// Waits a little for all that has ended so far to be on the disk. It blocks.
    pub fn flush(&self) {
        self.writer.iter().for_each(Writer::flush);
    }
}
