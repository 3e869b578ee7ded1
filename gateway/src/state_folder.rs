//! Names the gateway's files in the `-state` folder, replaces them safely and keeps them private.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use jitllm_journal::{CHANGES, REQUESTS};
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::Serialize;

pub const OVERRIDES_FILE: &str = "models.json";
pub const LAST_SETTINGS_FILE: &str = "last-settings.json";

/// With less room than this, the disk counts as full.
const MIN_FREE_BYTES: u64 = 64 << 10;

/// Servers may share the folder, so each holds this from reading a file until it has replaced it.
pub struct LockedFolder<'a> {
    path: &'a Path,
    folder: File,
}

impl<'a> LockedFolder<'a> {
    pub fn new(path: &'a Path, patience: Duration) -> io::Result<Self> {
        let folder = jitllm_lock::lock_folder(path, patience)?;
        Ok(Self { path, folder })
    }

    /// Even after a crash, the file is either the old or the new one.
    pub fn replace(&self, name: &str, contents: &impl Serialize) -> io::Result<()> {
        let path = self.path.join(name);
        let draft = path.with_added_extension("part");
        let replace = || {
            let mut file = File::create(&draft)?;
            writeln!(file, "{}", serde_json::to_string_pretty(contents)?)?;
            file.sync_all()?;
            fs::rename(&draft, path)
        };
        replace().inspect_err(|_| _ = fs::remove_file(&draft))?;
        self.folder.sync_all()
    }
}

/// What an operator can do about a write that failed.
pub fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::TimedOut => "continue or end that process, or use another -state",
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some room, or use another -state"
        }
        _ => "give the server a writable -state folder",
    }
}

/// Finds a disk that would refuse the next write, without writing.
pub fn disk_fault(folder: &Path) -> Option<String> {
    let disk = statvfs(folder).ok()?;
    // Some file systems have no such limits, and give zero for them.
    let free_bytes = disk.blocks_available().saturating_mul(disk.fragment_size());
    let has_no_bytes = disk.blocks() > 0 && free_bytes < MIN_FREE_BYTES;
    let has_no_files = disk.files() > 0 && disk.files_available() == 0;
    let (state, kind) = if disk.flags().contains(FsFlags::ST_RDONLY) {
        ("read-only", io::ErrorKind::ReadOnlyFilesystem)
    } else if has_no_bytes || has_no_files {
        ("full", io::ErrorKind::StorageFull)
    } else {
        return None;
    };
    Some(format!(
        "the disk of the state folder {} is {state}, so logs and marks cannot be saved; {}",
        folder.display(),
        remedy(&kind.into())
    ))
}

/// A folder may hold files that others can read, and the logs name keys and requests.
pub fn make_files_private(folder: &Path) {
    let logs = REQUESTS.paths(folder).chain(CHANGES.paths(folder));
    let others = [LAST_SETTINGS_FILE, OVERRIDES_FILE].map(|name| folder.join(name));
    for path in logs.chain(others) {
        if fs::symlink_metadata(&path).is_ok_and(|file| file.is_file()) {
            let _ = fs::set_permissions(path, fs::Permissions::from_mode(0o600));
        }
    }
}
