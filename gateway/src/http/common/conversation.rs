//! Reads the fields that turn messages into a conversation, whatever the API.

use serde_json::Value;

use super::fields::Fields;
use super::{messages, tools};
use crate::error::ApiError;
use crate::request::{Conversation, Ending};

/// Also returns warnings about what was left out.
pub fn read_conversation(
    body: &mut Fields,
    field: &'static str,
    mut messages: Vec<Value>,
) -> Result<(Conversation, Vec<String>), ApiError> {
    messages::drop_billing_header(&mut messages);
    if messages.is_empty() {
        return Err(body.missing(field, "at least one message"));
    }
    let mut warnings = Vec::new();
    let continues = body.flag("continue_final_message")?;
    let adds_prompt = body.flag("add_generation_prompt")?;
    let ending = match (continues, adds_prompt) {
        (Some(true), Some(true)) => {
            return Err(ApiError::invalid(
                "continue_final_message",
                "contradicts `add_generation_prompt`; leave that out",
            ));
        }
        (Some(true), _) => Ending::Unfinished,
        (_, Some(false)) => Ending::Nothing,
        _ => Ending::Reply,
    };
    let tools = tools::read_tools(body, &mut warnings)?;
    let variables = body.object("chat_template_kwargs")?;
    let mut conversation = Conversation {
        field,
        messages,
        tools,
        variables: variables.map(Fields::rest).unwrap_or_default(),
        ending,
    };
    conversation.variables.retain(|_, value| !value.is_null());
    let nested = body
        .object("reasoning")?
        .map(|mut reasoning| reasoning.string("effort"))
        .transpose()?;
    if let Some(effort) = body.string("reasoning_effort")?.or(nested.flatten()) {
        conversation
            .variables
            .entry("enable_thinking")
            .or_insert((effort != "none").into());
        conversation
            .variables
            .entry("reasoning_effort")
            .or_insert(effort.into());
    }
    Ok((conversation, warnings))
}
