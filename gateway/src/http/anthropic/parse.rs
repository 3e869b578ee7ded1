//! Parses Anthropic's request bodies into the internal request.

use serde_json::Value;

use super::deferred_tools::DeferredTools;
use crate::content;
use crate::error::ApiError;
use crate::http::common::attachments::Attachments;
use crate::http::common::conversation::{read_budget, read_conversation};
use crate::http::common::fields::{Fields, expected};
use crate::http::common::messages::{self, AssistantTurn};
use crate::http::common::options;
use crate::http::common::parts;
use crate::http::common::tools::Api;
use crate::request::{Conversation, Ending, Prompt, Request};

/// Consecutive turns of one role are one turn in this API.
fn add_content(messages: &mut Vec<Value>, role: &str, content: Value) {
    match messages.last_mut().filter(|last| last["role"] == role) {
        Some(last) => messages::append(&mut last["content"], content),
        None => messages.push(messages::turn(role, content)),
    }
}

fn add_block(
    messages: &mut Vec<Value>,
    role: &str,
    mut block: Fields,
    deferred: &mut DeferredTools,
    attachments: &mut Attachments,
) -> Result<(), ApiError> {
    match (block.string("type")?.as_deref(), role) {
        (Some("tool_use"), "assistant") => {
            let id = block.string("id")?;
            let name = block.required_string("name", "the tool's name")?;
            AssistantTurn::at_end(messages).add_call(messages::call(id, name, block.take("input")));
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
            let has_failed = block.flag("is_error")? == Some(true)
                || block.get("status").is_some_and(|status| status == "failed");
            let mut read_part = |kind: Option<&str>, part: &mut Fields| match kind {
                Some("tool_reference") => {
                    let name = part.required_string("tool_name", "the tool's name")?;
                    Ok(deferred.reference_text(&name).into())
                }
                _ => attachments.part("tool", kind, part),
            };
            let content = match parts::content_with(&mut block, "content", &mut read_part)? {
                content if !has_failed => content,
                Some(Value::String(text)) => Some(format!("Error: {text}").into()),
                parts => Some(content::join(["Error: ".into()].into_iter().chain(parts))),
            };
            messages.push(messages::result(id, content));
        }
        (Some(kind @ ("tool_addition" | "tool_removal")), _) => {
            let text = deferred.change_text(&mut block, kind == "tool_addition")?;
            add_content(messages, role, text.into());
        }
        (kind, _) => add_content(messages, role, attachments.part(role, kind, &mut block)?),
    }
    Ok(())
}

/// Also returns warnings about what was left out.
pub fn conversation(body: &mut Fields) -> Result<(Conversation, Vec<String>), ApiError> {
    let mut warnings = Vec::new();
    let mut attachments = Attachments::default();
    let mut deferred = DeferredTools::of(body);
    let system = parts::text(body, "system")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| messages::turn("system", text)));
    let given = body.objects("messages")?;
    if given.is_empty() {
        return Err(body.missing("messages", "at least one message"));
    }
    for mut message in given {
        let role = messages::role(&mut message, &["user", "assistant", "system"])?;
        match message
            .take("content")
            .ok_or_else(|| message.missing("content", "text or blocks"))?
        {
            text @ Value::String(_) => add_content(&mut messages, role, text),
            other => {
                let blocks = Fields::each(
                    &message.path("content"),
                    other,
                    "a string, or an array of blocks",
                )?;
                for block in blocks {
                    add_block(&mut messages, role, block, &mut deferred, &mut attachments)?;
                }
            }
        }
    }
    deferred.add_inline_tools(body);
    let is_prefilled = messages::ends_in_open_reply(&messages);
    let mut conversation =
        read_conversation(body, Api::Anthropic, messages, attachments, &mut warnings)?;
    if is_prefilled {
        conversation.ending = Ending::Unfinished;
    }
    // The rest of `output_config` is read later, and not by every route.
    if let Some(effort) = body
        .get("output_config")
        .and_then(|config| config.get("effort"))
        .filter(|effort| effort.is_string())
    {
        conversation
            .variables
            .entry("reasoning_effort")
            .or_insert(effort.clone());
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
        if !thinks {
            // gpt-oss has no switch, so the least effort comes closest.
            conversation
                .variables
                .entry("reasoning_effort")
                .or_insert("none".into());
        }
        let budget = read_budget(&mut thinking, "budget_tokens")?;
        conversation.reasoning_budget = budget.or(conversation.reasoning_budget);
    }
    conversation
        .variables
        .entry("enable_thinking")
        .or_insert(thinks.into());
    Ok((conversation, warnings))
}

/// Also returns whether the reply is to be streamed.
pub fn message_request(mut body: Fields) -> Result<(Request, bool), ApiError> {
    let unsupported: [(_, &[_]); 3] = [("mcp_servers", &["[]"]), ("container", &[]), ("n", &["1"])];
    options::refuse(&mut body, &unsupported, "leave it out")?;
    options::refuse(
        &mut body,
        &[("response_format", &[]), ("stop", &["[]"])],
        "use `output_config.format` and `stop_sequences`",
    )?;
    let (conversation, warnings) = conversation(&mut body)?;
    let max_tokens = options::token_limit(&mut body, &["max_tokens"], 0)?
        .ok_or_else(|| body.missing("max_tokens", "the most tokens to generate"))?;
    let format = match body.object("output_config")? {
        Some(mut config) => config.object("format")?,
        None => None,
    };
    let schema = match format {
        None => options::schema("output_format", body.object("output_format")?)?,
        format => options::schema("output_config.format", format)?,
    };
    let request = Request {
        max_tokens,
        stop: options::stops(&mut body, "stop_sequences")?,
        schema,
        warnings,
        ..options::request(&mut body, vec![Prompt::Chat(conversation.into())])?
    };
    let stream = body.flag("stream")?.unwrap_or(false);
    Ok((request, stream))
}

/// Returns the model's name and the prompt.
pub fn count_request(mut body: Fields) -> Result<(String, Prompt), ApiError> {
    let (conversation, _) = conversation(&mut body)?;
    Ok((
        options::model(&mut body)?,
        Prompt::Chat(conversation.into()),
    ))
}
