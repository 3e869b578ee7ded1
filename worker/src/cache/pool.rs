//! The pool of KV blocks. A block is held by sequences, or cached for reuse, or free.

use std::collections::BTreeMap;

use super::catalog::{Catalog, IN_USE};
use super::tree::{NodeId, PrefixTree};

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    /// The node and the group under which the tree lists it.
    listing: Option<(NodeId, usize)>,
    /// Whether it is to be cached, and not freed, once nobody holds it.
    is_worth_keeping: bool,
    /// Its key in `cached`, while it is there.
    cached_at: u64,
}

#[derive(Default)]
pub struct BlockPool {
    pub tree: PrefixTree,
    blocks: Vec<Block>,
    free: Vec<u32>,
    /// The least recently used comes first.
    cached: BTreeMap<u64, u32>,
    clock: u64,
}

impl BlockPool {
    /// No block of the catalog may be listed.
    pub fn with_catalog(catalog: Option<Catalog>) -> Self {
        let mut pool = Self::default();
        pool.tree.catalog = catalog;
        pool.note(|catalog| catalog.set_total(0));
        pool
    }

    /// Forgets every block, held or not.
    pub fn clear(&mut self) {
        for block in 0..self.total() as u32 {
            self.note(|catalog| catalog.unlist(block));
        }
        *self = Self::with_catalog(self.tree.catalog.take());
    }

    /// Gives an empty pool `total` blocks, of which these are cached, each under a node and a group.
    pub fn fill(&mut self, total: usize, cached: impl Iterator<Item = (u32, NodeId, usize)>) {
        self.grow(total);
        for (block, node, group) in cached {
            self.blocks[block as usize].holders = 1;
            self.list(block, node, group);
            self.release(block, true);
        }
        self.free
            .retain(|block| self.blocks[*block as usize].listing.is_none());
    }

    fn note(&self, change: impl FnOnce(&Catalog)) {
        if let Some(catalog) = &self.tree.catalog {
            change(catalog);
        }
    }

    pub fn total(&self) -> usize {
        self.blocks.len()
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn cached(&self) -> usize {
        self.cached.len()
    }

    pub fn available(&self) -> usize {
        self.free() + self.cached()
    }

    pub fn holders(&self, block: u32) -> u32 {
        self.blocks[block as usize].holders
    }

    pub fn grow(&mut self, count: usize) {
        let added = self.total() as u32..(self.total() + count) as u32;
        self.blocks.resize(self.total() + count, Block::default());
        // Last in line, so that memory that was touched before is used first.
        self.free.splice(..0, added.rev());
        self.note(|catalog| catalog.set_total(self.total()));
    }

    /// Adds a block that the caller holds.
    pub fn push_held(&mut self) -> u32 {
        self.blocks.push(Block {
            holders: 1,
            ..Block::default()
        });
        self.note(|catalog| catalog.set_total(self.total()));
        self.total() as u32 - 1
    }

    /// Keeps the first `count` blocks. No block may be held.
    pub fn truncate(&mut self, count: usize) {
        for block in count..self.total() {
            self.unlist(block as u32);
        }
        self.cached.retain(|_, block| (*block as usize) < count);
        self.free.retain(|block| (*block as usize) < count);
        self.blocks.truncate(count);
        self.note(|catalog| catalog.set_total(count));
    }

    /// A block to write to. If none is free, the least recently used is evicted.
    pub fn allocate(&mut self) -> Option<u32> {
        let block = match self.free.pop() {
            Some(block) => block,
            None => self.cached.pop_first()?.1,
        };
        self.unlist(block);
        self.blocks[block as usize].holders = 1;
        Some(block)
    }

    /// The block must be held or cached.
    pub fn hold(&mut self, block: u32) {
        let entry = &mut self.blocks[block as usize];
        if entry.holders == 0 {
            self.cached.remove(&entry.cached_at);
        }
        entry.holders += 1;
        self.note(|catalog| catalog.set_used_at(block, IN_USE));
    }

    /// The block stays cached if any of its holders has said to `keep` it, and the tree lists it.
    pub fn release(&mut self, block: u32, keep: bool) {
        let entry = &mut self.blocks[block as usize];
        entry.is_worth_keeping |= keep;
        entry.holders -= 1;
        if entry.holders > 0 {
            return;
        }
        if entry.is_worth_keeping && entry.listing.is_some() {
            self.clock += 1;
            entry.cached_at = self.clock;
            self.cached.insert(self.clock, block);
            self.note(|catalog| catalog.set_used_at(block, self.clock));
        } else {
            self.unlist(block);
            self.free.push(block);
        }
    }

    /// Makes a block that the tree lists the most recently used. See [`Self::release`] for `keep`.
    pub fn touch(&mut self, block: u32, keep: bool) {
        self.hold(block);
        self.release(block, keep);
    }

    /// Lets the tree find a block that is held.
    pub fn list(&mut self, block: u32, node: NodeId, group: usize) {
        self.blocks[block as usize].listing = Some((node, group));
        self.tree.attach(node, group, block);
        self.note(|catalog| catalog.list(block, node, group));
    }

    pub fn unlist(&mut self, block: u32) {
        let entry = &mut self.blocks[block as usize];
        entry.is_worth_keeping = false;
        if let Some((node, group)) = entry.listing.take() {
            self.note(|catalog| catalog.unlist(block));
            self.tree.detach(node, group);
        }
    }
}
