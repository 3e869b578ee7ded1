//! OpenAI's Responses API, without state.

mod reply;

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Map, Value, json};

use super::fields::{Fields, expected};
use super::options::{self, saturate};
use super::reply::answer;
use super::turns::{self, AssistantTurn};
use crate::{ApiError, Arrival, Prompt, Request, Server};

const STATEFUL: &[(&str, &[&str])] = &[
    ("previous_response_id", &[]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("background", &["false"]),
];

/// The settings that a response repeats, with their defaults.
fn repeated(body: &Fields) -> Map<String, Value> {
    let defaults = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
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

fn add_item(messages: &mut Vec<Value>, mut item: Fields) -> Result<(), ApiError> {
    match item.string("type")?.as_deref() {
        None | Some("message") => {
            let role = turns::role(&mut item, &["user", "assistant", "system", "developer"])?;
            match turns::text(&mut item, "content")?
                .ok_or_else(|| item.missing("content", "the message's text"))?
            {
                text if role == "assistant" => {
                    AssistantTurn::at_end(messages).write("content", &text)
                }
                text => messages.push(turns::turn(role, text)),
            }
        }
        Some("reasoning") => {
            let full = turns::text(&mut item, "content")?.filter(|text| !text.is_empty());
            if let Some(text) = full
                .or(turns::text(&mut item, "summary")?)
                .filter(|text| !text.is_empty())
            {
                AssistantTurn::at_end(messages).write("reasoning_content", &text);
            }
        }
        Some("function_call" | "custom_tool_call") => {
            let id = item.string("call_id")?;
            let name = item.required_string("name", "the tool's name")?;
            let arguments = item
                .take("arguments")
                .or(item.take("input").map(|input| json!({"input": input})));
            AssistantTurn::at_end(messages).add_call(turns::call(id, name, arguments));
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            let id = item.required_string("call_id", "the id of the call that this answers")?;
            messages.push(json!({"role": "tool", "content": turns::text(&mut item, "output")?.unwrap_or_default(), "tool_call_id": id}));
        }
        Some(kind) => {
            let wanted = "a whole message, reasoning, function_call or function_call_output, since nothing is stored";
            return Err(expected(item.own_path(), wanted, &kind.into()));
        }
    }
    Ok(())
}

pub fn conversation(body: &mut Fields) -> Result<(crate::Conversation, Vec<String>), ApiError> {
    let mut messages = Vec::from_iter(
        body.string("instructions")?
            .filter(|text| !text.is_empty())
            .map(|text| turns::turn("system", text)),
    );
    match body
        .take("input")
        .ok_or_else(|| body.missing("input", "text, or an array of items"))?
    {
        Value::String(text) => messages.push(turns::turn("user", text)),
        other => Fields::each("input", other, "text, or an array of items")?
            .into_iter()
            .try_for_each(|item| add_item(&mut messages, item))?,
    }
    super::conversation::read(body, "input", messages)
}

pub async fn create(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    mut body: Fields,
) -> Result<Response, ApiError> {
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
    let reply = reply::Reply::new(body.flag("stream")?.unwrap_or(false), repeated(&body));
    let (conversation, mut warnings) = conversation(&mut body)?;
    warnings.extend(
        (body.flag("store")? == Some(true))
            .then(|| "`store` is set, but responses are not stored".into()),
    );
    let format = body
        .object("text")?
        .map(|mut text| text.object("format"))
        .transpose()?
        .flatten();
    let request = Request {
        max_tokens: body
            .integer("max_output_tokens", 1..=i128::MAX)?
            .map(saturate),
        stop: options::stops(&mut body, "stop")?,
        schema: options::schema("text.format", format)?,
        warnings,
        ..options::request(&mut body, vec![Prompt::Chat(conversation)])?
    };
    answer(&server, arrival, request, reply).await
}
