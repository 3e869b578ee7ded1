//! Reads the request log and the change log, and diagnoses from them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use jitllm_api::{History, ModelName};
use jitllm_journal::{Diagnosis, DiagnosisQuery, REQUESTS, Record};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::error::ApiError;
use crate::http::common::fields::QueryParams;
use crate::http::state::{AppState, JsonResult};
use crate::task::blocking;

const MAX_SHOWN: usize = 1000;

/// Readers take turns, since each holds a part of the log in memory.
async fn with_log<T: Send + 'static>(
    app: &AppState,
    read: impl FnOnce(&std::path::Path) -> std::io::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    static READERS: Semaphore = Semaphore::const_new(1);
    let observer = app.registry.observer.clone();
    let turn = READERS.acquire().await;
    blocking(move || {
        observer.flush();
        let result = read(observer.folder.as_deref().unwrap_or("".as_ref()));
        drop(turn);
        result.map_err(|error| {
            ApiError::engine(format!(
                "cannot read the request log: {error}; check -state"
            ))
        })
    })
    .await
}

pub async fn find_in_log(app: &AppState, id: &str) -> Result<Vec<Record>, ApiError> {
    let id = id.to_owned();
    with_log(app, move |folder| {
        REQUESTS.read(
            folder,
            20,
            &Value::from(&id[..]).to_string(),
            |record: &Record| record.timings.request_id == id,
        )
    })
    .await
}

fn time_param(query: &HashMap<String, String>, name: &str) -> Result<Option<Timestamp>, ApiError> {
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
    app: &AppState,
    query: &HashMap<String, String>,
    work: impl FnOnce(History) -> T + Send + 'static,
) -> JsonResult<T> {
    let since =
        time_param(query, "since")?.unwrap_or_else(|| Timestamp::now() - Duration::from_secs(3600));
    let model = query.get("model").map(|name| {
        app.registry
            .get(name)
            .map_or_else(|_| name.clone(), |model| model.config.id.clone())
    });
    with_log(app, move |folder| {
        let history = History::read(folder, since, model.as_deref())?;
        Ok(Json(work(history)))
    })
    .await
}

#[utoipa::path(get, path = "/jitllm/v1/diagnose",
    summary = "What `jitllm-cli diagnose -json` prints",
    params(
        ("model" = Option<ModelName>, Query),
        ("since" = Option<String>, Query, format = DateTime),
        ("split" = Option<String>, Query, format = DateTime),
    ),
    responses((status = 200, body = Object)),
)]
pub async fn diagnose(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Diagnosis> {
    let question = DiagnosisQuery {
        model: None,
        split: time_param(&query, "split")?,
    };
    with_history(&app, &query, move |history| {
        jitllm_journal::diagnose(history.requests, &history.changes, &question)
    })
    .await
}

#[utoipa::path(get, path = "/jitllm/v1/history",
    summary = "The last logged requests, and the changes",
    params(
        ("model" = Option<ModelName>, Query),
        ("since" = Option<String>, Query, format = DateTime),
    ),
    responses((status = 200, body = History)),
)]
pub async fn history(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<History> {
    let keep_latest = |mut history: History| {
        let excess = history.requests.len().saturating_sub(MAX_SHOWN);
        history.requests.drain(..excess);
        history
    };
    with_history(&app, &query, keep_latest).await
}
