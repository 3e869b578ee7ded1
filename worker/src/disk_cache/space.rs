//! Keeps a cache folder under its cap, across all the workers that share it.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use super::entry::EXTENSION;

/// An entry is charged for whole disk blocks, and for one more that its folder takes.
const DISK_BLOCK: u64 = 4096;

fn charge(len: u64) -> u64 {
    len.next_multiple_of(DISK_BLOCK) + DISK_BLOCK
}

pub struct DiskBudget {
    root: PathBuf,
    cap: u64,
    /// Holds the bytes in use, and its lock makes writers take turns.
    usage: File,
}

impl DiskBudget {
    pub fn open(root: &Path, cap: u64) -> io::Result<Self> {
        let usage = jitllm_sys::cache_folder::open_usage_file(root)?;
        Ok(Self {
            root: root.to_owned(),
            cap,
            usage,
        })
    }

    /// Counts afresh, since the cap may have changed or a writer may have been killed.
    pub fn recount(&self) -> io::Result<()> {
        self.locked(|| self.set_used(self.trim_to(self.cap)?))
    }

    pub fn add(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let needed = charge(contents.len() as u64);
        if needed > self.cap {
            return Ok(());
        }
        self.locked(|| {
            let mut used = [0xff; 8];
            let _ = self.usage.read_exact_at(&mut used, 0);
            let mut used = u64::from_le_bytes(used);
            if used.saturating_add(needed) > self.cap {
                // A tenth more, so that the folder is not listed for every entry.
                used = self.trim_to((self.cap - needed) / 10 * 9)?;
            }
            self.set_used(used + needed)?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path.parent().unwrap_or(&self.root))?;
            // No sync: an entry that a crash tears fails its checksum.
            let draft = self.root.join("jitllm-kv.draft");
            fs::write(&draft, contents)
                .and_then(|()| fs::rename(&draft, path))
                .inspect_err(|_| _ = fs::remove_file(&draft))
        })
    }

    fn locked(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.usage.lock()?;
        work().and(self.usage.unlock())
    }

    fn set_used(&self, bytes: u64) -> io::Result<()> {
        self.usage.write_all_at(&bytes.to_le_bytes(), 0)
    }

    /// Removes the least recently used entries, and nothing that is not an entry. Returns what is
    /// left.
    fn trim_to(&self, limit: u64) -> io::Result<u64> {
        let mut entries: Vec<(PathBuf, Metadata)> = Vec::new();
        for folder in fs::read_dir(&self.root)?.flatten() {
            let name = folder.file_name();
            if name.len() == 32 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit) {
                let files = fs::read_dir(folder.path()).into_iter().flatten().flatten();
                entries.extend(files.filter_map(|file| Some((file.path(), file.metadata().ok()?))));
            }
        }
        entries.retain(|(path, _)| {
            path.extension()
                .is_some_and(|extension| extension == EXTENSION)
        });
        entries.sort_by_key(|(_, file)| std::cmp::Reverse(file.modified().ok()));
        let mut used: u64 = entries.iter().map(|(_, file)| charge(file.len())).sum();
        while let Some((path, file)) = entries.pop_if(|_| used > limit) {
            let _ = fs::remove_file(&path);
            let _ = path.parent().map(fs::remove_dir);
            used -= charge(file.len());
        }
        Ok(used)
    }
}
