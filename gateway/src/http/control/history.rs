//! Reads the request log and the change log, and diagnoses from them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use jitllm_api::{History, ModelName};
use jitllm_journal::{
    Comparison, Diagnosis, DiagnosisQuery, MAX_SAMPLE, Period, REQUESTS, Record, Scope,
};
use serde_json::Value;

use crate::error::ApiError;
use crate::http::common::fields::QueryParams;
use crate::http::state::{AppState, JsonResult};

const MAX_SHOWN: usize = 1000;

async fn with_log<T: Send + 'static>(
    app: &AppState,
    read: impl FnOnce(&std::path::Path) -> std::io::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    let result = app.registry.observer.read_logs(read).await;
    result.map_err(|error| {
        ApiError::engine(format!(
            "cannot read the request log: {error}; check -state"
        ))
    })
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

fn since_param(query: &HashMap<String, String>) -> Result<Timestamp, ApiError> {
    let since = time_param(query, "since")?;
    Ok(since.unwrap_or_else(|| Timestamp::now() - Duration::from_secs(3600)))
}

/// The log has ids, and a caller may use an alias.
fn model_id(app: &AppState, name: &str) -> String {
    let model = app.registry.get(name);
    model.map_or_else(|_| name.into(), |model| model.config.id.clone())
}

fn filter_params(app: &AppState, query: &HashMap<String, String>) -> Scope {
    Scope {
        key: query.get("key").cloned(),
        model: query.get("model").map(|name| model_id(app, name)),
        revision: query.get("revision").cloned(),
        route: query.get("route").cloned(),
        worker: query.get("worker").cloned(),
    }
}

#[utoipa::path(get, path = "/jitllm/v1/diagnose",
    summary = "What `jitllm-cli diagnose -json` prints",
    params(
        ("model" = Option<ModelName>, Query),
        ("key" = Option<String>, Query),
        ("revision" = Option<String>, Query),
        ("route" = Option<String>, Query),
        ("worker" = Option<String>, Query),
        ("since" = Option<String>, Query, format = DateTime),
        ("until" = Option<String>, Query, format = DateTime),
        ("split" = Option<String>, Query, format = DateTime),
    ),
    responses((status = 200, body = Object)),
)]
pub async fn diagnose(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Diagnosis> {
    let question = DiagnosisQuery {
        filter: filter_params(&app, &query),
        since: time_param(&query, "since")?,
        split: time_param(&query, "split")?,
        now: time_param(&query, "until")?.unwrap_or_else(Timestamp::now),
    };
    let found = with_log(&app, move |folder| question.answer(folder)).await?;
    Ok(Json(found))
}

#[utoipa::path(get, path = "/jitllm/v1/compare",
    summary = "What `jitllm-cli compare -json` prints",
    params(
        ("stable" = String, Query),
        ("canary" = String, Query),
        ("since" = Option<String>, Query, format = DateTime),
    ),
    responses((status = 200, body = Object)),
)]
pub async fn compare(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Comparison> {
    let name = |param: &str| match query.get(param) {
        Some(name) => Ok(model_id(&app, name)),
        None => Err(ApiError::invalid(param, "must name a model or a revision")),
    };
    let names = [name("stable")?, name("canary")?];
    let since = since_param(&query)?;
    let read = move |folder: &_| {
        jitllm_journal::compare_in_folder(folder, since, names.each_ref().map(String::as_str))
    };
    with_log(&app, read).await.map(Json)
}

/// Leaves at most [`MAX_SHOWN`] requests, which are oldest first.
type Pick = fn(&mut Vec<Record>);

fn keep_highest(all: &mut Vec<Record>, value: fn(&Record) -> f64) {
    all.sort_by(|a, b| value(b).total_cmp(&value(a)));
    all.truncate(MAX_SHOWN);
    all.sort_by_key(|record| record.timings.received_at);
}

fn pick_param(query: &HashMap<String, String>) -> Result<Pick, ApiError> {
    match query.get("pick").map_or("latest", String::as_str) {
        "latest" => Ok(|all| drop(all.drain(..all.len().saturating_sub(MAX_SHOWN)))),
        "even" => Ok(|all| {
            let step = all.len().div_ceil(MAX_SHOWN).max(1);
            *all = std::mem::take(all).into_iter().step_by(step).collect();
        }),
        "slowest" => Ok(|all| keep_highest(all, Record::end_ms)),
        "slowest_start" => Ok(|all| keep_highest(all, |record| record.timings.ttft_ms)),
        _ => Err(ApiError::invalid(
            "pick",
            "must be latest, even, slowest or slowest_start",
        )),
    }
}

#[utoipa::path(get, path = "/jitllm/v1/history",
    summary = "Up to 1,000 logged requests, and the changes",
    params(
        ("model" = Option<ModelName>, Query),
        ("key" = Option<String>, Query),
        ("revision" = Option<String>, Query),
        ("route" = Option<String>, Query),
        ("worker" = Option<String>, Query),
        ("since" = Option<String>, Query, format = DateTime),
        ("until" = Option<String>, Query, format = DateTime),
        ("pick" = Option<String>, Query, pattern = "^(latest|even|slowest|slowest_start)$"),
    ),
    responses((status = 200, body = History)),
)]
pub async fn history(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<History> {
    let filter = filter_params(&app, &query);
    let period = Period {
        since: since_param(&query)?,
        until: time_param(&query, "until")?,
    };
    let pick = pick_param(&query)?;
    with_log(&app, move |folder| {
        let mut requests =
            jitllm_journal::read_requests(folder, period, &filter, MAX_SAMPLE)?.records;
        let total = requests.iter().map(|record| 1 + record.skipped).sum();
        pick(&mut requests);
        let changes = jitllm_journal::read_changes(folder, period.since)?;
        Ok(Json(History {
            requests,
            changes,
            total,
        }))
    })
    .await
}
