//! Every route translates its body into the one [`Request`] defined here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jitllm_proto::worker::LogitsSettings;
use jitllm_text::{Chat, Infill, Tool};
use serde_json::{Map, Value};

use crate::access::keys::Key;
use crate::access::token_rate::Allowance;
use crate::content::{Attachment, Image};
use crate::memory::account::Account;
use crate::memory::charge::SharedCharge;
use crate::observe::trace::Trace;

/// What is known of a request before its body has been read.
#[derive(Clone)]
pub struct Arrival {
    pub id: String,
    pub at: Instant,
    pub time: Timestamp,
    /// How long its body took to come, once it has.
    pub(crate) upload: Duration,
    pub(crate) trace: Trace,
    pub(crate) key: Option<Arc<Key>>,
    /// A key with `tokens-per-minute` has one.
    pub(crate) allowance: Option<Allowance>,
    pub(crate) is_proxied: bool,
    /// Its connection's part of the gateway's memory.
    pub(crate) account: Account,
    /// Whatever holds parts of the body holds this too.
    pub(crate) body_memory: Option<SharedCharge>,
}

impl Arrival {
    pub fn now(id: Option<&str>) -> Self {
        let id = id.map_or_else(|| format!("req-{:016x}", fastrand::u64(..)), str::to_owned);
        Self {
            id,
            at: Instant::now(),
            time: Timestamp::now(),
            upload: Duration::ZERO,
            trace: Trace::default(),
            key: None,
            allowance: None,
            is_proxied: false,
            account: Account::default(),
            body_memory: None,
        }
    }

    /// The same for a request with this key, at another time.
    pub fn of(key: Option<Arc<Key>>, at: Instant) -> Self {
        Self {
            key,
            at,
            ..Self::now(None)
        }
    }

    /// A body that comes with its headers has no stage of its own.
    pub(crate) fn note_upload(&mut self) {
        let micros = self.at.elapsed().as_micros() as u64;
        if micros >= 1000 {
            self.upload = Duration::from_micros(micros);
            self.trace
                .note(|record, _| record.timings.upload_ms = micros as f64 / 1e3);
        }
    }

    pub(crate) fn weight(&self) -> f64 {
        self.key.as_ref().map_or(1.0, |key| key.weight)
    }

    /// Says whose prefix cache the request uses.
    pub(crate) fn owner(&self) -> u64 {
        self.key.as_ref().map_or(0, |key| key.owner())
    }
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
    Infill(Infill),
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
    /// Errors name this field, which is what the route calls the messages.
    pub field: &'static str,
    /// Each is an object with a `role` and a `content`.
    pub messages: Vec<Value>,
    /// Once the model is known, each becomes one of `images` or a note.
    pub(crate) attachments: Vec<Attachment>,
    pub(crate) images: Vec<Image>,
    pub tools: ToolSettings,
    pub variables: Map<String, Value>,
    pub ending: Ending,
    /// The reasoning is closed after this many tokens.
    pub reasoning_budget: Option<u32>,
    /// These come before the rendered messages.
    pub earlier_tokens: Vec<u32>,
    /// A model without a template gets the messages' text as it is.
    pub may_be_plain: bool,
}

impl Conversation {
    /// Takes its messages, tools and variables out of it.
    pub(crate) fn take_chat(&mut self) -> Chat {
        Chat {
            messages: std::mem::take(&mut self.messages),
            tools: std::mem::take(&mut self.tools.shown),
            variables: std::mem::take(&mut self.variables),
            add_generation_prompt: self.ending == Ending::Reply,
            now: jiff::ZonedDateTime::now(),
        }
    }

    pub fn of(messages: Vec<Value>) -> Self {
        Self {
            field: "messages",
            messages,
            attachments: Vec::new(),
            images: Vec::new(),
            tools: ToolSettings::default(),
            variables: Map::new(),
            ending: Ending::Reply,
            reasoning_budget: None,
            earlier_tokens: Vec::new(),
            may_be_plain: false,
        }
    }

    /// What the request has set for the template itself stands.
    pub(crate) fn set_effort(&mut self, effort: &str) {
        let thinks = effort != "none";
        let variables = &mut self.variables;
        variables.entry("enable_thinking").or_insert(thinks.into());
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
}

/// This says what follows the last message in the prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The assistant's turn begins.
    Reply,
    Nothing,
    /// The last message is left open, so that the model continues it.
    Unfinished,
}

#[derive(Default)]
pub struct ToolSettings {
    /// The template shows these to the model.
    pub shown: Vec<Value>,
    pub callable: Arc<[Tool]>,
    pub must_call: bool,
    pub one_call: bool,
    /// The namespace and the own name of each tool that has both, by the name that the model uses.
    pub namespaced: HashMap<String, (String, String)>,
}

/// A reranker scores each document against the text.
pub struct Query {
    pub text: String,
    pub instruction: Option<String>,
    pub documents: Vec<String>,
    /// If the request has `truncate`, a document is also cut to this many tokens.
    pub document_tokens: Option<usize>,
}

/// These end a completion at the start of a line.
#[derive(Clone, Copy)]
pub struct LineLimits {
    /// In spaces and tabs.
    pub least_indentation: usize,
    /// From the first token on.
    pub time: Option<Duration>,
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

impl SamplingOptions {
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            seed: self.seed.or(other.seed),
        }
    }
}

pub struct Request {
    pub model: String,
    /// A chat comes alone.
    pub prompts: Vec<Prompt>,
    pub sampling: SamplingOptions,
    /// These apply where neither the server nor the model has a setting.
    pub default_sampling: SamplingOptions,
    /// The grammar is added later, since it depends on the model.
    pub logits: LogitsSettings,
    /// The reply must follow this JSON schema, which came in the named field.
    pub schema: Option<(&'static str, Value)>,
    /// `None` runs to the end of the context, and 0 only fills the cache.
    pub max_tokens: Option<u32>,
    /// Each prompt gets this many choices.
    pub choices: u32,
    pub stop: Vec<String>,
    pub line_limits: Option<LineLimits>,
    pub ignore_eos: bool,
    /// This many alternatives are reported beside each token's log-probability.
    pub logprobs: Option<u32>,
    /// This asks for the prompt's log-probabilities too.
    pub score_prompt: bool,
    /// This asks for embeddings, which must have at least so many values.
    pub embedding_dimensions: Option<usize>,
    /// This asks for scores, and takes the place of the prompts.
    pub query: Option<Query>,
    /// A text to embed or a pair to score is cut to this many tokens, or to the context.
    pub truncate: Option<usize>,
    /// The model is unloaded when it has been idle for this long, whatever `-idle-unload` says.
    pub keep_alive: Option<Duration>,
    /// Lower goes first.
    pub priority: i32,
    /// These say what the route has left out.
    pub warnings: Vec<String>,
}

impl Request {
    /// Lower numbers go first, so a key's limit is a lower bound.
    pub(crate) fn limit_priority(&mut self, min: i32) {
        let asked = self.priority;
        self.priority = asked.max(min);
        // Zero is what a request gets that asks for nothing, so it deserves no warning.
        if asked < min && asked != 0 {
            let warning = format!("`priority` was {asked}, but this key allows none below {min}");
            self.warnings.push(warning);
        }
    }

    pub fn new(model: String, prompts: Vec<Prompt>) -> Self {
        Self {
            model,
            prompts,
            sampling: SamplingOptions::default(),
            default_sampling: SamplingOptions::default(),
            logits: LogitsSettings::default(),
            schema: None,
            max_tokens: None,
            choices: 1,
            stop: Vec::new(),
            line_limits: None,
            ignore_eos: false,
            logprobs: None,
            score_prompt: false,
            embedding_dimensions: None,
            query: None,
            truncate: None,
            keep_alive: None,
            priority: 0,
            warnings: Vec::new(),
        }
    }
}
