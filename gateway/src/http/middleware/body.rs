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
use tokio::task::JoinSet;

use super::json_shape::check_shape;
use crate::error::{ApiError, ErrorCode};
use crate::http::state::CONTROL_PREFIX;
use crate::memory::account::Account;
use crate::memory::charge::{Charge, SharedCharge};
use crate::memory::ledger::{Purpose, Wait};
use crate::request::Arrival;

const MAX_BYTES: usize = 32 << 20;
/// Only routes that take a prompt accept more.
const LARGE_BODY_BYTES: usize = 1 << 20;
const BODY_DEADLINE: Duration = Duration::from_secs(60);
/// A body is gathered in blocks of about this size. One of a single block never waits for larger
/// ones.
const BLOCK_BYTES: usize = 64 << 10;
/// A decompressor's own state. Its window is never larger than what it has put out.
const INFLATER_BYTES: usize = 256 << 10;
/// In smaller steps, a large body of unknown length would take the room that is left for others.
const UPLOAD_STEP_BYTES: usize = 1 << 20;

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

/// Blocks can be reused and given back to the kernel, unlike what a growing buffer leaves behind.
struct Upload {
    blocks: Vec<Vec<u8>>,
    len: usize,
    first_block: Charge,
    further_blocks: Charge,
}

impl Upload {
    /// A known length is taken at once, so that no two uploads wait for each other halfway. A body
    /// of unknown length may be a compressed one.
    async fn reserve(&mut self, len: usize, whole: Option<usize>) -> Result<(), ApiError> {
        let (first, further) = match whole {
            Some(whole @ ..=BLOCK_BYTES) => (whole, 0),
            Some(whole) => (0, whole),
            None if len <= BLOCK_BYTES => (INFLATER_BYTES + 2 * len, 0),
            None => (0, (2 * len).next_multiple_of(UPLOAD_STEP_BYTES)),
        };
        self.first_block.grow_to(first).await?;
        self.further_blocks.grow_to(further).await
    }

    fn push(&mut self, chunk: &[u8]) {
        self.len += chunk.len();
        match self.blocks.last_mut() {
            Some(last) if last.len() + chunk.len() <= BLOCK_BYTES => last.extend_from_slice(chunk),
            _ => self.blocks.push(chunk.to_vec()),
        }
    }

    /// Also returns the charge for all that parsing it will take.
    async fn into_bytes(self, account: &Account) -> Result<(Vec<u8>, Charge), ApiError> {
        let parsed_bytes = check_shape(self.blocks.iter().flatten().copied(), self.len)?;
        let mut memory = Charge::new(account, Purpose::Body);
        memory.grow_to(parsed_bytes).await?;
        Ok((self.blocks.concat(), memory))
    }
}

async fn read(body: Body, limit: usize, account: &Account) -> Result<Upload, ApiError> {
    let check = |len: usize| match len > limit {
        true => {
            let message = format!("the body is larger than {} MiB; send less", limit >> 20);
            Err(ApiError::new(ErrorCode::BodyTooLarge, message))
        }
        false => Ok(()),
    };
    let size = body.size_hint();
    check(size.lower() as usize)?;
    let whole = size.exact().map(|len| len as usize);
    let mut upload = Upload {
        blocks: Vec::new(),
        len: 0,
        first_block: Charge::new(account, Purpose::Work),
        further_blocks: Charge::new(account, Purpose::Upload),
    };
    account.expect(Some(Wait::Memory));
    upload.reserve(0, whole).await?;
    account.expect(Some(match whole {
        Some(..=BLOCK_BYTES) => Wait::Request,
        _ => Wait::Upload,
    }));
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(ApiError::invalid_json)?;
        let len = upload.len + chunk.len();
        check(len)?;
        upload.reserve(len, whole).await?;
        upload.push(&chunk);
        // A decompressor may have megabytes ready, and would keep this thread from the streams.
        tokio::task::coop::consume_budget().await;
    }
    account.expect(None);
    Ok(upload)
}

pub async fn read_body(request: Request, next: Next) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let arrival = parts.extensions.get::<Arrival>();
    let account = arrival.map_or_else(Account::default, |arrival| arrival.account.clone());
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
    let reading = read(body, limit, &account);
    let read = jitllm_clock::timeout(BODY_DEADLINE, reading).await;
    if let Some(arrival) = parts.extensions.get_mut::<Arrival>() {
        arrival.note_upload();
    }
    let upload = read.map_err(late)??;
    let is_large = upload.len > LARGE_BODY_BYTES;
    let answer = async move {
        let (bytes, memory) = upload.into_bytes(&account).await?;
        let memory = SharedCharge::new(memory);
        if let Some(arrival) = parts.extensions.get_mut::<Arrival>() {
            arrival.body_memory = Some(memory.clone());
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
