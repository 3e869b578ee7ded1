//! The memory that a vision tower takes while it encodes, beside the pages of its weights.

use std::sync::Arc;

use jitllm_container::Tensor;
use jitllm_model::{BLOCK_TOKENS, BatchLimits, ModelSpec, Program};

use crate::cpu::cpu_scratch_bytes;
use crate::gpu::GpuFootprint;
use crate::host::SCRATCH_SHARE;
use crate::split::Stage;

/// The patches in one piece: enough to outweigh reading the weights, or a trip to a device.
const CPU_ROWS: usize = 256;
const GPU_ROWS: usize = 1024;

pub struct TowerPlan {
    /// Its context is the most patches of a tile that there is room for.
    pub program: Arc<Program>,
    /// The most patches in one piece, which are those of whole tokens.
    pub rows: usize,
    pub kv_blocks: usize,
    pub host_bytes: u64,
}

impl TowerPlan {
    /// For tiles of up to `patches`. `None` for a model that cannot see.
    pub fn new(
        spec: &ModelSpec,
        patches: usize,
        threads: usize,
        budget: u64,
        on_gpu: bool,
    ) -> Option<Self> {
        let per_token = spec.vision.as_ref()?.tower.patches_per_token();
        let program = Program {
            context: patches,
            ..Program::of_tower(spec)?
        };
        let scratch_bytes = |rows| cpu_scratch_bytes(&program, rows, threads);
        let mut rows = patches.min(if on_gpu { GPU_ROWS } else { CPU_ROWS });
        while rows > BLOCK_TOKENS && scratch_bytes(rows) as u64 > budget / SCRATCH_SHARE {
            rows /= 2;
        }
        let rows = rows.next_multiple_of(per_token);
        let kv_blocks = patches.div_ceil(BLOCK_TOKENS);
        let kv_bytes = usize::from(!on_gpu) * kv_blocks * program.kv.whole_block().block_bytes();
        let stream_bytes = 4 * patches * (program.width + program.buffer_widths().token_inputs);
        let host_bytes = scratch_bytes(rows) + program.vector_bytes() + kv_bytes + stream_bytes;
        Some(Self {
            program: Arc::new(program),
            rows,
            kv_blocks,
            host_bytes: host_bytes as u64,
        })
    }

    pub fn limits(&self) -> BatchLimits {
        BatchLimits {
            tokens: self.rows,
            chunk_tokens: self.rows,
        }
    }

    pub fn stage(&self, adapter: usize) -> Stage {
        Stage::new(adapter, 0..self.program.layers(), 0)
    }

    /// With all layers on one device. `tensors` are the tower's.
    pub fn device_bytes(&self, tensors: &[Tensor]) -> u64 {
        let in_layers = tensors
            .iter()
            .filter(|tensor| tensor.plan.name.contains(".blk."));
        // A norm's vectors go up once for each use.
        let bytes = |tensor: &Tensor| {
            tensor.bytes().next_multiple_of(128) * if tensor.plan.rows == 1 { 3 } else { 1 }
        };
        let none = || vec![0; self.program.layers()];
        let weights = in_layers.map(bytes).sum();
        let footprint =
            GpuFootprint::with_weights(&self.program, self.limits(), [none(), none()], weights);
        footprint.bytes(&self.stage(0), self.kv_blocks)
    }
}
