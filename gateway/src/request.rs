//! The one internal request, to which every route translates.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use jitllm_proto::worker::LogitsSettings;
use jitllm_text::{Chat, Tool};
use serde_json::{Map, Value};

use crate::Key;
use crate::observe::Trace;

#[derive(Clone)]
pub struct Arrival {
    pub id: String,
    pub at: Instant,
    pub time: Timestamp,
    pub(crate) trace: Trace,
    pub(crate) key: Option<Arc<Key>>,
    pub(crate) is_proxied: bool,
}

impl Arrival {
    pub fn now(id: Option<&str>) -> Self {
        let id = id.map_or_else(|| format!("req-{:016x}", fastrand::u64(..)), str::to_owned);
        Self {
            id,
            at: Instant::now(),
            time: Timestamp::now(),
            trace: Trace::default(),
            key: None,
            is_proxied: false,
        }
    }

    /// Whose prefix cache it uses.
    pub(crate) fn owner(&self) -> u64 {
        self.key.as_ref().map_or(0, |key| key.owner())
    }
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

impl Prompt {
    pub(crate) fn field(&self) -> &'static str {
        if let Self::Chat(conversation) = self {
            conversation.field
        } else {
            "prompt"
        }
    }
}

pub struct Conversation {
    /// What the route calls it.
    pub field: &'static str,
    /// Objects whose `role` and `content` are strings, as templates take them.
    pub messages: Vec<Value>,
    pub toolbox: Toolbox,
    pub variables: Map<String, Value>,
    pub ending: Ending,
}

impl Conversation {
    /// Takes its messages, tools and variables out of it.
    pub(crate) fn take_chat(&mut self) -> Chat {
        Chat {
            messages: std::mem::take(&mut self.messages),
            tools: std::mem::take(&mut self.toolbox.shown),
            variables: std::mem::take(&mut self.variables),
            add_generation_prompt: self.ending == Ending::Reply,
            now: jiff::ZonedDateTime::now(),
        }
    }

    pub fn of(messages: Vec<Value>) -> Self {
        Self {
            field: "messages",
            messages,
            toolbox: Toolbox::default(),
            variables: Map::new(),
            ending: Ending::Reply,
        }
    }
}

/// What follows the last message in the prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The start of the assistant's turn.
    Reply,
    Nothing,
    /// Not even its end, so that the model goes on with it.
    Unfinished,
}

#[derive(Default)]
pub struct Toolbox {
    /// As templates take them.
    pub shown: Vec<Value>,
    pub callable: Arc<[Tool]>,
    pub must_call: bool,
    pub one_call: bool,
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
    /// A chat comes alone.
    pub prompts: Vec<Prompt>,
    pub sampling: SamplingOptions,
    /// Without the grammar.
    pub steering: LogitsSettings,
    /// A JSON schema for the reply, and the field that it came in.
    pub schema: Option<(&'static str, Value)>,
    /// `None` runs to the end of the context.
    pub max_tokens: Option<u32>,
    /// For each prompt.
    pub choices: u32,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// How many alternatives to report beside each token's log-probability.
    pub logprobs: Option<u32>,
    /// Report those for the prompt too.
    pub score_prompt: bool,
    /// With this it asks for embeddings, which must have at least so many values.
    pub embedding_dimensions: Option<usize>,
    /// Lower goes first.
    pub priority: i32,
    /// What the route has left out.
    pub warnings: Vec<String>,
}

impl Request {
    pub fn new(model: String, prompts: Vec<Prompt>) -> Self {
        Self {
            model,
            prompts,
            sampling: SamplingOptions::default(),
            steering: LogitsSettings::default(),
            schema: None,
            max_tokens: None,
            choices: 1,
            stop: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            score_prompt: false,
            embedding_dimensions: None,
            priority: 0,
            warnings: Vec::new(),
        }
    }
}
