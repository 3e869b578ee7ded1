//! What the cache manager needs from whoever keeps the contents of KV blocks.

use jitllm_model::{BlockTable, GroupBlock, NO_BLOCK};

use super::hand_over::Piece;

/// The first tokens of a sequence, and whose they are. Every cache is keyed on both.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    /// Stands for the API key.
    pub owner: u64,
    pub tokens: &'a [u32],
}

impl Prefix<'_> {
    pub fn first(self, len: usize) -> Self {
        Self {
            tokens: &self.tokens[..len],
            ..self
        }
    }
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The contents of KV blocks, and the disk cache behind them. Below, `blocks` are those of all
/// paged groups for the last 32 positions that `prefix` reaches into.
pub trait BlockStore {
    fn copy(&mut self, from: u32, to: u32);
    /// Tries to fill the blocks from the disk, for more of the prefix than its first `have` tokens.
    fn restore(&mut self, blocks: &[GroupBlock], prefix: Prefix, have: usize) -> Restored;
    /// Offers the blocks to the disk.
    fn save(&mut self, blocks: &[GroupBlock], prefix: Prefix);
    /// Notes that the whole prefix, whose blocks are in `tables`, was of use.
    fn refresh(&mut self, tables: &[BlockTable], prefix: Prefix);
    /// Offers the disk the recurrent state after `prefix`.
    fn save_checkpoint(&mut self, state: &[GroupBlock], prefix: Prefix);
    /// Tries to fill `state` from the disk's last checkpoint within the prefix, if that is after its
    /// first `have` tokens.
    fn restore_checkpoint(&mut self, state: &[GroupBlock], prefix: Prefix, have: usize)
    -> Restored;
    /// Tries to fill the block from another worker's piece, which covers no tokens by itself.
    fn receive(&mut self, piece: &Piece, block: GroupBlock) -> Restored;
}

#[derive(Clone, Copy)]
pub enum Restored {
    /// This many of the tokens are now covered.
    UpTo(usize),
    Miss,
    /// It may work in the next step.
    Later,
}

/// Each group's block at this index. `None` if a window has left one behind.
pub fn blocks_at(tables: &[BlockTable], index: usize) -> Option<Vec<GroupBlock>> {
    let each = tables.iter().enumerate().map(|(group, table)| GroupBlock {
        group,
        block: table[index],
    });
    each.map(|entry| (entry.block != NO_BLOCK).then_some(entry))
        .collect()
}
