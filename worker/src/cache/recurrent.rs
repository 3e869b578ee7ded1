//! The states of recurrent layers, and their checkpoints.
//!
//! Such a group's table has two halves: the committed state, and the one that the next step writes.
//! A committed state never changes. So making it a checkpoint copies nothing, and neither does
//! starting from one.

use jitllm_model::{BLOCK_TOKENS, BlockTable, GroupBlock, NO_BLOCK};

use super::pool::BlockPool;
use super::store::{BlockStore, Prefix, Restored, blocks_at};
use super::tree::{NodeId, Parent};
use super::{CacheManager, SequenceState};

/// A checkpoint costs a step, so one that is this near to the one before is left out, unless it is
/// the prompt's last.
const LEAST_DISTANCE: usize = 16;

#[derive(Clone, Copy)]
enum Half {
    Committed,
    Next,
}

/// Fills in the state that the next step writes. False if the pool is full.
pub(super) fn reserve(pool: &mut BlockPool, table: &mut BlockTable) -> bool {
    let half = table.len() / 2;
    for entry in table[half..].iter_mut().filter(|entry| **entry == NO_BLOCK) {
        let Some(block) = pool.allocate() else {
            return false;
        };
        *entry = block;
    }
    true
}

/// Where a prompt that starts from `reused` tokens is to leave checkpoints.
pub(super) fn plan_checkpoints(fork_points: &[usize], reused: usize, len: usize) -> Vec<usize> {
    // A prompt that is sent again still has to compute its last token.
    let last = fork_points.last().map_or(len, |last| *last).min(len - 1);
    let mut checkpoints = Vec::new();
    for &point in fork_points {
        if (checkpoints.last().unwrap_or(&reused) + LEAST_DISTANCE..last).contains(&point) {
            checkpoints.push(point);
        }
    }
    checkpoints.push(last);
    checkpoints
}

impl SequenceState {
    /// The blocks of one of its states. `paged` is the number of groups that are not recurrent.
    fn blocks_of(&self, half: Half, paged: usize) -> Vec<GroupBlock> {
        let mut blocks = Vec::new();
        for (group, table) in self.tables.iter().enumerate().skip(paged) {
            let (committed, next) = table.split_at(table.len() / 2);
            let own = match half {
                Half::Committed => committed,
                Half::Next => next,
            };
            blocks.extend(own.iter().map(|&block| GroupBlock { group, block }));
        }
        blocks
    }

    /// How far its recurrent layers may go in the next step, if it has any. A state exists only
    /// where a step ends, so a step ends at each checkpoint.
    pub(super) fn recurrent_limit(&self, paged: usize) -> Option<usize> {
        // Blocks are reserved in order, so the last one tells of all.
        if *self.tables[paged..].last()?.last()? == NO_BLOCK {
            return Some(self.committed);
        }
        let ahead = self
            .checkpoints
            .iter()
            .filter(|point| **point > self.committed);
        let next = ahead.min().filter(|_| self.cursor.is_some());
        Some(next.map_or(usize::MAX, |point| *point))
    }
}

impl CacheManager {
    /// The tables of a sequence that starts from this checkpoint, or from nothing.
    pub(super) fn recurrent_tables(&mut self, checkpoint: Option<NodeId>) -> Vec<BlockTable> {
        let saved = checkpoint.map_or(&[][..], |node| self.pool.tree.blocks(node));
        let saved: Vec<_> = saved.iter().flatten().copied().collect();
        for block in &saved {
            self.pool.hold(*block);
        }
        let mut saved = saved.into_iter();
        let mut tables = Vec::new();
        for group in &self.layout.groups()[self.layout.paged_groups().len()..] {
            let blocks = group.state.state_blocks();
            let mut table: BlockTable = saved.by_ref().take(blocks).collect();
            table.resize(2 * blocks, NO_BLOCK);
            tables.push(table);
        }
        tables
    }

    /// Makes the state that was just written the sequence's own, and lets go of the old one.
    pub(super) fn accept_state(&mut self, id: u64) {
        let Some(state) = self.sequences.get_mut(&id) else {
            return;
        };
        for table in &mut state.tables[self.layout.paged_groups().len()..] {
            let half = table.len() / 2;
            let (committed, next) = table.split_at_mut(half);
            // Backwards, so that the next step gets the same blocks in the same order.
            for (committed, next) in committed.iter_mut().zip(next).rev() {
                if *committed != NO_BLOCK {
                    self.pool.release(*committed, false);
                }
                *committed = std::mem::replace(next, NO_BLOCK);
            }
        }
    }

    /// Keeps the sequence's committed state, which is that after `prefix`, for others to start from.
    pub(super) fn make_checkpoint(&mut self, id: u64, prefix: Prefix, store: &mut impl BlockStore) {
        if let Some(blocks) = self.list_state(id, prefix, self.reuses_prefixes) {
            store.save_checkpoint(&blocks, prefix);
        }
    }

    /// Lists that state in the tree, and returns its blocks. Unless it is to `keep`, it goes when
    /// the sequence moves on.
    pub(super) fn list_state(
        &mut self,
        id: u64,
        prefix: Prefix,
        keep: bool,
    ) -> Option<Vec<GroupBlock>> {
        let state = self.sequences.get(&id)?;
        let blocks = state.blocks_of(Half::Committed, self.layout.paged_groups().len());
        let has_state = !blocks.is_empty() && state.committed > 0;
        let cursor = state.cursor.filter(|_| has_state)?;
        let parent = match (cursor.partial, cursor.last_full) {
            (None, Parent::Node(node)) => self.pool.tree.parent(node),
            (_, last_full) => last_full,
        };
        let tokens = &prefix.tokens[(state.committed - 1) / BLOCK_TOKENS * BLOCK_TOKENS..];
        let node = self.pool.tree.hold_checkpoint(parent, tokens, blocks.len());
        for (index, GroupBlock { block, .. }) in blocks.iter().enumerate() {
            let listed = self.pool.tree.blocks(node)[index];
            if listed.is_none() {
                self.pool.list(*block, node, index);
            }
            self.pool.touch(listed.unwrap_or(*block), keep);
        }
        self.pool.tree.release(Parent::Node(node));
        Some(blocks)
    }

    /// Reads keys and values as far as the disk has them, and then commits up to its last
    /// checkpoint before there.
    pub(super) fn restore_to_checkpoint(
        &mut self,
        id: u64,
        wanted: Prefix,
        store: &mut impl BlockStore,
    ) -> Restored {
        let paged = self.layout.paged_groups().len();
        let Some(state) = self.sequences.get_mut(&id) else {
            return Restored::Miss;
        };
        while state.restored < wanted.tokens.len() {
            let index = state.restored / BLOCK_TOKENS;
            let end = wanted.tokens.len().min((index + 1) * BLOCK_TOKENS);
            let blocks = blocks_at(&state.tables[..paged], index).unwrap_or_default();
            match store.restore(&blocks, wanted.first(end), state.restored) {
                Restored::UpTo(covered) => state.restored = covered,
                Restored::Miss => break,
                Restored::Later => return Restored::Later,
            }
        }
        // This is where it parts from an earlier sequence.
        state.checkpoints.push(state.restored);
        let blocks = state.blocks_of(Half::Next, paged);
        let restored =
            store.restore_checkpoint(&blocks, wanted.first(state.restored), state.committed);
        if let Restored::UpTo(covered) = restored {
            let len = state.len;
            self.advance(id, wanted.first(covered), |_, _| {});
            self.accept_state(id);
            self.make_checkpoint(id, wanted.first(covered), store);
            self.reserve(id, len);
        }
        restored
    }
}
