//! The routes. Wire formats stop here.

mod anthropic;
mod blocks;
mod catalogue;
pub mod connections;
mod control;
mod conversation;
mod fields;
mod guard;
mod intake;
mod observation;
mod openai;
mod openapi;
mod operations;
mod options;
mod placement;
mod reply;
mod responses;
mod tokens;
mod tools;
mod turns;

use std::sync::Arc;

use axum::Router;
use axum::extract::{OriginalUri, Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, Version};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
pub use tokens::{LastRead, render_prompt};

use crate::error::excerpt;
use crate::observe::{ROUTES, Trace};
use crate::{ApiError, Arrival, Server};

const CONTROL: &str = "/jitllm/v1";
const REQUEST_ID: &str = "x-request-id";
const LONGEST_REQUEST_ID: usize = 256;

pub fn router(server: Arc<Server>) -> Router {
    let control = Router::new()
        .route("/models", get(catalogue::control_list))
        .route("/models/load", post(operations::load))
        .route("/models/unload", post(operations::unload))
        .route("/models/disable", post(operations::disable))
        .route("/models/enable", post(operations::enable))
        .route("/reload", post(operations::reload))
        .route("/diagnose", get(observation::diagnose))
        .route("/history", get(observation::history))
        .route("/stats", get(control::stats))
        .route("/devices", get(control::devices))
        .route("/place", get(placement::show).post(placement::change))
        .route("/requests", get(control::requests).delete(control::cancel));
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/health", get(catalogue::health))
        .route("/v1/models", get(catalogue::list))
        .route("/v1/models/{*id}", get(catalogue::retrieve))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/embeddings", post(openai::embeddings))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/metrics", get(observation::metrics))
        .route("/ui", get(observation::page))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/openapi.json", get(openapi::document))
        .nest(CONTROL, control)
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(intake::intake))
        .layer(middleware::from_fn_with_state(server.clone(), guard::guard))
        .layer(middleware::from_fn_with_state(server.clone(), stamp))
        .with_state(server)
}

/// Unless told otherwise, nginx adds no header, but speaks HTTP/1.0.
fn is_proxied(request: &Request) -> bool {
    request.version() == Version::HTTP_10
        || ["via", "forwarded", "x-forwarded-for", "x-real-ip"]
            .iter()
            .any(|name| request.headers().contains_key(*name))
}

/// Starts the request's clock, and gives it and its reply an id. Anthropic's clients get errors in their shape.
async fn stamp(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(REQUEST_ID)
        .and_then(|id| id.to_str().ok());
    let mut arrival = Arrival::now(given.filter(|id| (1..=LONGEST_REQUEST_ID).contains(&id.len())));
    arrival.is_proxied = is_proxied(&request);
    let id = HeaderValue::from_str(&arrival.id);
    if let Some(route) = ROUTES
        .into_iter()
        .find(|route| request.method() == Method::POST && request.uri().path() == *route)
    {
        let parent = request
            .headers()
            .get("traceparent")
            .and_then(|parent| Some(parent.to_str().ok()?.to_owned()));
        arrival.trace = Trace::begin(server.registry.observer.clone(), &arrival, route, parent);
    }
    let trace = arrival.trace.clone();
    request.extensions_mut().insert(arrival);
    let is_anthropic = request.uri().path().starts_with("/v1/messages")
        || request.headers().contains_key("anthropic-version");
    let mut response = next.run(request).await;
    response
        .extensions()
        .get::<ApiError>()
        .into_iter()
        .for_each(|error| trace.fail(error));
    if is_anthropic {
        if let Some(error) = response.extensions_mut().remove::<ApiError>() {
            response
                .headers_mut()
                .remove(axum::http::header::CONTENT_LENGTH);
            *response.body_mut() = error.anthropic_body().to_string().into();
        }
        response.headers_mut().extend(
            id.iter()
                .map(|id| (HeaderName::from_static("request-id"), id.clone())),
        );
    }
    response
        .headers_mut()
        .extend(id.map(|id| (HeaderName::from_static(REQUEST_ID), id)));
    response
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let path = excerpt(uri.path());
    let message = format!(
        "there is no route {method} {path}; use /v1/chat/completions, /v1/messages or another that /openapi.json lists"
    );
    ApiError::new(StatusCode::NOT_FOUND, "unknown_route", message)
}

async fn wrong_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!(
        "{} does not take {method}; use a method from the Allow header",
        excerpt(uri.path())
    );
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
}
