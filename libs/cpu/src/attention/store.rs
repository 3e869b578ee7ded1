//! Writes keys and values into a KV block, in the form that [`KvShape`] describes.

use jitllm_model::{BLOCK_TOKENS, KvShape, STRIP};

use crate::simd::{Kernel, Simd, prefetch};
use crate::vector::load_padded;
use crate::{Cpu, LANES};

pub(super) type Strip = [u8; 2 * STRIP];

impl Cpu {
    /// Fetches the keys of one layer of a block. A token's keys touch every cache line of them, and
    /// stores that miss the cache would wait one after another.
    pub fn prefetch_keys(self, shape: KvShape, layer: &[u8]) {
        let strips: &[Strip] = layer.as_chunks().0;
        for head in strips.chunks_exact(shape.head_strips()) {
            for strip in &head[..shape.key_strips()] {
                prefetch(strip.as_ptr());
            }
        }
    }

    /// Writes one token's keys and values into one layer of a block. `token` counts within it.
    pub fn store_kv(
        self,
        shape: KvShape,
        layer: &mut [u8],
        token: usize,
        keys: &[f32],
        values: &[f32],
    ) {
        self.run(Store {
            shape,
            layer,
            token,
            keys,
            values,
        });
    }
}

struct Store<'a> {
    shape: KvShape,
    layer: &'a mut [u8],
    token: usize,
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
            token,
            keys,
            values,
        } = self;
        assert!(token < BLOCK_TOKENS);
        let strips: &mut [Strip] = layer.as_chunks_mut().0;
        let heads = keys
            .chunks_exact(shape.head_size)
            .zip(values.chunks_exact(shape.head_size));
        for (strips, (keys, values)) in strips.chunks_exact_mut(shape.head_strips()).zip(heads) {
            let (key_strips, value_strips) = strips.split_at_mut(shape.key_strips());
            for (strips, keys) in key_strips.chunks_mut(LANES).zip(keys.chunks(LANES)) {
                for (strip, key) in strips.iter_mut().zip(narrow(s, keys)) {
                    strip.as_chunks_mut().0[token] = key;
                }
            }
            for (index, values) in values.chunks(LANES).enumerate() {
                let strip = &mut value_strips[index / 2 * BLOCK_TOKENS + token];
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
