//! The routes that show what the server has recorded.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse};
use jiff::Timestamp;
use jitllm_journal::{Change, Diagnosis, DiagnosisQuery, REQUESTS, Record};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::control::Reply;
use super::fields::Parameters;
use crate::error::blocking;
use crate::{ApiError, Server, read_history};

/// A pager that hangs must not take the other metrics with it.
const PAGER_DEADLINE: Duration = Duration::from_secs(2);
const MOST_SHOWN: usize = 1000;

pub async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let registry = &server.registry;
    let pager = tokio::time::timeout(PAGER_DEADLINE, registry.pager.stats())
        .await
        .ok()
        .and_then(Result::ok);
    let text = registry
        .observer
        .meters
        .render(&registry.snapshots().await, pager.as_ref());
    (
        [(
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )],
        text,
    )
}

pub async fn page() -> impl IntoResponse {
    let policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";
    (
        [(header::CONTENT_SECURITY_POLICY, policy)],
        Html(include_str!("ui.html")),
    )
}

/// One reader at a time, since each holds a part of the log in memory.
async fn with_log<T: Send + 'static>(
    server: &Server,
    read: impl FnOnce(&std::path::Path) -> std::io::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    static READERS: Semaphore = Semaphore::const_new(1);
    let observer = server.registry.observer.clone();
    let turn = READERS.acquire().await;
    blocking(move || {
        observer.flush();
        let result = (
            read(observer.folder.as_deref().unwrap_or("".as_ref())),
            turn,
        )
            .0;
        result.map_err(|error| {
            ApiError::engine(format!(
                "cannot read the request log: {error}; check -state"
            ))
        })
    })
    .await
}

pub async fn ended(server: &Server, id: &str) -> Result<Vec<Record>, ApiError> {
    let id = id.to_owned();
    with_log(server, move |folder| {
        REQUESTS.read(
            folder,
            20,
            &Value::from(&id[..]).to_string(),
            |record: &Record| record.timings.request_id == id,
        )
    })
    .await
}

fn time(query: &HashMap<String, String>, name: &str) -> Result<Option<Timestamp>, ApiError> {
    let parse = |text: &String| {
        text.parse().map_err(|_| {
            ApiError::invalid(
                name,
                "must be a time in RFC 3339, such as 2026-01-31T14:05:00Z",
            )
        })
    };
    query.get(name).map(parse).transpose()
}

/// Gives `work` the history since `since`, by default of the last hour.
async fn with_history<T: Send + 'static>(
    server: &Server,
    query: &HashMap<String, String>,
    work: impl FnOnce(Vec<Record>, Vec<Change>) -> T + Send + 'static,
) -> Reply<T> {
    let since =
        time(query, "since")?.unwrap_or_else(|| Timestamp::now() - Duration::from_secs(3600));
    let model = query.get("model").map(|name| {
        server
            .registry
            .get(name)
            .map_or_else(|_| name.clone(), |model| model.source.id.clone())
    });
    with_log(server, move |folder| {
        read_history(folder, since, model.as_deref())
            .map(|(records, changes)| Json(work(records, changes)))
    })
    .await
}

pub async fn diagnose(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Reply<Diagnosis> {
    let question = DiagnosisQuery {
        model: None,
        split: time(&query, "split")?,
    };
    with_history(&server, &query, move |records, changes| {
        jitllm_journal::diagnose(records, &changes, &question)
    })
    .await
}

pub async fn history(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Reply<Value> {
    with_history(&server, &query, |records, changes| json!({"requests": records[records.len().saturating_sub(MOST_SHOWN)..], "changes": changes})).await
}
