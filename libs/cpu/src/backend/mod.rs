//! Runs a program's ops on the CPU. [`Step::run`] has one line for each op.

mod attention;
mod buffers;
mod embed;
mod expert_guess;
mod experts;
mod head;
mod kv_pool;
mod latent;
mod norm;
mod prediction;
mod profile;
mod project;
mod recurrent;
mod routing;
mod step;
mod tower;
mod vision;
mod weights;

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use buffers::Buffers;
use jitllm_container::Tensor;
use jitllm_model::ops::ExpertBank;
use jitllm_model::{Activations, Backend, BackendError, Batch, GroupBlock, Program, RoutedRows};
use jitllm_sys::mapping::Mapping;
use jitllm_sys::pool::Pool;
use kv_pool::KvPool;
use profile::Profile;
use step::Step;
pub use tower::CpuTower;
use weights::Tensors;
pub use weights::{PageLease, PagedWeights};

use crate::Cpu;

#[derive(Clone, Copy)]
pub struct CpuSettings {
    pub cpu: Cpu,
    pub threads: usize,
    /// The most in one step.
    pub tokens: usize,
    /// The most that the KV pool may come to have.
    pub kv_blocks: usize,
}

#[derive(Debug)]
pub enum StartError {
    Threads(io::Error),
    KvPool(io::Error),
    Weights(BackendError),
}

/// It runs the embedding and the first layers, and the head unless a GPU does.
pub struct CpuBackend<W> {
    program: Arc<Program>,
    cpu: Cpu,
    pool: Pool,
    pages: W,
    tensors: Tensors,
    layers: usize,
    kv: KvPool,
    buffers: Buffers,
    profile: Profile,
}

impl<W: PagedWeights> CpuBackend<W> {
    /// With all layers. `tensors` are the program's, in its order, and lie in `pages`.
    pub fn new(
        program: Arc<Program>,
        tensors: Vec<Tensor>,
        pages: W,
        settings: CpuSettings,
    ) -> Result<Self, StartError> {
        Ok(Self {
            cpu: settings.cpu,
            pool: Pool::new(settings.threads).map_err(StartError::Threads)?,
            tensors: Tensors::load(tensors, &pages).map_err(StartError::Weights)?,
            pages,
            layers: program.layers(),
            kv: KvPool::new(&program, settings.kv_blocks).map_err(StartError::KvPool)?,
            buffers: Buffers::new(&program, settings),
            profile: Profile::new(),
            program,
        })
    }

    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    pub fn pages(&self) -> &W {
        &self.pages
    }

    pub fn tensors(&self) -> &[Tensor] {
        self.tensors.all()
    }

    pub fn thread_pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    /// From now on it runs only the first `layers`. This empties every KV block.
    pub fn set_layers(&mut self, layers: usize) {
        self.layers = layers;
        self.kv.set_layers(&self.program.kv, layers);
    }

    /// Moves the KV pool to `memory`, whose contents its blocks then have. It must have room for the
    /// largest pool.
    pub fn set_kv_memory(&mut self, memory: Mapping) {
        self.kv.set_memory(memory);
    }

    /// What a KV block takes of the host's memory.
    pub fn block_bytes(&self) -> usize {
        self.kv.block_bytes()
    }

    /// Has a thread on these `cpus` get the memory of the first `count` KV blocks from the system.
    pub fn prepare_blocks_ahead(&mut self, count: usize, cpus: &[usize]) {
        self.kv.prepare_ahead(count, cpus);
    }

    pub fn is_preparing_block(&self, block: u32) -> bool {
        self.kv.is_being_prepared(block)
    }

    /// Returns the memory of all KV blocks but the first `count` to the system.
    pub fn free_blocks_after(&mut self, count: usize) {
        self.kv.free_after(count);
    }

    /// Runs a layer's experts for a GPU that has the rest of the layer.
    pub fn run_experts(
        &mut self,
        bank: &ExpertBank,
        routed: RoutedRows,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), BackendError> {
        self.pages.take_turn();
        self.step(batch, activations).experts_for_gpu(bank, routed)
    }

    /// The time spent in each kind of work since the previous call.
    pub fn take_profile(&mut self) -> Vec<(&'static str, Duration)> {
        self.profile.take()
    }

    fn step<'a>(&'a mut self, batch: &'a Batch, activations: &'a mut Activations) -> Step<'a, W> {
        self.profile.resume();
        self.buffers.attention.begin_step();
        Step {
            program: &self.program,
            cpu: self.cpu,
            pool: &mut self.pool,
            pages: &self.pages,
            tensors: &self.tensors,
            kv: &mut self.kv,
            buffers: &mut self.buffers,
            profile: &mut self.profile,
            batch,
            activations,
            rows: batch.tokens.len(),
            chunks: Cow::Borrowed(&batch.chunks),
            pending: None,
            later_segments: &[],
        }
    }
}

impl<W: PagedWeights> Backend for CpuBackend<W> {
    fn run(
        &mut self,
        segments: Range<usize>,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), BackendError> {
        // Beside a GPU that has all the layers, the CPU does too little to wait for its turn.
        let takes_turns = self.layers > 0;
        self.kv.prepare_step(&self.program.kv, &batch.chunks);
        let mut step = self.step(batch, activations);
        let program = step.program;
        let reaches_head = segments.contains(&program.head());
        step.later_segments = &program.segments[segments];
        while let Some(segment) = step.later_segments.split_off_first() {
            if takes_turns {
                step.pages.take_turn();
            }
            let ops = segment.ops_of(batch.part);
            for (index, op) in ops.iter().enumerate() {
                step.run(op, &ops[index + 1..])?;
                if step.rows == 0 {
                    return Ok(());
                }
            }
        }
        if !reaches_head {
            step.add_pending();
        }
        Ok(())
    }

    fn copy_block(&mut self, from: u32, to: u32) {
        self.kv.copy(from, to);
    }

    fn read_blocks(&mut self, blocks: &[GroupBlock], out: &mut [u8]) -> Result<(), BackendError> {
        for part in self.program.kv.parts(blocks, 0..self.layers) {
            out[part.bytes.clone()].copy_from_slice(self.kv.part_mut(&part));
        }
        Ok(())
    }

    fn write_blocks(&mut self, blocks: &[GroupBlock], contents: &[u8]) -> Result<(), BackendError> {
        for part in self.program.kv.parts(blocks, 0..self.layers) {
            self.kv.prepare(part.block);
            self.kv
                .part_mut(&part)
                .copy_from_slice(&contents[part.bytes]);
        }
        Ok(())
    }
}
