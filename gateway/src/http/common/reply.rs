//! Drives a generation, and sends it in some API's format: whole, or as a stream.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use jitllm_proto::worker::Token;
use serde_json::Value;
use tokio::time::timeout;

use crate::error::ApiError;
use crate::generation::{Delta, Generation};
use crate::http::state::AppState;
use crate::observe::trace::Trace;
use crate::request::{Arrival, Request};
use crate::task::blocking;

/// Headers wait for work to start, so that a refusal has its status. But proxies wait only a minute
/// for them.
const SILENCES_BEFORE_HEADERS: u32 = 3;

/// For each token of a reply that is kept, and for each byte of its text: as it is and as JSON.
const TOKEN_BYTES: usize = 32;
const TEXT_COPIES: usize = 8;
/// For each value of an embedding: as it came, normalised, and as JSON.
const EMBEDDING_VALUE_BYTES: usize = 40;

/// Returns the memory that a reply takes to keep a token's text or embedding until its end.
pub fn content_bytes(generation: &Generation, token: &Token) -> usize {
    let text = generation.loaded.model.tokenizer.token_bytes(token.id);
    TOKEN_BYTES + TEXT_COPIES * text.len() + EMBEDDING_VALUE_BYTES * token.embedding.len()
}

/// Each API writes its replies through this. The strings are parts of a stream, and a reply that
/// is not streamed uses only [`Self::push`] and [`Self::to_json`].
pub trait ReplyFormat: Send + 'static {
    const STREAM_TYPE: &str = "text/event-stream";

    fn is_stream(&self) -> bool;
    /// Whether this refusal is sent as a stream that fails, and not as an HTTP status.
    fn streams_refusal(&self, _: &ApiError) -> bool {
        false
    }
    /// It is sent after a silence, so that neither a proxy nor the client gives up.
    fn keep_alive(&mut self, _: Option<&Generation>) -> String {
        ": keep-alive\n\n".into()
    }
    fn open(&mut self, _: &Generation) -> String {
        String::new()
    }
    /// Returns about how much memory the reply needs from now on if it is given this delta.
    fn kept_bytes(&self, generation: &Generation, delta: &Delta) -> usize {
        content_bytes(generation, &delta.token)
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

pub fn data_event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

/// Writes an event that is named after its `type`.
pub fn typed_event(event: &Value) -> String {
    format!(
        "event: {}\ndata: {event}\n\n",
        event["type"].as_str().unwrap_or_default()
    )
}

fn push(format: &mut impl ReplyFormat, generation: &mut Generation, delta: Delta) -> String {
    generation.needed_bytes += format.kept_bytes(generation, &delta);
    format.push(generation, delta)
}

/// A reply that is being streamed.
struct ReplyStream<F> {
    format: F,
    trace: Trace,
    /// It is there until the request has started or been refused.
    start: Option<BoxFuture<'static, Result<Generation, ApiError>>>,
    /// It is there from then until the reply has ended.
    generation: Option<Generation>,
}

impl<F: ReplyFormat> ReplyStream<F> {
    /// `None` after the end. It is safe to cancel.
    async fn next(&mut self) -> Option<String> {
        if let Some(start) = &mut self.start {
            let started = start.await;
            self.start = None;
            match started {
                Ok(generation) => {
                    let opening = self.format.open(self.generation.insert(generation));
                    if !opening.is_empty() {
                        self.trace.flushed();
                        return Some(opening);
                    }
                }
                Err(error) => return Some(self.fail(&error)),
            }
        }
        loop {
            let generation = self.generation.as_mut()?;
            let events = match generation.next().await {
                Ok(Some(delta)) => push(&mut self.format, generation, delta),
                Ok(None) => self.format.close(&self.generation.take()?),
                Err(error) => return Some(self.fail(&error)),
            };
            if !events.is_empty() {
                self.trace.flushed();
                return Some(events);
            }
        }
    }

    fn fail(&mut self, error: &ApiError) -> String {
        self.trace.fail(error);
        self.format.fail(self.generation.take().as_ref(), error)
    }

    /// The body pulls the tokens, so a client that leaves drops the request's handle, and one that
    /// stalls fills its backlog.
    fn into_response(self, silence: Duration) -> Response {
        let body = stream::unfold(self, move |mut reply| async move {
            let next = match timeout(silence, reply.next()).await {
                Ok(next) => next?,
                Err(_) => reply.format.keep_alive(reply.generation.as_ref()),
            };
            Some((Ok::<_, Infallible>(next), reply))
        });
        let headers = [
            (header::CONTENT_TYPE, F::STREAM_TYPE),
            (header::CACHE_CONTROL, "no-cache"),
            (header::HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        (headers, Body::from_stream(body)).into_response()
    }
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
    let header_deadline = if arrival.is_proxied {
        silence.saturating_mul(SILENCES_BEFORE_HEADERS)
    } else {
        Duration::MAX
    };
    let registry = app.registry.clone();
    let trace = arrival.trace.clone();
    let mut start = async move { Generation::start(&registry, arrival, request).await }.boxed();
    if format.is_stream() {
        match timeout(header_deadline, &mut start).await {
            Ok(Err(error)) if !format.streams_refusal(&error) => return Err(error),
            Ok(started) => start = std::future::ready(started).boxed(),
            Err(_) => {}
        }
        let reply = ReplyStream {
            format,
            trace,
            start: Some(start),
            generation: None,
        };
        return Ok(reply.into_response(silence));
    }
    let mut generation = start.await?;
    while let Some(delta) = generation.next().await? {
        push(&mut format, &mut generation, delta);
    }
    // A large reply takes long to write out, and streams must go on meanwhile.
    let body = blocking(move || Ok(format.to_json(&generation))).await?;
    trace.flushed();
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}
