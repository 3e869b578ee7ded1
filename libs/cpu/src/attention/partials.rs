//! Merges the partial results of a token's spans, always in their order, into each head's result.

use super::Geometry;
use super::span::{merge, partial_len};
use crate::simd::{Kernel, Simd};

/// Where a token's partial results are, counted in partials.
pub(super) struct TokenPartials {
    pub first: usize,
    /// The distances to the same row of the next part, and of the next KV head.
    pub part_stride: usize,
    pub head_stride: usize,
    /// In all waves together.
    pub parts: usize,
}

impl TokenPartials {
    /// The first `count` partials of one head.
    #[inline(always)]
    pub fn parts_of<'a>(
        &self,
        partials: &'a [f32],
        geometry: Geometry,
        head: usize,
        count: usize,
    ) -> impl Iterator<Item = &'a [f32]> {
        let len = partial_len(geometry.shape);
        let kv_head = head / geometry.heads_per_kv_head;
        let first = self.first + kv_head * self.head_stride + head % geometry.heads_per_kv_head;
        (0..count).map(move |part| &partials[(first + part * self.part_stride) * len..][..len])
    }
}

/// Folds one head's partials of a wave into those of the earlier waves.
pub(super) struct MergeWave<'a, Parts> {
    pub parts: Parts,
    pub is_first: bool,
    pub sum: &'a mut [f32],
}

impl<'a, Parts: Iterator<Item = &'a [f32]>> Kernel for MergeWave<'_, Parts> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (index, part) in self.parts.enumerate() {
            if self.is_first && index == 0 {
                self.sum.copy_from_slice(part);
            } else {
                merge(s, self.sum, part);
            }
        }
    }
}

/// Turns a token's merged partials into its result.
pub(super) struct Read<'a> {
    pub geometry: Geometry,
    pub partials: &'a [f32],
    pub token: &'a TokenPartials,
    /// For each head, a score that takes a share of the softmax.
    pub sinks: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            geometry,
            partials,
            token,
            sinks,
            out,
        } = self;
        let len = partial_len(geometry.shape);
        for (head, out) in out
            .chunks_exact_mut(geometry.shape.value_size())
            .enumerate()
        {
            let mut parts = token.parts_of(partials, geometry, head, 1);
            let sum = parts.next().unwrap_or_default();
            let mut weight = sum[len - 1];
            if let Some(sinks) = sinks {
                weight += s.to_array(s.exp(s.splat(sinks[head] - sum[len - 2])))[0];
            }
            let inverse = 1.0 / weight;
            for (out, value) in out.iter_mut().zip(sum) {
                *out = value * inverse;
            }
        }
    }
}
