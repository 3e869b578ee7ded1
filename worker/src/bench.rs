//! The model runner alone, without the scheduler: for measuring its speed and its quality.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_container::ModelFile;
use jitllm_cpu::{Cpu, CpuSettings};
use jitllm_devices::KernelChecks;
use jitllm_gpu::{GpuBackend, Purpose};
use jitllm_model::{
    BLOCK_TOKENS, Batch, BatchLimits, BlockTable, KvGroup, KvType, ModelSpec, Output, Program,
    SampleRequest, SamplingParams,
};
use jitllm_planner::gpu::GpuFootprint;
use jitllm_planner::{DeviceSettings, PlacementReport, Placer, chunk_tokens, cpu_scratch_bytes};
use jitllm_sys::units::size;
use tokio::runtime::Handle;
use xxhash_rust::xxh3::xxh3_64;

use crate::Error;
use crate::devices::{self, DeviceManager};
use crate::pager::{Frames, OpenOptions, PagerSession};
use crate::runner::{ModelRunner, gpu_error};

pub struct Setup {
    pub threads: usize,
    pub maxmem_bytes: Option<u64>,
    pub kv_type: KvType,
    pub devices: DeviceSettings,
    pub streams: usize,
    pub context: usize,
    pub purpose: Purpose,
}

pub struct Timing {
    pub elapsed: Duration,
    /// On the host.
    pub operations: Vec<(&'static str, Duration)>,
}

/// A model with KV blocks for some streams. No window frees any, so a test can be repeated.
pub struct Bench {
    runner: ModelRunner<Frames>,
    pub placement: PlacementReport,
    streams: Vec<Vec<BlockTable>>,
    chunk_tokens: usize,
    _pager: PagerSession,
}

impl Bench {
    /// This blocks, while another thread drives `runtime`.
    pub fn open(
        runtime: Handle,
        pager: &str,
        file: &ModelFile,
        setup: Setup,
    ) -> Result<Self, Error> {
        let Setup {
            threads,
            maxmem_bytes,
            streams,
            context,
            ..
        } = setup;
        if file.spec().pooling().is_some() {
            let path = file.path().display();
            return Err(Error::Setting(format!(
                "{path} makes embeddings and no text; name another model"
            )));
        }
        let spec = ModelSpec {
            prediction_layer: None,
            ..file.spec().with_kv_type(setup.kv_type)
        };
        let program = Arc::new(Program::new(&spec, context));
        let chunk_tokens = chunk_tokens(file.spec());
        let limits = BatchLimits {
            tokens: chunk_tokens.max(streams),
            chunk_tokens,
        };
        let mut blocks = 0..;
        let mut table = |group: &KvGroup| {
            let count = match group.state.state_blocks() {
                0 => context.div_ceil(BLOCK_TOKENS),
                each => 2 * each,
            };
            blocks.by_ref().take(count).collect()
        };
        let streams = (0..streams)
            .map(|_| program.kv.groups().iter().map(&mut table).collect())
            .collect();
        let kv_blocks = blocks.start as usize;

        let selection = devices::select(setup.devices);
        let host_layers = if selection.candidates().is_empty() {
            kv_blocks
        } else {
            0
        };
        let mut kv_bytes = (host_layers * program.kv.whole_block().block_bytes()) as u64;
        let mut pager = PagerSession::connect(runtime, pager)?;
        let options = OpenOptions {
            maxmem_bytes,
            pin: false,
            reserve_bytes: cpu_scratch_bytes(&program, limits.tokens, threads) as u64 + kv_bytes,
            threads: Some(threads),
            patience: Duration::ZERO,
            keeps_state: false,
            predecessor: None,
            node: None,
        };
        let frames = pager.open(file, options)?.frames;
        let cpu = Cpu::select().map_err(Error::Setting)?;
        let settings = CpuSettings {
            cpu,
            threads,
            tokens: limits.tokens,
            kv_blocks,
        };
        let placer = Placer::new(
            GpuFootprint::of(file, &program, limits),
            selection,
            kv_blocks,
        );
        let mut runner = ModelRunner::new(program, file.tensors(), frames, limits, settings)?;
        runner.purpose = setup.purpose;
        let placement = place(&mut runner, &mut pager, placer, kv_blocks)?;
        let on_host = (kv_blocks * runner.cpu.block_bytes()) as u64;
        if !pager.resize(&mut kv_bytes, on_host)? {
            let needed = size(on_host);
            return Err(Error::Setting(format!(
                "there is no room for {needed} of KV; raise -host-mem"
            )));
        }
        Ok(Self {
            runner,
            placement,
            streams,
            chunk_tokens,
            _pager: pager,
        })
    }

    /// The time that `work` spends in each kernel of the devices. Timing them slows it down.
    pub fn profile_kernels(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<Timing, Error>,
    ) -> Result<Vec<(&'static str, Duration)>, Error> {
        let mut totals: Vec<(&str, Duration)> = Vec::new();
        if self.runner.gpus.is_empty() {
            return Ok(totals);
        }
        for gpu in &mut self.runner.gpus {
            gpu.start_profile().map_err(|error| gpu_error(gpu, error))?;
        }
        work(self)?;
        for (name, time) in self
            .runner
            .gpus
            .iter_mut()
            .flat_map(GpuBackend::end_profile)
        {
            match totals.iter_mut().find(|(known, _)| *known == name) {
                Some((_, total)) => *total += time,
                None => totals.push((name, time)),
            }
        }
        Ok(totals)
    }

    /// By the name of each device in use.
    pub fn kernel_checks(&self) -> impl Iterator<Item = (String, &KernelChecks)> {
        let gpus = self.runner.gpus.iter();
        gpus.map(|gpu| (gpu.adapter().id(), &gpu.checks))
    }

    pub fn cpu_tier(&self) -> &'static str {
        self.runner.cpu.cpu().name()
    }

    /// Feeds a stream `count` tokens from `position` on, with logits for the last.
    pub fn prefill(
        &mut self,
        stream: usize,
        position: usize,
        count: usize,
    ) -> Result<Timing, Error> {
        let tokens: Vec<_> = (position..position + count)
            .map(|position| self.token(stream, position))
            .collect();
        self.timed(|bench| {
            let mut done = 0;
            for chunk in tokens.chunks(bench.chunk_tokens) {
                let mut batch = Batch::default();
                batch.push(chunk, position + done, &bench.streams[stream]);
                done += chunk.len();
                if done == count {
                    batch.request(chunk.len() - 1, SampleRequest::GREEDY);
                }
                bench.runner.forward(&batch)?;
                bench.accept_states(stream);
            }
            Ok(())
        })
    }

    /// Takes `steps` steps of all streams from `position` on.
    pub fn decode(&mut self, position: usize, steps: usize) -> Result<Timing, Error> {
        self.timed(|bench| {
            for position in position..position + steps {
                let mut batch = Batch::default();
                for (stream, tables) in bench.streams.iter().enumerate() {
                    batch.push(&[bench.token(stream, position)], position, tables);
                    batch.request(stream, SampleRequest::GREEDY);
                }
                bench.runner.forward(&batch)?;
                for stream in 0..bench.streams.len() {
                    bench.accept_states(stream);
                }
            }
            Ok(())
        })
    }

    /// The log-probability of each token after the one at `first`, given all before it.
    pub fn score(&mut self, tokens: &[u32], first: usize) -> Result<Vec<f32>, Error> {
        let params = SamplingParams {
            logprobs: Some(0),
            ..SamplingParams::GREEDY
        };
        let mut scores = Vec::new();
        for (index, chunk) in tokens[..tokens.len() - 1]
            .chunks(self.chunk_tokens)
            .enumerate()
        {
            let start = index * self.chunk_tokens;
            let mut batch = Batch::default();
            batch.push(chunk, start, &self.streams[0]);
            for row in first.saturating_sub(start)..chunk.len() {
                let given = Some(tokens[start + row + 1]);
                batch.request(
                    row,
                    SampleRequest {
                        params,
                        given,
                        ..SampleRequest::GREEDY
                    },
                );
            }
            for output in self.runner.forward(&batch)? {
                scores.push(match output {
                    Output::Token(token) => token.logprob,
                    Output::Embedding(_) | Output::NotFinite => f32::NAN,
                });
            }
            self.accept_states(0);
        }
        Ok(scores)
    }

    /// The recurrent states that a step wrote become those that the next one reads.
    fn accept_states(&mut self, stream: usize) {
        let paged = self.runner.program.kv.paged_groups().len();
        for table in &mut self.streams[stream][paged..] {
            let half = table.len() / 2;
            table.rotate_left(half);
        }
    }

    /// Scattered over the vocabulary, so that experts are routed as variously as for text.
    fn token(&self, stream: usize, position: usize) -> u32 {
        let hash = xxh3_64([stream, position].map(usize::to_le_bytes).as_flattened());
        (hash % self.runner.program.vocab_size as u64) as u32
    }

    fn timed(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<Timing, Error> {
        self.runner.cpu.take_profile();
        let began = Instant::now();
        work(self)?;
        Ok(Timing {
            elapsed: began.elapsed(),
            operations: self.runner.cpu.take_profile(),
        })
    }
}

fn place(
    runner: &mut ModelRunner<Frames>,
    pager: &mut PagerSession,
    placer: Placer,
    kv_blocks: usize,
) -> Result<PlacementReport, Error> {
    let mut devices = DeviceManager::new(placer);
    loop {
        let placement = devices.reserve_placement(pager, runner.placement(), kv_blocks)?;
        match runner.set_placement(placement) {
            Ok(()) => break,
            Err(error) => devices.note_failure(error, runner.placement())?,
        }
    }
    devices.commit(pager, runner.placement())?;
    let report = devices.placer.report(runner.placement(), kv_blocks);
    if devices.placer.forbids(runner.placement()) {
        return Err(Error::NoDevice(report.note.unwrap_or_default()));
    }
    Ok(report)
}
