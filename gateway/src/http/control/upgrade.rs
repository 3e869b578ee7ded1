//! Starts an upgrade, and refuses other changes while one lasts.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use jitllm_api::{UpgradeRequest, Upgraded};

use crate::error::{ApiError, ErrorCode};
use crate::http::common::fields::Fields;
use crate::http::state::{AppState, JsonResult};

pub fn parse_upgrade_request(mut body: Fields) -> Result<UpgradeRequest, ApiError> {
    let timeout_seconds = body.number("timeout_seconds", 0.0..=f32::MAX.into())?;
    body.refuse_rest()?;
    Ok(UpgradeRequest {
        timeout_seconds: timeout_seconds.map(f64::from),
    })
}

#[utoipa::path(post, path = "/jitllm/v1/upgrade",
    summary = "Start the server's binary again, on the same socket",
    request_body = UpgradeRequest,
    responses((status = 200, body = Upgraded)),
)]
pub async fn upgrade(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<Upgraded> {
    let outcome = (app.upgrades.upgrader)(parse_upgrade_request(body)?).await;
    outcome
        .map(Json)
        .map_err(|why| ApiError::new(ErrorCode::UpgradeFailed, why))
}

pub async fn refuse_changes(
    State(app): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let upgrading = |_| {
        let message = "the server is being upgraded, and the new one would miss this change; \
            retry when the upgrade has ended";
        ApiError::new(ErrorCode::Upgrading, message).retry_after(1)
    };
    let is_change = request.method() == Method::POST;
    let turn = is_change.then(|| app.upgrades.changes.try_read());
    let _turn = turn.transpose().map_err(upgrading)?;
    Ok(next.run(request).await)
}
