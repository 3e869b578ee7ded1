//! Text to tokens and back. These need no worker, so they load no model.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::fields::{Fields, expected, integer};
use super::{openai, options};
use crate::error::blocking;
use crate::model::{Description, Source};
use crate::{ApiError, Prompt, Server};

/// With its file's time of change.
type Described = (Arc<Source>, Option<SystemTime>, Arc<Description>);

/// The last model that was asked about while it was not loaded.
#[derive(Default)]
pub struct LastRead(Mutex<Option<Described>>);

/// Also returns the longest sequence.
async fn describe(server: &Server, name: &str) -> Result<(Arc<Description>, usize), ApiError> {
    let model = server.registry.get(name)?;
    server
        .registry
        .directory()
        .check_enabled(&model.source.id)?;
    if let Some(loaded) = model.snapshot().await.loaded {
        return Ok((loaded.model.clone(), loaded.longest_sequence()));
    }
    let mut last = server.last_read.0.lock().await;
    let changed_at = model
        .source
        .path
        .metadata()
        .and_then(|file| file.modified())
        .ok();
    let description = match last
        .take()
        .filter(|(source, at, _)| Arc::ptr_eq(source, &model.source) && *at == changed_at)
    {
        Some((.., known)) => known,
        None => Description::read(&model.source).await?,
    };
    *last = Some((model.source, changed_at, description.clone()));
    Ok((description.clone(), description.context))
}

/// The tokens that a request would run with, and the longest sequence.
pub async fn of(
    server: &Server,
    model: &str,
    mut prompt: Prompt,
    add_bos: bool,
) -> Result<(Vec<u32>, usize), ApiError> {
    let (model, longest) = describe(server, model).await?;
    blocking(move || Ok((model.tokenize(&mut prompt, add_bos)?.tokens, longest))).await
}

pub async fn tokenize(
    State(server): State<Arc<Server>>,
    mut body: Fields,
) -> Result<Json<Value>, ApiError> {
    let prompt = match (body.string("prompt")?, body.get("messages").is_some()) {
        (Some(text), false) => Prompt::Text(text),
        (None, true) => Prompt::Chat(openai::conversation(&mut body)?.0),
        _ => {
            return Err(ApiError::invalid(
                "prompt",
                "or `messages` is needed; send exactly one of them",
            ));
        }
    };
    let model = options::model(&mut body)?;
    let add_bos = body.flag("add_special_tokens")?.unwrap_or(true);
    let (tokens, longest) = of(&server, &model, prompt, add_bos).await?;
    Ok(Json(
        json!({"count": tokens.len(), "max_model_len": longest, "tokens": tokens}),
    ))
}

pub async fn detokenize(
    State(server): State<Arc<Server>>,
    mut body: Fields,
) -> Result<Json<Value>, ApiError> {
    let given = body.take("tokens").unwrap_or_default();
    let ids = given.as_array().and_then(|ids| {
        ids.iter()
            .map(|id| u32::try_from(integer(id)?).ok())
            .collect::<Option<Vec<_>>>()
    });
    let ids = ids.ok_or_else(|| expected("tokens", "an array of token ids", &given))?;
    let (model, _) = describe(&server, &options::model(&mut body)?).await?;
    model.check_ids("tokens", ids.iter().copied())?;
    blocking(move || {
        Ok(Json(
            json!({"prompt": model.tokenizer.detokenize(&ids, true, |_| {})}),
        ))
    })
    .await
}

/// The prompt that a body for any chat route gives.
pub fn render_prompt(
    template: &jitllm_text::ChatTemplate,
    body: Value,
) -> Result<jitllm_text::Rendered, ApiError> {
    let is_block = |part: &Value| {
        ["tool_use", "tool_result", "thinking"]
            .iter()
            .any(|kind| part["type"] == *kind)
    };
    let has_blocks = body["messages"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|message| {
            message["content"]
                .as_array()
                .is_some_and(|parts| parts.iter().any(is_block))
        });
    let read = match () {
        () if body.get("input").is_some() => super::responses::conversation,
        () if has_blocks || body.get("system").is_some() || body.get("thinking").is_some() => {
            super::anthropic::conversation
        }
        () => openai::conversation,
    };
    let (mut conversation, _) = read(&mut Fields::of("request", body)?)?;
    let rendered = template.prompt(
        conversation.take_chat(),
        conversation.ending == crate::Ending::Unfinished,
    );
    rendered.map(|(rendered, _)| rendered).map_err(|error| {
        ApiError::invalid(conversation.field, format!("cannot be rendered: {error}"))
    })
}
