//! How much of a device's memory some layers take, and how much they leave the host to read.

use jitllm_container::ModelFile;
use jitllm_model::{BatchLimits, Group, KvLayout, Program};

use super::{BufferSizes, kv_layer_bytes};
use crate::split::{Placement, Stage};

/// The host reads about this much in the time that it takes to hand a step to a GPU and back.
const ROUND_TRIP_BYTES: f64 = (3 << 20) as f64;

pub struct GpuFootprint {
    buffers: BufferSizes,
    kv: KvLayout,
    chunk_tokens: usize,
    /// Without their routed experts.
    layer_weights: Vec<u64>,
    expert_weights: Vec<u64>,
    /// The share of the experts that one token meets.
    routed_share: f64,
    head_weights: u64,
    largest_slot: usize,
}

impl GpuFootprint {
    pub fn of(file: &ModelFile, program: &Program, limits: BatchLimits) -> Self {
        let spec = file.spec();
        let count = spec.layers.len();
        let mut layers = vec![0; count];
        let mut experts = vec![0; count];
        let mut head = 0;
        for tensor in file.tensors() {
            // Vectors are padded on the device.
            let bytes = tensor.bytes().next_multiple_of(128);
            let is_predicting = tensor.plan.group.layer() == Some(count as u32);
            match tensor.plan.group {
                _ if is_predicting && !program.predicts() => {}
                // A prediction head goes wherever the last layer does.
                Group::Layer(layer) => layers[(count - 1).min(layer as usize)] += bytes,
                Group::Expert { layer, .. } => experts[(count - 1).min(layer as usize)] += bytes,
                Group::Embedding if !spec.has_tied_output() => {}
                Group::LayerInputs | Group::Vision => {}
                Group::Head if spec.pooling().is_some() => {}
                Group::Embedding | Group::Head => head += bytes,
            }
        }
        Self::with_weights(program, limits, [layers, experts], head)
    }

    pub fn with_weights(
        program: &Program,
        limits: BatchLimits,
        [layer_weights, expert_weights]: [Vec<u64>; 2],
        head_weights: u64,
    ) -> Self {
        let slots = program.kv.slots(0..program.layers(), kv_layer_bytes);
        let experts = program.buffer_widths().experts;
        Self {
            buffers: BufferSizes::new(program, limits),
            kv: program.kv.clone(),
            chunk_tokens: limits.chunk_tokens,
            layer_weights,
            expert_weights,
            routed_share: experts.map_or(0.0, |all| all.used as f64 / all.count as f64),
            head_weights,
            largest_slot: slots.bytes.into_iter().max().unwrap_or(0),
        }
    }

    pub fn layers(&self) -> usize {
        self.layer_weights.len()
    }

    pub(crate) fn has_experts(&self) -> bool {
        self.routed_share > 0.0
    }

    /// Weights, buffers, and a KV pool of `blocks`. The model's last layer brings the head.
    pub fn bytes(&self, stage: &Stage, blocks: usize) -> u64 {
        let layers = stage.layers.clone();
        if layers.is_empty() {
            return 0;
        }
        let head = if layers.end == self.layers() {
            self.head_weights
        } else {
            0
        };
        let experts = &self.expert_weights[stage.host_expert_layers().end..layers.end];
        let own = self.layer_weights[layers.clone()].iter().chain(experts);
        let weights = head + own.sum::<u64>();
        // The pool grows by copying one slot at a time, so one is counted twice.
        let block_bytes = self.kv.slots(layers, kv_layer_bytes).block_bytes() + self.largest_slot;
        let buffers = self.buffers.total() + 2 * self.buffers.table_bytes(blocks);
        weights + (blocks * block_bytes + buffers) as u64
    }

    /// What a token costs the host, in bytes read. That sets the pace beside any GPU.
    pub(crate) fn host_cost(&self, placement: &Placement) -> f64 {
        let host_layers = self.layers() - placement.gpu_layers();
        let head = u64::from(placement.stages.is_empty()) * self.head_weights;
        let dense = head + self.layer_weights[..host_layers].iter().sum::<u64>();
        let experts = &self.expert_weights[..host_layers + placement.host_expert_layers()];
        let round_trips = experts[host_layers..].iter().filter(|bytes| **bytes > 0);
        dense as f64
            + self.routed_share * experts.iter().sum::<u64>() as f64
            + ROUND_TRIP_BYTES * round_trips.count() as f64
    }

    /// The largest buffer that cannot be split.
    pub fn binding_bytes(&self, blocks: usize) -> u64 {
        let buffers = self.buffers.largest().max(self.buffers.table_bytes(blocks));
        buffers.max(blocks * self.largest_slot) as u64
    }

    pub(crate) fn can_split_at(&self, layer: usize) -> bool {
        self.kv.can_split_at(layer)
    }

    pub(crate) fn blocks_for(&self, tokens: usize) -> usize {
        self.kv.blocks_for(tokens, self.chunk_tokens)
    }

    pub(crate) fn tokens_in(&self, blocks: usize) -> usize {
        self.kv.tokens_in(blocks, self.chunk_tokens)
    }
}
