//! Reads each request's body within the limits, and keeps the work on a bulky one away from the streams.

use std::sync::LazyLock;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;

use super::CONTROL;
use crate::ApiError;

const MOST_BYTES: usize = 32 << 20;
/// Only routes that take a prompt accept more.
const BULKY_BYTES: usize = 1 << 20;
const BODY_DEADLINE: Duration = Duration::from_secs(60);
/// The parser's own limit.
const MOST_DEPTH: usize = 127;
const MOST_VALUES: usize = 1 << 22;

/// The memory of all bulky bodies together, as they came and parsed.
static ROOM: Semaphore = Semaphore::const_new(512 << 20);

/// Threads of low priority, which take one bulky request at a time through each of its stages.
static ASIDE: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder
        .worker_threads(1)
        .max_blocking_threads(1)
        .thread_name("bulky")
        .enable_time();
    builder
        .on_thread_start(jitllm_sys::process::defer_to_other_threads)
        .build()
});

#[derive(Default)]
struct Share(Option<SemaphorePermit<'static>>);

impl Share {
    fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let more = bytes.saturating_sub(self.0.as_ref().map_or(0, SemaphorePermit::num_permits));
        let full = |_| {
            ApiError::unavailable(
                "bodies_full",
                "the server holds too many large bodies; retry later".into(),
                1,
            )
        };
        let permit = ROOM.try_acquire_many(more as u32).map_err(full)?;
        match &mut self.0 {
            Some(held) => held.merge(permit),
            None => self.0 = Some(permit),
        }
        Ok(())
    }
}

fn too_large(what: String) -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        "body_too_large",
        format!("the body {what}; send less"),
    )
}

pub fn malformed(why: impl std::fmt::Display) -> ApiError {
    ApiError::new(
        StatusCode::BAD_REQUEST,
        "invalid_json",
        format!("the body must be one JSON object: {why}"),
    )
}

async fn read(body: Body, most: usize, share: &mut Share) -> Result<Vec<u8>, ApiError> {
    let check = |len: usize| {
        if len > most {
            Err(too_large(format!("is larger than {} MiB", most >> 20)))
        } else {
            Ok(())
        }
    };
    check(body.size_hint().lower() as usize)?;
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(malformed)?);
        check(bytes.len())?;
        if bytes.len() > BULKY_BYTES {
            share.grow_to(bytes.len())?;
        }
    }
    Ok(bytes)
}

/// Returns about how many values the JSON holds. Parsed, each takes far more memory than its text.
fn check_shape(json: &[u8]) -> Result<usize, ApiError> {
    let mut bytes = json.iter();
    let mut in_string = false;
    let mut depth = 0usize;
    let mut values = 0;
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MOST_DEPTH {
            return Err(malformed(format!(
                "its nesting is deeper than {MOST_DEPTH} levels; flatten it"
            )));
        } else if values > MOST_VALUES {
            return Err(too_large(format!("holds more than {MOST_VALUES} values")));
        }
    }
    Ok(values)
}

pub async fn intake(request: Request, next: Next) -> Result<Response, ApiError> {
    let (parts, body) = request.into_parts();
    let mut share = Share::default();
    let takes_prompts = parts.method == Method::POST && !parts.uri.path().starts_with(CONTROL);
    let late = |_| {
        let message =
            format!("the body did not arrive within {BODY_DEADLINE:?}; check its Content-Length");
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
    };
    let reading = read(
        body,
        if takes_prompts {
            MOST_BYTES
        } else {
            BULKY_BYTES
        },
        &mut share,
    );
    let bytes = tokio::time::timeout(BODY_DEADLINE, reading)
        .await
        .map_err(late)??;
    let is_bulky = bytes.len() > BULKY_BYTES;
    let answer = async move {
        let values = check_shape(&bytes)?;
        if is_bulky {
            share.grow_to(2 * bytes.len() + values * size_of::<serde_json::Value>())?;
        }
        Ok(next.run(Request::from_parts(parts, bytes.into())).await)
    };
    let Some(runtime) = is_bulky.then(|| ASIDE.as_ref().ok()).flatten() else {
        return answer.await;
    };
    // The set ends its task when a client that leaves drops this future.
    let mut task = JoinSet::new();
    task.spawn_on(answer, runtime.handle());
    task.join_next()
        .await
        .and_then(Result::ok)
        .unwrap_or_else(|| {
            Err(ApiError::engine(
                "the request's task failed; see the server's log",
            ))
        })
}
