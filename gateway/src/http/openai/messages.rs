//! Chat messages, brought to the one form that templates are given.

use serde_json::{Map, Value};

use crate::ApiError;
use crate::http::fields::{Fields, expected};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub fn normalise(messages: Value) -> Result<Vec<Value>, ApiError> {
    match messages {
        Value::Array(items) if !items.is_empty() => items
            .into_iter()
            .enumerate()
            .map(|(i, item)| message(Fields::of(&format!("messages[{i}]"), item)?))
            .collect(),
        other => Err(expected("messages", "an array of at least one {role, content}", &other)),
    }
}

fn message(mut fields: Fields) -> Result<Value, ApiError> {
    let roles = format!("one of {}", ROLES.join(", "));
    let role = fields.string("role")?.ok_or_else(|| fields.missing("role", &roles))?;
    if !ROLES.contains(&role.as_str()) {
        return Err(expected(&fields.path("role"), &roles, &role.into()));
    }
    for name in ["tool_calls", "function_call"] {
        if fields.take(name).is_some_and(|calls| calls.as_array().is_none_or(|calls| !calls.is_empty())) {
            return Err(ApiError::unsupported(&fields.path(name), "write the call into `content`"));
        }
    }
    let content = match fields.take("content") {
        Some(content) => text(&fields.path("content"), content)?,
        None if role == "assistant" => String::new(),
        None => return Err(fields.missing("content", "the message's text")),
    };
    // Templates know OpenAI's `developer` by its older name.
    let role = if role == "developer" { "system".into() } else { role };
    let mut message = Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
    message.extend(fields.rest().into_iter().filter(|(_, value)| !value.is_null()));
    Ok(message.into())
}

fn text(path: &str, content: Value) -> Result<String, ApiError> {
    let part = |(index, part)| {
        let path = format!("{path}[{index}]");
        let mut part = Fields::of(&path, part)?;
        match part.string("type")?.as_deref() {
            None | Some("text") => {
                part.string("text")?.ok_or_else(|| part.missing("text", "the part's text"))
            }
            Some(kind) => {
                Err(expected(&path, "a `text` part, since this model reads only text", &kind.into()))
            }
        }
    };
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            Ok(parts.into_iter().enumerate().map(part).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        other => Err(expected(path, "a string, or an array of text parts", &other)),
    }
}
