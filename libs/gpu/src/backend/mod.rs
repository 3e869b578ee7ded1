//! Some consecutive layers on one device: loading them, and keeping their KV blocks.

mod step;
mod transfer;

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jitllm_devices::{Adapter, KernelChecks};
use jitllm_model::ops::ExpertBank;
use jitllm_model::{
    Activations, Backend, Batch, BatchLimits, GroupBlock, Op, Part, Program, RoutedRows,
    SampleRequest,
};
use jitllm_planner::Stage;
use jitllm_planner::gpu::BufferSizes;
use wgpu::{Buffer, BufferUsages as Usage};

use crate::Error;
use crate::buffers::Buffers;
use crate::check::{check_kernels, variants_in_use};
use crate::device::{Counts, Device};
use crate::head::Head;
use crate::kv_pool::KvPool;
use crate::loader::{Loader, WeightReader};
use crate::norm::NormKernel;
use crate::ops::{LoadedOp, load_ops};
use crate::plan::PlanShape;
use crate::timer::Timer;
use crate::work::Width;

const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

/// Runs a layer's routed experts on the host, in the middle of a step.
pub type ExpertHost<'a> =
    dyn FnMut(&ExpertBank, RoutedRows, &mut Activations) -> Result<(), Error> + 'a;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Answers,
    /// Only times count, so a device that computes wrongly is used all the same.
    Timing,
}

/// After a failure of the device, it only returns that error, and is to be closed.
pub struct GpuBackend {
    program: Arc<Program>,
    limits: BatchLimits,
    sizes: BufferSizes,
    plan_shape: PlanShape,
    buffers: Buffers,
    read_back: Buffer,
    stage: Stage,
    /// By their index in the program.
    segments: BTreeMap<(Part, usize), Vec<LoadedOp>>,
    head: Option<Head>,
    /// Adds the last pending output, for a residual stream that goes on elsewhere.
    last_addition: Option<NormKernel>,
    pool: Option<KvPool>,
    staging: Vec<u32>,
    pub checks: KernelChecks,
    timer: Option<Timer>,
    /// In the last step.
    pub dispatches: usize,
    device: Device,
}

fn not_loaded() -> Error {
    Error::DeviceFailed("it has no layers or no KV pool".into())
}

impl GpuBackend {
    /// Opens the adapter with this index, with no layers yet. On its first use, that checks its
    /// kernels.
    pub fn open(
        index: usize,
        program: Arc<Program>,
        limits: BatchLimits,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let checks = check_kernels(index)?;
        if let Some(why) = checks.failure().filter(|_| purpose == Purpose::Answers) {
            return Err(Error::DeviceFailed(why));
        }
        let mut device = Device::open(index)?;
        device.variants = variants_in_use(&checks, device.features);
        Ok(Self {
            checks,
            ..Self::on(device, program, limits)?
        })
    }

    pub(crate) fn on(
        device: Device,
        program: Arc<Program>,
        limits: BatchLimits,
    ) -> Result<Self, Error> {
        let sizes = BufferSizes::new(&program, limits);
        Ok(Self {
            plan_shape: PlanShape::of(&program, &device),
            buffers: Buffers::new(&device, &sizes)?,
            read_back: device.allocate(sizes.read_back, Usage::MAP_READ | Usage::COPY_DST)?,
            stage: Stage {
                adapter: device.adapter.index,
                layers: 0..0,
                host_experts: 0,
            },
            segments: BTreeMap::new(),
            head: None,
            last_addition: None,
            pool: None,
            staging: Vec::new(),
            checks: KernelChecks::default(),
            timer: None,
            dispatches: 0,
            program,
            limits,
            sizes,
            device,
        })
    }

    pub fn adapter(&self) -> &Adapter {
        &self.device.adapter
    }

    pub fn layers(&self) -> Range<usize> {
        self.stage.layers.clone()
    }

    pub fn stage(&self) -> &Stage {
        &self.stage
    }

    /// The program's segments that it has: its layers', and the head if that samples.
    pub fn segments(&self) -> Range<usize> {
        let Range { start, end } = self.program.segments_of(self.layers());
        start..end + usize::from(self.head.is_some())
    }

    pub fn counts(&self) -> Counts {
        self.device.counts()
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.device.allocated_bytes()
    }

    /// Drops it on another thread, because that waits for a device which may never answer.
    pub fn close(self) {
        let (done, closed) = std::sync::mpsc::sync_channel(1);
        let close = move || done.send(jitllm_sys::panics::contain(|| drop(self)));
        let _ = std::thread::Builder::new().spawn(close);
        let _ = closed.recv_timeout(CLOSE_DEADLINE);
    }

    /// Frees the KV pool, and all weights that are not the same in this stage.
    pub fn keep(&mut self, stage: &Stage) -> Result<(), Error> {
        let device = &self.device;
        device.check()?;
        let layers = &stage.layers;
        let kept = self.program.segments_of(layers.clone());
        let on_host = self.program.segments_of(stage.host_expert_layers());
        let must_go = |(_, index): &(Part, usize), ops: &mut Vec<LoadedOp>| {
            let is_misplaced = |op: &LoadedOp| match op {
                LoadedOp::Experts(_) => on_host.contains(index),
                LoadedOp::HostExperts(_) => !on_host.contains(index),
                _ => false,
            };
            !kept.contains(index) || ops.iter().any(is_misplaced)
        };
        for (_, ops) in self.segments.extract_if(.., must_go) {
            for buffer in ops.iter().flat_map(LoadedOp::weights) {
                device.free(buffer);
            }
        }
        if let Some(head) = self.head.take_if(|_| layers.end < self.program.layers()) {
            for buffer in head.weights() {
                device.free(buffer);
            }
        }
        if let Some(pool) = self.pool.take() {
            pool.free(device);
        }
        device.submit(device.encoder(), &[])
    }

    /// Uploads what it lacks of the stage. The model's last layer brings the head.
    pub fn load(&mut self, weights: &dyn WeightReader, stage: Stage) -> Result<(), Error> {
        let program = &self.program;
        let layers = &stage.layers;
        let on_host = program.segments_of(stage.host_expert_layers());
        let mut loader = Loader::new(&self.device, &self.buffers, program, weights);
        for index in program.segments_of(layers.clone()) {
            loader.has_host_experts = on_host.contains(&index);
            for part in [Part::Model, Part::Prediction] {
                if let Entry::Vacant(entry) = self.segments.entry((part, index)) {
                    entry.insert(load_ops(&loader, program.segments[index].ops_of(part))?);
                }
            }
        }
        if layers.end == program.layers()
            && self.head.is_none()
            && let [
                ..,
                Op::Sample {
                    norm,
                    logits,
                    scaling,
                },
            ] = &program.segments[program.head()].ops[..]
        {
            self.head = Some(Head::load(&loader, norm.as_ref(), logits, *scaling)?);
        }
        self.last_addition = Some(NormKernel::load(&loader, None, std::iter::empty())?);
        self.stage = stage;
        Ok(())
    }

    /// Makes or enlarges the KV pool. Blocks keep their contents.
    pub fn grow_pool(&mut self, blocks: usize) -> Result<(), Error> {
        let old = self.pool.take();
        let pool = KvPool::new(
            &self.device,
            &self.program,
            &self.sizes,
            self.layers(),
            blocks,
            old,
        )?;
        let ops = self.segments.values_mut().flatten();
        for kernel in ops.flat_map(LoadedOp::cache_kernels) {
            kernel.bind(&self.device, &self.buffers, &pool)?;
        }
        self.pool = Some(pool);
        Ok(())
    }

    /// Runs every kernel once, since some drivers compile on first use. This overwrites the first
    /// blocks.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        let mut activations = Activations::new(&self.program, 2);
        let tables = self.program.kv.trial_tables();
        self.copy_block(0, 0);
        let host: &mut ExpertHost = &mut |_, _, _| Ok(());
        for width in Width::ALL {
            // Two tokens take attention's kernel for prompts.
            let len = if width == Width::Four {
                self.limits.tokens.min(2)
            } else {
                1
            };
            let mut batch = Batch::default();
            batch.push(&[0, 0][..len], 0, &tables);
            batch.request(0, SampleRequest::GREEDY);
            activations.begin(&batch);
            self.step(self.segments(), &batch, &mut activations, host, Some(width))?;
            if self.program.predicts() {
                batch.part = Part::Prediction;
                self.step(self.segments(), &batch, &mut activations, host, Some(width))?;
            }
        }
        Ok(())
    }

    /// The same as [`Backend::run`], where some layers have their experts on the host.
    pub fn run_with_host(
        &mut self,
        segments: Range<usize>,
        batch: &Batch,
        activations: &mut Activations,
        host: &mut ExpertHost,
    ) -> Result<(), Error> {
        self.device.count_step();
        self.step(segments, batch, activations, host, None)
    }

    /// Times each kernel from now on, if the device can. That slows steps down.
    pub fn start_profile(&mut self) -> Result<(), Error> {
        self.timer = Timer::new(&self.device)?;
        Ok(())
    }

    pub fn end_profile(&mut self) -> Vec<(&'static str, Duration)> {
        self.timer
            .take()
            .map(|timer| timer.totals)
            .unwrap_or_default()
    }
}

impl Backend for GpuBackend {
    fn run(
        &mut self,
        segments: Range<usize>,
        batch: &Batch,
        activations: &mut Activations,
    ) -> Result<(), Error> {
        self.device.count_step();
        let no_host: &mut ExpertHost =
            &mut |_, _, _| Err(Error::DeviceFailed("its experts are on the host".into()));
        self.step(segments, batch, activations, no_host, None)
    }

    fn copy_block(&mut self, from: u32, to: u32) {
        if let Some(pool) = &mut self.pool {
            pool.queue_copy(from, to);
        }
    }

    fn read_blocks(&mut self, blocks: &[GroupBlock], out: &mut [u8]) -> Result<(), Error> {
        let parts = self.program.kv.parts(blocks, self.layers());
        if parts.is_empty() {
            return Ok(());
        }
        let pool = self.pool.as_mut().ok_or_else(not_loaded)?;
        pool.read(&self.device, &self.read_back, &parts, out)
    }

    fn write_blocks(&mut self, blocks: &[GroupBlock], contents: &[u8]) -> Result<(), Error> {
        let parts = self.program.kv.parts(blocks, self.layers());
        let pool = self.pool.as_mut().ok_or_else(not_loaded)?;
        pool.write(&self.device, &parts, contents)
    }
}
