//! Parses OpenAI's request bodies into the internal request.

use jitllm_text::Infill;
use serde_json::Value;

use super::reply::{CompletionWriter, ReplyOptions};
use crate::error::ApiError;
use crate::http::common::attachments::Attachments;
use crate::http::common::conversation::read_conversation;
use crate::http::common::fields::{Fields, expected, integer};
use crate::http::common::options::{self, MAX_TOP_LOGPROBS, saturate};
use crate::http::common::tools::Api;
use crate::http::common::{messages, parts};
use crate::request::{Conversation, Prompt, Request};

const MAX_CHOICES: i128 = 128;
/// This limits the number of prompts times `n`.
const MAX_SEQUENCES: usize = 1024;
/// Each prompt gets a copy.
const MAX_SUFFIX_BYTES: usize = 32 << 20;
/// OpenAI's default for completions. Chat has none.
const COMPLETION_TOKENS: u32 = 16;
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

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
    let prompts = options::raw_prompts(&mut body, "prompt")?;
    let prompts = with_suffix(&mut body, prompts)?;
    let logprobs = match body.take("logprobs") {
        None | Some(Value::Bool(false)) => None,
        Some(Value::Bool(true)) => Some(0),
        Some(value) => {
            let count = integer(&value).filter(|count| (0..=MAX_TOP_LOGPROBS).contains(count));
            Some(count.map(saturate).ok_or_else(|| {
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
    request.max_tokens = request.max_tokens.map(|most| most.max(1));
    request.score_prompt = echoes.is_some() && logprobs.is_some();
    let reply = CompletionWriter::new(&request, reply_options, echoes);
    Ok((request, reply))
}

/// With a `suffix`, each prompt is the text before the middle that is to be filled in.
fn with_suffix(body: &mut Fields, prompts: Vec<Prompt>) -> Result<Vec<Prompt>, ApiError> {
    let Some(suffix) = body.string("suffix")?.filter(|text| !text.is_empty()) else {
        return Ok(prompts);
    };
    let echoes = body.get("echo") == Some(&Value::Bool(true));
    let is_small = suffix.len().saturating_mul(prompts.len()) <= MAX_SUFFIX_BYTES;
    let infill = |prompt| match prompt {
        Prompt::Text(prefix) if !echoes && is_small => Ok(Prompt::Infill(Infill {
            prefix,
            suffix: suffix.clone(),
            files: Vec::new(),
        })),
        _ if is_small => Err("needs a `prompt` of text, and no `echo`"),
        _ => Err("is too long for so many prompts; send fewer at once"),
    };
    let all: Result<_, _> = prompts.into_iter().map(infill).collect();
    all.map_err(|why| ApiError::invalid("suffix", why))
}

/// Mistral's clients and Anthropic's send an earlier turn's reasoning as a part of its content.
fn take_reasoning_parts(fields: &mut Fields) -> Result<Option<String>, ApiError> {
    let kinds = ["thinking", "reasoning", "redacted_thinking"];
    let is_reasoning = |part: &Value| kinds.iter().any(|kind| part["type"] == *kind);
    let content = fields.get("content").and_then(Value::as_array);
    let Some(all) = content.filter(|all| all.iter().any(is_reasoning)) else {
        return Ok(None);
    };
    let (reasoning, others): (Vec<_>, Vec<_>) = all.iter().cloned().partition(is_reasoning);
    fields.put("content", others.into());
    let mut texts = Vec::new();
    for mut part in Fields::each(&fields.path("content"), reasoning.into(), "")? {
        for name in ["thinking", "reasoning", "text"] {
            texts.extend(parts::text(&mut part, name)?);
        }
    }
    Ok(Some(texts.join("\n")).filter(|text| !text.is_empty()))
}

pub fn message(mut fields: Fields, attachments: &mut Attachments) -> Result<Value, ApiError> {
    let role = messages::role(&mut fields, &ROLES)?;
    if fields.take("function_call").is_some() {
        return Err(ApiError::unsupported(
            &fields.path("function_call"),
            "use `tool_calls`",
        ));
    }
    let reasoning_in_content = match role {
        "assistant" => take_reasoning_parts(&mut fields)?,
        _ => None,
    };
    let mut message = match attachments.content(role, &mut fields, "content")? {
        Some(content) => messages::turn(role, content),
        None if role == "tool" => messages::turn(role, ""),
        None if role == "assistant" => {
            messages::turn(role, fields.string("refusal")?.unwrap_or_default())
        }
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
    if let Some(reasoning) = reasoning.or(other_spelling).or(reasoning_in_content) {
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
    let mut warnings = Vec::new();
    let mut attachments = Attachments::default();
    let messages = body
        .objects("messages")?
        .into_iter()
        .map(|fields| message(fields, &mut attachments))
        .collect::<Result<_, _>>()?;
    let conversation = read_conversation(body, Api::Chat, messages, attachments, &mut warnings)?;
    Ok((conversation, warnings))
}

pub fn chat(mut body: Fields) -> Result<(Request, CompletionWriter), ApiError> {
    options::refuse(&mut body, &[("echo", &["false"])], "use /v1/completions")?;
    let (conversation, warnings) = conversation(&mut body)?;
    let logprobs = options::chat_logprobs(&mut body)?;
    let (request, reply_options) = common_fields(
        body,
        vec![Prompt::Chat(conversation.into())],
        logprobs,
        false,
    )?;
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
    logprobs: Option<u32>,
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
    let is_chat = matches!(prompts[0], Prompt::Chat(_));
    let newer_limit = options::token_limit(&mut body, &["max_completion_tokens"], 1)?;
    let limit = options::token_limit(&mut body, &["max_tokens", "n_predict"], (!echoes).into())?;
    let default_limit = (!is_chat).then_some(COMPLETION_TOKENS);
    let include_usage = body
        .object("stream_options")?
        .map(|mut options| options.flag("include_usage"))
        .transpose()?;
    let reply_options = ReplyOptions {
        chat: is_chat,
        stream: body.flag("stream")?.unwrap_or(false),
        include_usage: include_usage.flatten().unwrap_or(false),
        logprobs: logprobs.is_some(),
        token_ids: body.flag("return_token_ids")?.unwrap_or(false),
        only_echo: false,
    };
    let request = Request {
        max_tokens: newer_limit.or(limit).unwrap_or(default_limit),
        stop: options::stops(&mut body, "stop")?,
        schema: options::schema("response_format", body.object("response_format")?)?,
        logprobs,
        choices,
        ..options::request(&mut body, prompts)?
    };
    Ok((request, reply_options))
}
