//! The routes are sorted by API. Wire formats stop here.

mod anthropic;
mod common;
pub mod connections;
mod control;
mod infill;
mod metered_socket;
mod middleware;
mod monitoring;
mod ollama;
mod openai;
mod openapi;
pub mod render_prompt;
mod rerank;
mod responses;
pub mod sockets;
pub mod state;
mod tokenize;

use std::sync::Arc;

use axum::Router;
use axum::extract::OriginalUri;
use axum::http::{Method, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use control::{history, models, placement, requests, stats, upgrade};
use middleware::{arrival, auth, body, rate_limit};
use state::{AppState, CONTROL_PREFIX};
use tower_http::decompression::RequestDecompressionLayer;

use crate::error::{ApiError, ErrorCode, excerpt};

pub fn router(app: Arc<AppState>) -> Router {
    let control = Router::new()
        .route("/models", get(models::list_all_models))
        .route("/models/load", post(models::load))
        .route("/models/unload", post(models::unload))
        .route("/models/disable", post(models::disable))
        .route("/models/enable", post(models::enable))
        .route("/reload", post(models::reload))
        .route("/diagnose", get(history::diagnose))
        .route("/compare", get(history::compare))
        .route("/history", get(history::history))
        .route("/stats", get(stats::stats))
        .route("/devices", get(stats::devices))
        .route("/place", get(placement::show).post(placement::change))
        .route("/requests", get(requests::list).delete(requests::cancel))
        .route_layer(from_fn_with_state(app.clone(), upgrade::refuse_changes))
        .route("/upgrade", post(upgrade::upgrade));
    let ollama = Router::new()
        .route("/version", get(ollama::models::version))
        .route("/tags", get(ollama::models::tags))
        .route("/ps", get(ollama::models::loaded))
        .route("/show", post(ollama::models::show))
        .route("/chat", post(ollama::chat))
        .route("/generate", post(ollama::generate))
        .route("/embed", post(ollama::embed::embed))
        .route("/embeddings", post(ollama::embed::embed_one))
        .fallback(ollama::unoffered_route);
    let arrival = from_fn_with_state(app.clone(), arrival::record_arrival);
    Router::new()
        .route("/", get(monitoring::home))
        .route("/healthz", get(monitoring::liveness))
        .route("/health", get(monitoring::readiness))
        .route("/v1/models", get(openai::models::list_models))
        .route("/v1/models/{*id}", get(openai::models::retrieve_model))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/embeddings", post(openai::embeddings::embeddings))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
        .route("/rerank", post(rerank::rerank))
        .route("/v1/responses", post(responses::create_response))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/infill", post(infill::infill))
        .route("/metrics", get(monitoring::metrics))
        .route("/ui", get(monitoring::status_page))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/openapi.json", get(openapi::serve_document))
        .nest(CONTROL_PREFIX, control)
        .nest(ollama::PREFIX, ollama)
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn(body::read_body))
        .layer(RequestDecompressionLayer::new().pass_through_unaccepted(true))
        .layer(from_fn_with_state(app.clone(), rate_limit::limit_tokens))
        .layer(from_fn_with_state(app.clone(), auth::check_access))
        .layer(arrival)
        .with_state(app)
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let path = excerpt(uri.path());
    let message = format!(
        "there is no route {method} {path}; use /v1/chat/completions, /v1/messages or another that \
         /openapi.json lists"
    );
    ApiError::new(ErrorCode::UnknownRoute, message)
}

async fn wrong_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!(
        "{} does not take {method}; use a method from the Allow header",
        excerpt(uri.path())
    );
    ApiError::new(ErrorCode::WrongMethod, message)
}
