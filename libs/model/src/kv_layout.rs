//! Shares one pool of KV blocks among layers that remember different things.
//!
//! Layers with the same [`StateSpec`] form groups of about equal size. A block belongs to one group
//! at a time, and has room for each of that group's layers. So a block that a sliding window has
//! left behind can be used by any group, and a recurrent state is just some more blocks. A model
//! whose layers are all alike has one group.
//!
//! A block is divided into slots. The largest kind of layer fills one, and smaller ones share one.

use std::ops::Range;

use crate::batch::{BlockTable, NO_BLOCK};
use crate::kv_shape::{BLOCK_TOKENS, KvShape};
use crate::spec::ModelSpec;
use crate::state::{StateShape, StateSpec};

/// A rare kind of layer does not split the others into more groups than this.
const MAX_SPLITS: usize = 16;
/// The size of a slot, where no layer has keys and values to set it.
const PLAIN_SLOT_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct KvGroup {
    pub state: StateSpec,
    /// In rising order.
    pub layers: Vec<usize>,
    layers_per_slot: usize,
}

#[derive(Clone, Debug)]
pub struct KvLayout {
    /// Recurrent groups come last.
    groups: Vec<KvGroup>,
    group_of_layer: Vec<usize>,
    /// The layer whose state each one uses, which is mostly its own.
    owner_of_layer: Vec<usize>,
    whole_block: KvSlots,
    context: usize,
    /// The index of a prediction head's layer, which lies wherever the one before it does.
    prediction_layer: Option<usize>,
}

/// One layer's part of a block that backends exchange.
pub struct BlockPart {
    pub block: u32,
    pub layer: usize,
    pub state: StateSpec,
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
    /// Each layer's slot, and where it starts within that.
    places: Vec<(usize, usize)>,
    /// The size of each slot, which is the most that any group puts in it.
    pub bytes: Vec<usize>,
}

impl KvLayout {
    /// `context` is the longest sequence that will be served.
    pub fn new(spec: &ModelSpec, context: usize) -> Self {
        let prediction_layer = spec.prediction_layer.map(|_| spec.layers.len());
        let spec = &spec.with_all_layers();
        let kinds = layers_by_state(spec, context);
        let slots_of = |kind: &KvGroup| kind.layers.len().div_ceil(kind.layers_per_slot);
        let fewest = kinds.iter().map(slots_of).min().unwrap_or(1);
        let all: usize = kinds.iter().map(slots_of).sum();
        let slots = fewest.max(all.div_ceil(MAX_SPLITS));
        let mut groups = Vec::new();
        let mut group_of_layer = vec![0; spec.layers.len()];
        for kind in kinds {
            // Dealt out in turn, so that any run of layers on a GPU has its share of each group.
            let count = slots_of(&kind).div_ceil(slots);
            for first in 0..count {
                let layers: Vec<_> = kind.layers[first..]
                    .iter()
                    .copied()
                    .step_by(count)
                    .collect();
                for layer in &layers {
                    group_of_layer[*layer] = groups.len();
                }
                groups.push(KvGroup { layers, ..kind });
            }
        }
        let owner_of_layer: Vec<_> = (0..spec.layers.len())
            .map(|layer| owner_of(spec, layer))
            .collect();
        let mut layout = Self {
            groups,
            group_of_layer: owner_of_layer
                .iter()
                .map(|owner| group_of_layer[*owner])
                .collect(),
            owner_of_layer,
            whole_block: KvSlots::default(),
            context,
            prediction_layer,
        };
        layout.whole_block = layout.slots(0..spec.layers.len(), StateSpec::host_bytes);
        layout
    }

    /// The groups that have keys and values, which are the first.
    pub fn paged_groups(&self) -> &[KvGroup] {
        let is_paged = |group: &KvGroup| group.state.kv_shape().is_some();
        &self.groups[..self.groups.partition_point(is_paged)]
    }

    /// The blocks of one state of all recurrent layers. Zero if there are none.
    pub fn checkpoint_blocks(&self) -> usize {
        self.groups
            .iter()
            .map(|group| group.state.state_blocks())
            .sum()
    }

    /// How a recurrent layer's state lies in blocks.
    pub fn state_shape(&self, layer: usize) -> StateShape {
        match self.groups[self.group_of(layer)].state {
            StateSpec::Recurrent(shape) => shape,
            other => unreachable!("layer {layer} has {other:?}"),
        }
    }

    /// Whether the layers from this one on need no state of earlier ones, and so can run elsewhere.
    pub fn can_split_at(&self, layer: usize) -> bool {
        self.owner_of_layer[layer..]
            .iter()
            .all(|owner| *owner >= layer)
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
    pub fn slots(&self, layers: Range<usize>, layer_bytes: fn(StateSpec) -> usize) -> KvSlots {
        let layers = self.with_prediction_layer(layers);
        let mut slots = KvSlots {
            first_layer: layers.start,
            ..KvSlots::default()
        };
        let mut placed = vec![0; self.groups.len()];
        for layer in layers {
            let owner = self.owner_of_layer[layer];
            if (slots.first_layer..layer).contains(&owner) {
                slots.places.push(slots.places[owner - slots.first_layer]);
                continue;
            }
            let index = self.group_of_layer[layer];
            let group = &self.groups[index];
            let bytes = layer_bytes(group.state);
            let slot = placed[index] / group.layers_per_slot;
            let offset = placed[index] % group.layers_per_slot * bytes;
            placed[index] += 1;
            if slot == slots.bytes.len() {
                slots.bytes.push(0);
            }
            slots.bytes[slot] = slots.bytes[slot].max(offset + bytes);
            slots.places.push((slot, offset));
        }
        slots
    }

    fn with_prediction_layer(&self, layers: Range<usize>) -> Range<usize> {
        let has_last = !layers.is_empty() && Some(layers.end) == self.prediction_layer;
        layers.start..layers.end + usize::from(has_last)
    }

    /// The slots of a whole block, which is the form in which backends exchange blocks.
    pub fn whole_block(&self) -> &KvSlots {
        &self.whole_block
    }

    /// The size of one whole block for each paged group, which is what 32 positions take.
    pub fn paged_bytes(&self) -> usize {
        self.paged_groups().len() * self.whole_block.block_bytes()
    }

    pub fn checkpoint_bytes(&self) -> usize {
        self.checkpoint_blocks() * self.whole_block.block_bytes()
    }

    /// The smallest pool in which a token can be computed.
    pub fn least_blocks(&self) -> usize {
        self.blocks_for(1, 1)
    }

    /// Tables for a step at position 0 whose results are thrown away. It overwrites the first
    /// blocks. All groups can share them, since no layer looks at an earlier step.
    pub fn trial_tables(&self) -> Vec<BlockTable> {
        let table = |group: &KvGroup| match group.state.state_blocks() {
            0 => vec![0],
            blocks => vec![NO_BLOCK; blocks]
                .into_iter()
                .chain(0..blocks as u32)
                .collect(),
        };
        self.groups.iter().map(table).collect()
    }

    /// The parts that `layers` have of these blocks, if the whole blocks lie end to end.
    pub fn parts(&self, blocks: &[GroupBlock], layers: Range<usize>) -> Vec<BlockPart> {
        let layers = self.with_prediction_layer(layers);
        let block_bytes = self.whole_block.block_bytes();
        let mut parts = Vec::new();
        for (index, &GroupBlock { group, block }) in blocks.iter().enumerate() {
            let group = &self.groups[group];
            let state = group.state;
            for &layer in group.layers.iter().filter(|layer| layers.contains(layer)) {
                let start = index * block_bytes + self.whole_block.offset_of(layer);
                parts.push(BlockPart {
                    block,
                    layer,
                    state,
                    bytes: start..start + state.host_bytes(),
                });
            }
        }
        parts
    }

    /// What one position takes in all layers, while it is within every window.
    pub fn bytes_per_token(&self) -> usize {
        let bytes = |group: &KvGroup| group.layers.len() * group.state.host_bytes();
        self.paged_groups().iter().map(bytes).sum::<usize>() / BLOCK_TOKENS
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

fn owner_of(spec: &ModelSpec, layer: usize) -> usize {
    let attention = spec.layers[layer].attention();
    attention.and_then(|own| own.kv_from).unwrap_or(layer)
}

/// The layers that have a state of their own, by its kind.
fn layers_by_state(spec: &ModelSpec, context: usize) -> Vec<KvGroup> {
    let shapes = spec.attentions().map(|attention| attention.kv_shape());
    let slot_bytes = shapes
        .map(KvShape::host_bytes)
        .max()
        .unwrap_or(PLAIN_SLOT_BYTES);
    let mut kinds: Vec<KvGroup> = Vec::new();
    for layer in (0..spec.layers.len()).filter(|layer| owner_of(spec, *layer) == *layer) {
        let state = match spec.layers[layer].state(spec.width) {
            // Such a window never slides.
            StateSpec::Window { shape, window } if window >= context => StateSpec::Full(shape),
            StateSpec::Recurrent(shape) => StateSpec::Recurrent(shape.in_parts_of(slot_bytes)),
            state => state,
        };
        match kinds.iter_mut().find(|kind| kind.state == state) {
            Some(kind) => kind.layers.push(layer),
            None => kinds.push(KvGroup {
                state,
                layers: vec![layer],
                layers_per_slot: (slot_bytes / state.host_bytes()).max(1),
            }),
        }
    }
    kinds.sort_by_key(|kind| kind.state.kv_shape().is_none());
    kinds
}

impl KvSlots {
    /// A layer's slot, and where it starts within that.
    pub fn place_of(&self, layer: usize) -> (usize, usize) {
        self.places[layer - self.first_layer]
    }

    /// Where a layer starts, if the slots of a block lie end to end.
    pub fn offset_of(&self, layer: usize) -> usize {
        let (slot, offset) = self.place_of(layer);
        self.bytes[..slot].iter().sum::<usize>() + offset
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
            let slots = layout.slots(first..first + 12, StateSpec::host_bytes);
            assert_eq!(slots.bytes.len(), 2);
        }
    }

    #[test]
    fn small_layers_share_a_slot_so_that_a_long_context_wastes_nothing() {
        let mut spec = gemma(60, 6);
        for attention in spec.attentions_mut().filter(|own| own.window().is_some()) {
            attention.kv_heads = 2;
        }
        let layout = KvLayout::new(&spec, 8192);
        let full = layout.groups()[layout.group_of(5)].state;
        assert_eq!(layout.whole_block().block_bytes(), 10 * full.host_bytes());
    }

    #[test]
    fn layers_that_share_keys_and_values_take_no_room_and_stay_with_their_source() {
        let mut spec = gemma(6, 1);
        for attention in spec.attentions_mut().skip(4) {
            attention.kv_from = Some(2);
        }
        let layout = KvLayout::new(&spec, 8192);
        assert_eq!(layout.whole_block().bytes.len(), 4);
        assert_eq!(
            layout.whole_block().place_of(5),
            layout.whole_block().place_of(2)
        );
        let splits: Vec<_> = (0..=6)
            .filter(|layer| layout.can_split_at(*layer))
            .collect();
        assert_eq!(splits, [0, 1, 2, 6]);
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
