//! The prefix tree, which finds the KV blocks that were computed for some tokens.
//!
//! A node stands for up to 32 tokens, and its parent for the 32 before them. It has a KV block for
//! each group, unless that has been freed. Each owner has a root of its own.
//!
//! A checkpoint of the recurrent layers is a leaf. It hangs beside the node of its last token, and
//! has the blocks of one whole state.

use std::collections::BTreeSet;
use std::ops::Bound;

use jitllm_model::BLOCK_TOKENS;

use super::catalog::Catalog;
use super::store::common_prefix;

const NO_TOKEN: u32 = u32::MAX;
/// The siblings on each side that a search looks at.
const NEIGHBOURS: usize = 8;

pub type NodeId = u32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Parent {
    Root { owner: u64 },
    Node(NodeId),
}

/// In this order, the node that shares the most with some tokens is a neighbour of their own key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    is_checkpoint: bool,
    parent: Parent,
    tokens: [u32; BLOCK_TOKENS],
    node: NodeId,
}

impl Key {
    fn new(parent: Parent, tokens: &[u32], node: NodeId) -> Self {
        let mut padded = [NO_TOKEN; BLOCK_TOKENS];
        padded[..tokens.len()].copy_from_slice(tokens);
        Self {
            is_checkpoint: false,
            parent,
            tokens: padded,
            node,
        }
    }

    fn of_checkpoint(parent: Parent, tokens: &[u32], node: NodeId) -> Self {
        Self {
            is_checkpoint: true,
            ..Self::new(parent, tokens, node)
        }
    }

    fn is_sibling_of(&self, other: &Self) -> bool {
        self.is_checkpoint == other.is_checkpoint && self.parent == other.parent
    }
}

struct Node {
    key: Key,
    /// By group, or in the order of a checkpoint's tables.
    blocks: Vec<Option<u32>>,
    /// Its blocks, its children, and the sequences that end in it. It goes when none is left.
    references: u32,
}

/// All that it takes to add a node again.
#[derive(Clone, Copy)]
pub struct NodeRecord {
    pub is_checkpoint: bool,
    pub parent: Parent,
    pub tokens: [u32; BLOCK_TOKENS],
    /// How many blocks it has places for.
    pub width: usize,
}

impl NodeRecord {
    pub fn is_full(&self) -> bool {
        self.tokens[BLOCK_TOKENS - 1] != NO_TOKEN
    }
}

#[derive(Default)]
pub struct PrefixTree {
    /// It is told of every change.
    pub catalog: Option<Catalog>,
    nodes: Vec<Node>,
    unused: Vec<NodeId>,
    keys: BTreeSet<Key>,
}

impl PrefixTree {
    /// The child that shares the most with up to 32 tokens, and how many it shares. Of equals, it
    /// prefers one whose blocks are all there.
    pub fn closest(&self, parent: Parent, tokens: &[u32]) -> Option<(NodeId, usize)> {
        let probe = Key::new(parent, tokens, 0);
        let is_sibling = |key: &&Key| key.is_sibling_of(&probe);
        let before = self.keys.range(..probe).rev().take_while(is_sibling);
        let after = self.keys.range(probe..).take_while(is_sibling);
        before
            .take(NEIGHBOURS)
            .chain(after.take(NEIGHBOURS))
            .map(|key| (key.node, common_prefix(&key.tokens, tokens)))
            .filter(|(_, len)| *len > 0)
            .max_by_key(|(node, len)| (*len, self.blocks(*node).iter().all(Option::is_some)))
    }

    /// Another node that has all the tokens of this one, and a block for every group.
    pub fn superseding(&self, node: NodeId) -> Option<NodeId> {
        let own = self.nodes[node as usize].key;
        let len = own.tokens.partition_point(|token| *token != NO_TOKEN);
        let before = self.keys.range(..own).next_back();
        let after = self
            .keys
            .range((Bound::Excluded(own), Bound::Unbounded))
            .next();
        let supersedes = |key: &&Key| {
            key.is_sibling_of(&own)
                && key.tokens[..len] == own.tokens[..len]
                && self.blocks(key.node).iter().all(Option::is_some)
        };
        before
            .into_iter()
            .chain(after)
            .find(supersedes)
            .map(|key| key.node)
    }

    /// Adds a node without blocks. The caller holds it.
    pub fn insert(&mut self, parent: Parent, tokens: &[u32], groups: usize) -> NodeId {
        self.insert_key(Key::new(parent, tokens, 0), groups)
    }

    /// The checkpoint after exactly these tokens, which is added if need be. The caller holds it.
    pub fn hold_checkpoint(&mut self, parent: Parent, tokens: &[u32], blocks: usize) -> NodeId {
        let Some(node) = self.checkpoint_after(parent, tokens) else {
            return self.insert_key(Key::of_checkpoint(parent, tokens, 0), blocks);
        };
        self.hold(Parent::Node(node));
        node
    }

    /// The last checkpoint within up to 32 tokens that has all its blocks, and the tokens before it.
    pub fn last_checkpoint(&self, parent: Parent, tokens: &[u32]) -> Option<(NodeId, usize)> {
        let probe = Key::of_checkpoint(parent, &[0; BLOCK_TOKENS], 0);
        if !self.keys.range(probe..).next()?.is_sibling_of(&probe) {
            return None;
        }
        (1..=tokens.len()).rev().find_map(|len| {
            let node = self.checkpoint_after(parent, &tokens[..len])?;
            self.blocks(node)
                .iter()
                .all(Option::is_some)
                .then_some((node, len))
        })
    }

    fn checkpoint_after(&self, parent: Parent, tokens: &[u32]) -> Option<NodeId> {
        let [first, last] = [0, NodeId::MAX].map(|node| Key::of_checkpoint(parent, tokens, node));
        self.keys.range(first..=last).next().map(|key| key.node)
    }

    pub fn parent(&self, node: NodeId) -> Parent {
        self.nodes[node as usize].key.parent
    }

    /// The caller holds it.
    pub fn insert_record(&mut self, record: NodeRecord) -> NodeId {
        let key = Key {
            is_checkpoint: record.is_checkpoint,
            ..Key::new(record.parent, &record.tokens, 0)
        };
        self.insert_key(key, record.width)
    }

    fn insert_key(&mut self, key: Key, blocks: usize) -> NodeId {
        let id = self.unused.pop().unwrap_or(self.nodes.len() as NodeId);
        let key = Key { node: id, ..key };
        if let Some(catalog) = &self.catalog {
            let record = NodeRecord {
                is_checkpoint: key.is_checkpoint,
                parent: key.parent,
                tokens: key.tokens,
                width: blocks,
            };
            catalog.write_node(id, &record);
        }
        let node = Node {
            key,
            blocks: vec![None; blocks],
            references: 1,
        };
        match self.nodes.get_mut(id as usize) {
            Some(place) => *place = node,
            None => self.nodes.push(node),
        }
        self.keys.insert(key);
        self.hold(key.parent);
        id
    }

    pub fn hold(&mut self, held: Parent) {
        if let Parent::Node(node) = held {
            self.nodes[node as usize].references += 1;
        }
    }

    pub fn release(&mut self, mut held: Parent) {
        while let Parent::Node(id) = held {
            let node = &mut self.nodes[id as usize];
            node.references -= 1;
            if node.references > 0 {
                break;
            }
            self.keys.remove(&node.key);
            self.unused.push(id);
            held = node.key.parent;
        }
    }

    pub fn blocks(&self, node: NodeId) -> &[Option<u32>] {
        &self.nodes[node as usize].blocks
    }

    pub fn attach(&mut self, node: NodeId, group: usize, block: u32) {
        self.nodes[node as usize].blocks[group] = Some(block);
        self.hold(Parent::Node(node));
    }

    pub fn detach(&mut self, node: NodeId, group: usize) {
        self.nodes[node as usize].blocks[group] = None;
        self.release(Parent::Node(node));
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }
}
