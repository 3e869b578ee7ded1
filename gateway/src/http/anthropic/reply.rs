//! Writes a generation as Anthropic's message, or as its stream of events.

use jitllm_api::Timings;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::schema::MessageBlock;
use crate::error::ApiError;
use crate::generation::choice::Finish;
use crate::generation::{Delta, Generation};
use crate::http::common::content_blocks::{BlockChange, BlockKind, ContentBlock, ContentBlocks};
use crate::http::common::reply::{ReplyFormat, new_id, typed_event};
use crate::http::common::schema::TimingsSchema;

#[derive(Serialize, ToSchema)]
pub struct Message {
    id: String,
    r#type: &'static str,
    #[schema(inline)]
    role: ReplyRole,
    model: String,
    #[schema(value_type = Vec<MessageBlock>)]
    content: Vec<Value>,
    #[schema(inline, required)]
    stop_reason: Option<StopReason>,
    stop_sequence: Option<String>,
    #[schema(inline)]
    usage: MessageUsage,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = TimingsSchema, required)]
    jitllm: Option<Timings>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ReplyRole {
    Assistant,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum StopReason {
    EndTurn,
    MaxTokens,
    ModelContextWindowExceeded,
    StopSequence,
    ToolUse,
}

#[derive(Serialize, ToSchema)]
struct MessageUsage {
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
}

pub struct MessageWriter {
    stream: bool,
    id: String,
    blocks: ContentBlocks,
}

/// `text` is the block's, or nothing at its start. Input that was cut off is empty.
fn describe(ContentBlock { kind, id, .. }: &ContentBlock, text: &str) -> Value {
    match kind {
        BlockKind::Content => json!({"type": "text", "text": text}),
        // Clients send a block back only if it has a signature.
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": id}),
        BlockKind::Call(name) => {
            let input = serde_json::from_str(text)
                .ok()
                .filter(Value::is_object)
                .unwrap_or_else(|| json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})
        }
    }
}

fn usage(generation: &Generation) -> MessageUsage {
    MessageUsage {
        input_tokens: generation.prompt_tokens() - generation.restored_tokens,
        cache_read_input_tokens: generation.restored_tokens,
        cache_creation_input_tokens: 0,
        output_tokens: generation.generated_tokens,
    }
}

impl MessageWriter {
    pub fn new(stream: bool) -> Self {
        Self {
            stream,
            id: new_id("msg_"),
            blocks: ContentBlocks::default(),
        }
    }

    fn stop_reason(&self, generation: &Generation) -> Option<StopReason> {
        Some(match self.blocks.finish.as_ref()? {
            Finish::End => StopReason::EndTurn,
            Finish::StopString(_) => StopReason::StopSequence,
            Finish::Length if generation.is_limited_by_context() => {
                StopReason::ModelContextWindowExceeded
            }
            Finish::Length => StopReason::MaxTokens,
            Finish::ToolCalls => StopReason::ToolUse,
        })
    }

    fn stop_sequence(&self) -> Option<String> {
        match &self.blocks.finish {
            Some(Finish::StopString(stop)) => Some(stop.clone()),
            _ => None,
        }
    }

    fn message(&self, generation: &Generation) -> Message {
        let blocks = self.blocks.all.iter();
        Message {
            id: self.id.clone(),
            r#type: "message",
            role: ReplyRole::Assistant,
            model: generation.loaded.model.id.clone(),
            content: blocks.map(|block| describe(block, &block.text)).collect(),
            stop_reason: self.stop_reason(generation),
            stop_sequence: self.stop_sequence(),
            usage: usage(generation),
            jitllm: None,
        }
    }

    fn event(&self, change: BlockChange) -> String {
        typed_event(&match change {
            BlockChange::Opened(index) => {
                json!({
                    "type": "content_block_start",
                    "index": index,
                    "content_block": describe(&self.blocks.all[index], ""),
                })
            }
            BlockChange::Grew(index, text) => {
                let delta = match self.blocks.all[index].kind {
                    BlockKind::Content => json!({"type": "text_delta", "text": text}),
                    BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    BlockKind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            BlockChange::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        })
    }
}

impl ReplyFormat for MessageWriter {
    fn is_stream(&self) -> bool {
        self.stream
    }

    fn open(&mut self, generation: &Generation) -> String {
        typed_event(&json!({"type": "message_start", "message": self.message(generation)}))
    }

    fn keep_alive(&mut self, _: Option<&Generation>) -> String {
        typed_event(&json!({"type": "ping"}))
    }

    fn push(&mut self, generation: &Generation, delta: Delta) -> String {
        // A request that only fills the cache gets no block.
        if generation.generated_tokens == 0 {
            self.blocks.finish = delta.finish;
            return String::new();
        }
        self.blocks
            .push(delta)
            .into_iter()
            .filter(|_| self.stream)
            .map(|change| self.event(change))
            .collect()
    }

    fn close(&mut self, generation: &Generation) -> String {
        let reason = self.stop_reason(generation);
        let stop = self.stop_sequence();
        let last = json!({
            "type": "message_delta",
            "delta": {"stop_reason": reason, "stop_sequence": stop},
            "usage": usage(generation),
            "jitllm": generation.timings(),
        });
        typed_event(&last) + &typed_event(&json!({"type": "message_stop"}))
    }

    fn fail(&mut self, _: Option<&Generation>, error: &ApiError) -> String {
        typed_event(&error.anthropic_body())
    }

    fn to_json(&self, generation: &Generation) -> String {
        let mut message = self.message(generation);
        message.jitllm = Some(generation.timings());
        json!(message).to_string()
    }
}
