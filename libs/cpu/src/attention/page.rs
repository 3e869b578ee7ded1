//! How keys and values lie in a page of the KV cache.

use crate::simd::{Kernel, Simd, prefetch};
use crate::vector::load_padded;
use crate::{Cpu, LANES};

/// Positions in one page.
pub const PAGE_TOKENS: usize = 32;
/// A *strip* is 32 f16 values, one cache line. Scores and weighted values are both sums of strips.
pub(super) const STRIP: usize = 32;
pub(super) type Strip = [u8; 2 * STRIP];

/// A page holds, for each layer and then each KV head: the keys, a strip of positions for each
/// dimension; then the values, in slabs of 32 dimensions with a strip for each position.
#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl KvShape {
    pub(super) fn slabs(self) -> usize {
        self.head_size.div_ceil(STRIP)
    }

    pub(super) fn head_strips(self) -> usize {
        self.head_size + self.slabs() * PAGE_TOKENS
    }

    /// Where one dimension of a token's key and of its value lie in a layer, counted in f16s.
    pub fn places(self, head: usize, slot: usize, dim: usize) -> [usize; 2] {
        let value_strip = self.head_size + dim / STRIP * PAGE_TOKENS + slot;
        [dim * STRIP + slot, value_strip * STRIP + dim % STRIP]
            .map(|at| head * self.head_strips() * STRIP + at)
    }

    pub fn layer_bytes(self) -> usize {
        self.kv_heads * self.head_strips() * size_of::<Strip>()
    }

    pub fn page_bytes(self) -> usize {
        self.layers * self.layer_bytes()
    }
}

impl Cpu {
    /// Fetches the keys of one layer of a page. A token's keys touch every line of them, and stores that
    /// miss the cache would wait one after another.
    pub fn prefetch_keys(self, shape: KvShape, layer: &[u8]) {
        let strips: &[Strip] = layer.as_chunks().0;
        for head in strips.chunks_exact(shape.head_strips()) {
            head[..shape.head_size]
                .iter()
                .for_each(|strip| prefetch(strip.as_ptr()));
        }
    }

    /// Writes one token's keys and values into `slot` of one layer of a page.
    pub fn store_kv(
        self,
        shape: KvShape,
        layer: &mut [u8],
        slot: usize,
        keys: &[f32],
        values: &[f32],
    ) {
        self.run(Store {
            shape,
            layer,
            slot,
            keys,
            values,
        });
    }
}

struct Store<'a> {
    shape: KvShape,
    layer: &'a mut [u8],
    slot: usize,
    keys: &'a [f32],
    values: &'a [f32],
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            shape,
            layer,
            slot,
            keys,
            values,
        } = self;
        assert!(slot < PAGE_TOKENS);
        let strips: &mut [Strip] = layer.as_chunks_mut().0;
        let heads = keys
            .chunks_exact(shape.head_size)
            .zip(values.chunks_exact(shape.head_size));
        for (strips, (keys, values)) in strips.chunks_exact_mut(shape.head_strips()).zip(heads) {
            let (key_strips, value_strips) = strips.split_at_mut(shape.head_size);
            for (strips, keys) in key_strips.chunks_mut(LANES).zip(keys.chunks(LANES)) {
                for (strip, key) in strips.iter_mut().zip(narrow(s, keys)) {
                    strip.as_chunks_mut().0[slot] = key;
                }
            }
            for (index, values) in values.chunks(LANES).enumerate() {
                let strip = &mut value_strips[index / 2 * PAGE_TOKENS + slot];
                strip[index % 2 * 2 * LANES..][..2 * LANES]
                    .copy_from_slice(narrow(s, values).as_flattened());
            }
        }
    }
}

/// Saturates, because an infinity would turn a masked position's weight of zero into NaN.
#[inline(always)]
fn narrow<S: Simd>(s: S, values: &[f32]) -> [[u8; 2]; LANES] {
    let limit = half::f16::MAX.to_f32();
    s.to_f16(s.min(
        s.splat(limit),
        s.max(s.splat(-limit), load_padded(s, values, 0.0)),
    ))
}
