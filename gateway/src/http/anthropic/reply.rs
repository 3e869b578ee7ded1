//! A generation as Anthropic's message and its events.

use serde_json::{Value, json};

use crate::http::blocks::{Block, Blocks, Change, Kind};
use crate::http::reply::{Format, new_id, typed_event};
use crate::{ApiError, Delta, Finish, Generation};

pub struct Reply {
    stream: bool,
    id: String,
    blocks: Blocks,
}

/// `text` is the block's, or nothing at its start. Input that was cut off is empty.
fn describe(Block { kind, id, .. }: &Block, text: &str) -> Value {
    match kind {
        Kind::Content => json!({"type": "text", "text": text}),
        // Clients send a block back only if it has a signature.
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": id}),
        Kind::Call(name) => {
            let input = serde_json::from_str(text)
                .ok()
                .filter(Value::is_object)
                .unwrap_or_else(|| json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})
        }
    }
}

fn usage(generation: &Generation) -> Value {
    json!({
        "input_tokens": generation.prompt_tokens() - generation.restored_tokens,
        "cache_read_input_tokens": generation.restored_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.generated_tokens,
    })
}

impl Reply {
    pub fn new(stream: bool) -> Self {
        Self {
            stream,
            id: new_id("msg_"),
            blocks: Blocks::default(),
        }
    }

    /// The reason, and the stop sequence.
    fn ending(&self) -> (Option<&str>, Option<&str>) {
        match &self.blocks.finish {
            None => (None, None),
            Some(Finish::End) => (Some("end_turn"), None),
            Some(Finish::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Finish::Length) => (Some("max_tokens"), None),
            Some(Finish::ToolCalls) => (Some("tool_use"), None),
        }
    }

    fn message(&self, generation: &Generation) -> Value {
        let content: Vec<_> = self
            .blocks
            .all
            .iter()
            .map(|block| describe(block, &block.text))
            .collect();
        let (reason, stop): _ = self.ending();
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": generation.loaded.model.id,
            "content": content, "stop_reason": reason, "stop_sequence": stop, "usage": usage(generation),
        })
    }

    fn event(&self, change: Change) -> String {
        typed_event(&match change {
            Change::Opened(index) => {
                json!({"type": "content_block_start", "index": index, "content_block": describe(&self.blocks.all[index], "")})
            }
            Change::Grew(index, text) => {
                let delta = match self.blocks.all[index].kind {
                    Kind::Content => json!({"type": "text_delta", "text": text}),
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        })
    }
}

impl Format for Reply {
    fn is_stream(&self) -> bool {
        self.stream
    }

    fn open(&mut self, generation: &Generation) -> String {
        typed_event(&json!({"type": "message_start", "message": self.message(generation)}))
    }

    fn take(&mut self, _: &Generation, delta: Delta) -> String {
        self.blocks
            .take(delta)
            .into_iter()
            .filter(|_| self.stream)
            .map(|change| self.event(change))
            .collect()
    }

    fn close(&mut self, generation: &Generation) -> String {
        let (reason, stop) = self.ending();
        let last = json!({
            "type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": stop},
            "usage": usage(generation), "jitllm": generation.timings(),
        });
        typed_event(&last) + &typed_event(&json!({"type": "message_stop"}))
    }

    fn fail(&mut self, _: Option<&Generation>, error: &ApiError) -> String {
        typed_event(&error.anthropic_body())
    }

    fn whole(&self, generation: &Generation) -> String {
        let mut message = self.message(generation);
        message["jitllm"] = json!(generation.timings());
        message.to_string()
    }
}
