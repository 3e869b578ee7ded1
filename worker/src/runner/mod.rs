//! The model runner, which takes a batch through the CPU backend and then through each GPU's.

mod block_store;
mod placement;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use block_store::DiskTier;
use jitllm_container::Tensor;
use jitllm_cpu::{CpuBackend, CpuSettings, PagedWeights};
use jitllm_gpu::{Counts, GpuBackend, Purpose};
use jitllm_model::{
    Activations, Backend, BackendError, Batch, BatchLimits, GroupBlock, Output, Program, Rows,
};
use jitllm_planner::Placement;

use crate::Error;

pub struct ModelRunner<W> {
    pub program: Arc<Program>,
    pub cpu: CpuBackend<W>,
    /// One for each stage of the placement.
    pub gpus: Vec<GpuBackend>,
    pub disk: Option<DiskTier>,
    /// Each adapter's time since this was last emptied.
    pub gpu_times: BTreeMap<usize, Duration>,
    pub purpose: Purpose,
    limits: BatchLimits,
    placement: Placement,
    activations: Activations,
    /// Of GPUs that are no longer in use.
    past_counts: Counts,
}

/// Says which device an error is from, unless it is not the device's fault.
pub fn gpu_error(gpu: &GpuBackend, error: BackendError) -> Error {
    match error {
        BackendError::WeightsUnavailable(_) | BackendError::WeightsUnreadable(_) => {
            Error::Weights(error)
        }
        BackendError::OutOfMemory | BackendError::DeviceFailed(_) => Error::Device {
            adapter: gpu.adapter().index,
            allocated: gpu.allocated_bytes(),
            error,
        },
    }
}

impl<W: PagedWeights> ModelRunner<W> {
    /// With all layers on the CPU. `tensors` must include every one that the program names.
    pub fn new(
        program: Arc<Program>,
        tensors: &[Tensor],
        pages: W,
        limits: BatchLimits,
        settings: CpuSettings,
    ) -> Result<Self, Error> {
        let by_name: HashMap<_, _> = tensors
            .iter()
            .map(|tensor| (&tensor.plan.name, tensor))
            .collect();
        let tensors = program
            .tensors
            .iter()
            .map(|wanted| by_name[&wanted.name].clone())
            .collect();

        Ok(Self {
            cpu: CpuBackend::new(program.clone(), tensors, pages, settings)?,
            gpus: Vec::new(),
            disk: None,
            gpu_times: BTreeMap::new(),
            purpose: Purpose::Answers,
            limits,
            placement: Placement::default(),
            activations: Activations::new(&program, limits.tokens),
            past_counts: Counts::default(),
            program,
        })
    }

    pub fn pages(&self) -> &W {
        self.cpu.pages()
    }

    /// What a prediction head reads for each row.
    pub fn states(&mut self) -> &mut Rows {
        &mut self.activations.states
    }

    /// Writes the batch's keys and values, and returns an output for each of its requests.
    pub fn forward(&mut self, batch: &Batch) -> Result<Vec<Output>, Error> {
        let activations = &mut self.activations;
        let end = self.program.segments.len();
        activations.begin(batch);

        let mut done = self.gpus.first().map_or(end, |gpu| gpu.segments().start);
        self.cpu.run(0..done, batch, activations)?;
        for gpu in &mut self.gpus {
            let began = Instant::now();
            let mut on_host = Duration::ZERO;
            let result = if gpu.stage().host_experts == 0 {
                let run = || gpu.run(gpu.segments(), batch, activations);
                self.cpu.pages().lend_cores(run)
            } else {
                gpu.run_with_host(
                    gpu.segments(),
                    batch,
                    activations,
                    &mut |bank, routed, activations| {
                        let began = Instant::now();
                        let result = self.cpu.run_experts(bank, routed, batch, activations);
                        on_host += began.elapsed();
                        result
                    },
                )
            };
            result.map_err(|error| gpu_error(gpu, error))?;
            *self.gpu_times.entry(gpu.adapter().index).or_default() += began.elapsed() - on_host;
            done = gpu.segments().end;
        }
        // Embeddings are pooled on the CPU, wherever the last layer is.
        if done < end {
            self.cpu.run(done..end, batch, activations)?;
        }
        Ok(std::mem::take(&mut activations.outputs))
    }

    /// Gathers a whole block for each of `blocks` from all backends.
    pub fn read_blocks(&mut self, blocks: &[GroupBlock], out: &mut [u8]) -> Result<(), Error> {
        self.on_each_backend(|backend| backend.read_blocks(blocks, out))
    }

    pub fn write_blocks(&mut self, blocks: &[GroupBlock], contents: &[u8]) -> Result<(), Error> {
        self.on_each_backend(|backend| backend.write_blocks(blocks, contents))
    }

    fn on_each_backend(
        &mut self,
        mut work: impl FnMut(&mut dyn Backend) -> Result<(), BackendError>,
    ) -> Result<(), Error> {
        work(&mut self.cpu)?;
        for gpu in &mut self.gpus {
            work(gpu).map_err(|error| gpu_error(gpu, error))?;
        }
        Ok(())
    }
}
