//! What the operator has asked for.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jitllm_container::ModelSpec;
use jitllm_devices::Choice;
use jitllm_proto::PROTOCOL;
use jitllm_proto::pager::WeightLimits;
use jitllm_proto::worker::{Load, Place};
use jitllm_worker::Footprint;

use crate::{Access, SamplingOptions};

pub enum PagerSource {
    /// Start one, with this budget.
    Private { budget_bytes: u64 },
    /// Use the one that listens here.
    Shared { address: String },
}

/// How the server treats connections.
#[derive(Clone, Copy)]
pub struct HttpSettings {
    pub most_connections: usize,
    /// The silence after which a stream gets a comment. Zero is never.
    pub keep_alive: Duration,
    /// Time for held requests to finish at the end.
    pub drain: Duration,
}

#[derive(Clone, PartialEq)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

/// What a worker is started with, so that a change needs a new one.
#[derive(Clone, PartialEq)]
pub struct WorkerSettings {
    pub threads: u32,
    pub max_seq: Option<u32>,
    pub kv_bytes: Option<u64>,
    pub max_batch: u32,
    pub max_batch_tokens: Option<u32>,
    pub itl_target: Option<Duration>,
    pub prefix_cache: bool,
    pub disk_cache: Option<DiskCache>,
    pub stall_timeout: Duration,
}

impl WorkerSettings {
    /// The longest sequence that a model trained for `trained` positions is run with.
    pub fn context(&self, trained: usize) -> usize {
        self.max_seq
            .map_or(trained, |most| trained.min(most as usize))
    }
}

/// What turns a request into a worker's job.
#[derive(Clone, Default, PartialEq)]
pub struct TextSettings {
    /// The source of a template to use in place of the model's own.
    pub chat_template: Option<String>,
    pub revision: Option<String>,
    pub sampling: SamplingOptions,
}

/// Where a model's blocks are to run. A worker can change it while it serves.
#[derive(Clone, PartialEq)]
pub struct DeviceSettings {
    pub devices: Choice,
    /// `None` is all that fit.
    pub gpu_layers: Option<u32>,
    pub require_gpu: bool,
}

impl DeviceSettings {
    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        match (&self.devices, self.gpu_layers, self.require_gpu) {
            (Choice::Cpu, _, true) => {
                Err("-require-gpu is set, and -devices is cpu; change one of them".into())
            }
            (_, Some(0), true) => {
                Err("-require-gpu is set, and -gpu-layers is 0; change one of them".into())
            }
            (Choice::Cpu, Some(layers @ 1..), _) => Err(format!(
                "-gpu-layers is {layers}, and -devices is cpu; name a GPU in -devices"
            )),
            _ => Ok(()),
        }
    }

    pub fn place(&self) -> Place {
        Place {
            devices: self.devices.to_string(),
            gpu_layers: self.gpu_layers,
            require_gpu: self.require_gpu,
        }
    }
}

/// How a model is run. `None` leaves a setting to the model or to measurement.
#[derive(Clone, PartialEq)]
pub struct ModelSettings {
    pub worker: WorkerSettings,
    pub text: TextSettings,
    pub devices: DeviceSettings,
    pub maxmem: Option<u64>,
    pub pin: bool,
    pub idle_unload: Option<Duration>,
    pub max_queue: usize,
    pub queue_timeout: Duration,
}

impl ModelSettings {
    pub(crate) fn terms(&self) -> WeightLimits {
        WeightLimits {
            maxmem_bytes: self.maxmem,
            pin: self.pin,
        }
    }

    /// What its worker reserves beside the weights before any request, given the pager's budget.
    pub fn scratch_bytes(&self, spec: &ModelSpec, budget: u64) -> u64 {
        Footprint::of(spec, &self.load_command(spec), budget).fixed_bytes
    }

    /// The part of the command that settings decide.
    pub fn load_command(&self, spec: &ModelSpec) -> Load {
        let worker = &self.worker;
        Load {
            protocol: PROTOCOL,
            threads: worker.threads,
            context: worker.context(spec.context) as u32,
            max_batch: worker.max_batch,
            max_batch_tokens: worker.max_batch_tokens,
            kv_bytes: worker.kv_bytes,
            itl_target_seconds: worker.itl_target.map(|target| target.as_secs_f64()),
            prefix_cache: worker.prefix_cache,
            disk_cache: worker
                .disk_cache
                .as_ref()
                .map(|cache| cache.folder.as_os_str().as_bytes().to_vec()),
            disk_cache_bytes: worker
                .disk_cache
                .as_ref()
                .map_or(0, |cache| cache.max_bytes),
            maxmem_bytes: self.maxmem,
            pin: self.pin,
            patience_seconds: self.queue_timeout.as_secs_f64(),
            place: Some(self.devices.place()),
            heartbeat_seconds: worker.stall_timeout.as_secs_f64() / 4.0,
            ..Load::default()
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub path: PathBuf,
    pub settings: ModelSettings,
}

#[derive(Clone, PartialEq)]
pub struct Alias {
    pub model: String,
    /// Other models, each with the share of the requests that goes to it instead.
    pub canaries: Vec<(String, f64)>,
}

#[derive(Clone)]
pub struct Setup {
    /// Its files are models too, with the default settings.
    pub folder: Option<PathBuf>,
    pub defaults: ModelSettings,
    pub models: BTreeMap<String, Entry>,
    pub aliases: BTreeMap<String, Alias>,
    pub access: Access,
}

/// Where settings come from. Flags and their files are the command line's business. Both calls may block.
pub trait Configuration: Send + Sync {
    /// Also returns what is to take this one's place, if the setup is accepted.
    fn reread(&self) -> Result<(Arc<dyn Configuration>, Setup), String>;

    /// The id and entry for a file that is to be loaded with some flags of its own.
    fn entry(
        &self,
        file: &str,
        id: Option<&str>,
        flags: &BTreeMap<String, String>,
    ) -> Result<(String, Entry), String>;
}
