//! A make-believe model for tests of the cache manager and the scheduler.
//!
//! Its "key" for a position is a hash of the owner, the group and all tokens so far. A block that
//! is shared, copied, freed or evicted wrongly then holds the wrong hash.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use jitllm_model::{
    AttentionSpec, BLOCK_TOKENS, BlockTable, GroupBlock, HeadOrder, KvLayout, LayerSpec, Mask,
    Mixer, NO_BLOCK, ScanSpec,
};

use super::{BlockStore, CacheManager, Piece, Prefix, Restored};

/// By owner and tokens, with the contents of each group.
type Disk = HashMap<(u64, Vec<u32>), Vec<Contents>>;
type Contents = [u64; BLOCK_TOKENS];
/// The pieces between workers, by offset.
pub type FakeExchange = Rc<RefCell<HashMap<u64, Contents>>>;

#[derive(Clone, Copy, Debug)]
pub enum Layer {
    Causal,
    Window(usize),
    Bidirectional,
    /// Its state takes two blocks.
    Recurrent,
}

pub fn layout(layers: &[Layer]) -> KvLayout {
    let mut spec = jitllm_container::seeded::shape("1b").unwrap();
    spec.layers.truncate(layers.len());
    for (LayerSpec { mixer, .. }, layer) in spec.layers.iter_mut().zip(layers) {
        let attention = |mask| {
            Mixer::Attention(AttentionSpec {
                mask,
                ..AttentionSpec::plain(32, 8, 64)
            })
        };
        *mixer = match layer {
            Layer::Causal => attention(Mask::Causal),
            Layer::Window(size) => attention(Mask::Window(*size)),
            Layer::Bidirectional => attention(Mask::Bidirectional),
            Layer::Recurrent => Mixer::GatedDelta(ScanSpec {
                heads: 1,
                key_heads: 1,
                key_size: 128,
                value_size: 128,
                head_order: HeadOrder::Grouped,
                taps: 4,
                has_conv_bias: false,
            }),
        };
    }
    KvLayout::new(&spec, spec.context)
}

pub fn hashes(tokens: &[u32]) -> Vec<u64> {
    let step = |hash: &mut u64, token: &u32| {
        *hash = (hash.rotate_left(23) ^ u64::from(*token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some(*hash)
    };
    tokens.iter().scan(1, step).collect()
}

#[derive(Default)]
pub struct FakeStore {
    pub memory: HashMap<u32, Contents>,
    pub disk: Option<Disk>,
    pub reads_left: usize,
    pub disk_checkpoints: Disk,
    pub exchange: FakeExchange,
}

impl FakeStore {
    /// Computes the tokens from `computed` on, after checking all the earlier ones that they see.
    pub fn compute(&mut self, cache: &CacheManager, id: u64, prefix: Prefix, computed: usize) {
        let hashes = hashes(prefix.tokens);
        let (tables, states) = cache.tables(id).split_at(cache.layout.paged_groups().len());
        for (group, table) in states.iter().enumerate() {
            let (before, after) = table.split_at(table.len() / 2);
            for (index, (before, after)) in before.iter().zip(after).enumerate() {
                let state = |len: usize| {
                    [hashes[len - 1] ^ prefix.owner ^ (64 * group + index) as u64; BLOCK_TOKENS]
                };
                if computed > 0 {
                    assert_eq!(
                        self.memory[before],
                        state(computed),
                        "sequence {id} has another's state"
                    );
                }
                assert_eq!(cache.pool.holders(*after), 1, "a shared state is written");
                self.memory.insert(*after, state(hashes.len()));
            }
        }
        for (group, table) in tables.iter().enumerate() {
            let first = cache.layout.groups()[group].state.first_block(computed) * BLOCK_TOKENS;
            for (position, hash) in hashes.iter().enumerate().skip(first) {
                let block = table[position / BLOCK_TOKENS];
                let hash = hash ^ prefix.owner ^ (group as u64) << 32;
                let key = &mut self.memory.entry(block).or_default()[position % BLOCK_TOKENS];
                if position < computed {
                    assert_eq!(
                        *key, hash,
                        "sequence {id} reads another's position {position}"
                    );
                } else {
                    assert_eq!(cache.pool.holders(block), 1, "a shared block is written");
                    *key = hash;
                }
            }
        }
    }
}

impl BlockStore for FakeStore {
    fn copy(&mut self, from: u32, to: u32) {
        self.memory.insert(to, self.memory[&from]);
    }

    fn restore(&mut self, blocks: &[GroupBlock], prefix: Prefix, have: usize) -> Restored {
        let Some(disk) = &self.disk else {
            return Restored::Miss;
        };
        if self.reads_left == 0 {
            return Restored::Later;
        }
        self.reads_left -= 1;
        for len in (have + 1..=prefix.tokens.len()).rev() {
            if let Some(saved) = disk.get(&(prefix.owner, prefix.tokens[..len].to_vec())) {
                self.memory
                    .extend(blocks.iter().map(|entry| (entry.block, saved[entry.group])));
                return Restored::UpTo(len);
            }
        }
        Restored::Miss
    }

    fn save(&mut self, blocks: &[GroupBlock], prefix: Prefix) {
        if let Some(disk) = &mut self.disk {
            let contents = blocks
                .iter()
                .map(|entry| self.memory[&entry.block])
                .collect();
            disk.insert((prefix.owner, prefix.tokens.to_vec()), contents);
        }
    }

    fn receive(&mut self, piece: &Piece, block: GroupBlock) -> Restored {
        if self.reads_left == 0 {
            return Restored::Later;
        }
        self.reads_left -= 1;
        let Some(contents) = self.exchange.borrow().get(&piece.offset).copied() else {
            return Restored::Miss;
        };
        self.memory.insert(block.block, contents);
        Restored::UpTo(0)
    }

    fn refresh(&mut self, _: &[BlockTable], _: Prefix) {}

    fn save_checkpoint(&mut self, state: &[GroupBlock], prefix: Prefix) {
        if self.disk.is_some() {
            let contents = state
                .iter()
                .map(|entry| self.memory[&entry.block])
                .collect();
            self.disk_checkpoints
                .insert((prefix.owner, prefix.tokens.to_vec()), contents);
        }
    }

    fn restore_checkpoint(
        &mut self,
        state: &[GroupBlock],
        prefix: Prefix,
        have: usize,
    ) -> Restored {
        for len in (have + 1..=prefix.tokens.len()).rev() {
            if let Some(saved) = self
                .disk_checkpoints
                .get(&(prefix.owner, prefix.tokens[..len].to_vec()))
            {
                self.memory.extend(
                    state
                        .iter()
                        .map(|entry| entry.block)
                        .zip(saved.iter().copied()),
                );
                return Restored::UpTo(len);
            }
        }
        Restored::Miss
    }
}

impl CacheManager {
    /// Checks that every block has exactly the holders that the tables show.
    pub fn check_accounts(&self) {
        let mut holders = vec![0; self.pool.total()];
        let blocks = self
            .sequences
            .values()
            .flat_map(|state| &state.tables)
            .flatten();
        for block in blocks.filter(|block| **block != NO_BLOCK) {
            holders[*block as usize] += 1;
        }
        for (block, count) in (0..).zip(&holders) {
            assert_eq!(self.pool.holders(block), *count);
        }
        assert_eq!(
            holders.iter().filter(|count| **count == 0).count(),
            self.pool.available()
        );
        if self.sequences.is_empty() && self.pool.cached() == 0 {
            assert!(self.pool.tree.is_empty(), "the tree leaks nodes");
        }
    }
}
