//! The cache manager, which owns the KV blocks of all sequences and of the prefix cache.
//!
//! A sequence's life is four calls: [`CacheManager::match_prefix`], then
//! [`CacheManager::reserve`] before each step and [`CacheManager::commit`] after it, and at last
//! [`CacheManager::release`]. They all count in tokens, so the scheduler knows nothing of blocks.
//!
//! A step may write to the reserved positions, but until they are committed no other sequence can
//! find them and no window moves. So a failed step, or a rejected token, leaves nothing to undo.
//! A recurrent state is written beside the old one, and a commit makes the two change places.

mod admission;
mod catalog;
mod commit;
mod hand_over;
mod inherit;
mod pool;
mod recurrent;
mod resize;
mod store;
pub mod testing;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;

pub use admission::PrefixMatch;
pub use catalog::Catalog;
pub use hand_over::{Parcel, Piece};
use jitllm_model::{BLOCK_TOKENS, BlockTable, KvLayout, StateSpec};
use pool::BlockPool;
pub use resize::Shortage;
pub use store::{BlockStore, Prefix, Restored, blocks_at, common_prefix};
use tree::{NodeId, Parent};

pub struct CacheManager {
    layout: KvLayout,
    /// The most tokens that one step adds to a sequence.
    chunk_tokens: usize,
    reuses_prefixes: bool,
    pool: BlockPool,
    /// By the sequence's id.
    sequences: BTreeMap<u64, SequenceState>,
}

struct SequenceState {
    tables: Vec<BlockTable>,
    /// The tokens whose keys and values are valid.
    committed: usize,
    /// The tokens that it has, computed or not.
    len: usize,
    /// For a model with recurrent layers: how far the disk has filled in keys and values. They are
    /// committed only if it has a checkpoint too.
    restored: usize,
    /// Where it is in the prefix tree. `None` if nothing could go on from its blocks.
    cursor: Option<Cursor>,
    /// Positions from which a later sequence is likely to go on.
    checkpoints: Vec<usize>,
    /// How many of those were added while it generated.
    reply_checkpoints: usize,
}

/// The sequence holds both nodes.
#[derive(Clone, Copy)]
struct Cursor {
    last_full: Parent,
    /// For its committed tokens beyond those.
    partial: Option<NodeId>,
}

impl CacheManager {
    /// With an empty pool.
    pub fn new(layout: KvLayout, chunk_tokens: usize, prefix_cache: bool) -> Self {
        Self {
            reuses_prefixes: prefix_cache && layout.is_reusable(),
            layout,
            chunk_tokens,
            pool: BlockPool::default(),
            sequences: BTreeMap::new(),
        }
    }

    pub fn reuses_prefixes(&self) -> bool {
        self.reuses_prefixes
    }

    /// Makes room for the next step of an admitted sequence that now has `len` tokens. False if
    /// the pool is full, so that some sequence must be preempted.
    pub fn reserve(&mut self, id: u64, len: usize) -> bool {
        let Some(state) = self.sequences.get_mut(&id) else {
            return false;
        };
        state.len = len;
        for (group, table) in self.layout.groups().iter().zip(&mut state.tables) {
            // A whole prompt is reserved at once, so that it is sure to finish. A window only needs
            // the next chunk, since it frees as much as it takes.
            let end = match group.state {
                StateSpec::Window { .. } => len.min(state.committed + self.chunk_tokens),
                StateSpec::Full(_) | StateSpec::Transient(_) => len,
                StateSpec::Recurrent(_) if recurrent::reserve(&mut self.pool, table) => continue,
                StateSpec::Recurrent(_) => return false,
            };
            while table.len() * BLOCK_TOKENS < end {
                let Some(block) = self.pool.allocate() else {
                    return false;
                };
                table.push(block);
            }
        }
        true
    }

    /// Reserves up to `wanted` positions beyond a sequence's `len`, and returns how many it has.
    /// It leaves each running sequence its next blocks.
    pub fn reserve_spare(&mut self, id: u64, len: usize, wanted: usize) -> usize {
        if self.pool.available() >= self.blocks_for_drafts(wanted) {
            self.reserve(id, len + wanted);
        }
        self.reserved_tokens(id).saturating_sub(len).min(wanted)
    }

    /// By how much the pool should grow so that each sequence can have a draft of `tokens`.
    pub fn shortage_for_drafts(&self, tokens: usize) -> usize {
        self.blocks_for_drafts(tokens)
            .saturating_sub(self.pool.available())
    }

    fn blocks_for_drafts(&self, tokens: usize) -> usize {
        let for_each = self.layout.paged_groups().len() * (1 + tokens.div_ceil(BLOCK_TOKENS));
        for_each * self.sequences.len()
    }

    /// Whether a commit may leave out the end of a step. A recurrent state cannot be cut back.
    pub fn can_cut_steps(&self) -> bool {
        self.layout.checkpoint_blocks() == 0
    }

    /// A step may compute the sequence's tokens up to here.
    pub fn reserved_tokens(&self, id: u64) -> usize {
        let Some(state) = self.sequences.get(&id) else {
            return 0;
        };
        let paged = self.layout.paged_groups().len();
        let ends = state.tables[..paged]
            .iter()
            .map(|table| table.len() * BLOCK_TOKENS);
        ends.chain(state.recurrent_limit(paged)).min().unwrap_or(0)
    }

    /// For the backends.
    pub fn tables(&self, id: u64) -> &[BlockTable] {
        self.sequences.get(&id).map_or(&[], |state| &state.tables)
    }

    /// Says that another sequence is likely to share this one's first `position` tokens. Sliding
    /// windows and recurrent layers then leave in the cache what it takes to go on from there.
    pub fn add_checkpoint(&mut self, id: u64, position: usize) {
        if let Some(state) = self.sequences.get_mut(&id)
            && !state.checkpoints.contains(&position)
        {
            state.checkpoints.push(position);
        }
    }
}
