//! The one internal request, to which every route translates.

use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct Arrival {
    pub id: String,
    pub at: Instant,
    pub time: Timestamp,
}

impl Arrival {
    pub fn now(id: Option<&str>) -> Self {
        let id = id.map_or_else(|| format!("req-{:016x}", fastrand::u64(..)), str::to_owned);
        Self { id, at: Instant::now(), time: Timestamp::now() }
    }
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    /// Each message is an object whose `role` and `content` are strings.
    Chat {
        messages: Vec<Value>,
        variables: Map<String, Value>,
        add_generation_prompt: bool,
    },
}

impl Prompt {
    pub(crate) fn field(&self) -> &'static str {
        if matches!(self, Self::Chat { .. }) { "messages" } else { "prompt" }
    }
}

/// `None` takes the model's recommendation, or else leaves the distribution alone.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SamplingOptions {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
}

pub struct Request {
    pub model: String,
    pub prompt: Prompt,
    pub sampling: SamplingOptions,
    /// `None` runs to the end of the context.
    pub max_tokens: Option<u32>,
    pub choices: u32,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// How many alternatives to report beside each token's log-probability.
    pub logprobs: Option<u32>,
    /// Lower goes first.
    pub priority: i32,
}
