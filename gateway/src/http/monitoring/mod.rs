//! Serves the routes that need no key: liveness, readiness, metrics and the status page.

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
use crate::model::handle::ModelHandle;
use crate::model::snapshot::Snapshot;
use crate::observe::memory_metrics;
use crate::observe::model_metrics::{GaugeValues, ModelVersion};
use crate::registry::Registry;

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
    include_str!("ui/markdown.js"),
    include_str!("ui/chat.js"),
    include_str!("ui/main.js"),
    "</script>\n</html>\n",
);

#[derive(Serialize, ToSchema)]
pub struct Health {
    status: &'static str,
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
    let asked = query
        .get("model")
        .map(|name| app.registry.get(name))
        .transpose()?;
    let asked = asked.as_ref().map(|model| model.config.id.as_str());
    let Some(problems) = find_problems(&app.registry, asked).await? else {
        return Ok(Json(Health { status: "ok" }));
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

/// Returns each model's problem, or `None` if one of them can be served. A model that is on disk
/// can, since it loads on its first request.
async fn find_problems(
    registry: &Registry,
    asked: Option<&str>,
) -> Result<Option<Vec<String>>, ApiError> {
    let is_asked = |id: &str| asked.is_none_or(|asked| asked == id);
    let directory = registry.directory();
    // ReadyModel models come first, so that a probe of a serving gateway opens no file.
    for (model, snapshot) in registry.snapshots().await {
        let id = &model.config.id;
        let is_serving = snapshot.loaded.is_some() && snapshot.problem.is_none();
        if is_serving && is_asked(id) && !directory.is_disabled(id) {
            return Ok(None);
        }
    }
    let models = registry.list_models().await?;
    let mut problems = Vec::new();
    for model in models.loaded {
        if is_asked(&model.id) {
            problems.push(model.problem);
        }
    }
    for model in models.on_disk {
        if is_asked(&model.id) {
            let disabled = directory.check_enabled(&model.id).err();
            problems.push(disabled.map(|why| why.to_string()).or(model.problem));
        }
    }
    Ok(problems.into_iter().collect())
}

/// An id has several actors while a replaced one finishes its requests.
fn gauge_values(
    id: &str,
    snapshots: &[(ModelHandle, Snapshot)],
    pager: Option<&StatsReply>,
) -> GaugeValues {
    let mut values = GaugeValues::default();
    for (model, snapshot) in snapshots {
        if model.config.id != id {
            continue;
        }
        values.running += snapshot.running_requests;
        values.waiting += snapshot.requests.len() - snapshot.running_requests;
        // The present actor is listed first, so its worker is the one that is described.
        if values.version.is_none()
            && let Some(loaded) = &snapshot.loaded
        {
            values.kv_usage = loaded.kv_usage(&snapshot.counters);
            values.paging = pager.and_then(|pager| loaded.paging_stats(pager));
            values.devices = snapshot.placement.devices.clone();
            values.version = Some(ModelVersion {
                revision: loaded.model.revision.clone().unwrap_or_default(),
                template_hash: loaded.model.template_hash.clone().unwrap_or_default(),
            });
        }
    }
    values
}

#[utoipa::path(get, path = "/metrics", summary = "Metrics for Prometheus",
    responses((status = 200, content(("text/plain")))),
)]
pub async fn metrics(State(app): State<Arc<AppState>>) -> impl IntoResponse {
    let registry = &app.registry;
    let pager = jitllm_clock::timeout(PAGER_DEADLINE, registry.pager.stats()).await;
    let pager = pager.ok().and_then(Result::ok);
    let snapshots = registry.snapshots().await;
    let read = |id: &str| gauge_values(id, &snapshots, pager.as_ref());
    let mut text = registry.observer.metrics.render(read) + &registry.observer.incident.render();
    text += &memory_metrics::render(app.memory.usage());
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
