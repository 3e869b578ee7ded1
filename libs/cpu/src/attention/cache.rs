//! Finds one KV head's strips and scales in the pool.

use std::ops::Range;

use bytemuck::Pod;
use jitllm_model::{BLOCK_TOKENS, KvShape, SLAB_SCALE_BYTES, STRIP};

use crate::simd::Simd;

/// Of one slab, for each position of a block.
pub(super) type Scales = [u8; SLAB_SCALE_BYTES];

/// Thirty-two cached values, in the form of some `KvType`.
pub(super) trait Strip: Pod {
    /// Whether they are still to be multiplied by a scale.
    const IS_SCALED: bool;

    /// The first sixteen, or the last.
    fn load<S: Simd>(&self, s: S, half: usize) -> S::F;
}

pub(super) type F16Strip = [u8; 2 * STRIP];
pub(super) type ByteStrip = [u8; STRIP];

impl Strip for F16Strip {
    const IS_SCALED: bool = false;

    #[inline(always)]
    fn load<S: Simd>(&self, s: S, half: usize) -> S::F {
        s.load_f16(&self.as_chunks().0[half % 2])
    }
}

impl Strip for ByteStrip {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn load<S: Simd>(&self, s: S, half: usize) -> S::F {
        s.load_i8(&self.as_chunks().0[half % 2])
    }
}

/// One KV head of one layer of one sequence.
#[derive(Clone, Copy)]
pub(super) struct HeadCache<'a> {
    pub shape: KvShape,
    pub memory: &'a [u8],
    pub table: &'a [u32],
    pub block_bytes: usize,
    /// From the start of a block to this head.
    pub offset: usize,
}

/// That head in one block.
#[derive(Clone, Copy)]
pub(super) struct HeadBlock<'a, E> {
    pub strips: &'a [E],
    pub scales: &'a [Scales],
    key_strips: usize,
}

/// That head in some blocks, of which there is at least one.
pub(super) struct HeadBlocks<'a> {
    pub cache: HeadCache<'a>,
    pub blocks: Range<usize>,
}

impl<'a> HeadBlocks<'a> {
    /// Past the end, it gives the last.
    #[inline(always)]
    pub fn nth<E: Strip>(&self, index: usize) -> HeadBlock<'a, E> {
        self.cache
            .block((self.blocks.start + index).min(self.blocks.end - 1))
    }
}

impl<'a> HeadCache<'a> {
    #[inline(always)]
    pub fn block<E: Strip>(self, block: usize) -> HeadBlock<'a, E> {
        let head = &self.memory[self.table[block] as usize * self.block_bytes + self.offset..];
        let (scales, strips) = head.split_at(self.shape.strip_offset(0));
        HeadBlock {
            strips: bytemuck::cast_slice(&strips[..self.shape.head_strips() * size_of::<E>()]),
            scales: scales.as_chunks().0,
            key_strips: self.shape.key_strips(),
        }
    }
}

impl<'a, E: Strip> HeadBlock<'a, E> {
    #[inline(always)]
    pub fn keys(self) -> &'a [E] {
        &self.strips[..self.key_strips]
    }

    #[inline(always)]
    pub fn values(self, slab: usize) -> &'a [E] {
        &self.strips[self.key_strips + slab * BLOCK_TOKENS..][..BLOCK_TOKENS]
    }

    #[inline(always)]
    pub fn value_scales(self, slab: usize) -> &'a Scales {
        &self.scales[self.key_strips.div_ceil(STRIP) + slab]
    }
}
