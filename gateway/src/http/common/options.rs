//! Reads the fields that all generation routes share.

use std::collections::HashMap;

use jitllm_proto::worker::LogitsSettings;
use serde_json::Value;

use super::fields::{Fields, expected, integer};
use crate::error::ApiError;
use crate::request::{Prompt, Request, SamplingOptions};

pub const MAX_LOGIT_BIAS: f64 = 100.0;
pub const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// These fields of OpenAI and of other servers would change the output. Each is listed with the
/// JSON values that would not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("repeat_penalty", &["1"]),
    ("length_penalty", &["1"]),
    ("documents", &["[]"]),
    ("suffix", &[r#""""#]),
    ("use_beam_search", &["false"]),
    ("prompt_logprobs", &[]),
    ("audio", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("web_search_options", &[]),
    ("min_tokens", &["0"]),
    ("stop_token_ids", &["[]"]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("truncate_prompt_tokens", &[]),
    ("chat_template", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("typical_p", &["1"]),
    ("mirostat", &["0"]),
    ("grammar", &[r#""""#]),
    ("json_schema", &[]),
    ("structured_outputs", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
];

pub fn saturate(number: i128) -> u32 {
    number.clamp(0, u32::MAX.into()) as u32
}

pub fn model(body: &mut Fields) -> Result<String, ApiError> {
    body.string("model")?
        .ok_or_else(|| body.missing("model", "an id from /v1/models"))
}

/// Refuses each of these fields unless its value is one of the harmless ones.
pub fn refuse(body: &mut Fields, fields: &[(&str, &[&str])], fix: &str) -> Result<(), ApiError> {
    let written = |value: Value| {
        integer(&value).map_or_else(|| value.to_string(), |number| number.to_string())
    };
    for (name, harmless) in fields {
        if body
            .take(name)
            .is_some_and(|value| !harmless.contains(&written(value).as_str()))
        {
            return Err(ApiError::unsupported(name, fix));
        }
    }
    Ok(())
}

pub fn request(body: &mut Fields, prompts: Vec<Prompt>) -> Result<Request, ApiError> {
    let model = model(body)?;
    refuse(body, UNSUPPORTED, "leave it out")?;
    Ok(Request {
        sampling: SamplingOptions {
            temperature: body.number("temperature", 0.0..=100.0)?,
            top_k: body.integer("top_k", -1..=i128::MAX)?.map(saturate),
            top_p: body.number("top_p", 0.0..=1.0)?,
            min_p: body.number("min_p", 0.0..=1.0)?,
            seed: body
                .integer("seed", i64::MIN.into()..=u64::MAX.into())?
                .map(|seed| seed as u64),
        },
        logits: LogitsSettings {
            bias: bias(body.take("logit_bias"))?,
            presence_penalty: body.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: body.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            repetition_penalty: body.number("repetition_penalty", 0.01..=100.0)?,
            grammar: None,
        },
        ignore_eos: body.flag("ignore_eos")?.unwrap_or(false),
        priority: priority(body)?,
        ..Request::new(model, prompts)
    })
}

pub fn priority(body: &mut Fields) -> Result<i32, ApiError> {
    Ok(body
        .integer("priority", i32::MIN.into()..=i32::MAX.into())?
        .unwrap_or(0) as i32)
}

fn bias(value: Option<Value>) -> Result<HashMap<u32, f32>, ApiError> {
    let refused = |found: &Value| {
        expected(
            "logit_bias",
            "an object from token ids to numbers from -100 to 100",
            found,
        )
    };
    let entry = |(key, value): (String, Value)| {
        let number = value
            .as_f64()
            .filter(|number| number.abs() <= MAX_LOGIT_BIAS)
            .ok_or_else(|| refused(&value))?;
        Ok((
            key.parse().map_err(|_| refused(&key.into()))?,
            number as f32,
        ))
    };
    match value {
        Some(Value::Object(entries)) => entries
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(entry)
            .collect(),
        Some(Value::Array(items)) if items.is_empty() => Ok(HashMap::new()),
        other => other.map_or_else(|| Ok(HashMap::new()), |other| Err(refused(&other))),
    }
}

pub fn stops(body: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
    let items = match body.take(name) {
        Some(Value::Array(items)) => items,
        other => other.into_iter().collect(),
    };
    if items.len() > MAX_STOPS {
        return Err(ApiError::invalid(
            name,
            format!("holds {} strings; send at most {MAX_STOPS}", items.len()),
        ));
    }
    let stop = |item| match item {
        Value::String(text) if text.len() <= MAX_STOP_BYTES => Ok(text),
        other => Err(expected(
            name,
            &format!("a string of at most {MAX_STOP_BYTES} bytes, or an array of them"),
            &other,
        )),
    };
    items
        .into_iter()
        .filter(|item| item != "")
        .map(stop)
        .collect()
}

/// Returns the schema of a response format, in any API's spelling. `field` is where the format was.
pub fn schema(
    field: &'static str,
    format: Option<Fields>,
) -> Result<Option<(&'static str, Value)>, ApiError> {
    let Some(mut format) = format else {
        return Ok(None);
    };
    let kind = format.string("type")?;
    let mut holder = format.object("json_schema")?.unwrap_or(format);
    match (kind.as_deref(), holder.take("schema")) {
        (None | Some("text"), None) => Ok(None),
        (Some("json_object"), None) => Ok(Some((field, serde_json::json!({"type": "object"})))),
        (
            Some("json_object" | "json_schema"),
            Some(schema @ (Value::Object(_) | Value::Bool(true))),
        ) => Ok(Some((field, schema))),
        (Some("json_object" | "json_schema"), found) => Err(expected(
            &holder.path("schema"),
            "a JSON schema",
            &found.unwrap_or_default(),
        )),
        _ => Err(expected(
            &format!("{field}.type"),
            "json_schema, or without a schema text or json_object",
            &kind.into(),
        )),
    }
}
