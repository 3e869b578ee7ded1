//! A copy of the prefix tree in memory that outlives the worker, from which its successor takes
//! over the KV pool.
//!
//! The worker may die between any two stores, so their order keeps the copy valid throughout. A
//! node is written before a block or a child refers to it, and a block is taken off the list before
//! its node goes or its contents change.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use jitllm_model::BLOCK_TOKENS;

use super::tree::{NodeId, NodeRecord, Parent};

// The indexes of the header's words. The blocks' words follow, and then the nodes'.
const ARITHMETIC: usize = 0;
const TOTAL_BLOCKS: usize = 1;
const HEADER: usize = 2;
/// Its listing, and when it was last used.
const BLOCK_WORDS: usize = 2;
/// Its flags and width, its parent, and its tokens.
const NODE_WORDS: usize = 2 + BLOCK_TOKENS / 2;
const IS_CHECKPOINT: u64 = 1 << 32;
const PARENT_IS_ROOT: u64 = 1 << 33;
/// Nodes without blocks have no bound in the pool. Room for these costs only address space.
const SPARE_NODES: usize = 1 << 20;

/// The time of last use of a block that a sequence holds.
pub const IN_USE: u64 = u64::MAX;

/// Where a catalog lies.
pub type Words = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

#[derive(Clone)]
pub struct Catalog {
    words: Words,
    most_blocks: usize,
}

pub(super) struct BlockRecord {
    pub block: u32,
    pub node: NodeId,
    pub group: usize,
    pub used_at: u64,
}

impl Catalog {
    pub fn words_for(most_blocks: usize) -> usize {
        HEADER + most_blocks * BLOCK_WORDS + (most_blocks + SPARE_NODES) * NODE_WORDS
    }

    pub fn new(words: Words, most_blocks: usize) -> Self {
        Self { words, most_blocks }
    }

    pub(super) fn most_blocks(&self) -> usize {
        self.most_blocks
    }

    fn words(&self) -> &[AtomicU64] {
        (*self.words).as_ref()
    }

    /// The size of the pool that it describes, if that was computed with this arithmetic.
    pub fn blocks_of(&self, arithmetic: u64) -> Option<usize> {
        let total = self.words()[TOTAL_BLOCKS].load(Acquire) as usize;
        let is_valid = self.words()[ARITHMETIC].load(Acquire) == arithmetic;
        (is_valid && total <= self.most_blocks).then_some(total)
    }

    /// No successor believes a catalog whose arithmetic is zero.
    pub fn set_arithmetic(&self, arithmetic: u64) {
        self.words()[ARITHMETIC].store(arithmetic, Release);
    }

    pub(super) fn set_total(&self, blocks: usize) {
        self.words()[TOTAL_BLOCKS].store(blocks as u64, Release);
    }

    fn block(&self, block: u32) -> &[AtomicU64] {
        &self.words()[HEADER + block as usize * BLOCK_WORDS..][..BLOCK_WORDS]
    }

    fn node(&self, node: NodeId) -> Option<&[AtomicU64]> {
        let start = HEADER + self.most_blocks * BLOCK_WORDS + node as usize * NODE_WORDS;
        self.words().get(start..start + NODE_WORDS)
    }

    pub(super) fn list(&self, block: u32, node: NodeId, group: usize) {
        self.set_used_at(block, IN_USE);
        self.block(block)[0].store((u64::from(node) + 1) << 32 | group as u64, Release);
    }

    pub(super) fn unlist(&self, block: u32) {
        self.block(block)[0].store(0, Release);
        // The block's contents are plain memory, whose stores must not come first.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    }

    pub(super) fn set_used_at(&self, block: u32, time: u64) {
        self.block(block)[1].store(time, Release);
    }

    /// Those of the first `total` blocks that are listed.
    pub(super) fn listed(&self, total: usize) -> impl Iterator<Item = BlockRecord> {
        (0..total as u32).filter_map(|block| {
            let listing = self.block(block)[0].load(Acquire);
            Some(BlockRecord {
                block,
                node: ((listing >> 32) as NodeId).checked_sub(1)?,
                group: listing as u32 as usize,
                used_at: self.block(block)[1].load(Acquire),
            })
        })
    }

    /// A node for which there is no room is lost to the successor, with all that follows it.
    pub(super) fn write_node(&self, node: NodeId, record: &NodeRecord) {
        let Some(words) = self.node(node) else {
            return;
        };
        let (root_flag, parent) = match record.parent {
            Parent::Root { owner } => (PARENT_IS_ROOT, owner),
            Parent::Node(parent) => (0, parent.into()),
        };
        let checkpoint_flag = u64::from(record.is_checkpoint) * IS_CHECKPOINT;
        words[0].store(record.width as u64 | root_flag | checkpoint_flag, Release);
        words[1].store(parent, Release);
        for (word, [low, high]) in words[2..].iter().zip(record.tokens.as_chunks().0) {
            word.store(u64::from(*low) | u64::from(*high) << 32, Release);
        }
    }

    pub(super) fn read_node(&self, node: NodeId) -> Option<NodeRecord> {
        let words = self.node(node)?;
        let [flags, parent] = [0, 1].map(|index| words[index].load(Acquire));
        let token = |index: usize| (words[2 + index / 2].load(Acquire) >> (index % 2 * 32)) as u32;
        Some(NodeRecord {
            is_checkpoint: flags & IS_CHECKPOINT != 0,
            parent: match flags & PARENT_IS_ROOT {
                0 => Parent::Node(parent as NodeId),
                _ => Parent::Root { owner: parent },
            },
            tokens: std::array::from_fn(token),
            width: flags as u32 as usize,
        })
    }
}
