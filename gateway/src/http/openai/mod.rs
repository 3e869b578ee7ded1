//! Serves OpenAI's completions, chat completions, embeddings and model list.

pub mod embeddings;
pub mod logprobs;
pub mod models;
pub mod parse;
mod reply;
pub mod schema;

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use reply::Completion;
use schema::{ChatRequest, CompletionRequest};

use super::common::fields::Fields;
use super::common::reply::generate_reply;
use super::state::AppState;
use crate::error::ApiError;
use crate::request::Arrival;

#[utoipa::path(post, path = "/v1/completions", summary = "OpenAI's completions",
    request_body = CompletionRequest,
    responses((status = 200, content((Completion = "application/json"), ("text/event-stream")))),
)]
pub async fn completions(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, reply) = parse::completion(body)?;
    generate_reply(&app, arrival, request, reply).await
}

#[utoipa::path(post, path = "/v1/chat/completions", summary = "OpenAI's chat",
    request_body = ChatRequest,
    responses((status = 200, content((Completion = "application/json"), ("text/event-stream")))),
)]
pub async fn chat(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, reply) = parse::chat(body)?;
    generate_reply(&app, arrival, request, reply).await
}
