//! OpenAI's completions and chat completions.

mod logprobs;
mod messages;
mod parse;
mod reply;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use reply::{Reply, Shape};

use super::fields::Fields;
use crate::{ApiError, Arrival, Generation, Request, Server};

pub async fn completions(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    answer(&server, arrival, parse::completion(body)?).await
}

pub async fn chat(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    answer(&server, arrival, parse::chat(body)?).await
}

async fn answer(
    server: &Server,
    arrival: Arrival,
    (request, shape): (Request, Shape),
) -> Result<Response, ApiError> {
    if server.is_draining() {
        return Err(ApiError::draining());
    }
    let choices = request.choices as usize;
    let reply = Reply::new(Generation::start(&server.registry, arrival, request).await?, shape, choices);
    if !shape.stream {
        return Ok(([(header::CONTENT_TYPE, "application/json")], reply.whole().await?).into_response());
    }
    // The body pulls the tokens, so a client that leaves drops the ticket, and one that stalls fills its backlog.
    let events = futures_util::stream::unfold(reply, async |mut reply| {
        reply.next_events().await.map(|events| (Ok::<_, Infallible>(events), reply))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(events)).into_response())
}
