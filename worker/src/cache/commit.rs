//! Makes a step's accepted tokens part of their sequence's state, and lets go of that at the end.

use jitllm_model::{BLOCK_TOKENS, BlockTable, GroupBlock, NO_BLOCK, StateSpec};

use super::pool::BlockPool;
use super::store::{BlockStore, Prefix, blocks_at};
use super::tree::{NodeId, Parent};
use super::{CacheManager, Cursor};

/// A checkpoint also serves prompts that part up to this many tokens, or one window, before it.
/// Chat templates often write the end of a prompt differently once the reply has become history.
const CHECKPOINT_SLACK: usize = 256;

/// A reply that loops must not fill the pool with its checkpoints.
const MAX_REPLY_CHECKPOINTS: usize = 4;

impl CacheManager {
    /// Declares the keys and values of `accepted` valid. Other sequences can reuse them from now
    /// on, and windows free what they have left behind. What the step wrote beyond is ignored.
    ///
    /// Unless it [can cut steps](Self::can_cut_steps), that must be all of the step.
    pub fn commit(&mut self, id: u64, accepted: Prefix, store: &mut impl BlockStore) {
        self.advance(id, accepted, |blocks, prefix| store.save(blocks, prefix));
        self.accept_state(id);
        let end = accepted.tokens.len();
        if self
            .sequences
            .get(&id)
            .is_some_and(|state| state.checkpoints.contains(&end))
        {
            self.make_checkpoint(id, accepted, store);
        } else {
            // Only until the next step, for the worker that takes over if this one dies.
            self.list_state(id, accepted, false);
        }
    }

    /// Keeps a checkpoint within a reply, after its committed tokens.
    pub fn mark_fork(&mut self, id: u64, committed: Prefix, store: &mut impl BlockStore) {
        let Some(state) = self.sequences.get_mut(&id) else {
            return;
        };
        if self.reuses_prefixes && state.reply_checkpoints < MAX_REPLY_CHECKPOINTS {
            state.reply_checkpoints += 1;
            state.checkpoints.push(state.committed);
            self.make_checkpoint(id, committed, store);
        }
    }

    /// Ends a sequence whose committed tokens are `prefix`. Its blocks stay cached until their
    /// room is needed.
    pub fn release(&mut self, id: u64, prefix: Prefix, store: &mut impl BlockStore) {
        self.make_checkpoint(id, prefix, store);
        let Some(state) = self.sequences.remove(&id) else {
            return;
        };
        let (tables, states) = state.tables.split_at(self.layout.paged_groups().len());
        for block in states.iter().flatten().filter(|block| **block != NO_BLOCK) {
            self.pool.release(*block, self.reuses_prefixes);
        }
        if let Some(cursor) = state.cursor {
            if let Some(partial) = cursor.partial {
                if let Some(blocks) = blocks_at(tables, state.committed / BLOCK_TOKENS) {
                    store.save(&blocks, prefix);
                }
                self.release_partial(partial);
            }
            store.refresh(tables, prefix);
            self.pool.tree.release(cursor.last_full);
        }
        // From the end, so that no block is evicted before those that depend on it.
        let longest = tables.iter().map(Vec::len).max().unwrap_or(0);
        for index in (0..longest).rev() {
            let blocks = tables.iter().filter_map(|table| table.get(index));
            for block in blocks.filter(|block| **block != NO_BLOCK) {
                self.pool.release(*block, self.reuses_prefixes);
            }
        }
    }

    /// Commits, and calls `on_filled` for each 32 positions that this completes.
    pub(super) fn advance(
        &mut self,
        id: u64,
        accepted: Prefix,
        mut on_filled: impl FnMut(&[GroupBlock], Prefix),
    ) {
        let Some(state) = self.sequences.get_mut(&id) else {
            return;
        };
        let paged = self.layout.paged_groups().len();
        let before = state.committed;
        state.committed = accepted.tokens.len();
        if state.committed == before {
            return;
        }
        if let Some(mut cursor) = state.cursor {
            for index in before / BLOCK_TOKENS..state.committed.div_ceil(BLOCK_TOKENS) {
                let start = index * BLOCK_TOKENS;
                let end = state.committed.min(start + BLOCK_TOKENS);
                cursor = publish(
                    &mut self.pool,
                    &mut state.tables[..paged],
                    cursor,
                    index,
                    &accepted.tokens[start..end],
                );
                if end == start + BLOCK_TOKENS
                    && let Some(blocks) = blocks_at(&state.tables[..paged], index)
                {
                    on_filled(&blocks, accepted.first(end));
                }
            }
            state.cursor = Some(cursor);
        }
        for (group, table) in self.layout.groups().iter().zip(&mut state.tables) {
            let left_behind =
                group.state.first_block(before)..group.state.first_block(state.committed);
            for index in left_behind {
                let block = std::mem::replace(&mut table[index], NO_BLOCK);
                if block != NO_BLOCK {
                    let serves =
                        |position: &usize| serves_checkpoint(group.state, index, *position);
                    self.pool
                        .release(block, state.checkpoints.iter().any(serves));
                }
            }
        }
    }

    /// A partly filled node is not worth caching if a sibling has all its tokens.
    fn release_partial(&mut self, node: NodeId) {
        let Some(sibling) = self.pool.tree.superseding(node) else {
            return self.pool.tree.release(Parent::Node(node));
        };
        withdraw(&mut self.pool, node);
        for block in self
            .pool
            .tree
            .blocks(sibling)
            .to_vec()
            .into_iter()
            .flatten()
        {
            self.pool.touch(block, false);
        }
    }
}

/// Whether a sequence that goes on from near `position` reads the block at `index`.
fn serves_checkpoint(state: StateSpec, index: usize, position: usize) -> bool {
    let StateSpec::Window { window, .. } = state else {
        return true;
    };
    let earliest = position.saturating_sub(window.min(CHECKPOINT_SLACK));
    (state.first_block(earliest)..position.div_ceil(BLOCK_TOKENS)).contains(&index)
}

/// Lists a sequence's blocks at `index` in the tree, as standing for `tokens`.
fn publish(
    pool: &mut BlockPool,
    tables: &mut [BlockTable],
    cursor: Cursor,
    index: usize,
    tokens: &[u32],
) -> Cursor {
    if let Some(partial) = cursor.partial {
        withdraw(pool, partial);
    }
    let node = match pool.tree.closest(cursor.last_full, tokens) {
        Some((twin, BLOCK_TOKENS)) => {
            pool.tree.hold(Parent::Node(twin));
            twin
        }
        _ => pool.tree.insert(cursor.last_full, tokens, tables.len()),
    };
    for (group, table) in tables.iter_mut().enumerate() {
        match pool.tree.blocks(node)[group] {
            // A hand-over leaves out what a window has already passed.
            _ if table[index] == NO_BLOCK => {}
            // Another sequence has computed the same tokens, so one copy will do for both.
            Some(twin) => {
                pool.hold(twin);
                pool.release(table[index], false);
                table[index] = twin;
            }
            None => pool.list(table[index], node, group),
        }
    }
    if tokens.len() < BLOCK_TOKENS {
        return Cursor {
            partial: Some(node),
            ..cursor
        };
    }
    pool.tree.release(cursor.last_full);
    Cursor {
        last_full: Parent::Node(node),
        partial: None,
    }
}

/// Removes a sequence's partly filled node from the tree. The sequence keeps the blocks.
fn withdraw(pool: &mut BlockPool, node: NodeId) {
    for block in pool.tree.blocks(node).to_vec().into_iter().flatten() {
        pool.unlist(block);
    }
    pool.tree.release(Parent::Node(node));
}
