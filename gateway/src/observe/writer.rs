//! One thread writes the state folder, so that a slow or full disk holds up no request.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use jitllm_clock::awake_since;
use jitllm_journal::{CHANGES, Change, REQUESTS, Record};
use metrics::Counter;

use super::fault::{FaultKind, ServerFaults};
use super::lock;
use super::pending_lines::PendingLines;
use crate::state_folder::{self, LAST_SETTINGS_FILE, LockedFolder};

/// Entries beyond this are dropped.
const BACKLOG: usize = 8192;
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);
/// This often, the disk is looked at and failed writes are tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// A write that takes this long counts as failing.
const HANG: Duration = Duration::from_secs(10);

pub enum LogEntry {
    Request(Box<Record>),
    Change(Change),
    /// Only those that have changed.
    Settings(BTreeMap<String, String>),
    /// The writer answers this by dropping it.
    Flush(SyncSender<()>),
}

struct Shared {
    folder: PathBuf,
    faults: Arc<ServerFaults>,
    dropped_lines: Counter,
    writing_since: Mutex<Option<Instant>>,
}

pub struct Writer {
    entries: SyncSender<LogEntry>,
    shared: Arc<Shared>,
}

/// Losing these only loses the next change's event.
pub fn read_last_settings(folder: &Path) -> BTreeMap<String, String> {
    fs::read(folder.join(LAST_SETTINGS_FILE))
        .ok()
        .and_then(|text| serde_json::from_slice(&text).ok())
        .unwrap_or_default()
}

impl Writer {
    pub fn start(
        folder: PathBuf,
        faults: Arc<ServerFaults>,
        dropped_lines: Counter,
    ) -> Option<Self> {
        let (entries, queue) = mpsc::sync_channel(BACKLOG);
        let shared = Arc::new(Shared {
            folder,
            faults,
            dropped_lines,
            writing_since: Mutex::default(),
        });
        let pending = Pending {
            shared: shared.clone(),
            requests: PendingLines::new(REQUESTS),
            changes: PendingLines::new(CHANGES),
            settings: BTreeMap::new(),
        };
        std::thread::Builder::new()
            .name("journal".into())
            .spawn(move || pending.run(&queue))
            .ok()
            .map(|_| Self { entries, shared })
    }

    pub fn send(&self, entry: LogEntry) {
        let is_line = matches!(entry, LogEntry::Request(_) | LogEntry::Change(_));
        if self.entries.try_send(entry).is_err() && is_line {
            self.shared.dropped_lines.increment(1);
        }
    }

    pub fn flush(&self) {
        let (done, answer) = mpsc::sync_channel(0);
        self.send(LogEntry::Flush(done));
        let _ = answer.recv_timeout(FLUSH_DEADLINE);
    }

    /// A thread that hangs cannot say so itself.
    pub fn notice_hang(&self) {
        if lock(&self.shared.writing_since).is_some_and(|since| awake_since(since) > HANG) {
            let why = format!(
                "a write to the request log in {} has not ended in {HANG:?}; serving goes on \
                 without it, so check that disk or use another -state",
                self.shared.folder.display()
            );
            self.shared.faults.set(FaultKind::RequestLog, Some(why));
        }
    }
}

/// What the thread has taken, and the disk has not.
struct Pending {
    shared: Arc<Shared>,
    requests: PendingLines,
    changes: PendingLines,
    settings: BTreeMap<String, String>,
}

impl Pending {
    fn run(mut self, queue: &Receiver<LogEntry>) {
        state_folder::make_files_private(&self.shared.folder);
        loop {
            let first = match queue.recv_timeout(RETRY_PAUSE) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let entries = first.into_iter().chain(queue.try_iter().take(BACKLOG));
            let flushes: Vec<_> = entries.filter_map(|entry| self.take(entry)).collect();
            *lock(&self.shared.writing_since) = Some(Instant::now());
            self.write();
            *lock(&self.shared.writing_since) = None;
            drop(flushes);
        }
    }

    /// Returns a flush, which must outlast the write.
    fn take(&mut self, entry: LogEntry) -> Option<SyncSender<()>> {
        let is_kept = match entry {
            LogEntry::Request(record) => self.requests.push(&record),
            LogEntry::Change(change) => self.changes.push(&change),
            LogEntry::Settings(changed) => {
                self.settings.extend(changed);
                true
            }
            LogEntry::Flush(done) => return Some(done),
        };
        self.shared.dropped_lines.increment((!is_kept).into());
        None
    }

    fn write(&mut self) {
        let shared = self.shared.clone();
        let folder = &shared.folder;
        let explain = |what: &str, written: io::Result<()>| {
            let error = written.err()?;
            Some(format!(
                "cannot write {what} in {}: {error}; serving goes on without it, so {}",
                folder.display(),
                state_folder::remedy(&error)
            ))
        };
        let requests = explain("the request log", self.requests.write(folder));
        shared.faults.set(FaultKind::RequestLog, requests);
        let changes = explain("the change log", self.changes.write(folder));
        let settings = explain(LAST_SETTINGS_FILE, self.write_settings());
        let disk = state_folder::disk_fault(folder).or(changes).or(settings);
        shared.faults.set(FaultKind::StateDisk, disk);
    }

    /// Keeps what other servers have written.
    fn write_settings(&mut self) -> io::Result<()> {
        if self.settings.is_empty() {
            return Ok(());
        }
        let locked = LockedFolder::new(&self.shared.folder, LOCK_PATIENCE)?;
        let mut all = read_last_settings(&self.shared.folder);
        all.extend(self.settings.clone());
        locked.replace(LAST_SETTINGS_FILE, &all)?;
        self.settings.clear();
        Ok(())
    }
}
