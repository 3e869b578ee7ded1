//! Drives a generation, and sends it in some API's format: whole, or as server-sent events.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::{ApiError, Arrival, Delta, Generation, Request, Server};

/// A comment, which keeps a proxy from cutting a stream during a long prefill or a restart.
const KEEP_ALIVE: &str = ": keep-alive\n\n";

/// An API's replies. The strings are events, and only [`Self::take`] and [`Self::whole`] serve without a stream.
pub trait Format: Send + 'static {
    fn is_stream(&self) -> bool;
    fn open(&mut self, _: &Generation) -> String {
        String::new()
    }
    fn take(&mut self, generation: &Generation, delta: Delta) -> String;
    fn close(&mut self, _: &Generation) -> String {
        String::new()
    }
    fn fail(&mut self, _: &Generation, _: &ApiError) -> String {
        String::new()
    }
    /// The JSON of a reply that is not streamed.
    fn whole(&self, generation: &Generation) -> String;
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}

/// An event that is named after its `type`.
pub fn typed_event(event: &Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
}

pub async fn answer(
    server: &Server,
    arrival: Arrival,
    request: Request,
    mut format: impl Format,
) -> Result<Response, ApiError> {
    if server.is_draining() {
        return Err(ApiError::draining());
    }
    let mut generation = Generation::start(&server.registry, arrival, request).await?;
    if !format.is_stream() {
        while let Some(delta) = generation.next().await? {
            format.take(&generation, delta);
        }
        // A large reply takes long to write out, and streams must go on meanwhile.
        let trace = generation.arrival.trace.clone();
        let body = crate::error::blocking(move || Ok(format.whole(&generation))).await?;
        trace.flushed();
        return Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response());
    }
    // The body pulls the tokens, so a client that leaves drops the ticket, and one that stalls fills its backlog.
    let first = Some((format.open(&generation), format, generation));
    let silence = Some(server.http.keep_alive).filter(|pause| !pause.is_zero()).unwrap_or(Duration::MAX);
    let events = futures_util::stream::unfold(first, move |state| async move {
        let (mut events, mut format, mut generation) = state?;
        // Tokens that are held back count as silence too.
        let mut silence = pin!(tokio::time::sleep(silence));
        while events.is_empty() {
            let next = tokio::select! {
                biased;
                next = generation.next() => next,
                () = &mut silence => return Some((Ok(KEEP_ALIVE.into()), Some((events, format, generation)))),
            };
            match next {
                Ok(Some(delta)) => events = format.take(&generation, delta),
                Ok(None) => {
                    generation.arrival.trace.flushed();
                    return Some((Ok(format.close(&generation)), None));
                }
                Err(error) => {
                    generation.arrival.trace.fail(&error);
                    return Some((Ok(format.fail(&generation, &error)), None));
                }
            }
        }
        generation.arrival.trace.flushed();
        Some((Ok::<_, Infallible>(events), Some((String::new(), format, generation))))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(events)).into_response())
}
