//! Renders the prompt of a request body without a server, for `jitllm template`.

use jitllm_text::{ChatTemplate, Rendered};
use serde_json::Value;

use super::common::fields::Fields;
use super::{anthropic, openai, responses};
use crate::error::ApiError;
use crate::images::notes::leave_out_all;
use crate::request::Ending;

fn is_anthropic(body: &Value) -> bool {
    let is_block = |part: &Value| {
        matches!(
            part["type"].as_str(),
            Some("tool_use" | "tool_result" | "thinking")
        )
    };
    let messages = body["messages"].as_array().into_iter().flatten();
    let contents = messages.filter_map(|message| message["content"].as_array());
    let has_blocks = contents.flatten().any(is_block);
    has_blocks || body.get("system").is_some() || body.get("thinking").is_some()
}

/// The body may be for any chat route, and its fields tell which.
pub fn render_prompt(template: &ChatTemplate, body: Value) -> Result<Rendered, ApiError> {
    let parse = if body.get("input").is_some() {
        responses::parse::conversation
    } else if is_anthropic(&body) {
        anthropic::parse::conversation
    } else {
        openai::parse::conversation
    };
    let (mut conversation, _) = parse(&mut Fields::of("request", body)?)?;
    if let Some(image) = conversation
        .attachments
        .iter()
        .find(|one| !one.is_in_result)
    {
        let message = "is an image, whose tokens only a server works out; leave it out, or send \
            the chat to /tokenize";
        return Err(ApiError::invalid(&image.path, message));
    }
    leave_out_all(&mut conversation, &mut Vec::new())?;
    let is_unfinished = conversation.ending == Ending::Unfinished;
    match template.prompt(conversation.take_chat(), is_unfinished) {
        Ok((rendered, _)) => Ok(rendered),
        Err(error) => {
            let message = format!("cannot be rendered: {error}");
            Err(ApiError::invalid(conversation.field, message))
        }
    }
}
