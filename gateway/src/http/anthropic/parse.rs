//! Anthropic's messages to a conversation.

use serde_json::{Value, json};

use crate::http::fields::{Fields, expected};
use crate::http::turns::{self, AssistantTurn};
use crate::{ApiError, Conversation, Ending};

/// Consecutive turns of one role are one turn in this API.
fn add_text(messages: &mut Vec<Value>, role: &str, text: String) {
    match messages.last_mut().filter(|last| last["role"] == role) {
        Some(last) => turns::append(&mut last["content"], &text),
        None => messages.push(turns::turn(role, text)),
    }
}

fn add_block(messages: &mut Vec<Value>, role: &str, mut block: Fields) -> Result<(), ApiError> {
    match (block.string("type")?.as_deref(), role) {
        (Some("tool_use"), "assistant") => {
            let id = block.string("id")?;
            let name = block.required_string("name", "the tool's name")?;
            AssistantTurn::at_end(messages).add_call(turns::call(id, name, block.take("input")));
        }
        (Some("thinking"), "assistant") => {
            AssistantTurn::at_end(messages).write(
                "reasoning_content",
                &block.string("thinking")?.unwrap_or_default(),
            );
        }
        // Only Anthropic can read it.
        (Some("redacted_thinking"), "assistant") => {}
        (Some("tool_result"), "user") => {
            let id =
                block.required_string("tool_use_id", "the id of the call that this answers")?;
            let lead = if block.flag("is_error")? == Some(true) {
                "Error: "
            } else {
                ""
            };
            let content =
                lead.to_owned() + &turns::text(&mut block, "content")?.unwrap_or_default();
            messages.push(json!({"role": "tool", "content": content, "tool_call_id": id}));
        }
        (kind, _) => add_text(messages, role, turns::part_text(kind, &mut block)?),
    }
    Ok(())
}

/// Also returns warnings about what was left out.
pub fn conversation(body: &mut Fields) -> Result<(Conversation, Vec<String>), ApiError> {
    let system = turns::text(body, "system")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| turns::turn("system", text)));
    let given = body.objects("messages")?;
    if given.is_empty() {
        return Err(body.missing("messages", "at least one message"));
    }
    for mut message in given {
        let role = turns::role(&mut message, &["user", "assistant", "system"])?;
        match message
            .take("content")
            .ok_or_else(|| message.missing("content", "text or blocks"))?
        {
            Value::String(text) => add_text(&mut messages, role, text),
            other => {
                let blocks = Fields::each(
                    &message.path("content"),
                    other,
                    "a string, or an array of blocks",
                )?;
                blocks
                    .into_iter()
                    .try_for_each(|block| add_block(&mut messages, role, block))?;
            }
        }
    }
    let is_prefilled = messages
        .last()
        .is_some_and(|last| last["role"] == "assistant" && last.get("tool_calls").is_none());
    let (mut conversation, mut warnings) =
        crate::http::conversation::read(body, "messages", messages)?;
    if is_prefilled {
        conversation.ending = Ending::Unfinished;
    }
    let mut thinks = false;
    if let Some(mut thinking) = body.object("thinking")? {
        thinks = match thinking
            .required_string("type", "enabled, adaptive or disabled")?
            .as_str()
        {
            "enabled" | "adaptive" => true,
            "disabled" => false,
            other => {
                return Err(expected(
                    "thinking.type",
                    "enabled, adaptive or disabled",
                    &other.into(),
                ));
            }
        };
        warnings.extend(
            thinking
                .take("budget_tokens")
                .map(|_| "`thinking.budget_tokens` is not enforced; `max_tokens` is".into()),
        );
    }
    conversation
        .variables
        .entry("enable_thinking")
        .or_insert(thinks.into());
    Ok((conversation, warnings))
}
