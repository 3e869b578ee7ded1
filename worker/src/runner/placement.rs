//! Moves a model runner's layers between the CPU and GPUs.

use std::sync::Arc;

use jitllm_container::{Extent, Tensor};
use jitllm_cpu::{KERNEL_VERSION, PageLease, PagedWeights};
use jitllm_gpu::{Counts, GpuBackend, WeightReader};
use jitllm_model::{BackendError, BatchLimits, Program, TensorId};
use jitllm_planner::{Placement, Stage};

use super::{ModelRunner, gpu_error};
use crate::Error;

impl<W: PagedWeights> ModelRunner<W> {
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// Moves layers, and empties every KV block. After an error, the runner is of no use until
    /// this is called again.
    pub fn set_placement(&mut self, placement: Placement) -> Result<(), Error> {
        self.cpu
            .set_layers(self.program.layers() - placement.gpu_layers());
        self.placement = placement;
        // All that leaves goes first, so that no device holds more than the larger of its two
        // shares.
        let mut kept = Vec::new();
        for mut gpu in std::mem::take(&mut self.gpus) {
            let stage = self
                .placement
                .stages
                .iter()
                .find(|stage| stage.adapter == gpu.adapter().index);
            if stage.is_some_and(|stage| gpu.keep(stage).is_ok()) {
                kept.push(gpu);
            } else {
                self.past_counts = self.past_counts.plus(gpu.counts());
                gpu.close();
            }
        }
        let stages = self.placement.stages.clone();
        let result = stages
            .into_iter()
            .try_for_each(|stage| self.load_stage(stage, &mut kept));
        // After a failure, those that were not reached keep their weights for the next try.
        self.gpus.append(&mut kept);
        result
    }

    pub fn open_gpu(
        &self,
        adapter: usize,
        program: Arc<Program>,
        limits: BatchLimits,
    ) -> Result<GpuBackend, Error> {
        let opened = GpuBackend::open(adapter, program, limits, self.purpose);
        let gpu = opened.map_err(|error| Error::Device {
            adapter,
            allocated: 0,
            error,
        })?;
        let device = gpu.adapter().id();
        match gpu.checks.failure() {
            Some(why) => {
                tracing::warn!("{device} computes wrongly, so its times mean little: {why}")
            }
            None => gpu
                .checks
                .warnings(&device)
                .for_each(|one| tracing::warn!("{one}")),
        }
        Ok(gpu)
    }

    fn load_stage(&mut self, stage: Stage, kept: &mut Vec<GpuBackend>) -> Result<(), Error> {
        let gpu = match kept
            .iter()
            .position(|gpu| gpu.adapter().index == stage.adapter)
        {
            Some(index) => kept.remove(index),
            None => self.open_gpu(stage.adapter, self.program.clone(), self.limits)?,
        };
        let gpu = self.gpus.push_mut(gpu);
        let (tensors, pages) = (self.cpu.tensors(), self.cpu.pages());
        gpu.load(&HostWeights { tensors, pages }, stage)
            .and_then(|()| gpu.grow_pool(self.placement.kv_blocks))
            .and_then(|()| gpu.warm_up())
            .map_err(|error| gpu_error(gpu, error))
    }

    /// Blocks keep their contents.
    pub fn grow_gpu_pools(&mut self, blocks: usize) -> Result<(), Error> {
        self.placement.kv_blocks = blocks;
        for gpu in &mut self.gpus {
            gpu.grow_pool(blocks)
                .map_err(|error| gpu_error(gpu, error))?;
        }
        Ok(())
    }

    /// Of all GPUs together, since the start.
    pub fn gpu_counts(&self) -> Counts {
        self.gpus
            .iter()
            .map(GpuBackend::counts)
            .fold(self.past_counts, Counts::plus)
    }

    /// A text that changes with anything about the runner that changes the bits of a KV block.
    pub fn arithmetic_id(&self) -> String {
        let mut id = format!(
            "{KERNEL_VERSION} {} {:?}",
            self.cpu.cpu().name(),
            self.program.kv.groups()
        );
        for gpu in &self.gpus {
            let adapter = gpu.adapter();
            id += &format!(
                ", {:?} less {} on {} {} {:?} {:?}",
                gpu.layers(),
                gpu.stage().host_experts,
                adapter.name,
                adapter.driver,
                adapter.features,
                gpu.checks.chosen
            );
        }
        id
    }
}

/// A GPU uploads its weights from the pages that the CPU would read.
pub struct HostWeights<'a, W> {
    pub tensors: &'a [Tensor],
    pub pages: &'a W,
}

impl<W: PagedWeights> WeightReader for HostWeights<'_, W> {
    fn tensor(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.0]
    }

    fn read(
        &self,
        extent: Extent,
        len: usize,
        take: &mut dyn FnMut(&[u8]) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        self.pages.advance_to(extent.page);
        take(self.pages.lease(extent.page)?.bytes(extent, len))
    }
}
