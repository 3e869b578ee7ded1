//! One thread writes a cache's entries, so that no step waits for the disk.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use super::entry::{self, Entries, History};
use super::space::DiskBudget;
use crate::faults;

/// A folder that has failed is tried again after this long, even if nothing is to be saved.
const PROBE_PAUSE: Duration = Duration::from_secs(1);
const MAX_PROBE_BYTES: usize = 4 << 20;

pub enum DiskJob {
    Write {
        entries: Entries,
        tokens: Vec<u32>,
        file: Vec<u8>,
    },
    Refresh {
        entries: Entries,
        tokens: Vec<u32>,
    },
}

pub struct Writer {
    space: DiskBudget,
    block_bytes: usize,
    loss: Arc<AtomicBool>,
    history: History,
    /// When the last write failed, if it did.
    failed_at: Option<Instant>,
}

impl Writer {
    pub fn new(space: DiskBudget, block_bytes: usize, loss: Arc<AtomicBool>) -> Self {
        Self {
            space,
            block_bytes,
            loss,
            history: History::default(),
            failed_at: None,
        }
    }

    pub fn run(mut self, jobs: &Receiver<DiskJob>) {
        let counted = self.space.recount();
        self.note(counted);
        loop {
            let patience = self.failed_at.map_or(Duration::MAX, |_| PROBE_PAUSE);
            match jobs.recv_timeout(patience) {
                Ok(DiskJob::Write {
                    entries,
                    tokens,
                    file,
                }) => self.write(&entries, &tokens, file),
                Ok(DiskJob::Refresh { entries, tokens }) => self.refresh(&entries, &tokens),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if self.failed_at.is_some_and(|at| at.elapsed() >= PROBE_PAUSE) {
                let probed = self.space.probe(self.block_bytes.min(MAX_PROBE_BYTES));
                self.note(probed);
            }
        }
        if self.failed_at.is_some() {
            faults::set_disk_cache(None);
        }
    }

    fn write(&mut self, entries: &Entries, tokens: &[u32], mut file: Vec<u8>) {
        let path = entries.path(tokens);
        // A restore stops at its first miss, so damage to later blocks is only found here.
        let is_sound = path
            .metadata()
            .is_ok_and(|found| found.len() == file.len() as u64)
            && fs::read(&path).is_ok_and(|found| {
                entries
                    .decode(&found, tokens, &mut self.history, self.block_bytes)
                    .is_some()
            });
        if !is_sound {
            entry::seal(&mut file, tokens, &mut self.history);
            let added = self.space.add(&path, &file);
            self.note(added);
        }
    }

    /// Later blocks are made older, because a block is of no use without those before it.
    fn refresh(&self, entries: &Entries, tokens: &[u32]) {
        let now = SystemTime::now();
        for (block, path) in entries.all_paths(tokens).enumerate() {
            match File::open(path) {
                Ok(file) => _ = file.set_modified(now - Duration::from_micros(block as u64)),
                Err(_) => self.loss.store(true, Relaxed),
            }
        }
    }

    fn note(&mut self, result: io::Result<()>) {
        let was_failing = self.failed_at.take().is_some();
        match result {
            Ok(()) if was_failing => faults::set_disk_cache(None),
            Ok(()) => {}
            Err(error) => {
                let why = self.space.explain(&error);
                if !was_failing {
                    tracing::warn!("{why}");
                }
                self.failed_at = Some(Instant::now());
                self.loss.store(true, Relaxed);
                faults::set_disk_cache(Some(why));
            }
        }
    }
}
