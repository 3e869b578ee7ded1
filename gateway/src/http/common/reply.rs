//! Drives a generation, and sends it in some API's format: whole, or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;

use crate::error::ApiError;
use crate::generation::{Delta, Generation};
use crate::http::state::AppState;
use crate::request::{Arrival, Request};
use crate::task::blocking;

const KEEP_ALIVE: &str = ": keep-alive\n\n";
/// Headers wait for work to start, so that a refusal has its status. But proxies wait only a minute
/// for them.
const SILENCES_BEFORE_HEADERS: u32 = 3;

/// Each API writes its replies through this. The strings are server-sent events, and a reply that
/// is not streamed uses only [`Self::push`] and [`Self::to_json`].
pub trait ReplyFormat: Send + 'static {
    fn is_stream(&self) -> bool;
    fn open(&mut self, _: &Generation) -> String {
        String::new()
    }
    fn push(&mut self, generation: &Generation, delta: Delta) -> String;
    fn close(&mut self, _: &Generation) -> String {
        String::new()
    }
    /// There is no generation if the request never started.
    fn fail(&mut self, _: Option<&Generation>, _: &ApiError) -> String {
        String::new()
    }
    /// Returns the body of a reply that is not streamed.
    fn to_json(&self, generation: &Generation) -> String;
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}

/// Writes an event that is named after its `type`.
pub fn typed_event(event: &Value) -> String {
    format!(
        "event: {}\ndata: {event}\n\n",
        event["type"].as_str().unwrap_or_default()
    )
}

/// The body pulls the tokens, so a client that leaves drops the request's handle, and one that
/// stalls fills its backlog.
fn events(mut format: impl ReplyFormat, generation: Generation) -> impl Stream<Item = String> {
    let first = Some((format.open(&generation), format, generation));
    stream::unfold(first, |state| async move {
        let (mut events, mut format, mut generation) = state?;
        while events.is_empty() {
            match generation.next().await {
                Ok(Some(delta)) => events = format.push(&generation, delta),
                Ok(None) => {
                    generation.arrival.trace.flushed();
                    return Some((format.close(&generation), None));
                }
                Err(error) => {
                    generation.arrival.trace.fail(&error);
                    return Some((format.fail(Some(&generation), &error), None));
                }
            }
        }
        generation.arrival.trace.flushed();
        Some((events, Some((String::new(), format, generation))))
    })
}

/// Sends a comment after each `silence`, which keeps a proxy from cutting the stream.
fn send_stream(events: impl Stream<Item = String> + Send + 'static, silence: Duration) -> Response {
    let body = stream::unfold(Box::pin(events), move |mut events| async move {
        let next = timeout(silence, events.next())
            .await
            .unwrap_or_else(|_| Some(KEEP_ALIVE.into()))?;
        Some((Ok::<_, Infallible>(next), events))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(body)).into_response()
}

pub async fn generate_reply(
    app: &AppState,
    arrival: Arrival,
    request: Request,
    mut format: impl ReplyFormat,
) -> Result<Response, ApiError> {
    if app.is_draining() {
        return Err(ApiError::draining());
    }
    let silence = Some(app.settings.keep_alive)
        .filter(|pause| !pause.is_zero())
        .unwrap_or(Duration::MAX);
    let may_be_cut = format.is_stream() && arrival.is_proxied;
    let header_deadline = if may_be_cut {
        silence.saturating_mul(SILENCES_BEFORE_HEADERS)
    } else {
        Duration::MAX
    };
    let registry = app.registry.clone();
    let trace = arrival.trace.clone();
    let mut start = Box::pin(async move { Generation::start(&registry, arrival, request).await });
    let Ok(started) = timeout(header_deadline, &mut start).await else {
        let late = start.map(move |started| match started {
            Ok(generation) => events(format, generation).left_stream(),
            Err(error) => {
                trace.fail(&error);
                stream::iter([format.fail(None, &error)]).right_stream()
            }
        });
        return Ok(send_stream(late.flatten_stream(), silence));
    };
    let mut generation = started?;
    if format.is_stream() {
        return Ok(send_stream(events(format, generation), silence));
    }
    while let Some(delta) = generation.next().await? {
        format.push(&generation, delta);
    }
    // A large reply takes long to write out, and streams must go on meanwhile.
    let body = blocking(move || Ok(format.to_json(&generation))).await?;
    trace.flushed();
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}
