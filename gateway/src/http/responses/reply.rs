//! A generation as a response and its events.

use serde_json::{Map, Value, json};

use crate::http::blocks::{Block, Blocks, Change, Kind};
use crate::http::reply::{Format, new_id, typed_event};
use crate::{ApiError, Delta, Finish, Generation};

pub struct Reply {
    stream: bool,
    id: String,
    settings: Map<String, Value>,
    blocks: Blocks,
    events_sent: u64,
}

fn item_id(Block { kind, id, .. }: &Block) -> String {
    match kind {
        Kind::Reasoning => format!("rs_{id}"),
        Kind::Content => format!("msg_{id}"),
        Kind::Call(_) => format!("fc_{id}"),
    }
}

/// The one content part of a block that is no call.
fn part(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

impl Reply {
    pub fn new(stream: bool, settings: Map<String, Value>) -> Self {
        Self {
            stream,
            id: new_id("resp_"),
            settings,
            blocks: Blocks::default(),
            events_sent: 0,
        }
    }

    fn is_cut(&self) -> bool {
        self.blocks.finish == Some(Finish::Length)
    }

    fn item(&self, index: usize, is_whole: bool) -> Value {
        let block = &self.blocks.all[index];
        let status = match is_whole {
            false => "in_progress",
            true if self.is_cut() && index + 1 == self.blocks.all.len() => "incomplete",
            true => "completed",
        };
        let id = item_id(block);
        let content = Vec::from_iter(is_whole.then(|| part(&block.kind, &block.text)));
        match &block.kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
            }
            Kind::Content => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
            }
            Kind::Call(name) => json!({
                "type": "function_call", "id": id, "status": status, "call_id": format!("call_{}", block.id),
                "name": name, "arguments": if is_whole { &block.text } else { "" },
            }),
        }
    }

    fn status(&self) -> &'static str {
        match self.blocks.finish {
            None => "in_progress",
            Some(Finish::Length) => "incomplete",
            Some(_) => "completed",
        }
    }

    fn response(&self, generation: &Generation) -> Value {
        let mut response = json!({
            "id": self.id, "object": "response", "created_at": generation.arrival.time.as_second(),
            "model": generation.loaded.model.id, "status": self.status(), "error": null, "usage": null,
            "incomplete_details": self.is_cut().then(|| json!({"reason": "max_output_tokens"})),
            "output": (0..self.blocks.all.len()).map(|index| self.item(index, true)).collect::<Vec<_>>(),
            "store": false, "previous_response_id": null, "truncation": "disabled",
        });
        self.settings
            .iter()
            .for_each(|(name, value)| response[name] = value.clone());
        if self.blocks.finish.is_some() {
            let input = generation.prompt_tokens();
            let output = generation.generated_tokens;
            response["usage"] = json!({
                "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                "input_tokens_details": {"cached_tokens": generation.restored_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            });
            response["jitllm"] = json!(generation.timings());
        }
        response
    }

    fn event(&mut self, name: &str, mut fields: Value) -> String {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        typed_event(&fields)
    }

    fn events(&mut self, change: Change) -> String {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let block @ Block { kind, text, .. } = &self.blocks.all[index];
        let (stream, has_part, own) = match kind {
            Kind::Reasoning => ("reasoning_text", true, json!({"content_index": 0})),
            Kind::Content => (
                "output_text",
                true,
                json!({"content_index": 0, "logprobs": []}),
            ),
            Kind::Call(name) => ("function_call_arguments", false, json!({"name": name})),
        };
        let within = |name: &str, value: Value| {
            let mut fields = own.clone();
            fields["item_id"] = item_id(block).into();
            fields["output_index"] = index.into();
            fields[name] = value;
            fields
        };
        let item = |is_whole| json!({"output_index": index, "item": self.item(index, is_whole)});
        let events = match change {
            Change::Opened(_) => vec![
                Some(("output_item.added".into(), item(false))),
                has_part.then(|| ("content_part.added".into(), within("part", part(kind, "")))),
            ],
            Change::Grew(_, text) => vec![Some((
                format!("{stream}.delta"),
                within("delta", text.into()),
            ))],
            Change::Closed(_) => vec![
                Some((
                    format!("{stream}.done"),
                    within(
                        if has_part { "text" } else { "arguments" },
                        text.as_str().into(),
                    ),
                )),
                has_part.then(|| ("content_part.done".into(), within("part", part(kind, text)))),
                Some(("output_item.done".into(), item(true))),
            ],
        };
        events
            .into_iter()
            .flatten()
            .map(|(name, fields): (String, _)| self.event(&name, fields))
            .collect()
    }
}

impl Format for Reply {
    fn is_stream(&self) -> bool {
        self.stream
    }

    fn open(&mut self, generation: &Generation) -> String {
        ["created", "in_progress"]
            .map(|name| self.event(name, json!({"response": self.response(generation)})))
            .concat()
    }

    fn take(&mut self, _: &Generation, delta: Delta) -> String {
        let changes = self.blocks.take(delta);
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
        self.event(
            self.status(),
            json!({"response": self.response(generation)}),
        )
    }

    fn fail(&mut self, generation: Option<&Generation>, error: &ApiError) -> String {
        let unstarted = || json!({"id": self.id, "object": "response", "output": []});
        let mut response =
            generation.map_or_else(unstarted, |generation| self.response(generation));
        let error = error.body()["error"].take();
        response["status"] = "failed".into();
        response["error"] = error.clone();
        // Agents read the error from the response, and the SDKs raise the one beside it.
        self.event("failed", json!({"response": response, "error": error}))
    }

    fn whole(&self, generation: &Generation) -> String {
        self.response(generation).to_string()
    }
}
