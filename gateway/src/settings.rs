use std::path::PathBuf;
use std::time::Duration;

pub enum PagerSource {
    /// Start one, with this budget.
    Private { budget_bytes: u64 },
    /// Use the one that listens here.
    Shared { address: String },
}

#[derive(Clone)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

/// How a model is run. `None` leaves a setting to the model or to measurement.
#[derive(Clone)]
pub struct ModelSettings {
    pub threads: u32,
    pub max_seq: Option<u32>,
    pub kv_bytes: Option<u64>,
    pub max_batch: u32,
    pub max_batch_tokens: Option<u32>,
    pub max_queue: usize,
    pub queue_timeout: Duration,
    pub itl_target: Option<Duration>,
    pub prefix_cache: bool,
    pub disk_cache: Option<DiskCache>,
    /// The source of a template to use in place of the model's own.
    pub chat_template: Option<String>,
}

impl ModelSettings {
    /// The longest sequence that a model trained for `trained` positions is run with.
    pub fn context(&self, trained: usize) -> usize {
        self.max_seq.map_or(trained, |most| trained.min(most as usize))
    }
}
