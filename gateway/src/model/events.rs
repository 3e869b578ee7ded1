//! A request gives its model a [`Job`], and gets [`Event`]s back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jitllm_proto::worker::{Counters, Submit, Token};

use super::ready::ReadyModel;
use crate::error::ApiError;
use crate::memory::charge::Charge;
use crate::request::Request;

/// What the queue must know of a request before it is tokenized.
#[derive(Clone, Copy)]
pub struct Demand {
    pub priority: i32,
    /// One for each choice of each prompt.
    pub sequences: usize,
}

impl Demand {
    pub fn of(request: &Request) -> Self {
        let documents = request.query.as_ref().map(|query| query.documents.len());
        Self {
            priority: request.priority,
            sequences: documents.unwrap_or(request.prompts.len()) * request.choices as usize,
        }
    }
}

/// A request as the worker will run it. Its choices are numbered through all prompts.
pub struct Job {
    pub prompts: Vec<JobPrompt>,
    /// Each prompt gets this many choices, and each choice is one sequence in the worker.
    pub choices: u32,
    /// Otherwise it makes embeddings or scores.
    pub generates_text: bool,
    /// This holds what all its sequences have in common.
    pub submit: Submit,
    /// An error in the grammar is blamed on this field of the request.
    pub grammar_field: &'static str,
    /// Its tiles are kept until it ends, since another worker would need them.
    pub tile_memory: Option<Charge>,
}

pub struct JobPrompt {
    pub tokens: Vec<u32>,
    /// Later prompts are likely to part from this one after so many tokens.
    pub fork_points: Vec<u32>,
    pub max_tokens: u32,
}

/// Running totals of where a worker's time went.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub paging_seconds: f64,
    pub decode_steps: f64,
    pub decode_rows: f64,
    pub interference_seconds: f64,
    pub turn_seconds: f64,
    pub cpu_wait_seconds: f64,
    pub kv_full_seconds: f64,
    pub batch_full_seconds: f64,
}

impl Totals {
    pub fn of(counters: &Counters) -> Self {
        Self {
            paging_seconds: counters.paging_seconds,
            decode_steps: counters.decode_steps as f64,
            decode_rows: counters.decode_rows as f64,
            interference_seconds: counters.interference_seconds,
            turn_seconds: counters.turn_seconds,
            cpu_wait_seconds: counters.cpu_wait_seconds,
            kv_full_seconds: counters.kv_full_seconds,
            batch_full_seconds: counters.batch_full_seconds,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.join(other, |a, b| a + b)
    }

    pub fn since(self, earlier: Self) -> Self {
        self.join(earlier, |a, b| (a - b).max(0.0))
    }

    fn join(self, other: Self, join: fn(f64, f64) -> f64) -> Self {
        Self {
            paging_seconds: join(self.paging_seconds, other.paging_seconds),
            decode_steps: join(self.decode_steps, other.decode_steps),
            decode_rows: join(self.decode_rows, other.decode_rows),
            interference_seconds: join(self.interference_seconds, other.interference_seconds),
            turn_seconds: join(self.turn_seconds, other.turn_seconds),
            cpu_wait_seconds: join(self.cpu_wait_seconds, other.cpu_wait_seconds),
            kv_full_seconds: join(self.kv_full_seconds, other.kv_full_seconds),
            batch_full_seconds: join(self.batch_full_seconds, other.batch_full_seconds),
        }
    }
}

/// This says when a worker's report came, and what the request's totals were then.
#[derive(Clone, Copy)]
pub struct StepInfo {
    pub at: Instant,
    pub totals: Totals,
    /// The share of that worker's KV pool that sequences held.
    pub kv_usage: f64,
    pub device_layers: u32,
    pub host_expert_layers: u32,
}

/// The worker has started on one of a request's prompts.
#[derive(Clone, Copy)]
pub struct PromptStart {
    pub step: StepInfo,
    pub prompt: usize,
    pub restored_tokens: usize,
    /// The tokens that the prefix cache knew, with or without a state to go on from.
    pub matched_tokens: usize,
}

/// A decode worker has taken what it could of a prompt from a prefill worker.
#[derive(Clone)]
pub struct HandedOver {
    pub prefill_worker: Arc<str>,
    /// From the end of the last chunk until then.
    pub time: Duration,
    /// The tokens that did not arrive, and that the decode worker computes itself.
    pub missing_tokens: usize,
}

pub enum Event {
    /// The model is loaded, so the request may be tokenized.
    Loaded(Arc<ReadyModel>),
    /// It has been sent to the worker of this name.
    Routed(Arc<str>),
    HandedOver(HandedOver),
    Started(PromptStart),
    /// One step's tokens, each with the index of its choice.
    Tokens {
        step: StepInfo,
        tokens: Vec<(u32, Token)>,
    },
    /// This scores each prompt token but the first, and comes before the choice's first token.
    Scored {
        choice: u32,
        tokens: Vec<Token>,
    },
    /// A choice has now waited for this many seconds in all while its tiles were encoded.
    Encoded(f64),
    Preempted,
    /// The worker has crashed, and the next one will resume the request.
    Interrupted,
    /// The reader had fallen behind. Reaching this event resumes the work.
    Paused {
        at: Instant,
    },
    Failed(ApiError),
}
