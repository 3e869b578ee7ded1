//! Serves Anthropic's Messages API.

mod deferred_tools;
pub mod parse;
mod reply;
pub mod schema;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use reply::{Message, MessageWriter};
use schema::{CountRequest, MessageRequest};
use serde::Serialize;
use utoipa::ToSchema;

use super::common::fields::Fields;
use super::common::reply::generate_reply;
use super::state::{AppState, JsonResult};
use crate::error::ApiError;
use crate::request::Arrival;

#[utoipa::path(post, path = "/v1/messages", summary = "Anthropic's messages",
    request_body = MessageRequest,
    responses((status = 200, content((Message = "application/json"), ("text/event-stream")))),
)]
pub async fn messages(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, stream) = parse::message_request(body)?;
    generate_reply(&app, arrival, request, MessageWriter::new(stream)).await
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

#[utoipa::path(post, path = "/v1/messages/count_tokens", summary = "Count a prompt's tokens",
    request_body = CountRequest,
    responses((status = 200, body = TokenCount)),
)]
pub async fn count_tokens(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> JsonResult<TokenCount> {
    let (model, prompt) = parse::count_request(body)?;
    let (tokens, _) = app
        .registry
        .tokenize(&model, prompt, true, &arrival)
        .await?;
    Ok(Json(TokenCount {
        input_tokens: tokens.len(),
    }))
}
