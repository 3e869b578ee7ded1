//! These types hold what the operator has configured.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jitllm_devices::Workers;
use jitllm_model::{KvType, ModelSpec};

use jitllm_planner::{DeviceSettings, HostPlan, WorkerChoice, WorkerLimits};
use jitllm_proto::PROTOCOL;
use jitllm_proto::pager::WeightLimits;
use jitllm_proto::worker::{Load, Speculate};

use crate::access::Access;
use crate::request::SamplingOptions;

pub enum PagerSource {
    /// The gateway starts its own pager, with this budget.
    Private { budget_bytes: u64 },
    /// The gateway uses the pager that listens here.
    Shared { address: String },
    /// The private pager of the server that this one replaces, whose first process keeps it running.
    Inherited { address: String },
}

#[derive(Clone, Copy)]
pub struct HttpSettings {
    pub max_connections: usize,
    /// The limit on the gateway's own memory.
    pub memory_bytes: usize,
    /// A stream gets a comment or an event after this much silence. Zero turns that off.
    pub keep_alive: Duration,
    /// Requests in flight get this long to finish at shutdown.
    pub drain: Duration,
}

#[derive(Clone, PartialEq)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

/// These say what drafts tokens for speculative decoding.
#[derive(Clone, Default, PartialEq)]
pub struct Speculation {
    pub mode: Speculate,
    pub draft: Option<PathBuf>,
    pub draft_tokens: Option<u32>,
}

impl Speculation {
    /// As `-speculate` spells it.
    pub fn mode_name(&self) -> String {
        self.mode
            .as_str_name()
            .trim_start_matches("SPECULATE_")
            .to_ascii_lowercase()
    }

    /// A model that makes embeddings has nothing to draft.
    pub(crate) fn draft_for(&self, spec: &ModelSpec) -> Option<&Path> {
        let is_used = self.mode != Speculate::Off && spec.pooling().is_none();
        self.draft.as_deref().filter(|_| is_used)
    }
}

/// A worker is started with these, so a change needs a new worker.
#[derive(Clone, PartialEq)]
pub struct WorkerSettings {
    /// Of a model's only worker. Several divide them, unless they were stated.
    pub threads: u32,
    pub has_stated_threads: bool,
    pub max_seq: Option<u32>,
    pub kv_bytes: Option<u64>,
    pub kv_type: KvType,
    pub max_batch: u32,
    pub max_batch_tokens: Option<u32>,
    pub itl_target: Option<Duration>,
    pub prefix_cache: bool,
    pub disk_cache: Option<DiskCache>,
    pub stall_timeout: Duration,
    pub speculation: Speculation,
}

impl WorkerSettings {
    /// Returns the context length for a model that was trained for `trained` positions.
    pub fn context(&self, trained: usize) -> usize {
        self.max_seq
            .map_or(trained, |limit| trained.min(limit as usize))
    }
}

/// These settings shape prompts and sampling, so they change without a new worker.
#[derive(Clone, Default, PartialEq)]
pub struct TextSettings {
    /// This template is used in place of the model's own.
    pub chat_template: Option<String>,
    pub revision: Option<String>,
    pub sampling: SamplingOptions,
}

/// These say how a model is run. `None` leaves a setting to the model or to measurement.
#[derive(Clone, PartialEq)]
pub struct ModelSettings {
    pub worker: WorkerSettings,
    pub text: TextSettings,
    pub devices: DeviceSettings,
    pub workers: Workers,
    pub maxmem: Option<u64>,
    pub pin: bool,
    pub idle_unload: Option<Duration>,
    pub max_queue: usize,
    pub queue_timeout: Duration,
}

impl ModelSettings {
    pub(crate) fn weight_limits(&self) -> WeightLimits {
        WeightLimits {
            maxmem_bytes: self.maxmem,
            pin: self.pin,
        }
    }

    /// Returns what the worker reserves beside the weights before any request.
    pub fn scratch_bytes(&self, spec: &ModelSpec, budget: u64) -> u64 {
        HostPlan::new(spec, self.worker_limits(spec), budget).fixed_bytes
    }

    pub fn worker_choice(&self) -> WorkerChoice<'_> {
        WorkerChoice {
            workers: &self.workers,
            devices: &self.devices,
            threads: self.worker.threads as usize,
            has_stated_threads: self.worker.has_stated_threads,
        }
    }

    /// Refuses devices and workers that contradict each other.
    pub fn check_placement(&self) -> Result<(), String> {
        self.devices.check()?;
        self.worker_choice().check()
    }

    pub fn worker_limits(&self, spec: &ModelSpec) -> WorkerLimits {
        WorkerLimits::from(&self.load_command(spec))
    }

    /// Returns the part of the worker's load command that settings decide.
    pub fn load_command(&self, spec: &ModelSpec) -> Load {
        let worker = &self.worker;
        Load {
            protocol: PROTOCOL,
            threads: worker.threads,
            context: worker.context(spec.context) as u32,
            max_batch: worker.max_batch,
            max_batch_tokens: worker.max_batch_tokens,
            kv_bytes: worker.kv_bytes,
            kv_type: worker.kv_type.to_string(),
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
            place: Some((&self.devices).into()),
            heartbeat_seconds: worker.stall_timeout.as_secs_f64() / 4.0,
            speculate: worker.speculation.mode.into(),
            draft_tokens: worker.speculation.draft_tokens,
            draft: worker.speculation.draft_for(spec).map(|path| {
                Box::new(Load {
                    path: path.as_os_str().as_bytes().to_vec(),
                    ..Load::default()
                })
            }),
            ..Load::default()
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct ModelEntry {
    pub path: PathBuf,
    pub settings: ModelSettings,
}

#[derive(Clone, PartialEq)]
pub struct Alias {
    pub model: String,
    /// Each of these other models gets its share of the requests instead.
    pub canaries: Vec<(String, f64)>,
}

#[derive(Clone)]
pub struct ServerConfig {
    /// Its files are models too, with the default settings.
    pub folder: Option<PathBuf>,
    pub defaults: ModelSettings,
    pub models: BTreeMap<String, ModelEntry>,
    pub aliases: BTreeMap<String, Alias>,
    pub access: Access,
}

/// The command line implements this, since it owns the flags and their files. Both calls may block.
pub trait ConfigLoader: Send + Sync {
    /// Also returns the loader that takes this one's place if the configuration is accepted.
    fn reread(&self) -> Result<(Arc<dyn ConfigLoader>, ServerConfig), String>;

    /// Returns the id and entry for a file that is to be loaded with some flags of its own.
    fn entry(
        &self,
        file: &str,
        id: Option<&str>,
        flags: &BTreeMap<String, String>,
    ) -> Result<(String, ModelEntry), String>;
}
