//! KV pages on disk, where they outlast eviction and restarts. Whatever goes wrong here is a miss.

mod entry;
mod space;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use entry::{Entries, page_start};
use jitllm_cpu::attention::PAGE_TOKENS;
use space::Space;

use crate::scheduler::Prefix;

/// Writes that may wait for the disk. Beyond this, pages are dropped, since no stream should wait for them.
const BACKLOG_BYTES: usize = 64 << 20;
/// Bounds the search for a page that matches only in part.
const MOST_LISTED: usize = 1024;

enum Job {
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

pub struct DiskCache {
    entries: Entries,
    buffer: Vec<u8>,
    loss: Arc<AtomicBool>,
    writer: Option<(SyncSender<Job>, JoinHandle<()>)>,
}

fn backlog_pages(page_bytes: usize) -> usize {
    (BACKLOG_BYTES / page_bytes).clamp(16, 1024)
}

impl DiskCache {
    pub fn bytes(page_bytes: usize, context: usize) -> usize {
        (backlog_pages(page_bytes) + 4) * (page_bytes + 8 * context)
    }

    /// Fails as [`Self::open`] would for a folder that cannot be written, and evicts nothing.
    pub fn try_out(root: &Path) -> io::Result<()> {
        Space::open(root, u64::MAX).map(drop)
    }

    /// `arithmetic_id` must change with anything that changes the bits of a page.
    pub fn open(root: &Path, cap: u64, arithmetic_id: &str, page_bytes: usize) -> io::Result<Self> {
        let space = Space::open(root, cap)?;
        let entries = Entries::new(root, arithmetic_id);
        let (jobs, queue) = mpsc::sync_channel(backlog_pages(page_bytes));
        let loss = Arc::new(AtomicBool::new(false));
        let found_loss = loss.clone();
        let thread = thread::Builder::new()
            .name("kv-writer".into())
            .spawn(move || write_behind(&space, page_bytes, &found_loss, queue))?;
        Ok(Self {
            entries,
            buffer: Vec::new(),
            loss,
            writer: Some((jobs, thread)),
        })
    }

    /// Fills the last page that `tokens` reach into, if that covers more than their first `have`.
    /// Returns how many it covers.
    pub fn read(
        &mut self,
        Prefix { owner, tokens }: Prefix,
        have: usize,
        page: &mut [u8],
    ) -> Option<usize> {
        let entries = self.entries.of(owner);
        let start = page_start(tokens);
        let mut path = entries.path(tokens);
        if !path.exists() {
            let wanted = entry::name(&tokens[start..]);
            let files = fs::read_dir(path.parent()?)
                .ok()?
                .flatten()
                .take(MOST_LISTED);
            let shared = files.map(|file| {
                (
                    entry::shared_tokens(&file.file_name().to_string_lossy(), &wanted),
                    file.path(),
                )
            });
            path = shared.max().filter(|(shared, _)| start + shared > have)?.1;
        }
        self.buffer.clear();
        let longest = page.len() + 4 * (start + PAGE_TOKENS) + 32;
        File::open(&path)
            .ok()?
            .take(longest as u64)
            .read_to_end(&mut self.buffer)
            .ok()?;
        let Some((contents, covered)) = entries.decode(&self.buffer, tokens, page.len()) else {
            tracing::warn!(
                "{} is damaged, so its tokens are computed again",
                path.display()
            );
            let _ = fs::remove_file(&path);
            return None;
        };
        (covered > have).then(|| {
            page.copy_from_slice(contents);
            covered
        })
    }

    /// False if the backlog is full, and the page was dropped.
    pub fn write(&self, Prefix { owner, tokens }: Prefix, page: &[u8]) -> bool {
        let entries = self.entries.of(owner);
        self.send(Job::Write {
            tokens: tokens.to_vec(),
            file: entries.encode(tokens, page),
            entries,
        })
    }

    pub fn has(&self, Prefix { owner, tokens }: Prefix) -> bool {
        self.entries.of(owner).path(tokens).exists()
    }

    /// Whether a page in use was dropped, or found missing, since this was last asked.
    pub fn take_loss(&self) -> bool {
        self.loss.swap(false, Relaxed)
    }

    pub fn refresh(&self, Prefix { owner, tokens }: Prefix) {
        self.send(Job::Refresh {
            entries: self.entries.of(owner),
            tokens: tokens.to_vec(),
        });
    }

    fn send(&self, job: Job) -> bool {
        let sent = self
            .writer
            .as_ref()
            .is_some_and(|(jobs, _)| jobs.try_send(job).is_ok());
        self.loss.fetch_or(!sent, Relaxed);
        sent
    }
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.writer.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

fn write_behind(space: &Space, page_bytes: usize, loss: &AtomicBool, jobs: Receiver<Job>) {
    let mut failing = false;
    let mut note = |result: io::Result<()>| {
        if let (Err(error), false) = (&result, failing) {
            tracing::warn!("cannot write to -kv-cache: {error}; serving goes on without saving");
        }
        failing = result.is_err();
    };
    note(space.recount());
    for job in jobs {
        match job {
            Job::Write {
                entries,
                tokens,
                mut file,
            } => {
                let path = entries.path(&tokens);
                // A restore stops at its first miss, so damage to later pages is only found here.
                let is_sound = path
                    .metadata()
                    .is_ok_and(|found| found.len() == file.len() as u64)
                    && fs::read(&path)
                        .is_ok_and(|found| entries.decode(&found, &tokens, page_bytes).is_some());
                if !is_sound {
                    entry::seal(&mut file);
                    note(space.add(&path, &file));
                }
            }
            // Later pages are made older, because a page is of no use without those before it.
            Job::Refresh { entries, tokens } => {
                let now = SystemTime::now();
                for page in 0..tokens.len().div_ceil(PAGE_TOKENS) {
                    let path = entries.path(&tokens[..tokens.len().min((page + 1) * PAGE_TOKENS)]);
                    match File::open(path) {
                        Ok(file) => _ = file.set_modified(now - Duration::from_micros(page as u64)),
                        Err(_) => loss.store(true, Relaxed),
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4000;

    fn save(root: &Path, cap: u64, tokens: &[u32]) {
        let cache = DiskCache::open(root, cap, "id", PAGE).unwrap();
        for end in (0..tokens.len())
            .step_by(PAGE_TOKENS)
            .map(|start| tokens.len().min(start + PAGE_TOKENS))
        {
            cache.write(Prefix { owner: 0, tokens }.first(end), &[end as u8; PAGE]);
        }
        cache.refresh(Prefix { owner: 0, tokens });
    }

    fn read(root: &Path, id: &str, tokens: &[u32]) -> Option<(usize, u8)> {
        let mut page = [0; PAGE];
        let covered = DiskCache::open(root, u64::MAX, id, PAGE).unwrap().read(
            Prefix { owner: 0, tokens },
            page_start(tokens),
            &mut page,
        )?;
        Some((covered, page[0]))
    }

    #[test]
    fn a_page_is_found_to_the_token_under_its_own_id_and_history_only() {
        let root = tempfile::tempdir().unwrap();
        let tokens = (0..50).collect::<Vec<u32>>();
        let root = root.path();
        save(root, u64::MAX, &tokens);
        assert_eq!(read(root, "id", &tokens[..32]), Some((32, 32)));
        assert_eq!(
            read(root, "id", &[&tokens[..40], &[999]].concat()),
            Some((40, 50))
        );
        assert_eq!(read(root, "other id", &tokens), None);

        // Even under the right name, a page with another history is a miss.
        let other = [&[999], &tokens[1..]].concat();
        let entries = Entries::new(root, "id").of(0);
        fs::rename(entries.folder(&tokens), entries.folder(&other)).unwrap();
        assert_eq!(read(root, "id", &other), None);
    }

    #[test]
    fn the_cap_drops_the_ends_of_old_sequences_first_and_spares_other_files() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let cap = 7 * 12288;
        fs::write(root.join("notes.kv"), "mine").unwrap();
        let [old, new] = [0, 1000].map(|first| (first..first + 128).collect::<Vec<u32>>());
        save(root, cap, &old);
        save(root, cap, &new);
        assert!(read(root, "id", &old[..32]).is_some() && read(root, "id", &new).is_some());
        assert_eq!(read(root, "id", &old), None);
        assert!(root.join("notes.kv").exists());
    }
}
