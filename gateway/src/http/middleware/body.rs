//! Reads each request's body within the limits, and keeps the work on a large one away from the
//! streams.

use std::sync::LazyLock;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;

use crate::error::{ApiError, ErrorCode};
use crate::http::state::CONTROL_PREFIX;
use crate::request::Arrival;

const MAX_BYTES: usize = 32 << 20;
/// Only routes that take a prompt accept more.
const LARGE_BODY_BYTES: usize = 1 << 20;
const BODY_DEADLINE: Duration = Duration::from_secs(60);
/// The JSON parser's own limit.
const MAX_DEPTH: usize = 127;
const MAX_VALUES: usize = 1 << 22;

/// This bounds the memory of all large bodies together, both raw and parsed.
static LARGE_BODY_MEMORY: Semaphore = Semaphore::const_new(512 << 20);

/// These threads have low priority, and take one large request at a time through each of its
/// stages.
static LARGE_BODY_RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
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
struct MemoryPermit(Option<SemaphorePermit<'static>>);

impl MemoryPermit {
    fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let more = bytes.saturating_sub(self.0.as_ref().map_or(0, SemaphorePermit::num_permits));
        let full = |_| {
            let message = "the server holds too many large bodies; retry later";
            ApiError::new(ErrorCode::BodiesFull, message).retry_after(1)
        };
        let permit = LARGE_BODY_MEMORY
            .try_acquire_many(more as u32)
            .map_err(full)?;
        match &mut self.0 {
            Some(owned) => owned.merge(permit),
            None => self.0 = Some(permit),
        }
        Ok(())
    }
}

fn too_large(what: String) -> ApiError {
    ApiError::new(
        ErrorCode::BodyTooLarge,
        format!("the body {what}; send less"),
    )
}

async fn read(body: Body, limit: usize, memory: &mut MemoryPermit) -> Result<Vec<u8>, ApiError> {
    let check = |len: usize| {
        if len > limit {
            Err(too_large(format!("is larger than {} MiB", limit >> 20)))
        } else {
            Ok(())
        }
    };
    check(body.size_hint().lower() as usize)?;
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(ApiError::invalid_json)?);
        check(bytes.len())?;
        if bytes.len() > LARGE_BODY_BYTES {
            memory.grow_to(bytes.len())?;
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
            (false, b'[' | b'{') => {
                depth += 1;
                values += 1;
            }
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::invalid_json(format!(
                "its nesting is deeper than {MAX_DEPTH} levels; flatten it"
            )));
        } else if values > MAX_VALUES {
            return Err(too_large(format!("holds more than {MAX_VALUES} values")));
        }
    }
    Ok(values)
}

pub async fn read_body(request: Request, next: Next) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let mut memory = MemoryPermit::default();
    let takes_prompts =
        parts.method == Method::POST && !parts.uri.path().starts_with(CONTROL_PREFIX);
    let late = |_| {
        let message =
            format!("the body did not arrive within {BODY_DEADLINE:?}; check its Content-Length");
        ApiError::new(ErrorCode::BodyTimeout, message)
    };
    let limit = if takes_prompts {
        MAX_BYTES
    } else {
        LARGE_BODY_BYTES
    };
    let reading = read(body, limit, &mut memory);
    let read = jitllm_clock::timeout(BODY_DEADLINE, reading).await;
    if let Some(arrival) = parts.extensions.get_mut::<Arrival>() {
        arrival.note_upload();
    }
    let bytes = read.map_err(late)??;
    let is_large = bytes.len() > LARGE_BODY_BYTES;
    let answer = async move {
        let values = check_shape(&bytes)?;
        if is_large {
            memory.grow_to(2 * bytes.len() + values * size_of::<serde_json::Value>())?;
        }
        Ok(next.run(Request::from_parts(parts, bytes.into())).await)
    };
    if !is_large {
        return answer.await;
    }
    let Ok(runtime) = &*LARGE_BODY_RUNTIME else {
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
