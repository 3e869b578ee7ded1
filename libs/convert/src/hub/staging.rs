//! Manages the hidden folder beside the destination that holds downloads until they are converted.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::cache::file_names;
use crate::{Error, destination};

pub(super) struct Staging {
    root: PathBuf,
    /// One commit's files.
    pub folder: PathBuf,
    /// What a killed conversion has written, which the next one overwrites.
    draft: PathBuf,
    _lock: File,
}

impl Staging {
    pub fn open(destination: &Path, commit: &str) -> Result<Self, Error> {
        let root = destination::download_folder(destination);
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
            draft: destination::draft(destination),
            _lock: lock,
        })
    }

    /// How much has been downloaded.
    pub fn bytes(&self) -> u64 {
        let files = file_names(&self.folder);
        files.iter().map(|name| len(&self.folder.join(name))).sum()
    }

    /// How much of this file has been downloaded.
    pub fn bytes_of(&self, name: &str) -> u64 {
        let path = self.folder.join(name);
        len(&path) + len(&path.with_added_extension("part"))
    }

    /// The downloads and the converted model are both on the disk until the conversion ends.
    pub fn check_room(&self, download_bytes: u64, model_bytes: u64) -> Result<(), Error> {
        let needed = download_bytes.saturating_add(model_bytes.saturating_sub(len(&self.draft)));
        let folder = self.root.parent().filter(|folder| folder.is_dir());
        match jitllm_sys::host::free_disk_bytes(&self.root) {
            Some(free) if free < needed => Err(Error::NoRoom {
                folder: folder.unwrap_or(Path::new(".")).to_owned(),
                needed,
                free,
            }),
            _ => Ok(()),
        }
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

/// A link into the hub's cache counts as next to nothing.
fn len(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |file| file.len())
}
