//! Writes keys and values into a KV block, in the form that [`KvShape`] describes.

use half::f16;
use jitllm_model::{BLOCK_TOKENS, KvShape, KvType, STRIP};

use super::cache::ByteStrip;
use crate::simd::{Kernel, MAGIC, Simd, prefetch};
use crate::vector::load_padded;
use crate::{Cpu, LANES};

impl Cpu {
    /// Fetches the keys of one layer of a block. A token's keys touch every cache line of them, and
    /// stores that miss the cache would wait one after another.
    pub fn prefetch_keys(self, shape: KvShape, layer: &[u8]) {
        for head in layer.chunks_exact(shape.head_bytes()) {
            for line in head[..shape.strip_offset(shape.key_strips())].chunks(64) {
                prefetch(line.as_ptr());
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
        assert!(token < BLOCK_TOKENS);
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
        let Self { shape, token, .. } = self;
        let keys = self.keys.chunks_exact(shape.head_size);
        let values = self.values.chunks_exact(shape.head_size);
        let heads = self.layer.chunks_exact_mut(shape.head_bytes());
        for (head, (keys, values)) in heads.zip(keys.zip(values)) {
            let keys = &keys[..shape.key_strips()];
            match shape.kv_type {
                KvType::F16 => store_head::<S, 2>(s, shape, head, token, keys, values),
                KvType::Q8_0 => store_head::<S, 1>(s, shape, head, token, keys, values),
            }
        }
    }
}

/// Each value takes `N` bytes.
#[inline(always)]
fn store_head<S: Simd, const N: usize>(
    s: S,
    shape: KvShape,
    head: &mut [u8],
    token: usize,
    keys: &[f32],
    values: &[f32],
) {
    let (scales, strips) = head.split_at_mut(shape.strip_offset(0));
    let mut scales = scales
        .as_chunks_mut::<2>()
        .0
        .iter_mut()
        .skip(token)
        .step_by(BLOCK_TOKENS);
    let strips = strips.as_chunks_mut::<N>().0.as_chunks_mut::<STRIP>().0;
    let (key_strips, value_strips) = strips.split_at_mut(keys.len());
    for (strips, keys) in key_strips.chunks_mut(STRIP).zip(keys.chunks(STRIP)) {
        for (strip, key) in strips
            .iter_mut()
            .zip(narrow::<S, N>(s, keys, scales.next()))
        {
            strip[token] = key;
        }
    }
    for (slab, values) in values.chunks(STRIP).enumerate() {
        value_strips[slab * BLOCK_TOKENS + token] = narrow::<S, N>(s, values, scales.next());
    }
}

/// One token's part of a slab: as f16, or as bytes if there is a place for their `scale`.
#[inline(always)]
fn narrow<S: Simd, const N: usize>(
    s: S,
    floats: &[f32],
    scale: Option<&mut [u8; 2]>,
) -> [[u8; N]; STRIP] {
    let (low, high) = floats.split_at(floats.len().min(LANES));
    let mut slab = [[0; N]; STRIP];
    let bytes = slab.as_flattened_mut();
    if let Some(scale) = scale.filter(|_| N == 1) {
        let limit = KvType::Q8_0.largest();
        let codes;
        (*scale, codes) = quantise(s, [saturate(s, low, limit), saturate(s, high, limit)]);
        bytes.copy_from_slice(&codes);
    } else {
        let limit = KvType::F16.largest();
        let halves = [
            s.to_f16(saturate(s, low, limit)),
            s.to_f16(saturate(s, high, limit)),
        ];
        bytes.copy_from_slice(halves.as_flattened().as_flattened());
    }
    slab
}

/// An infinity would turn a masked position's weight of zero into NaN.
#[inline(always)]
fn saturate<S: Simd>(s: S, floats: &[f32], limit: f32) -> S::F {
    let above = s.max(s.splat(-limit), load_padded(s, floats, 0.0));
    s.min(s.splat(limit), above)
}

/// A NaN makes the scale NaN, so that it is noticed as it is with f16.
#[inline(always)]
fn quantise<S: Simd>(s: S, [low, high]: [S::F; 2]) -> ([u8; 2], ByteStrip) {
    let poison = s.sum(s.mul(s.add(low, high), s.splat(0.0)));
    let reach = s.largest(s.max(s.abs(low), s.abs(high))) + poison;
    let scale = s.to_f16(s.splat(reach / 127.0))[0];
    let rounded = f16::from_le_bytes(scale).to_f32();
    let inverse = s.splat(if rounded > 0.0 { 1.0 / rounded } else { 0.0 });
    let mut codes = [[0; LANES]; 2];
    for (codes, half) in codes.iter_mut().zip([low, high]) {
        // A subnormal scale may have been rounded down by much.
        let levels = s.min(s.max(s.mul(half, inverse), s.splat(-127.0)), s.splat(127.0));
        let bits = s.to_bits(s.add(levels, s.splat(MAGIC)));
        *codes = s.to_i8(s.add_int(bits, s.splat_int(-(MAGIC.to_bits() as i32))));
    }
    (scale, bytemuck::must_cast(codes))
}
