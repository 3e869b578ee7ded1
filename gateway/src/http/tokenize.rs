//! Turns text into tokens and back. These routes need no worker, so they load no model.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use jitllm_api::ModelName;
use serde::Serialize;
use utoipa::ToSchema;

use super::common::fields::Fields;
use super::common::options;
use super::openai;
use super::openai::schema::ChatFields;
use super::state::{AppState, JsonResult};
use crate::error::ApiError;
use crate::memory::charge::Charge;
use crate::request::{Arrival, Prompt};
use crate::task::blocking;

/// The text is held as bytes, as a string and as JSON, and two of those grow by doubling.
const TEXT_COPIES: usize = 5;

#[derive(Serialize, ToSchema)]
pub struct TokenizeRequest {
    model: ModelName,
    add_special_tokens: Option<bool>,
    #[serde(flatten)]
    input: TokenizeInput,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the body")]
enum TokenizeInput {
    Text { prompt: String },
    Chat(Box<ChatFields>),
}

#[derive(Serialize, ToSchema)]
pub struct TokenizeReply {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct DetokenizeRequest {
    model: ModelName,
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct DetokenizeReply {
    prompt: String,
}

pub struct TokenizeTask {
    model: String,
    prompt: Prompt,
    add_bos: bool,
}

pub fn parse_tokenize(mut body: Fields) -> Result<TokenizeTask, ApiError> {
    let has_messages = body.get("messages").is_some();
    let prompt = match body.string("prompt")? {
        Some(text) if !has_messages => Prompt::Text(text),
        None if has_messages => Prompt::Chat(openai::parse::conversation(&mut body)?.0.into()),
        _ => {
            let message = "or `messages` is needed; send exactly one of them";
            return Err(ApiError::invalid("prompt", message));
        }
    };
    Ok(TokenizeTask {
        model: options::model(&mut body)?,
        prompt,
        add_bos: body.flag("add_special_tokens")?.unwrap_or(true),
    })
}

#[utoipa::path(post, path = "/tokenize", summary = "Text or a chat to tokens",
    request_body = TokenizeRequest,
    responses((status = 200, body = TokenizeReply)),
)]
pub async fn tokenize(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> JsonResult<TokenizeReply> {
    let task = parse_tokenize(body)?;
    let (tokens, max_model_len) = app
        .registry
        .tokenize(&task.model, task.prompt, task.add_bos, &arrival)
        .await?;
    Ok(Json(TokenizeReply {
        count: tokens.len(),
        max_model_len,
        tokens,
    }))
}

pub fn parse_detokenize(mut body: Fields) -> Result<DetokenizeRequest, ApiError> {
    let tokens = options::token_ids(&mut body, "tokens")?;
    Ok(DetokenizeRequest {
        tokens: tokens.ok_or_else(|| body.missing("tokens", "an array of token ids"))?,
        model: ModelName(options::model(&mut body)?),
    })
}

#[utoipa::path(post, path = "/detokenize", summary = "Tokens to text",
    request_body = DetokenizeRequest,
    responses((status = 200, body = DetokenizeReply)),
)]
pub async fn detokenize(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> JsonResult<DetokenizeReply> {
    let request = parse_detokenize(body)?;
    let (model, _) = app.registry.model_info(&request.model.0).await?;
    model.check_ids("tokens", request.tokens.iter().copied())?;
    let text_bytes = |id: &u32| model.tokenizer.token_bytes(*id).len();
    let bytes: usize = request.tokens.iter().map(text_bytes).sum();
    let memory = Charge::for_work(&arrival.account, TEXT_COPIES * bytes).await?;
    let prompt = blocking(move || {
        let _memory = (memory, arrival.body_memory);
        Ok(model.tokenizer.detokenize(&request.tokens, true, |_| {}))
    })
    .await?;
    Ok(Json(DetokenizeReply { prompt }))
}
