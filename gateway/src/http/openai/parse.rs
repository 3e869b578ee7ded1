//! OpenAI's request bodies to the internal request.

use serde_json::Value;

use super::messages;
use super::reply::Shape;
use crate::http::fields::{Fields, expected, integer};
use crate::{ApiError, Prompt, Request, SamplingOptions};

const MOST_CHOICES: i128 = 128;
const MOST_ALTERNATIVES: i128 = 20;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
/// OpenAI's default for completions. Chat has none.
const COMPLETION_TOKENS: u32 = 16;

/// Fields of OpenAI and of other servers that would change the output, with the JSON values that would not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("response_format", &[r#"{"type":"text"}"#, "{}"]),
    ("logit_bias", &["{}", "[]"]),
    ("presence_penalty", &["0"]),
    ("frequency_penalty", &["0"]),
    ("repetition_penalty", &["1"]),
    ("repeat_penalty", &["1"]),
    ("length_penalty", &["1"]),
    ("echo", &["false"]),
    ("suffix", &[r#""""#]),
    ("best_of", &["1"]),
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
    ("continue_final_message", &["false"]),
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

pub fn completion(mut body: Fields) -> Result<(Request, Shape), ApiError> {
    let prompt =
        body.take("prompt").ok_or_else(|| body.missing("prompt", "text, or an array of token ids"))?;
    let logprobs = match body.take("logprobs") {
        None | Some(Value::Bool(false)) => None,
        Some(Value::Bool(true)) => Some(0),
        Some(value) => {
            let count = integer(&value).filter(|count| (0..=MOST_ALTERNATIVES).contains(count));
            Some(count.ok_or_else(|| {
                expected("logprobs", &format!("an integer from 0 to {MOST_ALTERNATIVES}"), &value)
            })?)
        }
    };
    let (mut request, shape) = shared(body, raw_prompt(prompt)?, logprobs)?;
    request.max_tokens.get_or_insert(COMPLETION_TOKENS);
    Ok((request, shape))
}

fn raw_prompt(prompt: Value) -> Result<Prompt, ApiError> {
    let is_prompt = |item: &Value| item.is_string() || item.is_array();
    match prompt {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(mut items) if items.len() == 1 && is_prompt(&items[0]) => raw_prompt(items.remove(0)),
        Value::Array(items) if items.first().is_some_and(is_prompt) => Err(ApiError::invalid(
            "prompt",
            "holds several prompts, which is not supported; send a request for each",
        )),
        Value::Array(items) => {
            let token = |item| {
                let id = integer(item).and_then(|id| u32::try_from(id).ok());
                id.ok_or_else(|| expected("prompt", "made of token ids within the vocabulary", item))
            };
            items.iter().map(token).collect::<Result<_, _>>().map(Prompt::Tokens)
        }
        other => Err(expected("prompt", "text, or an array of token ids", &other)),
    }
}

pub fn chat(mut body: Fields) -> Result<(Request, Shape), ApiError> {
    let list =
        body.take("messages").ok_or_else(|| body.missing("messages", "an array of {role, content}"))?;
    let prompt = Prompt::Chat {
        messages: messages::normalise(list)?,
        variables: body.object("chat_template_kwargs")?.map(Fields::rest).unwrap_or_default(),
        add_generation_prompt: body.flag("add_generation_prompt")?.unwrap_or(true),
    };
    let alternatives = body.integer("top_logprobs", 0..=MOST_ALTERNATIVES)?.unwrap_or(0);
    let logprobs = body.flag("logprobs")?.unwrap_or(false).then_some(alternatives);
    if alternatives > 0 && logprobs.is_none() {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs`; set that to true"));
    }
    shared(body, prompt, logprobs)
}

fn shared(mut body: Fields, prompt: Prompt, logprobs: Option<i128>) -> Result<(Request, Shape), ApiError> {
    let model = body.string("model")?.ok_or_else(|| body.missing("model", "an id from /v1/models"))?;
    for (name, harmless) in UNSUPPORTED {
        let written =
            |value: Value| integer(&value).map_or_else(|| value.to_string(), |number| number.to_string());
        if body.take(name).is_some_and(|value| !harmless.contains(&written(value).as_str())) {
            return Err(ApiError::unsupported(name, "leave it out"));
        }
    }
    let saturate = |number: i128| number.clamp(0, u32::MAX.into()) as u32;
    let sampling = SamplingOptions {
        temperature: body.number("temperature", 0.0..=100.0)?,
        top_k: body.integer("top_k", -1..=i128::MAX)?.map(saturate),
        top_p: body.number("top_p", 0.0..=1.0)?,
        min_p: body.number("min_p", 0.0..=1.0)?,
        seed: body.integer("seed", i64::MIN.into()..=u64::MAX.into())?.map(|seed| seed as u64),
    };
    let max_tokens = body.integer("max_tokens", 1..=i128::MAX)?;
    let max_tokens = body.integer("max_completion_tokens", 1..=i128::MAX)?.or(max_tokens).map(saturate);
    let include_usage =
        body.object("stream_options")?.map(|mut options| options.flag("include_usage")).transpose()?;
    let shape = Shape {
        chat: matches!(prompt, Prompt::Chat { .. }),
        stream: body.flag("stream")?.unwrap_or(false),
        include_usage: include_usage.flatten().unwrap_or(false),
        logprobs: logprobs.is_some(),
        token_ids: body.flag("return_token_ids")?.unwrap_or(false),
    };
    let request = Request {
        model,
        prompt,
        sampling,
        max_tokens,
        choices: body.integer("n", 1..=MOST_CHOICES)?.map_or(1, saturate),
        stop: stops(body.take("stop"))?,
        ignore_eos: body.flag("ignore_eos")?.unwrap_or(false),
        logprobs: logprobs.map(saturate),
        priority: body.integer("priority", i32::MIN.into()..=i32::MAX.into())?.unwrap_or(0) as i32,
    };
    Ok((request, shape))
}

fn stops(value: Option<Value>) -> Result<Vec<String>, ApiError> {
    let items = match value {
        Some(Value::Array(items)) => items,
        other => other.into_iter().collect(),
    };
    if items.len() > MOST_STOPS {
        return Err(ApiError::invalid(
            "stop",
            format!("holds {} strings; send at most {MOST_STOPS}", items.len()),
        ));
    }
    let stop = |item| match item {
        Value::String(text) if text.len() <= LONGEST_STOP => Ok(text),
        other => Err(expected(
            "stop",
            &format!("a string of at most {LONGEST_STOP} bytes, or an array of them"),
            &other,
        )),
    };
    items.into_iter().filter(|item| item != "").map(stop).collect()
}
