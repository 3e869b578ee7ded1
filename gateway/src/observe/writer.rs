//! One thread writes the state folder, so that a slow or full disk holds up no request.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{fs, io};

use jitllm_journal::{CHANGES, Change, REQUESTS, Record};

use crate::state_folder::{LAST_SETTINGS_FILE, make_files_private};

/// Entries beyond this are dropped.
const BACKLOG: usize = 8192;
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

pub enum LogEntry {
    Request(Box<Record>),
    Change(Change),
    Settings(BTreeMap<String, String>),
    /// The writer answers this by dropping it.
    Flush(SyncSender<()>),
}

pub struct Writer(SyncSender<LogEntry>);

/// Losing these only loses the next change's event.
pub fn read_last_settings(folder: &Path) -> BTreeMap<String, String> {
    fs::read(folder.join(LAST_SETTINGS_FILE))
        .ok()
        .and_then(|text| serde_json::from_slice(&text).ok())
        .unwrap_or_default()
}

impl Writer {
    pub fn start(folder: PathBuf) -> Option<Self> {
        let (entries, queue) = mpsc::sync_channel(BACKLOG);
        std::thread::Builder::new()
            .name("journal".into())
            .spawn(move || run(&folder, &queue))
            .ok()
            .map(|_| Self(entries))
    }

    pub fn send(&self, entry: LogEntry) {
        let _ = self.0.try_send(entry);
    }

    pub fn flush(&self) {
        let (done, answer) = mpsc::sync_channel(0);
        self.send(LogEntry::Flush(done));
        let _ = answer.recv_timeout(FLUSH_DEADLINE);
    }
}

fn write(folder: &Path, entries: &[LogEntry]) -> io::Result<()> {
    let mut requests = String::new();
    let mut changes = String::new();
    let mut settings = None;
    for entry in entries {
        match entry {
            LogEntry::Request(record) => requests.extend([&serde_json::to_string(record)?, "\n"]),
            LogEntry::Change(change) => changes.extend([&serde_json::to_string(change)?, "\n"]),
            LogEntry::Settings(known) => settings = Some(serde_json::to_vec_pretty(known)?),
            LogEntry::Flush(done) => _ = done,
        }
    }
    for (log, lines) in [(CHANGES, changes), (REQUESTS, requests)] {
        if !lines.is_empty() {
            log.append(folder, lines.as_bytes())?;
        }
    }
    if let Some(text) = settings {
        let path = folder.join(LAST_SETTINGS_FILE);
        let draft = path.with_added_extension("part");
        fs::create_dir_all(folder)?;
        fs::write(&draft, text)?;
        fs::rename(&draft, path)?;
    }
    Ok(())
}

fn run(folder: &Path, queue: &Receiver<LogEntry>) {
    let mut has_warned = false;
    make_files_private(folder);
    for first in queue {
        let entries: Vec<_> = [first]
            .into_iter()
            .chain(queue.try_iter().take(BACKLOG))
            .collect();
        match write(folder, &entries) {
            Err(error) if !has_warned => {
                has_warned = true;
                tracing::warn!(
                    "cannot write the request log in {}: {error}; serving goes on without it, so \
                     free some room or use another -state",
                    folder.display()
                );
            }
            Ok(()) if matches!(entries[0], LogEntry::Request(_)) => has_warned = false,
            _ => {}
        }
    }
}
