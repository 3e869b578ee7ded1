//! The flags that concern one model. On `serve` they are the defaults for all models, and the
//! config file and `models -load` set them for one.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use jitllm_devices::{Choice, CpuExperts, Workers};
use jitllm_gateway::{DiskCache, ModelSettings, SamplingOptions, TextSettings, WorkerSettings};
use jitllm_model::KvType;
use jitllm_planner::{DeviceSettings, WorkerChoice};
use jitllm_sys::cores::Cores;
use jitllm_sys::units::{parse_duration, parse_size};

use crate::args::{MAX_THREADS, between};
use crate::speculation_flags::{Mode, SpeculationFlags};

/// The flags whose value is a path.
pub const PATH_FLAGS: [&str; 2] = ["chat-template", "kv-cache"];

#[derive(Args)]
#[command(next_help_heading = "For each model")]
pub struct ModelFlags {
    #[command(flatten)]
    pub devices: DeviceFlags,
    /// Its workers: a number, per-device, per-node, or 'prefill=DEVICES;decode=DEVICES'
    #[arg(long, value_name = "N", default_value = "1")]
    workers: Workers,
    /// The budget of its weights, or auto to share -host-mem by demand. What does not fit is paged
    #[arg(long, value_name = "SIZE", default_value = "auto", value_parser = budget)]
    maxmem: Budget,
    /// Never give its memory to another model, and never unload it for being idle
    #[arg(long)]
    pin: bool,
    /// Unload it after this long without a request [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle_unload: Option<Duration>,
    /// Its KV pool [default: a share of -host-mem]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    kv_mem: Option<u64>,
    #[command(flatten)]
    kv: KvTypeFlag,
    /// The longest sequence, prompt and reply together [default: the model's]
    #[arg(long, value_name = "N", value_parser = between::<u32>(2, u32::MAX.into()))]
    max_seq: Option<u32>,
    /// Compute threads of each worker [default: one for each core that affinity and quota allow]
    #[arg(long, value_name = "N", value_parser = between::<usize>(1, MAX_THREADS))]
    threads: Option<usize>,
    /// Sequences in one step
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = between::<u32>(1, 1 << 16))]
    max_batch: u32,
    /// Tokens in one step [default: from -itl-target]
    #[arg(long, value_name = "N", value_parser = between::<u32>(1, u32::MAX.into()))]
    max_batch_tokens: Option<u32>,
    /// Choices and prompts held, running plus waiting; beyond it, 429
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = between::<usize>(1, 1 << 20))]
    max_queue: usize,
    /// The longest wait to start; beyond it, 429
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    queue_timeout: Duration,
    /// Replace a worker that has made no progress for this long
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = stall_timeout)]
    stall_timeout: Duration,
    /// The longest gap that prefill may cause in a running stream [default: 3 measured decode
    /// steps]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    itl_target: Option<Duration>,
    #[command(flatten)]
    speculation: SpeculationFlags,
    /// Also keep the prefix cache in this folder, across restarts
    #[arg(long, value_name = "DIR", conflicts_with = "no_prefix_cache")]
    kv_cache: Option<PathBuf>,
    /// The cap on that folder, for all models together
    #[arg(long, value_name = "SIZE", default_value = "8G", value_parser = parse_size)]
    kv_cache_max: u64,
    /// Compute every prompt from its start
    #[arg(long)]
    no_prefix_cache: bool,
    /// A Jinja template, or a JSON file that holds one, to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// A label for this version of the model and its settings, which every reply carries
    #[arg(long, value_name = "LABEL")]
    revision: Option<String>,
    /// For requests that leave it out, as are the next three [default: the model's]
    #[arg(long, value_name = "X", value_parser = |text: &str| up_to(100.0, text))]
    temperature: Option<f32>,
    /// Sample from this many tokens; 0 is all
    #[arg(long, value_name = "N")]
    top_k: Option<u32>,
    /// Sample from the likeliest tokens that add up to this probability
    #[arg(long, value_name = "X", value_parser = |text: &str| up_to(1.0, text))]
    top_p: Option<f32>,
    /// Sample from tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "X", value_parser = |text: &str| up_to(1.0, text))]
    min_p: Option<f32>,
}

#[derive(Args)]
pub struct KvTypeFlag {
    /// How keys and values are cached: f16, or q8_0, which takes 53% of the bytes
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    pub kv_type: KvType,
}

#[derive(Args)]
pub struct DeviceFlags {
    /// Where blocks run: auto, cpu, all, or adapters with optional budgets, as in
    /// vulkan:0=3G,vulkan:1
    #[arg(long, value_name = "LIST", default_value = "auto")]
    devices: Choice,
    /// The most blocks to put on GPUs, or all that fit
    #[arg(long, value_name = "N", default_value = "all", value_parser = gpu_layers)]
    gpu_layers: GpuLayers,
    /// Blocks whose routed experts stay on the host: auto, all, none, or so many of the first
    #[arg(long, value_name = "N", default_value = "auto")]
    cpu_experts: CpuExperts,
    /// Fail, instead of running more on the host than those flags ask for
    #[arg(long)]
    require_gpu: bool,
}

impl DeviceFlags {
    pub fn settings(&self) -> Result<DeviceSettings, String> {
        let settings = DeviceSettings {
            devices: self.devices.clone(),
            gpu_layers: self.gpu_layers.0,
            cpu_experts: self.cpu_experts,
            require_gpu: self.require_gpu,
        };
        settings.check().map(|()| settings)
    }
}

/// `None` for `all`.
#[derive(Clone, Copy)]
pub struct GpuLayers(pub Option<u32>);

pub fn gpu_layers(text: &str) -> Result<GpuLayers, String> {
    // llama.cpp's users write -1 for this.
    if ["all", "auto", "-1"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(GpuLayers(None));
    }
    text.parse()
        .map(|count| GpuLayers(Some(count)))
        .map_err(|_| "write a number of blocks, or all".into())
}

/// `None` for `auto`.
#[derive(Clone, Copy)]
pub struct Budget(pub Option<u64>);

pub fn budget(text: &str) -> Result<Budget, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Budget(None));
    }
    parse_size(text)
        .map(|bytes| Budget(Some(bytes)))
        .map_err(|fix| format!("{fix}, or auto"))
}

fn stall_timeout(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|limit| limit.as_millis() >= 100)
        .ok_or_else(|| "write 100ms or more".into())
}

fn up_to(most: f32, text: &str) -> Result<f32, String> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (0.0..=most).contains(number));
    number.ok_or_else(|| format!("write a number from 0 to {most}"))
}

impl ModelFlags {
    /// Refuses flags that contradict each other, without reading any file.
    pub fn check_usage(&self) -> Result<(), String> {
        self.check_workers()?;
        self.speculation.mode(Mode::Auto).map(drop)
    }

    fn check_workers(&self) -> Result<(), String> {
        let choice = WorkerChoice {
            workers: &self.workers,
            devices: &self.devices.settings()?,
            threads: 1,
            has_stated_threads: false,
        };
        choice.check()
    }

    /// `folder` holds the models that flags may name.
    pub fn settings(self, folder: &Path) -> Result<ModelSettings, String> {
        let read = |path: PathBuf| {
            crate::text_file::read(&path)
                .map_err(|why| format!("-chat-template {}: {why}", path.display()))
        };
        let Self {
            temperature,
            top_k,
            top_p,
            min_p,
            ..
        } = self;
        self.check_workers()?;
        // A reload follows a quota that has changed.
        let threads = self
            .threads
            .unwrap_or_else(|| Cores::now().compute_threads());
        Ok(ModelSettings {
            worker: WorkerSettings {
                threads: threads as u32,
                has_stated_threads: self.threads.is_some(),
                max_seq: self.max_seq,
                kv_bytes: self.kv_mem,
                kv_type: self.kv.kv_type,
                max_batch: self.max_batch,
                max_batch_tokens: self.max_batch_tokens,
                itl_target: self.itl_target,
                stall_timeout: self.stall_timeout,
                speculation: self.speculation.settings(Mode::Auto, folder)?,
                prefix_cache: !self.no_prefix_cache,
                disk_cache: self.kv_cache.map(|folder| DiskCache {
                    folder,
                    max_bytes: self.kv_cache_max,
                }),
            },
            text: TextSettings {
                chat_template: self.chat_template.map(read).transpose()?,
                revision: self.revision,
                sampling: SamplingOptions {
                    temperature,
                    top_k,
                    top_p,
                    min_p,
                    seed: None,
                },
            },
            devices: self.devices.settings()?,
            workers: self.workers,
            maxmem: self.maxmem.0,
            pin: self.pin,
            idle_unload: self.idle_unload,
            max_queue: self.max_queue,
            queue_timeout: self.queue_timeout,
        })
    }
}
