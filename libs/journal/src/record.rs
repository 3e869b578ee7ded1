//! The lines of the two logs.
//!
//! Logs outlive releases, so a field may be added but never changed. A field that an old line lacks
//! reads as zero.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Where a request's time went. The seven stages are consecutive, and add up to `total_ms`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timings {
    pub request_id: String,
    pub received_at: Timestamp,
    pub upload_ms: f64,
    pub load_ms: f64,
    pub tokenize_ms: f64,
    pub queued_ms: f64,
    /// In the vision tower.
    pub image_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    pub ttft_ms: f64,
    pub total_ms: f64,
    pub queue_depth_on_entry: usize,
    pub waiting_on_entry: usize,
    /// Those of the prompt that are tiles' placeholders.
    pub image_tokens: usize,
    pub restored_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix_cache: Option<PrefixCache>,
    pub decode_tokens_per_second: f64,
    #[serde(rename = "device_blocks")]
    pub device_layers: usize,
    #[serde(rename = "host_blocks")]
    pub host_layers: usize,
    #[serde(rename = "host_expert_blocks")]
    pub host_expert_layers: usize,
    pub bytes_per_token: u64,
    pub paging_ms: f64,
    pub client_stall_ms: f64,
    pub preemptions: u32,
    /// The guesses that speculative decoding verified, and those of them that became tokens.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    pub worker_restarts: u32,
    /// The name of the worker that it ended on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
    /// The one that computed its prompt, if that was another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_worker: Option<String>,
    /// The part of `prefill_ms` from when that one had finished until `worker` had the state.
    pub handover_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_hash: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Timings {
    /// From its first step to its first token.
    pub fn prompt_ms(&self) -> f64 {
        self.image_ms + self.prefill_ms
    }

    /// The one that computed its prompt.
    pub fn first_worker(&self) -> Option<&str> {
        self.workers().next()
    }

    /// Those that served it, in turn.
    pub fn workers(&self) -> impl Iterator<Item = &str> {
        let both = self.prefill_worker.iter().chain(&self.worker);
        both.map(String::as_str)
    }
}

/// Where a prompt stopped matching the prefix cache, and why.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PrefixCache {
    /// `cold`, `extended`, `diverged`, `evicted`, `no_checkpoint` or `off`.
    pub ended: String,
    pub at_token: usize,
    /// `template`, `tools`, `messages[N]` or `prompt`.
    #[serde(rename = "in")]
    pub part: String,
    /// How many tokens after that point were in a recent prompt too, and so were computed again.
    pub repeated_tokens: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Completed,
    #[default]
    Cancelled,
    Refused,
    Failed,
}

impl Outcome {
    pub const ALL: [Self; 4] = [
        Self::Completed,
        Self::Cancelled,
        Self::Refused,
        Self::Failed,
    ];

    pub fn name(self) -> &'static str {
        ["completed", "cancelled", "refused", "failed"][self as usize]
    }
}

/// One line of the request log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// Empty if the request named no model that exists, or was refused before its model was looked
    /// up.
    pub model: String,
    pub route: String,
    /// The label of its API key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub outcome: Outcome,
    /// The error's code, if there was one. Its message is left out, because that may quote the
    /// request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(flatten)]
    pub timings: Timings,
    /// When the first and the last bytes of the body were handed to the connection.
    pub first_flush_ms: f64,
    pub last_flush_ms: f64,
    pub prompt_tokens: usize,
    /// The sum over all choices.
    pub generated_tokens: usize,
    pub choices: usize,
    /// The id of the recent request whose prompt shares the longest prefix with this one, and the
    /// length of that prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shares_prefix: Option<(String, usize)>,
    pub longest_gap_ms: f64,
    /// Sequences in a step, on average, while it decoded.
    pub batch_size: f64,
    /// The share of the KV pool that sequences held when it started.
    pub kv_usage: f64,
    /// The part of `queued_ms` in which the KV pool was full.
    pub kv_wait_ms: f64,
    /// The part of `queued_ms` in which the batch was full.
    pub batch_wait_ms: f64,
    /// The part of `decode_ms` that went into other requests' prompts.
    pub interference_ms: f64,
    /// The part of prefill and decode in which another model had the cores.
    pub other_model_ms: f64,
    /// The part of prefill and decode in which another program had the cores.
    pub cpu_wait_ms: f64,
    /// In a sample of a long log, how many skipped requests this one stands for.
    #[serde(skip)]
    pub skipped: usize,
}

impl Record {
    /// The mean gap between a choice's tokens.
    pub fn itl_ms(&self) -> Option<f64> {
        let gaps = self
            .generated_tokens
            .checked_sub(self.choices)
            .filter(|gaps| *gaps > 0)?;
        Some(self.timings.decode_ms * self.choices as f64 / gaps as f64)
    }

    /// The time until the client had received the whole reply.
    pub fn end_ms(&self) -> f64 {
        self.timings.total_ms.max(self.last_flush_ms)
    }

    /// The time in which the reply waited for its client to read it.
    pub fn client_ms(&self) -> f64 {
        self.timings.client_stall_ms + self.end_ms() - self.timings.total_ms
    }

    /// Those of the prompt that did not come from the cache.
    pub fn computed_tokens(&self) -> usize {
        self.prompt_tokens
            .saturating_sub(self.timings.restored_tokens)
    }

    /// Those of the prompt that were computed although a recent prompt had them too.
    pub fn repeated_tokens(&self) -> usize {
        let cache = self.timings.prefix_cache.as_ref();
        let missed = cache.filter(|cache| !["cold", "extended"].contains(&cache.ended.as_str()));
        missed.map_or(0, |cache| cache.repeated_tokens)
    }
}

/// One line of the change log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Change {
    pub at: Timestamp,
    /// `start`, `flags`, `template`, `model_file`, `budget`, `placement`, `worker_restart`,
    /// `model_added`, `model_removed` or `alias`.
    pub kind: String,
    /// Empty for the whole server.
    pub model: String,
    pub setting: String,
    pub before: String,
    pub after: String,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self {
            model,
            setting,
            before,
            after,
            ..
        } = self;
        let of = if model.is_empty() {
            String::new()
        } else {
            format!(" of {model}")
        };
        if before.is_empty() {
            write!(f, "{setting}{of}: {after}")
        } else {
            write!(f, "{setting}{of}: {before} -> {after}")
        }
    }
}
