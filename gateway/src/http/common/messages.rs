//! Builds a chat's messages in the one form that templates are given.

use serde_json::{Value, json};

use super::fields::{Fields, expected};
use super::surrogates::replace_lone_surrogates;
use crate::content;
use crate::error::ApiError;

/// This header changes with every request, so it would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Templates know OpenAI's `developer` by its older name.
pub fn role(message: &mut Fields, roles: &[&'static str]) -> Result<&'static str, ApiError> {
    let given = message.string("role")?;
    let wanted = format!("one of {}", roles.join(", "));
    match roles.iter().find(|role| Some(**role) == given.as_deref()) {
        Some(&"developer") => Ok("system"),
        Some(role) => Ok(role),
        None => Err(expected(&message.path("role"), &wanted, &given.into())),
    }
}

pub fn turn(role: &str, content: impl Into<Value>) -> Value {
    let mut turn = json!({"role": role});
    turn["content"] = content.into();
    turn
}

pub fn result(call_id: String, content: Option<Value>) -> Value {
    let mut result = turn("tool", content.unwrap_or("".into()));
    result["tool_call_id"] = call_id.into();
    result
}

/// Some APIs go on with a last turn that is the assistant's, unless it calls a tool.
pub fn ends_in_open_reply(messages: &[Value]) -> bool {
    let last = messages.last();
    last.is_some_and(|last| last["role"] == "assistant" && last.get("tool_calls").is_none())
}

pub fn drop_billing_header(messages: &mut Vec<Value>) {
    if let Some(first) = messages
        .first_mut()
        .filter(|first| first["role"] == "system")
        && let Some(text) = first["content"]
            .as_str()
            .filter(|text| text.starts_with(BILLING_HEADER))
    {
        match text.split_once('\n') {
            Some((_, rest)) => first["content"] = rest.into(),
            None => _ = messages.remove(0),
        }
    }
}

/// Templates expect arguments as an object. Anything else, as from a reply that was cut off, is
/// wrapped in one.
pub fn call(id: Option<String>, name: String, arguments: Option<Value>) -> Value {
    let parsed = match arguments {
        Some(Value::String(text)) if text.trim().is_empty() => None,
        Some(Value::String(text)) => {
            let mut json = text.clone().into_bytes();
            replace_lone_surrogates(&mut json);
            Some(serde_json::from_slice(&json).unwrap_or(Value::String(text)))
        }
        other => other,
    };
    let arguments = match parsed {
        None | Some(Value::Null) => json!({}),
        Some(object @ Value::Object(_)) => object,
        Some(other) => json!({"unparsed_arguments": other}),
    };
    let mut call = json!({});
    if let Some(id) = id {
        call["id"] = id.into();
    }
    call["type"] = "function".into();
    call["function"] = json!({"name": name, "arguments": arguments});
    call
}

/// Builds one assistant's turn from its pieces, for APIs that send those one by one.
pub struct AssistantTurn<'a>(&'a mut Value);

impl<'a> AssistantTurn<'a> {
    /// Continues the last message if it is the assistant's, and otherwise starts a new one.
    pub fn at_end(messages: &'a mut Vec<Value>) -> Self {
        if messages
            .last()
            .is_none_or(|last| last["role"] != "assistant")
        {
            messages.push(turn("assistant", String::new()));
        }
        let last = messages.len() - 1;
        Self(&mut messages[last])
    }

    pub fn write(self, field: &str, text: &str) {
        append(&mut self.0[field], text.into());
    }

    pub fn add_call(self, call: Value) {
        match &mut self.0["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = json!([call]),
        }
    }
}

/// Adds content as if it were further parts.
pub fn append(before: &mut Value, more: Value) {
    match (&mut *before, more) {
        (Value::String(text), Value::String(more)) if !text.is_empty() => {
            text.extend(["\n", &more])
        }
        (empty, more) if empty.is_null() || *empty == "" => *empty = more,
        (Value::Array(parts), more) => *before = content::join_to(std::mem::take(parts), [more]),
        (_, more) => *before = content::join([before.take(), more]),
    }
}
