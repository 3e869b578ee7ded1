//! Starts each request's clock and log record, and gives it and its reply an id.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, Version, header};
use axum::middleware::Next;
use axum::response::Response;
use jitllm_journal::Record;

use super::metered_reply::MeteredReply;
use crate::error::ApiError;
use crate::http::ollama;
use crate::http::state::AppState;
use crate::observe::model_metrics::GENERATION_ROUTES;
use crate::observe::trace::Trace;
use crate::request::Arrival;

const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 256;

fn header_text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

fn begin_trace(app: &AppState, arrival: &Arrival, request: &Request) -> Trace {
    let route = request.uri().path();
    if request.method() != Method::POST || !GENERATION_ROUTES.contains(&route) {
        return Trace::default();
    }
    let mut record = Record {
        route: route.into(),
        ..Record::default()
    };
    record.timings.request_id = arrival.id.clone();
    record.timings.received_at = arrival.time;
    let parent = header_text(request, "traceparent").map(str::to_owned);
    Trace::begin(app.registry.observer.clone(), record, arrival.at, parent)
}

/// Every error passes here on its way out, so this also logs it, and reshapes it for Anthropic's
/// and Ollama's clients.
pub async fn record_arrival(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let is_valid = |id: &&str| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len());
    let mut arrival = Arrival::now(header_text(&request, REQUEST_ID).filter(is_valid));
    arrival.is_proxied = is_proxied(&request);
    arrival.trace = begin_trace(&app, &arrival, &request);
    arrival.account = request.extensions_mut().remove().unwrap_or_default();
    let account = arrival.account.clone();
    let id = HeaderValue::from_str(&arrival.id);
    let trace = arrival.trace.clone();
    request.extensions_mut().insert(arrival);
    let is_anthropic = request.uri().path().starts_with("/v1/messages")
        || request.headers().contains_key("anthropic-version");
    let is_ollama = request.uri().path().starts_with(ollama::PREFIX);

    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        trace.fail(&error);
        let reshaped = match is_ollama {
            true => Some(error.ollama_body()),
            false => is_anthropic.then(|| error.anthropic_body()),
        };
        if let Some(body) = reshaped {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = body.to_string().into();
        }
    }
    if let Ok(id) = id {
        if is_anthropic {
            response.headers_mut().insert("request-id", id.clone());
        }
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response.map(|body| Body::new(MeteredReply::new(body, account)))
}

/// Unless told otherwise, nginx adds no header, but speaks HTTP/1.0.
fn is_proxied(request: &Request) -> bool {
    request.version() == Version::HTTP_10
        || ["via", "forwarded", "x-forwarded-for", "x-real-ip"]
            .iter()
            .any(|name| request.headers().contains_key(*name))
}
