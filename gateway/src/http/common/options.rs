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
pub const MAX_TOP_LOGPROBS: i128 = 20;
const RANDOM_SEED: i128 = -1;
const NO_LIMIT: i128 = -1;
const PROMPT_FORMS: &str = "text, an array of token ids, or an array of either";

/// These fields of OpenAI and of other servers would change the output. Each is listed with the
/// JSON values that would not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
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
            return Err(ApiError::unsupported(&body.path(name), fix));
        }
    }
    Ok(())
}

pub fn request(body: &mut Fields, prompts: Vec<Prompt>) -> Result<Request, ApiError> {
    let request = Request::new(model(body)?, prompts);
    with_sampling(body, request)
}

/// Reads the fields that say how tokens are picked.
pub fn with_sampling(body: &mut Fields, request: Request) -> Result<Request, ApiError> {
    refuse(body, UNSUPPORTED, "leave it out")?;
    let penalty = body.number("repetition_penalty", 0.01..=100.0)?;
    let llama_cpp_penalty = body.number("repeat_penalty", 0.0..=100.0)?;
    // To llama.cpp, a penalty of 0 is none, and a window of -1 is the whole context.
    let llama_cpp_penalty = llama_cpp_penalty.map(|given| if given < 0.01 { 1.0 } else { given });
    let window = body.integer("repeat_last_n", -1..=i128::MAX)?;
    Ok(Request {
        sampling: SamplingOptions {
            temperature: body.number("temperature", 0.0..=100.0)?,
            top_k: body.integer("top_k", -1..=i128::MAX)?.map(saturate),
            top_p: body.number("top_p", 0.0..=1.0)?,
            min_p: body.number("min_p", 0.0..=1.0)?,
            seed: body
                .integer("seed", i64::MIN.into()..=u64::MAX.into())?
                .filter(|seed| *seed != RANDOM_SEED)
                .map(|seed| seed as u64),
        },
        logits: LogitsSettings {
            bias: bias(body.take("logit_bias"))?,
            presence_penalty: body.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: body.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            repetition_penalty: penalty.or(llama_cpp_penalty),
            repetition_window: window.map(|len| if len < 0 { u32::MAX } else { saturate(len) }),
            ..LogitsSettings::default()
        },
        ignore_eos: body.flag("ignore_eos")?.unwrap_or(false),
        priority: priority(body)?,
        ..request
    })
}

/// Reads the first of `names` that is there. Its value is `None` for -1, which is no limit.
pub fn token_limit(
    body: &mut Fields,
    names: &[&str],
    least: i128,
) -> Result<Option<Option<u32>>, ApiError> {
    let mut first = None;
    for name in names {
        let is_unlimited = body.get(name).and_then(integer) == Some(NO_LIMIT);
        let least = if is_unlimited { NO_LIMIT } else { least };
        let count = body.integer(name, least..=i128::MAX)?;
        first = first.or(count.map(|count| (!is_unlimited).then(|| saturate(count))));
    }
    Ok(first)
}

/// Returns the number of alternatives, if log-probabilities are asked for.
pub fn chat_logprobs(body: &mut Fields) -> Result<Option<u32>, ApiError> {
    let alternatives = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let alternatives = alternatives.map_or(0, saturate);
    let is_asked = body.flag("logprobs")?.unwrap_or(false);
    if alternatives > 0 && !is_asked {
        let message = "needs `logprobs`; set that to true";
        return Err(ApiError::invalid("top_logprobs", message));
    }
    Ok(is_asked.then_some(alternatives))
}

pub fn token_ids(body: &mut Fields, name: &str) -> Result<Option<Vec<u32>>, ApiError> {
    let token = |id: &Value| u32::try_from(integer(id)?).ok();
    let read = |given: Value| {
        let tokens = given
            .as_array()
            .and_then(|ids| ids.iter().map(token).collect());
        tokens.ok_or_else(|| expected(name, "an array of token ids", &given))
    };
    body.take(name).map(read).transpose()
}

pub fn raw_prompts(body: &mut Fields, field: &str) -> Result<Vec<Prompt>, ApiError> {
    let prompts = match body
        .take(field)
        .ok_or_else(|| body.missing(field, PROMPT_FORMS))?
    {
        Value::Array(items) if items.first().is_some_and(|item| !item.is_number()) => items,
        one => vec![one],
    };
    prompts
        .into_iter()
        .map(|prompt| raw_prompt(field, prompt))
        .collect()
}

fn raw_prompt(field: &str, prompt: Value) -> Result<Prompt, ApiError> {
    let token = |item| {
        let id = integer(item).and_then(|id| u32::try_from(id).ok());
        id.ok_or_else(|| expected(field, "made of token ids within the vocabulary", item))
    };
    match prompt {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(items) => items
            .iter()
            .map(token)
            .collect::<Result<_, _>>()
            .map(Prompt::Tokens),
        other => Err(expected(field, PROMPT_FORMS, &other)),
    }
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
