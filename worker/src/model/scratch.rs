//! The buffers of a step, made once for the largest.

use std::sync::Mutex;

use jitllm_container::ModelSpec;
use jitllm_cpu::attention::{Attention, KvShape};
use jitllm_cpu::matmul::Input;
use jitllm_cpu::{Cpu, LANES, Rows};

use super::routing::Routing;
use crate::sampler::Sampler;

/// Rows of logits computed at once. A row is as wide as the vocabulary, so a whole batch would be large.
pub const LOGIT_ROWS: usize = 32;

/// The most that one step holds.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub tokens: usize,
    pub context: usize,
    pub threads: usize,
}

impl Capacity {
    pub fn on_device(self) -> jitllm_gpu::Capacity {
        jitllm_gpu::Capacity {
            tokens: self.tokens,
            context: self.context,
        }
    }
}

/// Where results start in a row that several matrices share. Each is padded to whole panels.
#[derive(Clone, Copy)]
pub struct Columns {
    pub keys: usize,
    pub values: usize,
    pub qkv_end: usize,
    pub up: usize,
}

impl Columns {
    pub fn of(spec: &ModelSpec) -> Self {
        let keys = (spec.heads * spec.head_size).next_multiple_of(LANES);
        let kv = (spec.kv_heads * spec.head_size).next_multiple_of(LANES);
        Self {
            keys,
            values: keys + kv,
            qkv_end: keys + 2 * kv,
            up: spec.ffn_width.next_multiple_of(LANES),
        }
    }
}

pub fn kv_shape(spec: &ModelSpec) -> KvShape {
    KvShape {
        layers: spec.layers,
        kv_heads: spec.kv_heads,
        head_size: spec.head_size,
    }
}

pub struct Scratch {
    /// The residual stream: tokens × width.
    pub x: Rows,
    /// Each token's RoPE tables.
    pub rope: Rows,
    /// What the next product multiplies: tokens × the widest input.
    pub input: Input,
    /// The same for experts, with a row for each pair of token and expert.
    pub routed: Input,
    /// Queries, keys and values; router scores; or gate and up.
    pub wide: Rows,
    /// A block's output, before it joins `x`.
    pub delta: Rows,
    pub logits: Rows,
    pub attention: Attention,
    pub routing: Routing,
    /// One for each thread.
    pub samplers: Vec<Mutex<Sampler>>,
}

/// Rows and width of each buffer above, in order.
fn shapes(spec: &ModelSpec, tokens: usize) -> [(usize, usize); 7] {
    let columns = Columns::of(spec);
    let (pairs, scores) = spec
        .experts
        .map_or((0, 0), |experts| (tokens * experts.used, experts.count));
    [
        (tokens, spec.width),
        (tokens, spec.rope_floats()),
        (tokens, spec.width.max(columns.keys).max(spec.ffn_width)),
        (pairs, spec.width.max(spec.ffn_width)),
        (
            tokens.max(pairs),
            columns.qkv_end.max(2 * columns.up).max(scores),
        ),
        (tokens.max(pairs), spec.width),
        (
            if spec.traits.pooling.is_some() {
                0
            } else {
                tokens.min(LOGIT_ROWS)
            },
            spec.vocab_size,
        ),
    ]
}

impl Scratch {
    pub fn new(cpu: Cpu, spec: &ModelSpec, capacity: Capacity) -> Self {
        let [x, rope, input, routed, wide, delta, logits] = shapes(spec, capacity.tokens);
        let [x, rope, wide, delta, logits] =
            [x, rope, wide, delta, logits].map(|(rows, width)| Rows::new(rows, width));
        let [input, routed] = [input, routed].map(|(rows, width)| Input::new(rows, width));
        let mut attention = Attention::new(
            cpu,
            kv_shape(spec),
            spec.heads,
            spec.scales.attention,
            capacity.threads,
        );
        attention.looks_ahead = spec.traits.encoder;
        let samplers = (0..capacity.threads).map(|_| Mutex::default()).collect();
        Self {
            x,
            rope,
            input,
            routed,
            wide,
            delta,
            logits,
            attention,
            samplers,
            routing: Routing::default(),
        }
    }

    pub fn bytes(
        spec: &ModelSpec,
        Capacity {
            tokens,
            context,
            threads,
        }: Capacity,
    ) -> usize {
        let [x, rope, input, routed, wide, delta, logits] = shapes(spec, tokens);
        [x, rope, wide, delta, logits]
            .map(|(rows, width)| Rows::bytes(rows, width))
            .iter()
            .sum::<usize>()
            + [input, routed]
                .map(|(rows, width)| Input::bytes(rows, width))
                .iter()
                .sum::<usize>()
            + threads * Sampler::bytes(spec.vocab_size)
            + Attention::bytes(kv_shape(spec), spec.heads, threads, tokens, context)
    }
}

/// Prompt tokens in a step, enough to outweigh reading the weights. Each expert sees only a share of them.
pub fn chunk_tokens(spec: &ModelSpec) -> usize {
    if spec.experts.is_some() { 512 } else { 256 }
}
