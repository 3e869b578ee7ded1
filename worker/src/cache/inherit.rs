//! Takes over the blocks that a dead worker had committed, as a prefix cache.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::CacheManager;
use super::catalog::{BlockRecord, Catalog, IN_USE};
use super::pool::BlockPool;
use super::tree::{NodeId, NodeRecord, Parent};

/// A node of the dead worker that has been added again.
#[derive(Clone, Copy)]
struct Rebuilt {
    node: NodeId,
    depth: usize,
}

impl CacheManager {
    /// From now on `catalog` describes the pool. Its first `inherited` blocks are taken over, and
    /// the rest of it is forgotten. No sequence may be running.
    ///
    /// The caller must have set its arithmetic to zero, since it is rewritten here.
    pub fn keep_catalog(&mut self, catalog: Catalog, inherited: usize) {
        let mut blocks = Vec::from_iter(catalog.listed(inherited));
        let records = read_ancestors(&catalog, &blocks);
        for old in catalog.listed(catalog.most_blocks()) {
            catalog.unlist(old.block);
        }
        let total = self.pool.total().max(inherited);
        self.pool = BlockPool::with_catalog(Some(catalog));

        let mut rebuilt = HashMap::new();
        blocks.retain(|old| {
            let record = records.get(&old.node);
            record.is_some_and(|record| self.trusts(old, record))
                && self.rebuild(old.node, &records, &mut rebuilt).is_some()
        });
        // The least recently used come first, and no block before those that depend on it.
        blocks.sort_by_key(|old| (old.used_at, Reverse(rebuilt[&old.node].depth)));
        let cached = blocks.iter();
        self.pool.fill(
            total,
            cached.map(|old| (old.block, rebuilt[&old.node].node, old.group)),
        );
        let mut nodes = Vec::from_iter(rebuilt.values().map(|own| own.node));
        nodes.sort_unstable();
        for node in nodes {
            self.pool.tree.release(Parent::Node(node));
        }
    }

    /// A step may have been writing to the block that a sequence was filling, so that is computed
    /// again. But a window or a recurrent state cannot step back to the start of the block, and
    /// keeps the positions in it that were committed.
    fn trusts(&self, old: &BlockRecord, record: &NodeRecord) -> bool {
        let width = match record.is_checkpoint {
            true => self.layout.checkpoint_blocks(),
            false => self.layout.paged_groups().len(),
        };
        let was_open = old.used_at == IN_USE && !record.is_full();
        record.width == width && old.group < width && !(was_open && self.can_resume_anywhere())
    }

    /// Adds a node after its ancestors. The caller holds each that is added.
    fn rebuild(
        &mut self,
        mut node: NodeId,
        records: &HashMap<NodeId, NodeRecord>,
        rebuilt: &mut HashMap<NodeId, Rebuilt>,
    ) -> Option<()> {
        let mut missing = Vec::new();
        let (mut parent, mut depth) = loop {
            if let Some(known) = rebuilt.get(&node) {
                break (Parent::Node(known.node), known.depth);
            }
            // Only damage could make a cycle.
            let record = records
                .get(&node)
                .filter(|_| missing.len() < records.len())?;
            missing.push((node, *record));
            match record.parent {
                Parent::Node(above) => node = above,
                root @ Parent::Root { .. } => break (root, 0),
            }
        };
        for (old, record) in missing.into_iter().rev() {
            let node = self
                .pool
                .tree
                .insert_record(NodeRecord { parent, ..record });
            depth += 1;
            rebuilt.insert(old, Rebuilt { node, depth });
            parent = Parent::Node(node);
        }
        Some(())
    }
}

fn read_ancestors(catalog: &Catalog, blocks: &[BlockRecord]) -> HashMap<NodeId, NodeRecord> {
    let mut records = HashMap::new();
    for block in blocks {
        let mut next = Parent::Node(block.node);
        while let Parent::Node(node) = next
            && !records.contains_key(&node)
            && let Some(record) = catalog.read_node(node)
        {
            records.insert(node, record);
            next = record.parent;
        }
    }
    records
}
