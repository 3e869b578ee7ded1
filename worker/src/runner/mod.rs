//! The model runner, which takes a batch through the CPU backend and then through each GPU's.

mod block_store;
mod exchange;
mod placement;
#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use block_store::DiskTier;
pub use exchange::Exchange;
use jitllm_container::Tensor;
use jitllm_cpu::{CpuBackend, CpuSettings, PagedWeights};
use jitllm_gpu::{Counts, GpuBackend, Purpose};
use jitllm_model::{
    Activations, Backend, BackendError, Batch, BatchLimits, GroupBlock, Output, Program, Rows,
};
use jitllm_planner::Placement;
pub use placement::HostWeights;

use crate::Error;

pub struct ModelRunner<W> {
    pub program: Arc<Program>,
    pub cpu: CpuBackend<W>,
    /// One for each stage of the placement.
    pub gpus: Vec<GpuBackend>,
    pub disk: Option<DiskTier>,
    pub exchange: Option<Exchange>,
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

/// Those of a file's tensors that a program names, in its order.
pub fn tensors_of(program: &Program, all: &[Tensor]) -> Vec<Tensor> {
    let by_name: HashMap<_, _> = all
        .iter()
        .map(|tensor| (&tensor.plan.name, tensor))
        .collect();
    let wanted = program.tensors.iter();
    wanted.map(|wanted| by_name[&wanted.name].clone()).collect()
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
        let tensors = tensors_of(&program, tensors);
        Ok(Self {
            cpu: CpuBackend::new(program.clone(), tensors, pages, settings)?,
            gpus: Vec::new(),
            disk: None,
            exchange: None,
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
        self.activations.begin(batch);
        let width = self.program.width;
        let first = batch.images.first();
        let embeddings = first.map_or(0, |own| own.embeddings.len() / own.rows.len() / width);
        let mut done = 0;
        // What a tower's taps made joins the stream after the first layers. That is done on the
        // host, so that text pays nothing for it.
        for index in 1..embeddings {
            let end = self.program.segments_of(0..index).end;
            self.run(done..end, batch)?;
            for (row, values) in batch.images.iter().flat_map(|own| own.each(index, width)) {
                let stream = &mut self.activations.stream.row_mut(row)[..width];
                self.cpu.cpu().add_scaled(stream, values, 1.0);
            }
            done = end;
        }
        self.run(done..self.program.segments.len(), batch)?;
        Ok(std::mem::take(&mut self.activations.outputs))
    }

    /// The floats for each token that one segment hands to the next.
    pub fn handed_width(&self) -> usize {
        self.program.width + self.program.buffer_widths().token_inputs
    }

    /// Runs one segment of a batch that has no outputs. Other steps may run before the next
    /// segment, since `rows` keeps what that needs.
    pub fn run_segment(
        &mut self,
        index: usize,
        batch: &Batch,
        rows: &mut [f32],
    ) -> Result<(), Error> {
        let widths = [self.program.width, self.handed_width()];
        self.activations.begin(batch);
        self.activations.load(rows, widths);
        self.run(index..index + 1, batch)?;
        self.activations.save(rows, widths);
        Ok(())
    }

    /// Runs each of these segments on the backend that has it.
    fn run(&mut self, segments: Range<usize>, batch: &Batch) -> Result<(), Error> {
        let activations = &mut self.activations;
        let Range {
            start: mut done,
            end,
        } = segments;
        let on_cpu = self
            .gpus
            .first()
            .map_or(end, |gpu| gpu.segments().start.min(end));
        if done < on_cpu {
            self.cpu.run(done..on_cpu, batch, activations)?;
            done = on_cpu;
        }
        for gpu in &mut self.gpus {
            let own = done..gpu.segments().end.min(end);
            if own.is_empty() {
                continue;
            }
            done = own.end;
            let began = Instant::now();
            let mut on_host = Duration::ZERO;
            let result = if gpu.stage().host_experts == 0 {
                let run = || gpu.run(own, batch, activations);
                self.cpu.pages().lend_cores(run)
            } else {
                gpu.run_with_host(own, batch, activations, &mut |bank, routed, activations| {
                    let began = Instant::now();
                    let result = self.cpu.run_experts(bank, routed, batch, activations);
                    on_host += began.elapsed();
                    result
                })
            };
            result.map_err(|error| gpu_error(gpu, error))?;
            *self.gpu_times.entry(gpu.adapter().index).or_default() += began.elapsed() - on_host;
        }
        // Embeddings are pooled on the CPU, wherever the last layer is.
        if done < end {
            self.cpu.run(done..end, batch, activations)?;
        }
        Ok(())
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
