//! Remembers which prefixes a worker has lately computed, and so probably has in its cache.
//!
//! It is only a guess for routing. A wrong one costs time, and never changes a reply.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use jitllm_proto::worker::Tile;

/// Prefixes are told apart at every so many tokens.
const STRIDE: usize = 8;
/// Bounds the memory for a worker with a vast pool.
const MOST_PREFIXES: usize = 1 << 17;

/// A hash of each prefix of these tokens. The owner is part of it, so keys' caches stay apart, and
/// so are the tiles, whose placeholders are all alike.
pub fn prefixes_of<'a>(
    owner: u64,
    tiles: &[Tile],
    tokens: impl IntoIterator<Item = &'a u32>,
) -> Vec<u64> {
    let mut tiles = tiles.iter().peekable();
    let mut hasher = DefaultHasher::new();
    owner.hash(&mut hasher);
    let mut hashes = Vec::new();
    for (index, token) in tokens.into_iter().enumerate() {
        token.hash(&mut hasher);
        if let Some(tile) = tiles.next_if(|tile| tile.position as usize == index) {
            tile.digest.hash(&mut hasher);
        }
        if (index + 1).is_multiple_of(STRIDE) {
            hashes.push(hasher.finish());
        }
    }
    hashes
}

/// When the newer of its two sets is full, the older is forgotten.
#[derive(Default)]
pub struct PrefixIndex {
    newer: HashSet<u64>,
    older: HashSet<u64>,
    capacity: usize,
}

impl PrefixIndex {
    /// For a cache of so many tokens, which is none without a prefix cache.
    pub fn new(kv_tokens: usize) -> Self {
        Self {
            capacity: (kv_tokens / STRIDE / 2).min(MOST_PREFIXES),
            ..Self::default()
        }
    }

    pub fn add(&mut self, prefixes: &[u64]) {
        if self.capacity == 0 {
            return;
        }
        if self.newer.len() >= self.capacity {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.extend(prefixes);
    }

    /// How many of a prompt's first tokens it knows.
    pub fn cached_tokens(&self, prefixes: &[u64]) -> usize {
        let is_known = |hash: &u64| self.newer.contains(hash) || self.older.contains(hash);
        prefixes.partition_point(is_known) * STRIDE
    }
}
