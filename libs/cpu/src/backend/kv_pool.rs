//! The host's memory for KV blocks.

use std::io;

use jitllm_model::{KvLayout, KvShape, KvSlots, Program};
use jitllm_sys::mapping::Mapping;

use crate::attention::LayerCache;

pub struct KvPool {
    /// Address space for the largest pool. A block is touched only once the pager has granted it.
    memory: Mapping,
    /// For the layers on the host.
    slots: KvSlots,
    block_bytes: usize,
}

impl KvPool {
    pub fn new(program: &Program, most_blocks: usize) -> io::Result<Self> {
        let slots = program.kv.whole_block().clone();
        let block_bytes = slots.block_bytes();
        Ok(Self {
            memory: Mapping::anonymous(most_blocks * block_bytes)?,
            slots,
            block_bytes,
        })
    }

    pub fn set_layers(&mut self, layout: &KvLayout, layers: usize) {
        self.free_after(0);
        self.slots = layout.slots(0..layers, KvShape::host_bytes);
        self.block_bytes = self.slots.block_bytes();
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub fn free_after(&mut self, count: usize) {
        self.memory.release_after(count * self.block_bytes);
    }

    pub fn copy(&mut self, from: u32, to: u32) {
        let from = from as usize * self.block_bytes;
        self.memory.copy_within(
            from..from + self.block_bytes,
            to as usize * self.block_bytes,
        );
    }

    pub fn layer_cache(&self, layout: &KvLayout, layer: usize) -> LayerCache<'_> {
        LayerCache {
            memory: &self.memory,
            block_bytes: self.block_bytes,
            offset: self.slots.offset_of(layer),
            group: layout.group_of(layer),
        }
    }

    pub fn layer_mut(&mut self, block: u32, layer: usize, shape: KvShape) -> &mut [u8] {
        let start = block as usize * self.block_bytes + self.slots.offset_of(layer);
        &mut self.memory[start..][..shape.host_bytes()]
    }

    /// One layer of each of these blocks, which must be in strictly rising order.
    pub fn layers_mut(
        &mut self,
        blocks: impl ExactSizeIterator<Item = u32>,
        layer: usize,
        shape: KvShape,
    ) -> impl ExactSizeIterator<Item = &mut [u8]> {
        let offset = self.slots.offset_of(layer);
        let mut all = self.memory.chunks_exact_mut(self.block_bytes);
        let mut next = 0;
        blocks.map(move |block| {
            let contents = all.nth((block - next) as usize).unwrap_or_default();
            next = block + 1;
            &mut contents[offset..][..shape.host_bytes()]
        })
    }
}
