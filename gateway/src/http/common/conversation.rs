//! Reads the fields that turn messages into a conversation, whatever the API.

use serde_json::Value;

use super::attachments::Attachments;
use super::fields::Fields;
use super::messages;
use super::options::token_limit;
use super::tools::{self, Api};
use crate::error::ApiError;
use crate::request::{Conversation, Ending};

/// What is left out is added to `warnings`.
pub fn read_conversation(
    body: &mut Fields,
    api: Api,
    mut messages: Vec<Value>,
    attachments: Attachments,
    warnings: &mut Vec<String>,
) -> Result<Conversation, ApiError> {
    let field = match api {
        Api::Responses => "input",
        Api::Chat | Api::Anthropic => "messages",
    };
    messages::drop_billing_header(&mut messages);
    if messages.is_empty() {
        return Err(body.missing(field, "at least one message"));
    }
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
    let tools = tools::read_tools(body, api, warnings)?;
    let variables = body.object("chat_template_kwargs")?;
    let mut conversation = Conversation {
        field,
        attachments: attachments.0,
        tools,
        variables: variables.map(Fields::rest).unwrap_or_default(),
        ending,
        reasoning_budget: read_budget(body, "thinking_token_budget")?,
        ..Conversation::of(messages)
    };
    conversation.variables.retain(|_, value| !value.is_null());
    let mut effort = body.string("reasoning_effort")?;
    if let Some(mut reasoning) = body.object("reasoning")? {
        effort = effort.or(reasoning.string("effort")?);
        let budget = read_budget(&mut reasoning, "max_tokens")?;
        conversation.reasoning_budget = conversation.reasoning_budget.or(budget);
    }
    if let Some(effort) = effort {
        if !EFFORTS.contains(&effort.as_str()) {
            let known = EFFORTS.join(", ");
            warnings.push(format!(
                "`reasoning_effort` is none of {known}, so only the model's template can read it"
            ));
        }
        conversation.set_effort(&effort);
    }
    Ok(conversation)
}

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub fn read_budget(holder: &mut Fields, name: &str) -> Result<Option<u32>, ApiError> {
    Ok(token_limit(holder, &[name], 0)?.flatten())
}
