//! The host's memory for KV blocks.

use std::io;
use std::ops::Range;

use jitllm_model::{
    BLOCK_TOKENS, BlockPart, Chunk, KvLayout, KvShape, KvSlots, Program, StateSpec,
};
use jitllm_sys::mapping::Mapping;

use crate::attention::LayerCache;
use crate::recurrent::{Line, Piece};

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
        self.slots = layout.slots(0..layers, StateSpec::host_bytes);
        self.block_bytes = self.slots.block_bytes();
    }

    pub fn set_memory(&mut self, memory: Mapping) {
        self.memory = memory;
    }

    /// Call it before writing to a block.
    pub fn prepare(&mut self, block: u32) {
        self.memory.prepare(self.range_of(block));
    }

    pub fn prepare_ahead(&mut self, count: usize, cpus: &[usize]) {
        self.memory.prepare_ahead(count * self.block_bytes, cpus);
    }

    pub fn is_being_prepared(&self, block: u32) -> bool {
        self.memory.is_being_prepared(self.range_of(block))
    }

    fn range_of(&self, block: u32) -> std::ops::Range<usize> {
        let start = block as usize * self.block_bytes;
        start..start + self.block_bytes
    }

    /// The same for all blocks that a step writes.
    pub fn prepare_step(&mut self, layout: &KvLayout, chunks: &[Chunk]) {
        for chunk in chunks {
            let written =
                chunk.position / BLOCK_TOKENS..chunk.positions().end.div_ceil(BLOCK_TOKENS);
            for (group, table) in layout.groups().iter().zip(chunk.tables) {
                let blocks = match group.state {
                    StateSpec::Recurrent(_) => table.get(table.len() / 2..),
                    _ => table.get(written.clone()),
                };
                for block in blocks.unwrap_or_default() {
                    self.prepare(*block);
                }
            }
        }
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub fn free_after(&mut self, count: usize) {
        self.memory.release_after(count * self.block_bytes);
    }

    pub fn copy(&mut self, from: u32, to: u32) {
        self.prepare(to);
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

    pub fn part_mut(&mut self, part: &BlockPart) -> &mut [u8] {
        let start = part.block as usize * self.block_bytes + self.slots.offset_of(part.layer);
        &mut self.memory[start..][..part.bytes.len()]
    }

    /// For each chunk, these pieces of a recurrent layer's state.
    pub fn pieces(
        &mut self,
        layout: &KvLayout,
        layer: usize,
        chunks: &[Chunk],
        wanted: Range<usize>,
    ) -> Vec<Vec<Piece<'_>>> {
        let shape = layout.state_shape(layer);
        let group = layout.group_of(layer);
        let blocks = shape.blocks();
        // A chunk at position 0 reads no state. Others may share the one that they read.
        let mut uses = Vec::new();
        for (index, chunk) in chunks.iter().enumerate() {
            let first = if chunk.position == 0 { blocks } else { 0 };
            uses.extend(
                (first..2 * blocks).map(|entry| (chunk.tables[group][entry], index, entry)),
            );
        }
        uses.sort_unstable();

        let mut before: Vec<&[Line]> = vec![&[]; chunks.len() * blocks];
        let mut after: Vec<&mut [Line]> = before.iter().map(|_| Default::default()).collect();
        let offset = self.slots.offset_of(layer);
        let part = offset..offset + shape.pieces_per_block * shape.piece_bytes();
        let mut all = self.memory.chunks_exact_mut(self.block_bytes);
        let mut next = 0;
        for same_block in uses.chunk_by(|a, b| a.0 == b.0) {
            let (block, index, entry) = same_block[0];
            let contents = all.nth((block - next) as usize).unwrap_or_default();
            next = block + 1;
            let lines = bytemuck::cast_slice_mut(&mut contents[part.clone()]);
            if entry >= blocks {
                after[index * blocks + entry - blocks] = lines;
                continue;
            }
            for (_, index, entry) in same_block {
                before[index * blocks + entry] = lines;
            }
        }

        let states = before.chunks(blocks).zip(after.chunks_mut(blocks));
        let pieces_of = |(before, after): (&[_], &mut [_])| {
            cut_into_pieces(before, after, shape.piece_lines, wanted.clone())
        };
        states.map(pieces_of).collect()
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

/// From a layer's parts of the blocks of one state, which are empty in `before` if it has none.
fn cut_into_pieces<'a>(
    before: &[&'a [Line]],
    after: &mut [&'a mut [Line]],
    piece_lines: usize,
    wanted: Range<usize>,
) -> Vec<Piece<'a>> {
    let before = before
        .iter()
        .flat_map(|part| part.chunks_exact(piece_lines));
    let mut before = before.skip(wanted.start);
    let after = after
        .iter_mut()
        .flat_map(|part| std::mem::take(part).chunks_exact_mut(piece_lines));
    let piece = |after| Piece {
        before: before.next(),
        after,
    };
    after
        .take(wanted.end)
        .skip(wanted.start)
        .map(piece)
        .collect()
}
