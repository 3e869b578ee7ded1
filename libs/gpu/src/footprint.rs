//! How much of a device's memory a stage takes, known before any device is opened.

use std::ops::Range;

use jitllm_container::{Group, ModelFile, ModelSpec};
use jitllm_cpu::attention::PAGE_TOKENS;

use crate::cache::layer_bytes;
use crate::scratch::Sizes;

/// The most that one step holds.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub tokens: usize,
    pub context: usize,
}

impl Capacity {
    /// The page tables of a step's sequences, which may share pages.
    pub(crate) fn table_bytes(self, pages: usize) -> usize {
        4 * self.tokens * pages.min(self.context.div_ceil(PAGE_TOKENS))
    }
}

pub struct Footprint {
    capacity: Capacity,
    sizes: Sizes,
    blocks: Vec<u64>,
    head: u64,
    layer_page_bytes: u64,
}

impl Footprint {
    pub fn of(file: &ModelFile, capacity: Capacity) -> Self {
        let spec = file.spec();
        let mut blocks = vec![0; spec.layers];
        let mut head = 0;
        for tensor in file.tensors() {
            // Vectors are padded on the device.
            let bytes = tensor.bytes().next_multiple_of(128);
            match tensor.plan.group {
                Group::Layer(layer) | Group::Expert { layer, .. } => {
                    blocks[layer as usize] += bytes
                }
                Group::Embedding if !spec.tied_output => {}
                Group::Head if spec.traits.pooling.is_some() => {}
                Group::Embedding | Group::Head => head += bytes,
            }
        }
        Self::with_weights(spec, capacity, blocks, head)
    }

    pub fn with_weights(spec: &ModelSpec, capacity: Capacity, blocks: Vec<u64>, head: u64) -> Self {
        Self {
            capacity,
            sizes: Sizes::of(spec, capacity),
            blocks,
            head,
            layer_page_bytes: layer_bytes(spec) as u64,
        }
    }

    pub fn layers(&self) -> usize {
        self.blocks.len()
    }

    /// Of these blocks, and of the output head if they are the last.
    pub fn weight_bytes(&self, layers: Range<usize>) -> u64 {
        let has_head = layers.end == self.layers() && !layers.is_empty();
        self.blocks[layers].iter().sum::<u64>() + if has_head { self.head } else { 0 }
    }

    /// Weights, scratch and KV. The pool grows a layer at a time, so one is counted twice.
    pub fn bytes(&self, layers: Range<usize>, pages: usize) -> u64 {
        if layers.is_empty() {
            return 0;
        }
        let kv = (layers.len() as u64 + 1) * pages as u64 * self.layer_page_bytes;
        self.weight_bytes(layers)
            + kv
            + (self.sizes.total() + 2 * self.capacity.table_bytes(pages)) as u64
    }

    /// The largest buffer that is not split.
    pub fn binding_bytes(&self, pages: usize) -> u64 {
        (self.sizes.largest().max(self.capacity.table_bytes(pages)) as u64)
            .max(pages as u64 * self.layer_page_bytes)
    }
}
