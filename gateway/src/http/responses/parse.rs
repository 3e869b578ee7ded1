//! Parses the Responses API's request body into the internal request.

use serde_json::{Map, Value, json};

use super::reply::ResponseWriter;
use crate::error::ApiError;
use crate::http::common::attachments::Attachments;
use crate::http::common::conversation::read_conversation;
use crate::http::common::fields::{Fields, expected};
use crate::http::common::messages::{self, AssistantTurn};
use crate::http::common::tools::{Api, qualified_name};
use crate::http::common::{options, parts};
use crate::request::{Conversation, Prompt, Request};

const STATEFUL: &[(&str, &[&str])] = &[
    ("previous_response_id", &[]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("background", &["false"]),
];

/// Returns the settings that a response repeats, with their defaults.
fn repeated_settings(body: &Fields) -> Map<String, Value> {
    let defaults = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "reasoning": null,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    let given = |(name, default): (&String, &Value)| {
        (name.clone(), body.get(name).unwrap_or(default).clone())
    };
    defaults
        .as_object()
        .into_iter()
        .flatten()
        .map(given)
        .collect()
}

fn add_item(
    messages: &mut Vec<Value>,
    mut item: Fields,
    attachments: &mut Attachments,
) -> Result<(), ApiError> {
    match item.string("type")?.as_deref() {
        None | Some("message") => {
            let role = messages::role(&mut item, &["user", "assistant", "system", "developer"])?;
            match attachments
                .content(role, &mut item, "content")?
                .ok_or_else(|| item.missing("content", "the message's text"))?
            {
                Value::String(text) if role == "assistant" => {
                    AssistantTurn::at_end(messages).write("content", &text)
                }
                content => messages.push(messages::turn(role, content)),
            }
        }
        Some("reasoning") => {
            let full = parts::text(&mut item, "content")?.filter(|text| !text.is_empty());
            if let Some(text) = full
                .or(parts::text(&mut item, "summary")?)
                .filter(|text| !text.is_empty())
            {
                AssistantTurn::at_end(messages).write("reasoning_content", &text);
            }
        }
        Some("function_call" | "custom_tool_call") => {
            let id = item.string("call_id")?;
            let name = item.required_string("name", "the tool's name")?;
            let name = qualified_name(item.string("namespace")?.as_deref(), name);
            let arguments = item
                .take("arguments")
                .or(item.take("input").map(|input| json!({"input": input})));
            AssistantTurn::at_end(messages).add_call(messages::call(id, name, arguments));
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            let id = item.required_string("call_id", "the id of the call that this answers")?;
            let output = attachments.content("tool", &mut item, "output")?;
            messages.push(messages::result(id, output));
        }
        Some(kind) => {
            let wanted = "a whole message, reasoning, function_call or function_call_output, since \
                nothing is stored";
            return Err(expected(item.own_path(), wanted, &kind.into()));
        }
    }
    Ok(())
}

pub fn conversation(body: &mut Fields) -> Result<(Conversation, Vec<String>), ApiError> {
    let mut warnings = Vec::new();
    let mut attachments = Attachments::default();
    let mut messages = Vec::from_iter(
        body.string("instructions")?
            .filter(|text| !text.is_empty())
            .map(|text| messages::turn("system", text)),
    );
    match body
        .take("input")
        .ok_or_else(|| body.missing("input", "text, or an array of items"))?
    {
        Value::String(text) => messages.push(messages::turn("user", text)),
        other => {
            for item in Fields::each("input", other, "text, or an array of items")? {
                add_item(&mut messages, item, &mut attachments)?;
            }
        }
    }
    let conversation =
        read_conversation(body, Api::Responses, messages, attachments, &mut warnings)?;
    Ok((conversation, warnings))
}

pub fn response_request(mut body: Fields) -> Result<(Request, ResponseWriter), ApiError> {
    options::refuse(
        &mut body,
        STATEFUL,
        "nothing is stored, so send the whole conversation as `input` and wait for the reply",
    )?;
    options::refuse(
        &mut body,
        &[("top_logprobs", &["0"]), ("n", &["1"])],
        "use /v1/chat/completions",
    )?;
    let renamed: [(_, &[_]); 3] = [
        ("response_format", &[]),
        ("max_tokens", &[]),
        ("max_completion_tokens", &[]),
    ];
    options::refuse(
        &mut body,
        &renamed,
        "use `text.format` and `max_output_tokens`",
    )?;
    if body
        .take("include")
        .is_some_and(|parts| parts.to_string().contains("output_text.logprobs"))
    {
        return Err(ApiError::invalid(
            "include",
            "asks for log-probabilities; use /v1/chat/completions for those",
        ));
    }
    let stream = body.flag("stream")?.unwrap_or(false);
    let settings = repeated_settings(&body);
    let (mut conversation, mut warnings) = conversation(&mut body)?;
    let namespaced = std::mem::take(&mut conversation.tools.namespaced);
    let reply = ResponseWriter::new(stream, settings, namespaced);
    if body.flag("store")? == Some(true) {
        warnings.push("`store` is set, but responses are not stored".into());
    }
    let format = body
        .object("text")?
        .map(|mut text| text.object("format"))
        .transpose()?
        .flatten();
    let request = Request {
        max_tokens: options::token_limit(&mut body, &["max_output_tokens"], 1)?.flatten(),
        stop: options::stops(&mut body, "stop")?,
        schema: options::schema("text.format", format)?,
        warnings,
        ..options::request(&mut body, vec![Prompt::Chat(conversation.into())])?
    };
    Ok((request, reply))
}
