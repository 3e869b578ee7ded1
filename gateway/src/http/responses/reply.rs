//! Writes a generation as a response, or as its stream of events.

use std::collections::HashMap;

use jitllm_api::Timings;
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::generation::choice::Finish;
use crate::generation::{Delta, Generation};
use crate::http::common::content_blocks::{BlockChange, BlockKind, ContentBlock, ContentBlocks};
use crate::http::common::reply::{ReplyFormat, new_id, typed_event};
use crate::http::common::schema::TimingsSchema;

/// A response also repeats the request's settings.
#[derive(Serialize, ToSchema)]
#[schema(as = Response)]
pub struct ResponseBody {
    id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    #[schema(inline)]
    status: ResponseStatus,
    #[schema(value_type = Option<Object>)]
    error: Option<Value>,
    #[schema(value_type = Object, required)]
    usage: Option<Value>,
    #[schema(value_type = Option<Object>)]
    incomplete_details: Option<Value>,
    output: Vec<OutputItem>,
    store: bool,
    previous_response_id: Option<String>,
    truncation: &'static str,
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    settings: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = TimingsSchema, required)]
    jitllm: Option<Timings>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ResponseStatus {
    InProgress,
    Incomplete,
    Completed,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputItem {
    Reasoning {
        id: String,
        status: ResponseStatus,
        summary: Vec<Value>,
        content: Vec<Value>,
    },
    Message {
        id: String,
        status: ResponseStatus,
        role: &'static str,
        content: Vec<Value>,
    },
    FunctionCall {
        id: String,
        status: ResponseStatus,
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        arguments: String,
    },
}

pub struct ResponseWriter {
    stream: bool,
    id: String,
    /// The SDKs say so, and they tell errors apart by their HTTP status.
    pub prefers_json: bool,
    settings: Map<String, Value>,
    namespaced: HashMap<String, (String, String)>,
    blocks: ContentBlocks,
    events_sent: u64,
}

fn item_id(ContentBlock { kind, id, .. }: &ContentBlock) -> String {
    match kind {
        BlockKind::Reasoning => format!("rs_{id}"),
        BlockKind::Content => format!("msg_{id}"),
        BlockKind::Call(_) => format!("fc_{id}"),
    }
}

/// Every block but a tool call has this one content part.
fn part(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

fn usage(generation: &Generation) -> Value {
    let input = generation.prompt_tokens();
    let output = generation.generated_tokens;
    json!({
        "input_tokens": input,
        "output_tokens": output,
        "total_tokens": input + output,
        "input_tokens_details": {
            "cached_tokens": generation.restored_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
    })
}

impl ResponseWriter {
    pub fn new(
        stream: bool,
        settings: Map<String, Value>,
        namespaced: HashMap<String, (String, String)>,
    ) -> Self {
        Self {
            stream,
            id: new_id("resp_"),
            prefers_json: false,
            settings,
            namespaced,
            blocks: ContentBlocks::default(),
            events_sent: 0,
        }
    }

    fn own_name(&self, name: &str) -> String {
        let both = self.namespaced.get(name);
        both.map_or(name, |(_, own)| own).into()
    }

    /// What is known of the response, which is little before the request has started.
    fn response_so_far(&self, generation: Option<&Generation>) -> Value {
        let unstarted =
            || json!({"id": self.id, "object": "response", "status": "in_progress", "output": []});
        generation.map_or_else(unstarted, |generation| self.response(generation))
    }

    /// Every stream begins with this, once.
    fn created_event(&mut self, generation: Option<&Generation>) -> String {
        if self.events_sent > 0 {
            return String::new();
        }
        self.event(
            "created",
            json!({"response": self.response_so_far(generation)}),
        )
    }

    fn is_cut(&self) -> bool {
        self.blocks.finish == Some(Finish::Length)
    }

    fn item(&self, index: usize, is_whole: bool) -> OutputItem {
        let block = &self.blocks.all[index];
        let status = if !is_whole {
            ResponseStatus::InProgress
        } else if self.is_cut() && index + 1 == self.blocks.all.len() {
            ResponseStatus::Incomplete
        } else {
            ResponseStatus::Completed
        };
        let id = item_id(block);
        let content = Vec::from_iter(is_whole.then(|| part(&block.kind, &block.text)));
        match &block.kind {
            BlockKind::Reasoning => OutputItem::Reasoning {
                id,
                status,
                summary: Vec::new(),
                content,
            },
            BlockKind::Content => OutputItem::Message {
                id,
                status,
                role: "assistant",
                content,
            },
            BlockKind::Call(name) => OutputItem::FunctionCall {
                id,
                status,
                call_id: format!("call_{}", block.id),
                name: self.own_name(name),
                namespace: self.namespaced.get(name).map(|(space, _)| space.clone()),
                arguments: if is_whole {
                    block.text.clone()
                } else {
                    String::new()
                },
            },
        }
    }

    fn status(&self) -> ResponseStatus {
        match self.blocks.finish {
            None => ResponseStatus::InProgress,
            Some(Finish::Length) => ResponseStatus::Incomplete,
            Some(_) => ResponseStatus::Completed,
        }
    }

    fn response(&self, generation: &Generation) -> Value {
        let is_finished = self.blocks.finish.is_some();
        let indices = 0..self.blocks.all.len();
        json!(ResponseBody {
            id: self.id.clone(),
            object: "response",
            created_at: generation.arrival.time.as_second(),
            model: generation.loaded.model.id.clone(),
            status: self.status(),
            error: None,
            usage: is_finished.then(|| usage(generation)),
            incomplete_details: self
                .is_cut()
                .then(|| json!({"reason": "max_output_tokens"})),
            output: indices.map(|index| self.item(index, true)).collect(),
            store: false,
            previous_response_id: None,
            truncation: "disabled",
            settings: self.settings.clone(),
            jitllm: is_finished.then(|| generation.timings()),
        })
    }

    fn event(&mut self, name: &str, mut fields: Value) -> String {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        typed_event(&fields)
    }

    fn events(&mut self, change: BlockChange) -> String {
        let index = match change {
            BlockChange::Opened(index) | BlockChange::Closed(index) => index,
            BlockChange::Grew(index, _) => index,
        };
        let block @ ContentBlock { kind, text, .. } = &self.blocks.all[index];
        let has_part = !matches!(kind, BlockKind::Call(_));
        let stream = match kind {
            BlockKind::Reasoning => "reasoning_text",
            BlockKind::Content => "output_text",
            BlockKind::Call(_) => "function_call_arguments",
        };
        let own = match kind {
            BlockKind::Reasoning => json!({"content_index": 0}),
            BlockKind::Content => json!({"content_index": 0, "logprobs": []}),
            BlockKind::Call(name) => json!({"name": self.own_name(name)}),
        };
        let within = |name: &str, value: Value| {
            let mut fields = own.clone();
            fields["item_id"] = item_id(block).into();
            fields["output_index"] = index.into();
            fields[name] = value;
            fields
        };
        let item = |is_whole| json!({"output_index": index, "item": self.item(index, is_whole)});
        let mut events: Vec<(String, Value)> = Vec::new();
        match change {
            BlockChange::Opened(_) => {
                events.push(("output_item.added".into(), item(false)));
                if has_part {
                    events.push(("content_part.added".into(), within("part", part(kind, ""))));
                }
            }
            BlockChange::Grew(_, text) => {
                events.push((format!("{stream}.delta"), within("delta", text.into())));
            }
            BlockChange::Closed(_) => {
                let field = if has_part { "text" } else { "arguments" };
                events.push((
                    format!("{stream}.done"),
                    within(field, text.as_str().into()),
                ));
                if has_part {
                    events.push(("content_part.done".into(), within("part", part(kind, text))));
                }
                events.push(("output_item.done".into(), item(true)));
            }
        }
        let mut written = String::new();
        for (name, fields) in events {
            written += &self.event(&name, fields);
        }
        written
    }
}

impl ReplyFormat for ResponseWriter {
    fn is_stream(&self) -> bool {
        self.stream
    }

    /// Codex shortens its conversation only after a `response.failed` with this code.
    fn streams_refusal(&self, error: &ApiError) -> bool {
        error.is_too_long() && !self.prefers_json
    }

    fn open(&mut self, generation: &Generation) -> String {
        self.keep_alive(Some(generation))
    }

    /// Codex times the silence between events, and a comment is none.
    fn keep_alive(&mut self, generation: Option<&Generation>) -> String {
        let response = self.response_so_far(generation);
        self.created_event(generation) + &self.event("in_progress", json!({"response": response}))
    }

    fn push(&mut self, _: &Generation, delta: Delta) -> String {
        let changes = self.blocks.push(delta);
        if self.stream {
            changes
                .into_iter()
                .map(|change| self.events(change))
                .collect()
        } else {
            String::new()
        }
    }

    fn close(&mut self, generation: &Generation) -> String {
        let name = match self.status() {
            ResponseStatus::InProgress => "in_progress",
            ResponseStatus::Incomplete => "incomplete",
            ResponseStatus::Completed => "completed",
        };
        self.event(name, json!({"response": self.response(generation)}))
    }

    fn fail(&mut self, generation: Option<&Generation>, error: &ApiError) -> String {
        let created = self.created_event(generation);
        let mut response = self.response_so_far(generation);
        let error = error.openai_body()["error"].take();
        response["status"] = "failed".into();
        response["error"] = error.clone();
        // Agents read the error from the response, and the SDKs raise the one beside it.
        created + &self.event("failed", json!({"response": response, "error": error}))
    }

    fn to_json(&self, generation: &Generation) -> String {
        self.response(generation).to_string()
    }
}
