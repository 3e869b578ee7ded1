//! The size of the pool. The engine changes it as the pager grants memory, and when layers move.

use std::collections::HashMap;

use jitllm_model::{GroupBlock, NO_BLOCK};

use super::CacheManager;

/// How many more blocks the next step could use.
#[derive(Clone, Copy)]
pub struct Shortage {
    /// To evict nothing from the cache.
    pub wanted: usize,
    /// To keep no sequence waiting.
    pub needed: usize,
    /// For the longest sequence to run even alone.
    pub required: usize,
}

impl CacheManager {
    pub fn total_blocks(&self) -> usize {
        self.pool.total()
    }

    /// The bytes that sequences hold.
    pub fn used_bytes(&self) -> usize {
        (self.pool.total() - self.pool.available()) * self.layout.whole_block().block_bytes()
    }

    /// The bytes that are kept only for reuse.
    pub fn cached_bytes(&self) -> usize {
        self.pool.cached() * self.layout.whole_block().block_bytes()
    }

    /// `next` has the length of each sequence that would start if there were room, and `longest`
    /// is that of the longest that waits.
    pub fn shortage(&self, next: impl Iterator<Item = usize>, longest: usize) -> Shortage {
        let blocks_for = |len| self.layout.blocks_for(len, self.chunk_tokens);
        let for_next: usize = next
            .map(|len| blocks_for(len) + self.layout.groups().len())
            .sum();
        let demand = self.headroom() + for_next;
        let required = blocks_for(longest).saturating_sub(self.pool.total());
        Shortage {
            wanted: demand.saturating_sub(self.pool.free()).max(required),
            needed: demand.saturating_sub(self.pool.available()).max(required),
            required,
        }
    }

    /// The smallest pool that keeps what is held, and in which `longest` tokens could run alone.
    pub fn least_blocks(&self, longest: usize) -> usize {
        let held = self.pool.total() - self.pool.available();
        held.max(self.layout.blocks_for(longest, self.chunk_tokens))
    }

    pub fn grow(&mut self, blocks: usize) {
        self.pool.grow(blocks);
    }

    /// Cuts the pool down to `blocks`, unless some sequence is running. Returns whether it shrank.
    pub fn shrink_to(&mut self, blocks: usize) -> bool {
        let shrinks = self.sequences.is_empty() && blocks < self.pool.total();
        if shrinks {
            self.pool.truncate(blocks);
        }
        shrinks
    }

    /// Cuts the pool down to the blocks that sequences hold, and numbers those afresh. Returns the
    /// old number of each. It is for moving layers to another device, whose arithmetic differs, so
    /// these sequences offer nothing more for reuse.
    pub fn keep_only_held(&mut self) -> Vec<GroupBlock> {
        self.pool.clear();
        let mut old_blocks = Vec::new();
        let mut new_numbers = HashMap::new();
        for state in self.sequences.values_mut() {
            state.cursor = None;
            for (group, table) in state.tables.iter_mut().enumerate() {
                for block in table.iter_mut().filter(|block| **block != NO_BLOCK) {
                    if let Some(&number) = new_numbers.get(block) {
                        self.pool.hold(number);
                    } else {
                        new_numbers.insert(*block, self.pool.push_held());
                        old_blocks.push(GroupBlock {
                            group,
                            block: *block,
                        });
                    }
                    *block = new_numbers[block];
                }
            }
        }
        old_blocks
    }

    /// Forgets all sequences and empties the pool, whose contents are lost.
    pub fn clear(&mut self) {
        self.sequences.clear();
        self.pool.clear();
    }
}
