//! Serves the routes that need no key: liveness, readiness, metrics and the status page.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse, Redirect};
use jitllm_api::ModelName;
use jitllm_proto::pager::StatsReply;
use serde::Serialize;
use utoipa::ToSchema;

use super::common::fields::QueryParams;
use super::state::{AppState, JsonResult};
use crate::error::{ApiError, ErrorCode};
use crate::model::snapshot::Snapshot;
use crate::observe::model_metrics::{GaugeValues, ModelVersion};
use crate::observe::{memory_metrics, worker_metrics};

/// A pager that hangs must not take the other metrics with it.
const PAGER_DEADLINE: Duration = Duration::from_secs(2);

/// It is one reply, so it needs no other open route, and works behind any path prefix.
const PAGE: &str = concat!(
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>jitllm</title>\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<link rel=\"icon\" href=\"data:,\">\n<style>\n",
    include_str!("ui/style.css"),
    "</style>\n",
    include_str!("ui/page.html"),
    "<script>\n",
    include_str!("ui/elements.js"),
    include_str!("ui/view.js"),
    include_str!("ui/charts.js"),
    include_str!("ui/requests.js"),
    include_str!("ui/diagnosis.js"),
    include_str!("ui/workers.js"),
    include_str!("ui/markdown.js"),
    include_str!("ui/chat.js"),
    include_str!("ui/main.js"),
    "</script>\n</html>\n",
);

#[derive(Serialize, ToSchema)]
pub struct Health {
    status: &'static str,
    /// What is wrong although requests are answered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    warnings: Vec<String>,
}

#[utoipa::path(get, path = "/healthz", summary = "Liveness",
    responses((status = 200, body = String, content_type = "text/plain")),
)]
pub async fn liveness() -> &'static str {
    "ok"
}

#[utoipa::path(get, path = "/health", summary = "Readiness",
    params(("model" = Option<ModelName>, Query)),
    responses((status = 200, body = Health)),
)]
pub async fn readiness(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Health> {
    if app.is_draining() {
        return Err(ApiError::draining());
    }
    app.registry.pager.health.check()?;
    let asked = query.get("model").map(String::as_str);
    let health = app.registry.health(asked).await?;
    let Err(problems) = health.readiness else {
        return Ok(Json(Health {
            status: "ok",
            warnings: health.warnings,
        }));
    };
    let why = if problems.is_empty() {
        "add one to the -models folder with `jitllm pull` or `jitllm convert`".to_owned()
    } else {
        problems.join("; ")
    };
    let what = if asked.is_some() {
        "this model cannot"
    } else {
        "no model can"
    };
    let message = format!("{what} be served: {why}");
    Err(ApiError::new(ErrorCode::NoModel, message))
}

/// An id has several actors while a replaced one finishes its requests.
fn add_actor(values: &mut GaugeValues, snapshot: &Snapshot, pager: Option<&StatsReply>) {
    values.running += snapshot.running_requests;
    values.waiting += snapshot.requests.len() - snapshot.running_requests;
    // The present actor is listed first, so its worker is the one that is described.
    if values.version.is_none()
        && let Some(loaded) = &snapshot.loaded
    {
        values.kv_usage = loaded.kv_usage(&snapshot.counters);
        values.paging = pager.and_then(|pager| loaded.paging_stats(pager));
        values.devices = snapshot.devices.clone();
        values.version = Some(ModelVersion {
            revision: loaded.model.revision.clone().unwrap_or_default(),
            template_hash: loaded.model.template_hash.clone().unwrap_or_default(),
        });
    }
}

#[utoipa::path(get, path = "/metrics", summary = "Metrics for Prometheus",
    responses((status = 200, content(("text/plain")))),
)]
pub async fn metrics(State(app): State<Arc<AppState>>) -> impl IntoResponse {
    let registry = &app.registry;
    let pager = registry.pager_stats_within(PAGER_DEADLINE).await;
    let mut by_id = HashMap::<String, GaugeValues>::new();
    let mut workers = BTreeMap::new();
    for (model, snapshot) in registry.snapshots().await {
        let faults = registry.faults_of(&model, &snapshot, pager.as_ref()).await;
        let values = by_id.entry(model.config.id.clone()).or_default();
        values.faults.extend(faults);
        add_actor(values, &snapshot, pager.as_ref());
        if !snapshot.is_outgoing {
            workers.insert(model.config.id.clone(), snapshot.workers);
        }
    }
    let observer = &registry.observer;
    for (id, own) in &mut workers {
        observer.incident.judge_workers(id, own);
    }
    let read = |id: &str| by_id.remove(id).unwrap_or_default();
    let mut text =
        observer.metrics.render(&observer.faults_now(), read) + &observer.incident.render();
    text += &worker_metrics::render(&workers);
    text += &memory_metrics::render(app.memory.usage());
    text += &registry.pager.health.render();
    let content_type = "text/plain; version=0.0.4; charset=utf-8";
    ([(header::CONTENT_TYPE, content_type)], text)
}

#[utoipa::path(get, path = "/ui", summary = "The status page",
    responses((status = 200, content(("text/html")))),
)]
pub async fn status_page() -> impl IntoResponse {
    let policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
        connect-src 'self'; img-src data:";
    let page = Html(PAGE);
    ([(header::CONTENT_SECURITY_POLICY, policy)], page)
}

/// The address is relative, so that it works behind any path prefix.
pub async fn home() -> Redirect {
    Redirect::temporary("ui")
}
