//! Runs a vision tower's program on a backend's threads and pages.

use std::borrow::Cow;
use std::sync::Arc;

use jitllm_container::Tensor;
use jitllm_model::{Activations, BackendError, Batch, Op, Program};

use super::buffers::Buffers;
use super::kv_pool::KvPool;
use super::step::Step;
use super::weights::{PagedWeights, Tensors};
use super::{CpuBackend, CpuSettings, StartError};

/// What a tower needs beside the language model's backend.
pub struct CpuTower {
    program: Arc<Program>,
    tensors: Tensors,
    kv: KvPool,
    buffers: Buffers,
}

impl<W: PagedWeights> CpuBackend<W> {
    /// For pieces of up to `rows` patches. `tensors` are the program's, in its order.
    pub fn open_tower(
        &self,
        program: Arc<Program>,
        tensors: Vec<Tensor>,
        rows: usize,
        kv_blocks: usize,
    ) -> Result<CpuTower, StartError> {
        let settings = CpuSettings {
            cpu: self.cpu,
            threads: self.pool.threads(),
            tokens: rows,
            kv_blocks,
        };
        Ok(CpuTower {
            tensors: Tensors::load(tensors, &self.pages).map_err(StartError::Weights)?,
            kv: KvPool::new(&program, kv_blocks).map_err(StartError::KvPool)?,
            buffers: Buffers::new(&program, settings),
            program,
        })
    }

    /// `ops` are those of one of the tower's segments or mergers.
    pub fn run_tower(
        &mut self,
        tower: &mut CpuTower,
        ops: &[Op],
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), BackendError> {
        self.pages.take_turn();
        self.profile.resume();
        tower.buffers.attention.begin_step();
        let mut step = Step {
            program: &tower.program,
            cpu: self.cpu,
            pool: &mut self.pool,
            pages: &self.pages,
            tensors: &tower.tensors,
            kv: &mut tower.kv,
            buffers: &mut tower.buffers,
            profile: &mut self.profile,
            batch,
            activations,
            rows: batch.tokens.len(),
            chunks: Cow::Borrowed(&batch.chunks),
            pending: None,
            later_segments: &[],
        };
        for (index, op) in ops.iter().enumerate() {
            step.run(op, &ops[index + 1..])?;
        }
        step.add_pending();
        Ok(())
    }
}
