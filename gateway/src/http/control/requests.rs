//! Lists, looks up and cancels requests.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jitllm_api::Requests;

use super::history::find_in_log;
use crate::error::{ApiError, ErrorCode, excerpt};
use crate::http::common::fields::QueryParams;
use crate::http::state::{AppState, JsonResult};

#[utoipa::path(get, path = "/jitllm/v1/requests", operation_id = "list_requests",
    summary = "What `jitllm-cli requests -json` prints",
    params(("id" = Option<String>, Query)),
    responses((status = 200, body = Requests)),
)]
pub async fn list(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Requests> {
    let mut found = Requests {
        requests: Vec::new(),
        ended: Vec::new(),
    };
    for (_, snapshot) in app.registry.snapshots().await {
        found.requests.extend(snapshot.requests);
    }
    if let Some(id) = query.get("id") {
        found.requests.retain(|request| request.id == *id);
        found.ended = find_in_log(&app, id).await?;
        if found.requests.is_empty() && found.ended.is_empty() {
            return Err(not_found(id, "held or in the log"));
        }
    }
    Ok(Json(found))
}

#[utoipa::path(delete, path = "/jitllm/v1/requests", operation_id = "cancel_request",
    summary = "Cancel a request",
    params(("id" = String, Query)),
    responses((status = 200, body = Requests)),
)]
pub async fn cancel(
    State(app): State<Arc<AppState>>,
    QueryParams(query): QueryParams,
) -> JsonResult<Requests> {
    let id = query
        .get("id")
        .ok_or_else(|| ApiError::invalid("id", "is missing; name the request to cancel"))?;
    let mut requests = Vec::new();
    for model in app.registry.actors() {
        requests.extend(model.cancel(id).await);
    }
    if requests.is_empty() {
        return Err(not_found(id, "held, so it may have ended"));
    }
    Ok(Json(Requests {
        requests,
        ended: Vec::new(),
    }))
}

fn not_found(id: &str, state: &str) -> ApiError {
    let id = excerpt(id);
    let message =
        format!("no request `{id}` is {state}; `jitllm-cli requests` lists those that are held");
    ApiError::new(ErrorCode::RequestNotFound, message).with_param("id")
}
