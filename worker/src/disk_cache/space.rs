//! Keeps a cache folder under its cap, across all the workers that share it.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jitllm_sys::cache_folder::open_usage_file;

use super::entry::EXTENSION;

/// An entry is charged for whole disk blocks, and for one more that its folder takes.
const DISK_BLOCK: u64 = 4096;
/// Another worker holds the lock for as long as it takes to list the folder.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
/// It is named like an entry, so that one that a crash leaves is counted and removed like one.
const PROBE: &str = "00000000000000000000000000000000/probe";

fn charge(len: u64) -> u64 {
    len.next_multiple_of(DISK_BLOCK) + DISK_BLOCK
}

/// Its folder goes too, unless that has other entries.
pub fn remove_entry(path: &Path) {
    let _ = fs::remove_file(path);
    let _ = path.parent().map(fs::remove_dir);
}

fn is_deleted(file: &File) -> bool {
    file.metadata().is_ok_and(|file| file.nlink() == 0)
}

/// The file that holds the bytes in use. Its lock makes writers take turns.
struct Usage(File);

impl Usage {
    /// A new file says that the folder is full, which has it counted.
    fn bytes(&self) -> u64 {
        let mut bytes = [0xff; 8];
        let _ = self.0.read_exact_at(&mut bytes, 0);
        u64::from_le_bytes(bytes)
    }

    fn set(&self, bytes: u64) -> io::Result<()> {
        self.0.write_all_at(&bytes.to_le_bytes(), 0)
    }
}

pub struct DiskBudget {
    root: PathBuf,
    cap: u64,
    /// It is kept open to notice that it has been deleted.
    folder: Option<File>,
    /// The last wait for the lock was in vain, so a backlog must not wait again for each entry.
    is_locked_out: bool,
}

impl DiskBudget {
    pub fn new(root: &Path, cap: u64) -> Self {
        Self {
            root: root.to_owned(),
            cap,
            folder: None,
            is_locked_out: false,
        }
    }

    /// Counts afresh, since the cap may have changed or a writer may have been killed.
    pub fn recount(&mut self) -> io::Result<()> {
        self.locked(|space, usage| usage.set(space.trim_to(space.cap)?))
    }

    pub fn add(&mut self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let needed = charge(contents.len() as u64);
        if needed > self.cap {
            return Ok(());
        }
        self.locked(|space, usage| {
            let mut used = usage.bytes();
            if used.saturating_add(needed) > space.cap {
                // A tenth more, so that the folder is not listed for every entry.
                used = space.trim_to((space.cap - needed) / 10 * 9)?;
            }
            // Counted first, so that a writer that is killed leaves the count too high.
            usage.set(used + needed)?;
            let written = space.write(path, contents);
            // Whoever has begun a new count may have missed this entry.
            if written.is_err() || is_deleted(&usage.0) {
                remove_entry(path);
                let _ = usage.set(used);
            }
            written
        })
    }

    /// Finds out whether an entry of so many bytes could be added.
    pub fn probe(&mut self, bytes: usize) -> io::Result<()> {
        let path = self.root.join(PROBE).with_extension(EXTENSION);
        self.add(&path, &vec![0; bytes])?;
        remove_entry(&path);
        Ok(())
    }

    pub fn explain(&self, error: &io::Error) -> String {
        let remedy = match error.kind() {
            io::ErrorKind::TimedOut => "continue or end that process",
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "free some room there, or lower -kv-cache-max"
            }
            _ => "make it a writable folder",
        };
        // A failure to open the folder comes with the folder and the remedy.
        let cause = match error.kind() {
            io::ErrorKind::Other => error.to_string(),
            _ => format!(
                "cannot write to -kv-cache {}: {error}; {remedy}",
                self.root.display()
            ),
        };
        format!("{cause}; serving goes on without saving")
    }

    /// No sync: an entry that a crash tears fails its checksum.
    fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let draft = self.root.join("jitllm-kv.draft");
        let write = || {
            fs::write(&draft, contents)?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path.parent().unwrap_or(&self.root))?;
            fs::rename(&draft, path)
        };
        write().inspect_err(|_| _ = fs::remove_file(&draft))
    }

    /// The file is opened anew each time, or each worker would count alone after a deletion.
    fn locked(&mut self, work: impl FnOnce(&Self, &Usage) -> io::Result<()>) -> io::Result<()> {
        if self.folder.take_if(|folder| is_deleted(folder)).is_some() {
            tracing::warn!(
                "-kv-cache {} has been deleted, so it starts afresh",
                self.root.display()
            );
        }
        let patience = match self.is_locked_out {
            true => Duration::ZERO,
            false => LOCK_PATIENCE,
        };
        let locked = jitllm_lock::lock(patience, || open_usage_file(&self.root));
        self.is_locked_out = locked.is_err();
        if self.folder.is_none() {
            self.folder = File::open(&self.root).ok();
        }
        work(self, &Usage(locked?))
    }

    /// Removes the least recently used entries, and nothing that is not an entry. Returns what is
    /// left.
    fn trim_to(&self, limit: u64) -> io::Result<u64> {
        let mut entries: Vec<(PathBuf, Metadata)> = Vec::new();
        for folder in fs::read_dir(&self.root)?.flatten() {
            let name = folder.file_name();
            if name.len() == 32 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit) {
                let files = fs::read_dir(folder.path()).into_iter().flatten().flatten();
                let before = entries.len();
                entries.extend(files.filter_map(|file| Some((file.path(), file.metadata().ok()?))));
                if entries.len() == before {
                    let _ = fs::remove_dir(folder.path());
                }
            }
        }
        entries.retain(|(path, _)| {
            path.extension()
                .is_some_and(|extension| extension == EXTENSION)
        });
        entries.sort_by_key(|(_, file)| std::cmp::Reverse(file.modified().ok()));
        let mut used: u64 = entries.iter().map(|(_, file)| charge(file.len())).sum();
        while let Some((path, file)) = entries.pop_if(|_| used > limit) {
            remove_entry(&path);
            used -= charge(file.len());
        }
        Ok(used)
    }
}
