//! KV blocks on disk, where they outlast eviction and restarts. Whatever goes wrong here is a miss.
//!
//! A block here is 32 positions of all layers, so the disk keeps what sliding windows free. A
//! checkpoint of recurrent layers is stored like one, in a cache with another id.

mod entry;
mod space;
mod writer;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use entry::{Entries, History, block_start};
use space::DiskBudget;
use writer::{DiskJob, Writer};

use crate::cache::Prefix;

/// Bounds the search for a block that matches only in part.
const MAX_LISTED: usize = 1024;

pub struct DiskCache {
    entries: Entries,
    buffer: Vec<u8>,
    history: History,
    loss: Arc<AtomicBool>,
    writer: Option<(SyncSender<DiskJob>, JoinHandle<()>)>,
}

impl DiskCache {
    /// `arithmetic_id` must change with anything that changes the bits of a block. `backlog` blocks may
    /// wait to be written.
    pub fn open(
        root: &Path,
        cap: u64,
        arithmetic_id: &str,
        block_bytes: usize,
        backlog: usize,
    ) -> io::Result<Self> {
        let entries = Entries::new(root, arithmetic_id);
        let (jobs, queue) = mpsc::sync_channel(backlog);
        let loss = Arc::new(AtomicBool::new(false));
        let writer = Writer::new(DiskBudget::new(root, cap), block_bytes, loss.clone());
        let thread = thread::Builder::new()
            .name("kv-writer".into())
            .spawn(move || writer.run(&queue))?;
        Ok(Self {
            entries,
            buffer: Vec::new(),
            history: History::default(),
            loss,
            writer: Some((jobs, thread)),
        })
    }

    /// Fills the last block that `tokens` reach into, if that covers more than their first `have`.
    /// Returns how many it covers.
    pub fn read(
        &mut self,
        Prefix { owner, tokens }: Prefix,
        have: usize,
        block: &mut [u8],
    ) -> Option<usize> {
        let entries = self.entries.of(owner);
        let start = block_start(tokens);
        let mut path = entries.path(tokens);
        if !path.exists() {
            let wanted = entry::name(&tokens[start..]);
            let files = fs::read_dir(path.parent()?)
                .ok()?
                .flatten()
                .take(MAX_LISTED);
            let shared = files.map(|file| {
                (
                    entry::shared_tokens(&file.file_name().to_string_lossy(), &wanted),
                    file.path(),
                )
            });
            path = shared.max().filter(|(shared, _)| start + shared > have)?.1;
        }
        self.buffer.clear();
        let longest = block.len() + entry::OVERHEAD_BYTES;
        File::open(&path)
            .ok()?
            .take(longest as u64)
            .read_to_end(&mut self.buffer)
            .ok()?;
        let decoded = entries.decode(&self.buffer, tokens, &mut self.history, block.len());
        let Some((contents, covered)) = decoded else {
            tracing::warn!(
                "{} is damaged, so its tokens are computed again",
                path.display()
            );
            space::remove_entry(&path);
            return None;
        };
        (covered > have).then(|| {
            block.copy_from_slice(contents);
            covered
        })
    }

    /// The most of `tokens`, beyond their first `have`, with which a block ends exactly. That block
    /// counts as used now.
    pub fn last_ending(&self, Prefix { owner, tokens }: Prefix, have: usize) -> Option<usize> {
        let entries = self.entries.of(owner);
        let mut end = tokens.len();
        while end > have {
            let start = block_start(&tokens[..end]);
            let folder = entries.folder(&tokens[..end]);
            if folder.exists() {
                for len in (start.max(have) + 1..=end).rev() {
                    if let Ok(file) = File::open(folder.join(entry::name(&tokens[start..len]))) {
                        let _ = file.set_modified(SystemTime::now());
                        return Some(len);
                    }
                }
            }
            end = start;
        }
        None
    }

    /// False if the backlog is full, and the block was dropped.
    pub fn write(&self, Prefix { owner, tokens }: Prefix, block: &[u8]) -> bool {
        let entries = self.entries.of(owner);
        self.send(DiskJob::Write {
            tokens: tokens.to_vec(),
            file: entries.encode(tokens, block),
            entries,
        })
    }

    pub fn has(&self, Prefix { owner, tokens }: Prefix) -> bool {
        self.entries.of(owner).path(tokens).exists()
    }

    /// Whether a block in use was dropped, or found missing, since this was last asked.
    pub fn take_loss(&self) -> bool {
        self.loss.swap(false, Relaxed)
    }

    pub fn refresh(&self, Prefix { owner, tokens }: Prefix) {
        self.send(DiskJob::Refresh {
            entries: self.entries.of(owner),
            tokens: tokens.to_vec(),
        });
    }

    fn send(&self, job: DiskJob) -> bool {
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

#[cfg(test)]
mod tests {
    use jitllm_model::BLOCK_TOKENS;

    use super::*;

    const BLOCK: usize = 4000;

    fn save(root: &Path, cap: u64, tokens: &[u32]) {
        let cache = DiskCache::open(root, cap, "id", BLOCK, 16).unwrap();
        for end in (0..tokens.len())
            .step_by(BLOCK_TOKENS)
            .map(|start| tokens.len().min(start + BLOCK_TOKENS))
        {
            cache.write(Prefix { owner: 0, tokens }.first(end), &[end as u8; BLOCK]);
        }
        cache.refresh(Prefix { owner: 0, tokens });
    }

    fn read(root: &Path, id: &str, tokens: &[u32]) -> Option<(usize, u8)> {
        let mut block = [0; BLOCK];
        let covered = DiskCache::open(root, u64::MAX, id, BLOCK, 16)
            .unwrap()
            .read(Prefix { owner: 0, tokens }, block_start(tokens), &mut block)?;
        Some((covered, block[0]))
    }

    #[test]
    fn a_block_is_found_to_the_token_under_its_own_id_and_history_only() {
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

        // Even under the right name, a block with another history is a miss.
        let other = [&[999], &tokens[1..]].concat();
        let entries = Entries::new(root, "id").of(0);
        fs::rename(entries.folder(&tokens), entries.folder(&other)).unwrap();
        assert_eq!(read(root, "id", &other), None);
    }

    #[test]
    fn an_entry_is_as_small_at_the_end_of_a_long_sequence_as_at_its_start() {
        let root = tempfile::tempdir().unwrap();
        let tokens = (0..9000).collect::<Vec<u32>>();
        let cache = DiskCache::open(root.path(), u64::MAX, "id", BLOCK, 16).unwrap();
        let ends = [8992, 32, 4096];
        for end in ends {
            cache.write(
                Prefix {
                    owner: 0,
                    tokens: &tokens[..end],
                },
                &[7; BLOCK],
            );
        }
        drop(cache);
        let entries = Entries::new(root.path(), "id").of(0);
        let paths: Vec<_> = entries.all_paths(&tokens).collect();
        for end in ends {
            let bytes = paths[end / BLOCK_TOKENS - 1].metadata().unwrap().len();
            assert_eq!(bytes as usize, BLOCK + entry::OVERHEAD_BYTES);
            assert_eq!(read(root.path(), "id", &tokens[..end]), Some((end, 7)));
        }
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
