//! Gives the cache manager the contents of KV blocks, with the disk cache behind them.
//!
//! A device that fails here only causes a miss. The next step reports it.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use jitllm_cpu::PagedWeights;
use jitllm_model::{BLOCK_TOKENS, BlockTable, GroupBlock, KvLayout};
use jitllm_planner::{checkpoint_backlog, disk_cache_backlog};

use super::ModelRunner;
use crate::cache::{BlockStore, Piece, Prefix, Restored, blocks_at};
use crate::disk_cache::DiskCache;
use crate::progress;

pub struct DiskTier {
    cache: DiskCache,
    /// How much longer this step may read the disk, so that running streams go on.
    pub read_time_left: Duration,
    /// An entry on its way to or from the disk.
    entry: Vec<u8>,
    /// The same two for the checkpoints of recurrent layers, if there are any.
    checkpoints: Option<(DiskCache, Vec<u8>)>,
}

impl DiskTier {
    /// `id` must change with anything that changes the bits of a block.
    pub fn open(folder: &Path, cap: u64, id: &str, layout: &KvLayout) -> io::Result<Self> {
        let mut checkpoints = None;
        let bytes = layout.checkpoint_bytes();
        if bytes > 0 {
            let id = format!("{id} checkpoints");
            let cache = DiskCache::open(folder, cap, &id, bytes, checkpoint_backlog(bytes))?;
            checkpoints = Some((cache, vec![0; bytes]));
        }
        let bytes = layout.paged_bytes();
        Ok(Self {
            cache: DiskCache::open(folder, cap, id, bytes, disk_cache_backlog(bytes))?,
            read_time_left: Duration::ZERO,
            entry: vec![0; bytes],
            checkpoints,
        })
    }
}

impl<W: PagedWeights> ModelRunner<W> {
    /// Lends `work` the disk tier together with the rest of the runner.
    fn with_disk<T>(&mut self, work: impl FnOnce(&mut Self, &mut DiskTier) -> T) -> Option<T> {
        let mut disk = self.disk.take()?;
        let result = work(self, &mut disk);
        self.disk = Some(disk);
        Some(result)
    }

    /// False if the entry was dropped.
    fn write_entry(&mut self, disk: &mut DiskTier, blocks: &[GroupBlock], prefix: Prefix) -> bool {
        self.read_blocks(blocks, &mut disk.entry).is_ok() && disk.cache.write(prefix, &disk.entry)
    }

    fn read_entry(
        &mut self,
        disk: &mut DiskTier,
        blocks: &[GroupBlock],
        prefix: Prefix,
        have: usize,
    ) -> Restored {
        if disk.read_time_left.is_zero() {
            return Restored::Later;
        }
        let began = Instant::now();
        let covered = disk.cache.read(prefix, have, &mut disk.entry);
        let covered = covered.filter(|_| self.write_blocks(blocks, &disk.entry).is_ok());
        progress::mark();
        disk.read_time_left = disk.read_time_left.saturating_sub(began.elapsed());
        covered.map_or(Restored::Miss, Restored::UpTo)
    }

    fn write_checkpoint(&mut self, disk: &mut DiskTier, state: &[GroupBlock], prefix: Prefix) {
        let Some((cache, entry)) = &mut disk.checkpoints else {
            return;
        };
        if cache.last_ending(prefix, prefix.tokens.len() - 1).is_some() {
            return;
        }
        let block_bytes = entry.len() / state.len();
        let mut places = state.iter().zip(entry.chunks_exact_mut(block_bytes));
        if places.all(|(block, place)| self.read_blocks(&[*block], place).is_ok()) {
            cache.write(prefix, entry);
        }
    }

    fn read_checkpoint(
        &mut self,
        disk: &mut DiskTier,
        state: &[GroupBlock],
        prefix: Prefix,
        have: usize,
    ) -> Option<usize> {
        let (cache, entry) = disk.checkpoints.as_mut()?;
        let len = cache.last_ending(prefix, have)?;
        cache.read(prefix.first(len), len - 1, entry)?;
        progress::mark();
        let mut places = state
            .iter()
            .zip(entry.chunks_exact(entry.len() / state.len()));
        places
            .all(|(block, place)| self.write_blocks(&[*block], place).is_ok())
            .then_some(len)
    }

    /// Blocks that are reused from memory are never computed again, so nothing else would bring
    /// back the entries that the disk has lost.
    fn rewrite_lost_entries(&mut self, disk: &mut DiskTier, tables: &[BlockTable], prefix: Prefix) {
        for index in 0..prefix.tokens.len() / BLOCK_TOKENS {
            let prefix = prefix.first((index + 1) * BLOCK_TOKENS);
            let is_there = disk.cache.has(prefix)
                || blocks_at(tables, index)
                    .is_some_and(|blocks| self.write_entry(disk, &blocks, prefix));
            if !is_there {
                return;
            }
        }
    }
}

impl<W: PagedWeights> BlockStore for ModelRunner<W> {
    fn copy(&mut self, from: u32, to: u32) {
        let _ = self.on_each_backend(|backend| {
            backend.copy_block(from, to);
            Ok(())
        });
    }

    fn restore(&mut self, blocks: &[GroupBlock], prefix: Prefix, have: usize) -> Restored {
        let restored = self.with_disk(|runner, disk| runner.read_entry(disk, blocks, prefix, have));
        restored.unwrap_or(Restored::Miss)
    }

    fn save(&mut self, blocks: &[GroupBlock], prefix: Prefix) {
        self.with_disk(|runner, disk| runner.write_entry(disk, blocks, prefix));
    }

    fn save_checkpoint(&mut self, state: &[GroupBlock], prefix: Prefix) {
        self.with_disk(|runner, disk| runner.write_checkpoint(disk, state, prefix));
    }

    fn restore_checkpoint(
        &mut self,
        state: &[GroupBlock],
        prefix: Prefix,
        have: usize,
    ) -> Restored {
        let covered =
            self.with_disk(|runner, disk| runner.read_checkpoint(disk, state, prefix, have));
        covered.flatten().map_or(Restored::Miss, Restored::UpTo)
    }

    fn receive(&mut self, piece: &Piece, block: GroupBlock) -> Restored {
        self.receive_block(piece, block)
    }

    fn refresh(&mut self, tables: &[BlockTable], prefix: Prefix) {
        self.with_disk(|runner, disk| {
            if disk.cache.take_loss() {
                runner.rewrite_lost_entries(disk, tables, prefix);
            }
            disk.cache.refresh(prefix);
        });
    }
}
