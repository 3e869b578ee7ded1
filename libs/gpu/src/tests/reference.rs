//! The first layer of a Llama or of a mixture of experts, in plain arithmetic.

use half::f16;
use jitllm_model::names::*;
use jitllm_model::{
    AttentionSpec, BLOCK_TOKENS, Chunk, KvType, ModelSpec, Rope, RopePairing, STRIP, TensorId,
};

use super::Weights;

pub struct Reference<'a> {
    spec: &'a ModelSpec,
    attention: AttentionSpec,
    weights: &'a Weights,
    /// The layer's part of each KV block, as the host lays it out.
    pub blocks: Vec<Vec<u8>>,
}

impl<'a> Reference<'a> {
    /// The blocks start as NaN, so that reading a position too many shows.
    pub fn new(spec: &'a ModelSpec, weights: &'a Weights, blocks: usize) -> Self {
        let attention = *spec.attentions().next().unwrap();
        let block = vec![0xff; attention.kv_shape().host_bytes()];
        Self {
            spec,
            attention,
            weights,
            blocks: vec![block; blocks],
        }
    }

    /// Takes each token's row of the residual stream through the layer.
    pub fn run(&mut self, chunks: &[Chunk], stream: &mut [Vec<f32>]) {
        let places = chunks.iter().flat_map(|chunk| {
            chunk
                .positions()
                .map(|position| (&chunk.tables[0], position))
        });
        for ((table, position), x) in places.zip(stream) {
            let input = self.weights.norm(self.id(&in_layer(0, ATTN_NORM)), x);
            let [mut queries, mut keys, values] =
                [ATTN_Q, ATTN_K, ATTN_V].map(|part| self.times(&in_layer(0, part), &input));
            for heads in [&mut queries, &mut keys] {
                for head in heads.chunks_mut(self.attention.head_size) {
                    rotate(&self.spec.ropes[0], position, head);
                }
            }
            self.store(table, position, &keys, &values);
            let heads = queries.chunks(self.attention.head_size).enumerate();
            let heads: Vec<_> = heads
                .flat_map(|(head, query)| self.attend(table, position, head, query))
                .collect();
            self.add(x, &self.times(&in_layer(0, ATTN_OUTPUT), &heads), 1.0);
            self.feed_forward(x);
        }
    }

    fn id(&self, name: &str) -> TensorId {
        let mut tensors = self.weights.tensors.iter();
        TensorId(tensors.position(|tensor| tensor.plan.name == name).unwrap())
    }

    fn times(&self, name: &str, x: &[f32]) -> Vec<f32> {
        self.weights.times(self.id(name), x)
    }

    /// Where one dimension of a key or of a value lies, and where its scale does if it has one.
    fn locate(&self, is_key: bool, head: usize, token: usize, dim: usize) -> [usize; 2] {
        let shape = self.attention.kv_shape();
        let (offset, first_slab) = match is_key {
            true => (shape.key_offset(head, token, dim), 0),
            false => (shape.value_offset(head, token, dim), shape.key_slabs()),
        };
        let scale = shape.scale_offset(head, token, first_slab + dim / STRIP);
        [offset, scale]
    }

    fn store(&mut self, table: &[u32], position: usize, keys: &[f32], values: &[f32]) {
        let size = self.attention.head_size;
        for (is_key, floats) in [(true, keys), (false, values)] {
            for (index, value) in floats.iter().enumerate() {
                let (head, dim) = (index / size, index % size);
                let [at, scale_at] = self.locate(is_key, head, position % BLOCK_TOKENS, dim);
                let block = &mut self.blocks[table[position / BLOCK_TOKENS] as usize];
                if self.attention.kv_type == KvType::F16 {
                    block[at..][..2].copy_from_slice(&f16::from_f32(*value).to_le_bytes());
                    continue;
                }
                let slab = floats[head * size..][..size].chunks(STRIP).nth(dim / STRIP);
                let reach = slab.unwrap().iter().fold(0.0, |top, x| x.abs().max(top));
                let scale = f16::from_f32(reach / 127.0);
                block[scale_at..][..2].copy_from_slice(&scale.to_le_bytes());
                block[at] = (value / scale.to_f32()).round() as i8 as u8;
            }
        }
    }

    fn load(&self, block: &[u8], [at, scale_at]: [usize; 2]) -> f32 {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        match self.attention.kv_type {
            KvType::F16 => half(at),
            KvType::Q8_0 => f32::from(block[at] as i8) * half(scale_at),
        }
    }

    fn attend(&self, table: &[u32], position: usize, head: usize, query: &[f32]) -> Vec<f32> {
        let kv_head = head / self.attention.heads_per_kv_head();
        let mut sums = vec![0.0; query.len()];
        let mut total = 0.0;
        for earlier in 0..=position {
            let block = &self.blocks[table[earlier / BLOCK_TOKENS] as usize];
            let token = earlier % BLOCK_TOKENS;
            let key = |dim| self.load(block, self.locate(true, kv_head, token, dim));
            let score: f32 = query
                .iter()
                .enumerate()
                .map(|(dim, value)| value * key(dim))
                .sum();
            let weight = f64::from(score * self.attention.scale).exp();
            total += weight;
            for (dim, sum) in sums.iter_mut().enumerate() {
                *sum +=
                    weight * f64::from(self.load(block, self.locate(false, kv_head, token, dim)));
            }
        }
        sums.into_iter().map(|sum| (sum / total) as f32).collect()
    }

    fn feed_forward(&self, x: &mut [f32]) {
        let input = self.weights.norm(self.id(&in_layer(0, FFN_NORM)), x);
        let Some(experts) = self.spec.experts() else {
            return self.add(x, &self.mlp(&input, |part| in_layer(0, part)), 1.0);
        };
        let scores = self.times(&in_layer(0, FFN_ROUTER), &input);
        let mut chosen: Vec<_> = scores.into_iter().map(f32::exp).enumerate().collect();
        chosen.sort_by(|a, b| b.1.total_cmp(&a.1));
        chosen.truncate(experts.used);
        let total: f32 = chosen.iter().map(|(_, weight)| weight).sum();
        for (expert, weight) in chosen {
            self.add(
                x,
                &self.mlp(&input, |part| in_expert(0, expert, part)),
                weight / total,
            );
        }
    }

    fn mlp(&self, input: &[f32], name: impl Fn(&str) -> String) -> Vec<f32> {
        let gate = self.times(&name(FFN_GATE), input);
        let up = self.times(&name(FFN_UP), input);
        let hidden: Vec<_> = gate
            .iter()
            .zip(up)
            .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
            .collect();
        self.times(&name(FFN_DOWN), &hidden)
    }

    fn add(&self, x: &mut [f32], output: &[f32], weight: f32) {
        for (x, value) in x.iter_mut().zip(output) {
            *x += weight * self.spec.residual_scale * value;
        }
    }
}

fn rotate(rope: &Rope, position: usize, head: &mut [f32]) {
    for pair in 0..rope.dims / 2 {
        let frequency = rope.theta.powf(-2.0 * pair as f32 / rope.dims as f32);
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let [first, second] = match rope.pairing {
            RopePairing::Adjacent => [2 * pair, 2 * pair + 1],
            RopePairing::Halves => [pair, pair + rope.dims / 2],
        };
        let rotated = head[first] * cos - head[second] * sin;
        head[second] = head[second] * cos + head[first] * sin;
        head[first] = rotated;
    }
}
