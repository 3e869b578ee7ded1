//! Finds what the cache has of a new sequence, and starts it from there if there is room.

use jitllm_model::{BLOCK_TOKENS, KvGroup, NO_BLOCK};

use super::recurrent::plan_checkpoints;
use super::store::{BlockStore, Prefix, Restored, blocks_at};
use super::tree::{NodeId, Parent};
use super::{CacheManager, Cursor, SequenceState};

/// It is valid until the cache manager is next changed.
#[derive(Default)]
pub struct PrefixMatch {
    /// The tokens that need not be computed again.
    pub reusable: usize,
    /// The tokens that an earlier sequence had too. Those beyond `reusable` are of no use, because
    /// the blocks of a sliding window before them have been freed, or no recurrent state was kept.
    pub matched: usize,
    /// The nodes of the reusable tokens.
    nodes: Vec<NodeId>,
    /// The recurrent state after them.
    checkpoint: Option<NodeId>,
}

impl CacheManager {
    pub fn match_prefix(&self, prefix: Prefix) -> PrefixMatch {
        let mut found = PrefixMatch::default();
        let mut parent = Parent::Root {
            owner: prefix.owner,
        };
        // For each group, the index from which no block is missing.
        let mut unbroken_from = vec![0; self.layout.paged_groups().len()];
        let is_recurrent = self.layout.checkpoint_blocks() > 0;
        for tokens in prefix.tokens.chunks(BLOCK_TOKENS) {
            let Some((node, len)) = self.pool.tree.closest(parent, tokens) else {
                break;
            };
            found.nodes.push(node);
            found.matched += len;
            for (from, block) in unbroken_from.iter_mut().zip(self.pool.tree.blocks(node)) {
                if block.is_none() {
                    *from = found.nodes.len();
                }
            }
            let mut groups = self.layout.groups().iter().zip(&unbroken_from);
            if groups.all(|(group, from)| group.state.first_block(found.matched) >= *from) {
                if !is_recurrent {
                    found.reusable = found.matched;
                } else if let Some((node, end)) =
                    self.pool.tree.last_checkpoint(parent, &tokens[..len])
                {
                    found.reusable = found.matched - len + end;
                    found.checkpoint = Some(node);
                }
            }
            if len < BLOCK_TOKENS {
                break;
            }
            parent = Parent::Node(node);
        }
        found.nodes.truncate(found.reusable.div_ceil(BLOCK_TOKENS));
        found
    }

    /// Whether a sequence of `len` tokens would fit if it were the only one.
    pub fn could_hold(&self, len: usize) -> bool {
        self.layout.blocks_for(len, self.chunk_tokens) <= self.pool.total()
    }

    /// Whether a sequence of `len` tokens can start now.
    pub fn has_room(&self, found: &PrefixMatch, len: usize) -> bool {
        let mut needed = self.headroom() + 2 * self.layout.checkpoint_blocks();
        for (index, group) in self.layout.paged_groups().iter().enumerate() {
            let shared = self.shared_blocks(found, index);
            let held_by_others = shared.filter(|block| self.pool.holders(*block) > 0).count();
            needed += self.blocks_to_finish(group, found.reusable, len) - held_by_others;
        }
        needed <= self.pool.available()
    }

    /// Starts a sequence for which there is room, with its reusable tokens committed. Full blocks
    /// are shared. A block that matches only in part is copied, so reuse is exact to the token.
    /// `fork_points` are the positions, in order, at which later prompts are likely to part from it.
    pub fn admit(
        &mut self,
        id: u64,
        all: Prefix,
        fork_points: &[usize],
        found: &PrefixMatch,
        store: &mut impl BlockStore,
    ) {
        let full = found.reusable / BLOCK_TOKENS;
        let mut tables = Vec::new();
        for (index, group) in self.layout.paged_groups().iter().enumerate() {
            let mut table = vec![NO_BLOCK; group.state.first_block(found.reusable)];
            table.extend(self.shared_blocks(found, index));
            for block in table.iter().filter(|block| **block != NO_BLOCK) {
                self.pool.hold(*block);
            }
            tables.push(table);
        }
        tables.extend(self.recurrent_tables(found.checkpoint));
        let last_full = match found.nodes[..full].last() {
            Some(node) => Parent::Node(*node),
            None => Parent::Root { owner: all.owner },
        };
        self.pool.tree.hold(last_full);
        if let Some(partial) = found.nodes.get(full) {
            for (table, copy) in tables.iter_mut().zip(self.copy_blocks(*partial, store)) {
                table.push(copy);
            }
        }
        let len = all.tokens.len();
        let mut checkpoints = match self.layout.checkpoint_blocks() {
            // The next turn of a chat parts from this one near the end of its prompt.
            0 => [fork_points, &[len]].concat(),
            _ => plan_checkpoints(fork_points, found.reusable, len),
        };
        // Where two prompts have parted once, as after a system prompt, a third is likely to.
        checkpoints.push(found.matched);
        checkpoints.retain(|_| self.reuses_prefixes);
        let state = SequenceState {
            tables,
            committed: full * BLOCK_TOKENS,
            len,
            restored: found.reusable,
            reply_checkpoints: 0,
            cursor: self.layout.is_reusable().then_some(Cursor {
                last_full,
                partial: None,
            }),
            checkpoints,
        };
        self.sequences.insert(id, state);
        self.advance(id, all.first(found.reusable), |_, _| {});
        self.reserve(id, len);
    }

    /// Tries to commit more of `wanted` from the disk, up to the end of the next block.
    pub fn restore(&mut self, id: u64, wanted: Prefix, store: &mut impl BlockStore) -> Restored {
        let Some(&SequenceState { committed, len, .. }) = self.sequences.get(&id) else {
            return Restored::Miss;
        };
        let index = committed / BLOCK_TOKENS;
        let end = wanted.tokens.len().min((index + 1) * BLOCK_TOKENS);
        if committed >= end {
            return Restored::Miss;
        }
        if !self.reserve(id, len) {
            return Restored::Later;
        }
        if self.layout.checkpoint_blocks() > 0 {
            return self.restore_to_checkpoint(id, wanted, store);
        }
        let Some(blocks) = blocks_at(self.tables(id), index) else {
            return Restored::Miss;
        };
        let restored = store.restore(&blocks, wanted.first(end), committed);
        if let Restored::UpTo(covered) = restored {
            self.advance(id, wanted.first(covered), |_, _| {});
            self.reserve(id, len);
        }
        restored
    }

    /// The blocks to leave for the running sequences, or a newcomer would soon be preempted: what
    /// their windows have yet to fill, the next block of each, and states of their own.
    pub(super) fn headroom(&self) -> usize {
        let mut blocks = 0;
        let paged = self.layout.paged_groups();
        for state in self.sequences.values() {
            let states = state.tables[paged.len()..].iter().flatten();
            blocks += states
                .filter(|block| **block == NO_BLOCK || self.pool.holders(**block) > 1)
                .count();
            for (group, table) in paged.iter().zip(&state.tables) {
                let held = table
                    .len()
                    .saturating_sub(group.state.first_block(state.committed));
                blocks += 1 + self
                    .blocks_to_finish(group, state.committed, state.len)
                    .saturating_sub(held);
            }
        }
        blocks
    }

    /// The most that a group holds on the way from `committed` tokens to `len`.
    fn blocks_to_finish(&self, group: &KvGroup, committed: usize, len: usize) -> usize {
        let ahead = len.div_ceil(BLOCK_TOKENS) - group.state.first_block(committed);
        ahead.min(group.state.peak_blocks(len, self.chunk_tokens))
    }

    /// The full blocks of a match that a group still needs.
    fn shared_blocks(&self, found: &PrefixMatch, group: usize) -> impl Iterator<Item = u32> {
        let first = self.layout.groups()[group]
            .state
            .first_block(found.reusable);
        let nodes = &found.nodes[first..found.reusable / BLOCK_TOKENS];
        nodes
            .iter()
            .filter_map(move |node| self.pool.tree.blocks(*node)[group])
    }

    /// A copy of each block of a node. The pool must have room for them.
    fn copy_blocks(&mut self, node: NodeId, store: &mut impl BlockStore) -> Vec<u32> {
        let sources: Vec<_> = self
            .pool
            .tree
            .blocks(node)
            .iter()
            .flatten()
            .copied()
            .collect();
        // A source may be evicted to make room for its own copy, but not for an earlier one.
        for source in &sources {
            self.pool.hold(*source);
        }
        let mut copies = Vec::new();
        for source in sources {
            self.pool.release(source, false);
            let copy = self
                .pool
                .allocate()
                .expect("room that admission has checked");
            store.copy(source, copy);
            copies.push(copy);
        }
        copies
    }
}
