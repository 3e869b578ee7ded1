//! A request gives its model a [`Job`], and gets [`Event`]s back.

use std::sync::Arc;
use std::time::Instant;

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

/// This says when a worker's report came, and what the model's totals were then.
#[derive(Clone, Copy)]
pub struct StepInfo {
    pub at: Instant,
    pub counters: Counters,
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
    /// The KV cache was full for this long while the request was queued.
    pub kv_wait_seconds: f64,
    /// The batch was full for this long while the request was queued.
    pub batch_wait_seconds: f64,
}

pub enum Event {
    /// The model is loaded, so the request may be tokenized.
    Loaded(Arc<ReadyModel>),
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
