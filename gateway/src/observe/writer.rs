//! The thread that writes the state folder, so that a slow or full disk holds up no request.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{fs, io};

use jitllm_journal::{CHANGES, Change, REQUESTS, Record};

/// Entries beyond this are dropped.
const BACKLOG: usize = 8192;
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);
const SETTINGS: &str = "last-settings.json";

pub enum Entry {
    Request(Box<Record>),
    Change(Change),
    Settings(BTreeMap<String, String>),
    /// Is answered by being dropped.
    Flush(SyncSender<()>),
}

pub struct Writer(SyncSender<Entry>);

/// Losing these only loses the next change's event.
pub fn read_settings(folder: &Path) -> BTreeMap<String, String> {
    fs::read(folder.join(SETTINGS))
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

    pub fn send(&self, entry: Entry) {
        let _ = self.0.try_send(entry);
    }

    pub fn flush(&self) {
        let (done, answer) = mpsc::sync_channel(0);
        self.send(Entry::Flush(done));
        let _ = answer.recv_timeout(FLUSH_DEADLINE);
    }
}

fn write(folder: &Path, entries: &[Entry]) -> io::Result<()> {
    let mut requests = String::new();
    let mut changes = String::new();
    let mut settings = None;
    for entry in entries {
        match entry {
            Entry::Request(record) => requests.extend([&serde_json::to_string(record)?, "\n"]),
            Entry::Change(change) => changes.extend([&serde_json::to_string(change)?, "\n"]),
            Entry::Settings(known) => settings = Some(serde_json::to_vec_pretty(known)?),
            Entry::Flush(done) => _ = done,
        }
    }
    for (log, lines) in [(CHANGES, changes), (REQUESTS, requests)]
        .into_iter()
        .filter(|(_, lines)| !lines.is_empty())
    {
        log.append(folder, lines.as_bytes())?;
    }
    let draft = folder.join(SETTINGS).with_added_extension("part");
    settings.map_or(Ok(()), |text| {
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&draft, text))
            .and_then(|()| fs::rename(&draft, folder.join(SETTINGS)))
    })
}

fn run(folder: &Path, queue: &Receiver<Entry>) {
    let mut has_warned = false;
    // Earlier releases made these readable by all.
    let others = [SETTINGS, crate::registry::MARKS_FILE].map(|name| folder.join(name));
    for path in REQUESTS
        .paths(folder)
        .chain(CHANGES.paths(folder))
        .chain(others)
    {
        if fs::symlink_metadata(&path).is_ok_and(|file| file.is_file()) {
            let _ = fs::set_permissions(path, fs::Permissions::from_mode(0o600));
        }
    }
    for first in queue {
        let entries: Vec<_> = [first]
            .into_iter()
            .chain(queue.try_iter().take(BACKLOG))
            .collect();
        match write(folder, &entries) {
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "cannot write the request log in {}: {error}; serving goes on without it, so free some room or use another -state",
                    folder.display()
                );
            }
            Ok(()) if matches!(entries[0], Entry::Request(_)) => has_warned = false,
            _ => {}
        }
    }
}
