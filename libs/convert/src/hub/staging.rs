//! Manages the hidden folder beside the destination that holds downloads until they are converted.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use crate::Error;

pub(super) struct Staging {
    root: PathBuf,
    /// One commit's files.
    pub folder: PathBuf,
    _lock: File,
}

impl Staging {
    pub fn open(destination: &Path, commit: &str) -> Result<Self, Error> {
        let name = [
            ".".as_ref(),
            destination.file_name().unwrap_or_default(),
            ".download".as_ref(),
        ];
        let root = destination.with_file_name(OsString::from_iter(name));
        let unwritable = |e| Error::write(&root, e);
        fs::create_dir_all(&root).map_err(unwritable)?;
        let lock = File::open(&root).map_err(unwritable)?;
        // Where the file system has no locks, go on without one.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::refused(
                destination,
                "another conversion is downloading it",
                "wait for that one to finish",
            ));
        }
        for entry in root
            .read_dir()
            .map_err(unwritable)?
            .flatten()
            .filter(|entry| entry.file_name() != commit)
        {
            // What another commit left can never be resumed. Failing to remove it only wastes
            // space.
            let _ = fs::remove_dir_all(entry.path());
        }
        let folder = root.join(commit);
        fs::create_dir_all(&folder).map_err(unwritable)?;
        Ok(Self {
            root,
            folder,
            _lock: lock,
        })
    }

    /// Returns a warning if the folder could not be removed.
    pub fn remove(self) -> Option<String> {
        fs::remove_dir_all(&self.root).err().map(|e| {
            format!(
                "cannot remove the downloads in {}: {e}",
                self.root.display()
            )
        })
    }
}
