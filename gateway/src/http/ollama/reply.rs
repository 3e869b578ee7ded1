//! Writes a generation as Ollama's reply, or as its lines of JSON.

use std::mem;

use jiff::Timestamp;
use jitllm_api::Timings;
use jitllm_text::Fragment;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::generation::choice::Finish;
use crate::generation::{Delta, Generation};
use crate::http::common::reply::{ReplyFormat, content_bytes, new_id};
use crate::http::common::schema::TimingsSchema;
use crate::http::openai::logprobs::chat_entry;
use crate::request::Request;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    /// With `has_context`, the last line has the tokens from which a later request may go on.
    Generate {
        has_context: bool,
    },
}

/// What the model has written and the client has not got.
#[derive(Clone, Default, Serialize, ToSchema)]
struct Output {
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>)]
    tool_calls: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
struct ReplyMessage {
    role: &'static str,
    #[serde(flatten)]
    #[schema(inline)]
    output: Output,
}

/// Durations are in nanoseconds. Only the last line of a stream has them.
#[derive(Default, Serialize, ToSchema)]
pub struct OllamaReply {
    model: String,
    created_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    message: Option<ReplyMessage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>)]
    logprobs: Vec<Value>,
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    context: Vec<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    figures: Option<Figures>,
}

#[derive(Serialize, ToSchema)]
pub struct Figures {
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
    #[schema(value_type = TimingsSchema)]
    jitllm: Timings,
}

impl Figures {
    pub fn of(generation: &Generation) -> Self {
        let timings = generation.timings();
        let nanoseconds = |ms: f64| (ms * 1e6).round() as u64;
        Self {
            total_duration: nanoseconds(timings.total_ms),
            load_duration: nanoseconds(timings.load_ms),
            prompt_eval_count: generation.prompt_tokens(),
            prompt_eval_duration: nanoseconds(timings.prompt_ms()),
            eval_count: generation.generated_tokens,
            eval_duration: nanoseconds(timings.decode_ms),
            jitllm: timings,
        }
    }
}

/// For a token or an alternative with its log-probability, which is kept as a tree of JSON.
const LOGPROB_BYTES: usize = 3072;

pub struct OllamaWriter {
    /// As the request spelt it, since clients match replies by it.
    model: String,
    route: Route,
    stream: bool,
    wants_logprobs: bool,
    unsent: Output,
    logprobs: Vec<Value>,
    /// The name and the arguments so far of a call, which is sent only when it is whole.
    open_call: Option<(String, String)>,
    calls: usize,
    tokens: Vec<u32>,
    finish: Option<Finish>,
}

fn line(value: Value) -> String {
    format!("{value}\n")
}

impl OllamaWriter {
    pub fn new(request: &Request, route: Route, stream: bool) -> Self {
        Self {
            model: request.model.clone(),
            route,
            stream,
            wants_logprobs: request.logprobs.is_some(),
            unsent: Output::default(),
            logprobs: Vec::new(),
            open_call: None,
            calls: 0,
            tokens: Vec::new(),
            finish: None,
        }
    }

    /// Arguments must be an object here, so a broken call can only be content.
    fn end_call(&mut self) {
        let Some((name, text)) = self.open_call.take() else {
            return;
        };
        let Ok(arguments @ Value::Object(_)) = serde_json::from_str(&text) else {
            self.unsent.content += &format!("{name}({text}");
            return;
        };
        self.unsent.tool_calls.push(json!({
            "id": new_id("call_"),
            "function": {"index": self.calls, "name": name, "arguments": arguments},
        }));
        self.calls += 1;
    }

    fn add(&mut self, fragment: Fragment) {
        if !matches!(fragment, Fragment::Arguments(_)) {
            self.end_call();
        }
        match fragment {
            Fragment::Content(text) => self.unsent.content += &text,
            Fragment::Reasoning(text) => self.unsent.thinking += &text,
            Fragment::Call(name) => self.open_call = Some((name, String::new())),
            Fragment::Arguments(text) => {
                if let Some((_, arguments)) = &mut self.open_call {
                    *arguments += &text;
                }
            }
        }
    }

    fn reply(&self, output: Output, logprobs: Vec<Value>) -> OllamaReply {
        let mut reply = OllamaReply {
            model: self.model.clone(),
            created_at: Timestamp::now().to_string(),
            logprobs,
            ..OllamaReply::default()
        };
        if self.route == Route::Chat {
            let role = "assistant";
            reply.message = Some(ReplyMessage { role, output });
        } else {
            reply.response = Some(output.content);
            reply.thinking = output.thinking;
        }
        reply
    }

    fn take_line(&mut self) -> String {
        let output = mem::take(&mut self.unsent);
        let logprobs = mem::take(&mut self.logprobs);
        line(json!(self.reply(output, logprobs)))
    }

    pub fn without_generation(&self, reason: &'static str) -> OllamaReply {
        OllamaReply {
            done: true,
            done_reason: Some(reason),
            ..self.reply(Output::default(), Vec::new())
        }
    }
}

impl ReplyFormat for OllamaWriter {
    const STREAM_TYPE: &str = "application/x-ndjson";

    fn is_stream(&self) -> bool {
        self.stream
    }

    fn kept_bytes(&self, generation: &Generation, delta: &Delta) -> usize {
        let entries = match self.wants_logprobs && !self.stream {
            true => 1 + delta.token.alternatives.len(),
            false => 0,
        };
        content_bytes(generation, &delta.token) + entries * LOGPROB_BYTES
    }

    fn push(&mut self, generation: &Generation, delta: Delta) -> String {
        for fragment in delta.fragments {
            self.add(fragment);
        }
        if generation.generated_tokens > 0 {
            self.tokens.push(delta.token.id);
            let entry = || chat_entry(&generation.loaded.model.tokenizer, &delta.token);
            self.logprobs.extend(self.wants_logprobs.then(entry));
        }
        self.finish = delta.finish;
        if self.finish.is_some() {
            self.end_call();
        }
        let Output {
            content,
            thinking,
            tool_calls,
        } = &self.unsent;
        let is_silent = content.is_empty() && thinking.is_empty() && tool_calls.is_empty();
        if !self.stream || is_silent {
            return String::new();
        }
        self.take_line()
    }

    fn keep_alive(&mut self, _: Option<&Generation>) -> String {
        self.take_line()
    }

    fn close(&mut self, generation: &Generation) -> String {
        self.to_json(generation) + "\n"
    }

    fn fail(&mut self, _: Option<&Generation>, error: &ApiError) -> String {
        line(error.ollama_body())
    }

    fn to_json(&self, generation: &Generation) -> String {
        let is_cut = self.finish == Some(Finish::Length);
        let mut reply = OllamaReply {
            done: true,
            done_reason: Some(if is_cut { "length" } else { "stop" }),
            figures: Some(Figures::of(generation)),
            ..self.reply(self.unsent.clone(), self.logprobs.clone())
        };
        if self.route == (Route::Generate { has_context: true }) {
            reply.context = [&generation.prompt_without_tiles()[..], &self.tokens].concat();
        }
        json!(reply).to_string()
    }
}
