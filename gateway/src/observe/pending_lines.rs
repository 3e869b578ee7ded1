//! Keeps a log's lines until the disk takes them, so that a short fault loses none.

use std::io;
use std::path::Path;

use jitllm_journal::Log;
use serde::Serialize;

/// This is room for several thousand requests.
const MAX_BYTES: usize = 8 << 20;

pub struct PendingLines {
    log: Log,
    lines: Vec<u8>,
}

impl PendingLines {
    pub fn new(log: Log) -> Self {
        Self {
            log,
            lines: Vec::new(),
        }
    }

    /// False if the line was dropped.
    pub fn push(&mut self, entry: &impl Serialize) -> bool {
        match serde_json::to_vec(entry) {
            Ok(line) if self.lines.len() + line.len() < MAX_BYTES => {
                self.lines.extend(line);
                self.lines.push(b'\n');
                true
            }
            _ => false,
        }
    }

    pub fn write(&mut self, folder: &Path) -> io::Result<()> {
        if self.lines.is_empty() {
            return Ok(());
        }
        if let Err(failure) = self.log.append(folder, &self.lines) {
            self.lines.drain(..failure.kept_bytes);
            return Err(failure.error);
        }
        self.lines = Vec::new();
        Ok(())
    }
}
