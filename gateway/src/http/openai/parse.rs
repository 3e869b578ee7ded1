//! Parses OpenAI's request bodies into the internal request.

use serde_json::Value;

use super::reply::{CompletionWriter, ReplyOptions};
use crate::error::ApiError;
use crate::http::common::conversation::read_conversation;
use crate::http::common::fields::{Fields, expected, integer};
use crate::http::common::messages;
use crate::http::common::options::{self, saturate};
use crate::request::{Conversation, Prompt, Request};

const MAX_CHOICES: i128 = 128;
/// This limits the number of prompts times `n`.
const MAX_SEQUENCES: usize = 1024;
const MAX_TOP_LOGPROBS: i128 = 20;
/// OpenAI's default for completions. Chat has none.
const COMPLETION_TOKENS: u32 = 16;
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
const PROMPT_FORMS: &str = "text, an array of token ids, or an array of either";

pub fn completion(mut body: Fields) -> Result<(Request, CompletionWriter), ApiError> {
    options::refuse(
        &mut body,
        &[
            ("tools", &["[]"]),
            ("tool_choice", &[r#""none""#, r#""auto""#]),
        ],
        "use /v1/chat/completions",
    )?;
    options::refuse(
        &mut body,
        &[("add_special_tokens", &["true"])],
        "send token ids as `prompt`",
    )?;
    let prompts = raw_prompts(&mut body, "prompt")?;
    let logprobs = match body.take("logprobs") {
        None | Some(Value::Bool(false)) => None,
        Some(Value::Bool(true)) => Some(0),
        Some(value) => {
            let count = integer(&value).filter(|count| (0..=MAX_TOP_LOGPROBS).contains(count));
            Some(count.ok_or_else(|| {
                expected(
                    "logprobs",
                    &format!("an integer from 0 to {MAX_TOP_LOGPROBS}"),
                    &value,
                )
            })?)
        }
    };
    let text = |prompt: &Prompt| {
        if let Prompt::Text(text) = prompt {
            Some(text.clone())
        } else {
            None
        }
    };
    let echoes = (body.flag("echo")? == Some(true)).then(|| prompts.iter().map(text).collect());
    let (mut request, mut reply_options) =
        common_fields(body, prompts, logprobs, echoes.is_some())?;
    // The worker always picks a token, which is then not shown.
    reply_options.only_echo = request.max_tokens == Some(0);
    request.max_tokens = Some(request.max_tokens.unwrap_or(COMPLETION_TOKENS).max(1));
    request.score_prompt = echoes.is_some() && logprobs.is_some();
    let reply = CompletionWriter::new(&request, reply_options, echoes);
    Ok((request, reply))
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

fn message(mut fields: Fields) -> Result<Value, ApiError> {
    let role = messages::role(&mut fields, &ROLES)?;
    if fields.take("function_call").is_some() {
        return Err(ApiError::unsupported(
            &fields.path("function_call"),
            "use `tool_calls`",
        ));
    }
    let mut message = match messages::text(&mut fields, "content")? {
        Some(content) => messages::turn(role, content),
        None if role == "assistant" => {
            messages::turn(role, fields.string("refusal")?.unwrap_or_default())
        }
        None if role == "tool" => messages::turn(role, String::new()),
        None => return Err(fields.missing("content", "the message's text")),
    };
    let call = |mut call: Fields| {
        let mut function = call
            .object("function")?
            .ok_or_else(|| call.missing("function", "its name and arguments"))?;
        Ok(messages::call(
            call.string("id")?,
            function.required_string("name", "the tool's name")?,
            function.take("arguments"),
        ))
    };
    let calls = fields
        .objects("tool_calls")?
        .into_iter()
        .map(call)
        .collect::<Result<Vec<_>, ApiError>>()?;
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    let reasoning = fields.string("reasoning_content")?;
    // vLLM and OpenRouter say `reasoning`, and Ollama and gpt-oss's template say `thinking`.
    let other_spelling = ["reasoning", "thinking"]
        .into_iter()
        .find_map(|key| Some(fields.take(key)?.as_str()?.to_owned()));
    if let Some(reasoning) = reasoning.or(other_spelling) {
        message["reasoning_content"] = reasoning.into();
    }
    for (name, value) in fields
        .rest()
        .into_iter()
        .filter(|(_, value)| !value.is_null())
    {
        message[name] = value;
    }
    Ok(message)
}

pub fn conversation(body: &mut Fields) -> Result<(Conversation, Vec<String>), ApiError> {
    let messages = body
        .objects("messages")?
        .into_iter()
        .map(message)
        .collect::<Result<_, _>>()?;
    read_conversation(body, "messages", messages)
}

pub fn chat(mut body: Fields) -> Result<(Request, CompletionWriter), ApiError> {
    options::refuse(&mut body, &[("echo", &["false"])], "use /v1/completions")?;
    let (conversation, warnings) = conversation(&mut body)?;
    let alternatives = body
        .integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?
        .unwrap_or(0);
    let logprobs = body
        .flag("logprobs")?
        .unwrap_or(false)
        .then_some(alternatives);
    if alternatives > 0 && logprobs.is_none() {
        return Err(ApiError::invalid(
            "top_logprobs",
            "needs `logprobs`; set that to true",
        ));
    }
    let (request, reply_options) =
        common_fields(body, vec![Prompt::Chat(conversation)], logprobs, false)?;
    let reply = CompletionWriter::new(&request, reply_options, None);
    Ok((
        Request {
            warnings,
            ..request
        },
        reply,
    ))
}

fn common_fields(
    mut body: Fields,
    prompts: Vec<Prompt>,
    logprobs: Option<i128>,
    echoes: bool,
) -> Result<(Request, ReplyOptions), ApiError> {
    let choices = body.integer("n", 1..=MAX_CHOICES)?.map_or(1, saturate);
    if prompts.len() * choices as usize > MAX_SEQUENCES {
        return Err(ApiError::invalid(
            "prompt",
            format!("and `n` ask for more than {MAX_SEQUENCES} choices; send fewer at once"),
        ));
    } else if body
        .integer("best_of", 1..=i128::MAX)?
        .is_some_and(|count| count > choices.into())
    {
        return Err(ApiError::unsupported(
            "best_of",
            "ask for that many with `n` and `logprobs`, and pick one",
        ));
    }
    let max_tokens = body.integer("max_tokens", i128::from(!echoes)..=i128::MAX)?;
    let include_usage = body
        .object("stream_options")?
        .map(|mut options| options.flag("include_usage"))
        .transpose()?;
    let reply_options = ReplyOptions {
        chat: matches!(prompts[0], Prompt::Chat(_)),
        stream: body.flag("stream")?.unwrap_or(false),
        include_usage: include_usage.flatten().unwrap_or(false),
        logprobs: logprobs.is_some(),
        token_ids: body.flag("return_token_ids")?.unwrap_or(false),
        only_echo: false,
    };
    let request = Request {
        max_tokens: body
            .integer("max_completion_tokens", 1..=i128::MAX)?
            .or(max_tokens)
            .map(saturate),
        stop: options::stops(&mut body, "stop")?,
        schema: options::schema("response_format", body.object("response_format")?)?,
        logprobs: logprobs.map(saturate),
        choices,
        ..options::request(&mut body, prompts)?
    };
    Ok((request, reply_options))
}
