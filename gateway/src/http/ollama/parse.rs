//! Parses Ollama's request bodies into the internal request. One that only loads or unloads a
//! model has no prompt.

use std::time::Duration;

use jiff::SignedDuration;
use jitllm_text::Infill;
use serde_json::{Value, json};

use super::reply::{OllamaWriter, Route};
use crate::content;
use crate::error::{ApiError, excerpt};
use crate::http::common::attachments::Attachments;
use crate::http::common::conversation::read_conversation;
use crate::http::common::fields::{Fields, expected};
use crate::http::common::messages;
use crate::http::common::options::{self, saturate};
use crate::http::common::tools::Api;
use crate::http::openai;
use crate::request::{Conversation, Ending, Prompt, Request, SamplingOptions};

/// What Ollama samples with where a model recommends nothing.
const DEFAULT_SAMPLING: SamplingOptions = SamplingOptions {
    temperature: Some(0.8),
    top_k: Some(40),
    top_p: Some(0.9),
    min_p: None,
    seed: None,
};
const DEFAULT_REPETITION_WINDOW: u32 = 64;

/// A number is seconds, and anything negative is for ever.
pub fn keep_alive(body: &mut Fields) -> Result<Option<Duration>, ApiError> {
    let Some(given) = body.take("keep_alive") else {
        return Ok(None);
    };
    let from_text = |text: &str| {
        let with_unit = || Some(text.parse::<SignedDuration>().ok()?.as_secs_f64());
        text.parse().ok().or_else(with_unit)
    };
    let seconds = given.as_f64().or_else(|| from_text(given.as_str()?.trim()));
    let wanted = "seconds, or a duration such as \"5m\"";
    let seconds = seconds.ok_or_else(|| expected("keep_alive", wanted, &given))?;
    Ok(Some(
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
    ))
}

/// Reads `model`, `keep_alive` and `options`, which all routes take.
pub fn request(body: &mut Fields, prompts: Vec<Prompt>) -> Result<Request, ApiError> {
    let given = body.take("options").unwrap_or(json!({}));
    let mut fields = Fields::of("options", given)?;
    options::refuse(&mut fields, &[("tfs_z", &["1"])], "leave it out")?;
    let mut request = Request {
        keep_alive: keep_alive(body)?,
        default_sampling: DEFAULT_SAMPLING,
        stop: options::stops(&mut fields, "stop")?,
        ..options::with_sampling(&mut fields, Request::new(options::model(body)?, prompts))?
    };
    // -1 is no limit, and -2 is the end of the context.
    let most = fields.integer("num_predict", -2..=i128::MAX)?;
    request.max_tokens = most.filter(|most| *most >= 0).map(saturate);
    let window = &mut request.logits.repetition_window;
    window.get_or_insert(DEFAULT_REPETITION_WINDOW);
    let rest = fields.rest().into_iter();
    let unused = rest.filter_map(|(name, value)| (!value.is_null()).then_some(name));
    let unused = unused.collect::<Vec<_>>().join("`, `");
    if !unused.is_empty() {
        request.warnings.push(format!(
            "the options `{}` have no effect, since the server's flags say how a model runs",
            excerpt(&unused)
        ));
    }
    Ok(request)
}

fn read_think(body: &mut Fields, conversation: &mut Conversation) -> Result<(), ApiError> {
    match body.take("think") {
        None => {}
        Some(Value::Bool(true)) => {
            _ = conversation
                .variables
                .insert("enable_thinking".into(), true.into())
        }
        Some(Value::Bool(false)) => conversation.set_effort("none"),
        Some(Value::String(effort)) => conversation.set_effort(&effort),
        Some(other) => {
            let wanted = "true, false, or an effort such as \"low\"";
            return Err(expected("think", wanted, &other));
        }
    }
    Ok(())
}

fn generation(
    mut body: Fields,
    prompt: Option<Prompt>,
    route: Route,
) -> Result<(Request, OllamaWriter), ApiError> {
    let mut request = request(&mut body, Vec::from_iter(prompt))?;
    request.schema = match body.take("format") {
        None => None,
        Some(name) if name == "" => None,
        Some(name) if name == "json" => Some(("format", json!({"type": "object"}))),
        Some(schema @ Value::Object(_)) => Some(("format", schema)),
        Some(other) => return Err(expected("format", "\"json\" or a JSON schema", &other)),
    };
    request.logprobs = options::chat_logprobs(&mut body)?;
    let stream = body.flag("stream")?.unwrap_or(true);
    let writer = OllamaWriter::new(&request, route, stream);
    Ok((request, writer))
}

/// Puts a message into OpenAI's form, from which it differs little.
fn message(mut fields: Fields, attachments: &mut Attachments) -> Result<Value, ApiError> {
    if let Some(role) = fields.string("role")? {
        fields.put("role", role.to_lowercase().into());
    }
    if let Some(name) = fields.string("tool_name")? {
        fields.put("name", name.into());
    }
    let refusal = fields.take("refusal");
    let content = fields.take("content").or(refusal).unwrap_or("".into());
    fields.put("content", content);
    let role = fields.get("role").and_then(Value::as_str);
    let role = role.unwrap_or_default().to_owned();
    let mut listed = Attachments::default();
    let images = listed.listed(&role, &mut fields)?;
    // Models are trained with the images before a question. A tool's text says what they are.
    if role != "tool" {
        attachments.0.append(&mut listed.0);
    }
    let mut message = openai::parse::message(fields, attachments)?;
    attachments.0.append(&mut listed.0);
    let text = [message["content"].take()];
    message["content"] = match role.as_str() {
        "tool" => content::join(text.into_iter().chain(images)),
        _ => content::join(images.into_iter().chain(text)),
    };
    Ok(message)
}

pub fn chat(mut body: Fields) -> Result<(Request, OllamaWriter), ApiError> {
    let mut warnings = Vec::new();
    let mut attachments = Attachments::default();
    let given = body.objects("messages")?.into_iter();
    let messages = given.map(|fields| message(fields, &mut attachments));
    let messages = messages.collect::<Result<Vec<_>, _>>()?;
    if messages.is_empty() {
        return generation(body, None, Route::Chat);
    }
    let is_prefilled = messages::ends_in_open_reply(&messages);
    let mut conversation =
        read_conversation(&mut body, Api::Chat, messages, attachments, &mut warnings)?;
    if is_prefilled {
        conversation.ending = Ending::Unfinished;
    }
    read_think(&mut body, &mut conversation)?;
    let (mut request, writer) =
        generation(body, Some(Prompt::Chat(conversation.into())), Route::Chat)?;
    request.warnings.extend(warnings);
    Ok((request, writer))
}

pub fn generate(mut body: Fields) -> Result<(Request, OllamaWriter), ApiError> {
    let mut attachments = Attachments::default();
    let images = attachments.listed("user", &mut body)?;
    let fix = "send the whole prompt with `raw`, or serve the model with -chat-template";
    options::refuse(&mut body, &[("template", &[r#""""#])], fix)?;
    let text = body.string("prompt")?.unwrap_or_default();
    let suffix = body.string("suffix")?.unwrap_or_default();
    let system = body.string("system")?.filter(|text| !text.is_empty());
    let earlier_tokens = options::token_ids(&mut body, "context")?.unwrap_or_default();
    let is_raw = body.flag("raw")? == Some(true);
    if is_raw && (system.is_some() || !earlier_tokens.is_empty()) {
        let message = "cannot go with `system` or `context`; put those into `prompt`";
        return Err(ApiError::invalid("raw", message));
    }
    if !images.is_empty() && (is_raw || !suffix.is_empty()) {
        let message = "need the chat template; leave out `raw` and `suffix`";
        return Err(ApiError::invalid("images", message));
    }
    let prompt = if !suffix.is_empty() {
        Some(Prompt::Infill(Infill {
            prefix: text,
            suffix,
            files: Vec::new(),
        }))
    } else if text.is_empty() && images.is_empty() {
        None
    } else if is_raw {
        Some(Prompt::Text(text))
    } else {
        let system = system.map(|text| messages::turn("system", text));
        let question = content::join(images.into_iter().chain([text.into()]));
        let turns = system.into_iter().chain([messages::turn("user", question)]);
        let mut conversation = Conversation {
            field: "prompt",
            earlier_tokens,
            may_be_plain: attachments.0.is_empty(),
            attachments: attachments.0,
            ..Conversation::of(turns.collect())
        };
        read_think(&mut body, &mut conversation)?;
        Some(Prompt::Chat(conversation.into()))
    };
    let has_context = matches!(prompt, Some(Prompt::Chat(_)));
    generation(body, prompt, Route::Generate { has_context })
}
