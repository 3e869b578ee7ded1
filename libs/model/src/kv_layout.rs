//! Shares one pool of KV blocks among layers that remember different things.
//!
//! Layers with the same [`StateSpec`] form groups of about equal size. A block belongs to one group
//! at a time, and has a slot for each of that group's layers. So a block that a sliding window has
//! left behind can be used by any group. A model whose layers are all alike has one group.

use std::ops::Range;

use crate::spec::ModelSpec;
use crate::state::{BLOCK_TOKENS, KvShape, StateSpec};

/// A rare kind of layer does not split the others into more groups than this.
const MAX_SPLITS: usize = 8;

#[derive(Clone, Debug)]
pub struct KvGroup {
    pub state: StateSpec,
    /// In rising order.
    pub layers: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct KvLayout {
    groups: Vec<KvGroup>,
    group_of_layer: Vec<usize>,
    whole_block: KvSlots,
    context: usize,
}

/// One layer's part of a block that backends exchange.
pub struct BlockPart {
    pub block: u32,
    pub layer: usize,
    pub shape: KvShape,
    /// Where it is among the whole blocks that are exchanged.
    pub bytes: Range<usize>,
}

/// A KV block, and the group whose layers it holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupBlock {
    pub group: usize,
    pub block: u32,
}

/// The slots of a block on a backend that runs some of the layers.
#[derive(Clone, Debug, Default)]
pub struct KvSlots {
    first_layer: usize,
    slot_of_layer: Vec<usize>,
    /// The size of each slot, which is that of the largest layer that uses it.
    pub bytes: Vec<usize>,
}

impl KvLayout {
    /// `context` is the longest sequence that will be served.
    pub fn new(spec: &ModelSpec, context: usize) -> Self {
        let kinds = layers_by_state(spec, context);
        let fewest = kinds
            .iter()
            .map(|kind| kind.layers.len())
            .min()
            .unwrap_or(1);
        let group_size = fewest.max(spec.layers.len().div_ceil(MAX_SPLITS));
        let mut groups = Vec::new();
        let mut group_of_layer = vec![0; spec.layers.len()];
        for KvGroup { state, layers } in kinds {
            // Dealt out in turn, so that any run of layers on a GPU has its share of each group.
            let count = layers.len().div_ceil(group_size);
            for first in 0..count {
                let layers: Vec<_> = layers[first..].iter().copied().step_by(count).collect();
                for layer in &layers {
                    group_of_layer[*layer] = groups.len();
                }
                groups.push(KvGroup { state, layers });
            }
        }
        let mut layout = Self {
            groups,
            group_of_layer,
            whole_block: KvSlots::default(),
            context,
        };
        layout.whole_block = layout.slots(0..spec.layers.len(), KvShape::host_bytes);
        layout
    }

    pub fn groups(&self) -> &[KvGroup] {
        &self.groups
    }

    pub fn group_of(&self, layer: usize) -> usize {
        self.group_of_layer[layer]
    }

    /// Whether the state of a prompt's first tokens is valid whatever follows them.
    pub fn is_reusable(&self) -> bool {
        !self
            .groups
            .iter()
            .any(|group| matches!(group.state, StateSpec::Transient(_)))
    }

    /// The slots for these layers, where `layer_bytes` is the size of one layer's part of a block.
    pub fn slots(&self, layers: Range<usize>, layer_bytes: fn(KvShape) -> usize) -> KvSlots {
        let mut slots = KvSlots {
            first_layer: layers.start,
            ..KvSlots::default()
        };
        let mut next_slot = vec![0; self.groups.len()];
        for &group in &self.group_of_layer[layers] {
            let slot = next_slot[group];
            next_slot[group] += 1;
            if slot == slots.bytes.len() {
                slots.bytes.push(0);
            }
            let bytes = layer_bytes(self.groups[group].state.shape());
            slots.bytes[slot] = slots.bytes[slot].max(bytes);
            slots.slot_of_layer.push(slot);
        }
        slots
    }

    /// The slots of a whole block, which is the form in which backends exchange blocks.
    pub fn whole_block(&self) -> &KvSlots {
        &self.whole_block
    }

    /// The size of one whole block for each group, which is what 32 positions take.
    pub fn all_groups_bytes(&self) -> usize {
        self.groups.len() * self.whole_block.block_bytes()
    }

    /// The parts that `layers` have of these blocks, if the whole blocks lie end to end.
    pub fn parts(&self, blocks: &[GroupBlock], layers: Range<usize>) -> Vec<BlockPart> {
        let block_bytes = self.whole_block.block_bytes();
        let mut parts = Vec::new();
        for (index, &GroupBlock { group, block }) in blocks.iter().enumerate() {
            let group = &self.groups[group];
            let shape = group.state.shape();
            for &layer in group.layers.iter().filter(|layer| layers.contains(layer)) {
                let start = index * block_bytes + self.whole_block.offset_of(layer);
                parts.push(BlockPart {
                    block,
                    layer,
                    shape,
                    bytes: start..start + shape.host_bytes(),
                });
            }
        }
        parts
    }

    /// What one position takes in all layers, while it is within every window.
    pub fn bytes_per_token(&self) -> usize {
        let bytes = |group: &KvGroup| group.layers.len() * group.state.shape().host_bytes();
        self.groups.iter().map(bytes).sum::<usize>() / BLOCK_TOKENS
    }

    /// The blocks that a sequence needs, if no step adds more than `chunk_tokens` to it.
    pub fn blocks_for(&self, tokens: usize, chunk_tokens: usize) -> usize {
        self.groups
            .iter()
            .map(|group| group.state.peak_blocks(tokens, chunk_tokens))
            .sum()
    }

    /// The longest sequence that fits in a pool of `blocks`.
    pub fn tokens_in(&self, blocks: usize, chunk_tokens: usize) -> usize {
        // With windows in every layer, any length fits, so the search needs a bound of its own.
        let mut too_long = self.context.max(blocks * BLOCK_TOKENS) + 1;
        let mut fitting: usize = 0;
        while fitting + 1 < too_long {
            let tokens = fitting.midpoint(too_long);
            if self.blocks_for(tokens, chunk_tokens) <= blocks {
                fitting = tokens;
            } else {
                too_long = tokens;
            }
        }
        fitting
    }
}

fn layers_by_state(spec: &ModelSpec, context: usize) -> Vec<KvGroup> {
    let mut kinds: Vec<KvGroup> = Vec::new();
    for (index, layer) in spec.layers.iter().enumerate() {
        let state = match layer.state() {
            // Such a window never slides.
            StateSpec::Window { shape, window } if window >= context => StateSpec::Full(shape),
            state => state,
        };
        match kinds.iter_mut().find(|kind| kind.state == state) {
            Some(kind) => kind.layers.push(index),
            None => kinds.push(KvGroup {
                state,
                layers: vec![index],
            }),
        }
    }
    kinds
}

impl KvSlots {
    pub fn slot_of(&self, layer: usize) -> usize {
        self.slot_of_layer[layer - self.first_layer]
    }

    /// Where a layer's slot starts, if the slots of a block lie end to end.
    pub fn offset_of(&self, layer: usize) -> usize {
        self.bytes[..self.slot_of(layer)].iter().sum()
    }

    pub fn block_bytes(&self) -> usize {
        self.bytes.iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LlamaShape, Mask, Rope, RopePairing};

    /// Every `period`th layer attends to all positions, and the others to 64.
    fn gemma(layers: usize, period: usize) -> ModelSpec {
        let shape = LlamaShape {
            layers,
            width: 64,
            ffn_width: 64,
            heads: 2,
            kv_heads: 1,
            head_size: 32,
            vocab_size: 100,
            context: 8192,
            norm_epsilon: 1e-6,
            rope: Rope::plain(1e4, 32, RopePairing::Halves),
        };
        let mut spec = ModelSpec::llama(String::new(), shape);
        for (index, attention) in spec.attentions_mut().enumerate() {
            if !(index + 1).is_multiple_of(period) {
                attention.mask = Mask::Window(64);
            }
        }
        spec
    }

    #[test]
    fn any_run_of_layers_needs_only_its_share_of_the_slots() {
        let layout = KvLayout::new(&gemma(48, 6), 8192);
        assert_eq!(layout.groups().len(), 6);
        for first in 0..36 {
            let slots = layout.slots(first..first + 12, KvShape::host_bytes);
            assert_eq!(slots.bytes.len(), 2);
        }
    }

    #[test]
    fn a_window_that_never_slides_makes_no_group() {
        assert_eq!(KvLayout::new(&gemma(26, 6), 64).groups().len(), 1);
    }

    #[test]
    fn windows_stop_growing() {
        let layout = KvLayout::new(&gemma(12, 6), 8192);
        assert_eq!(layout.blocks_for(64, 32), 6 * 2);
        assert_eq!(layout.blocks_for(4096, 32), 128 + 5 * 4);
        assert_eq!(layout.tokens_in(128 + 5 * 4, 32), 4096);
        assert_eq!(layout.tokens_in(5, 32), 0);
        assert_eq!(KvLayout::new(&gemma(4, 5), 8192).tokens_in(4, 32), 8192);
    }
}
