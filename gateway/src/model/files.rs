//! Tells whether a model's files have changed since they were opened.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jitllm_container::{Digest, ModelFile};

use super::config::ModelConfig;

/// It differs after a file has been written to, replaced or given other permissions.
#[derive(Clone, Copy, PartialEq)]
pub struct FileVersion {
    inode: (u64, u64),
    len: u64,
    changed: (i64, i64),
}

impl FileVersion {
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self {
            inode: (file.dev(), file.ino()),
            len: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

/// Which pages a file has, and where. A longer template moves them, and leaves the digest as it is.
#[derive(Clone, Copy, PartialEq)]
pub struct PageLayout {
    pub digest: Digest,
    start: u64,
}

impl PageLayout {
    pub fn of(file: &ModelFile) -> Self {
        Self {
            digest: file.digest(),
            start: file.data_start(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileChange {
    /// Whoever has the file open reads the new bytes, as after `cp`.
    Overwritten,
    /// Whoever has the file open keeps the old bytes, as after `mv`.
    Replaced,
}

/// The versions of a model's file and of its draft's, when they were opened.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct OpenedFiles([Option<FileVersion>; 2]);

impl OpenedFiles {
    pub fn now(config: &ModelConfig) -> Self {
        Self(config.files().map(|path| FileVersion::of(path?)))
    }

    /// For the model's file and its draft's. To be deleted is no change, since there is nothing to
    /// load instead.
    pub fn changes(&self, config: &ModelConfig) -> [Option<FileChange>; 2] {
        let now = Self::now(config);
        [0, 1].map(|index| match (self.0[index], now.0[index]?) {
            (Some(old), new) if old == new => None,
            (Some(old), new) if old.inode == new.inode => Some(FileChange::Overwritten),
            _ => Some(FileChange::Replaced),
        })
    }

    pub fn have_changed(&self, config: &ModelConfig) -> bool {
        self.changes(config).iter().any(Option::is_some)
    }
}
