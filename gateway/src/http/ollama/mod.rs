//! Serves Ollama's API, under `/api`.

pub mod embed;
pub mod models;
pub mod parse;
mod reply;
pub mod schema;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{OriginalUri, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use reply::{OllamaReply, OllamaWriter};
use schema::{OllamaChatRequest, OllamaGenerateRequest};

use super::common::fields::Fields;
use super::common::reply::generate_reply;
use super::state::AppState;
use crate::error::{ApiError, ErrorCode, excerpt};
use crate::request::{Arrival, Request};

pub const PREFIX: &str = "/api";

#[utoipa::path(post, path = "/api/chat", summary = "Ollama's chat",
    request_body = OllamaChatRequest,
    responses((status = 200, content((OllamaReply = "application/json"), ("application/x-ndjson")))),
)]
pub async fn chat(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, writer) = parse::chat(body)?;
    answer(&app, arrival, request, writer).await
}

#[utoipa::path(post, path = "/api/generate", summary = "Ollama's completions",
    request_body = OllamaGenerateRequest,
    responses((status = 200, content((OllamaReply = "application/json"), ("application/x-ndjson")))),
)]
pub async fn generate(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, writer) = parse::generate(body)?;
    answer(&app, arrival, request, writer).await
}

async fn answer(
    app: &AppState,
    arrival: Arrival,
    request: Request,
    writer: OllamaWriter,
) -> Result<Response, ApiError> {
    if !request.prompts.is_empty() {
        return generate_reply(app, arrival, request, writer).await;
    }
    let reason = load_or_unload(app, &arrival, &request).await?;
    Ok(Json(writer.without_generation(reason)).into_response())
}

/// A request without a prompt loads its model, or with a `keep_alive` of 0 unloads it. Returns
/// which it did.
async fn load_or_unload(
    app: &AppState,
    arrival: &Arrival,
    request: &Request,
) -> Result<&'static str, ApiError> {
    if app.is_draining() {
        return Err(ApiError::draining());
    }
    let model = app.registry.get(&request.model)?;
    app.registry.directory().check_enabled(&model.config.id)?;
    arrival.trace.discard();
    let unloads = request.keep_alive == Some(Duration::ZERO);
    if !unloads {
        model.load().await?;
    }
    model.keep_alive(request.keep_alive).await;
    Ok(if unloads { "unload" } else { "load" })
}

pub async fn unoffered_route(OriginalUri(uri): OriginalUri) -> ApiError {
    let fix = match uri.path().split('/').nth(2) {
        Some("pull") => "run `jitllm pull OWNER/REPO[:QUANT]` on the server",
        Some("delete") => "run `jitllm rm NAME` on the server",
        Some("create" | "blobs") => "run `jitllm convert` on the server",
        Some("copy") => "give the model an alias in the server's config file",
        _ => "it has version, tags, show, ps, chat, generate, embed and embeddings",
    };
    let path = excerpt(uri.path());
    let message = format!("jitllm does not offer Ollama's route {path}; {fix}");
    ApiError::new(ErrorCode::UnknownRoute, message)
}
