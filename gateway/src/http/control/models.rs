//! Lists, loads, unloads, disables and reloads models.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jitllm_api::{LoadRequest, ModelChange, ModelName, ModelRequest, Models, Reloaded};
use serde_json::Value;

use crate::error::ApiError;
use crate::http::common::fields::Fields;
use crate::http::state::{AppState, JsonResult};
use crate::task::run_to_completion;

pub fn parse_model_request(mut body: Fields) -> Result<ModelRequest, ApiError> {
    let id = ModelName(body.required_string("id", "the model's id")?);
    body.refuse_rest()?;
    Ok(ModelRequest { id })
}

pub fn parse_load_request(mut body: Fields) -> Result<LoadRequest, ApiError> {
    let request = LoadRequest {
        file: body.required_string("file", "a path, or a name under -models")?,
        id: body.string("id")?,
        flags: body.object("flags")?.map(Fields::rest).unwrap_or_default(),
    };
    body.refuse_rest()?;
    Ok(request)
}

#[utoipa::path(get, path = "/jitllm/v1/models", summary = "What `jitllm-cli models -json` prints",
    responses((status = 200, body = Models)),
)]
pub async fn list_all_models(State(app): State<Arc<AppState>>) -> JsonResult<Models> {
    app.registry.list_models().await.map(Json)
}

#[utoipa::path(post, path = "/jitllm/v1/models/load", summary = "Load a model",
    request_body = LoadRequest,
    responses((status = 200, body = ModelChange)),
)]
pub async fn load(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<ModelChange> {
    let request = parse_load_request(body)?;
    let mut flags = BTreeMap::new();
    for (name, value) in request.flags {
        let text = match value {
            Value::Null => continue,
            Value::String(text) => text,
            other => other.to_string(),
        };
        flags.insert(name, text);
    }
    let loading = async move { app.operator.load(request.file, request.id, flags).await };
    let id = run_to_completion(loading).await?;
    Ok(Json(ModelChange::new(id, "loaded")))
}

#[utoipa::path(post, path = "/jitllm/v1/models/unload", summary = "Unload a model",
    request_body = ModelRequest,
    responses((status = 200, body = ModelChange)),
)]
pub async fn unload(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<ModelChange> {
    let ModelName(name) = parse_model_request(body)?.id;
    let model = app.registry.get(&name)?;
    model.unload().await;
    Ok(Json(ModelChange::new(&model.config.id, "unloaded")))
}

#[utoipa::path(post, path = "/jitllm/v1/models/disable", summary = "Disable a model",
    request_body = ModelRequest,
    responses((status = 200, body = ModelChange)),
)]
pub async fn disable(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<ModelChange> {
    let ModelName(name) = parse_model_request(body)?.id;
    let id = run_to_completion(async move { app.operator.set_disabled(&name, true).await }).await?;
    Ok(Json(ModelChange::new(id, "disabled")))
}

#[utoipa::path(post, path = "/jitllm/v1/models/enable", summary = "Enable a model",
    request_body = ModelRequest,
    responses((status = 200, body = ModelChange)),
)]
pub async fn enable(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<ModelChange> {
    let ModelName(name) = parse_model_request(body)?.id;
    let id =
        run_to_completion(async move { app.operator.set_disabled(&name, false).await }).await?;
    Ok(Json(ModelChange::new(id, "enabled")))
}

#[utoipa::path(post, path = "/jitllm/v1/reload",
    summary = "Read the config file, templates and keys again",
    responses((status = 200, body = Reloaded)),
)]
pub async fn reload(State(app): State<Arc<AppState>>) -> JsonResult<Reloaded> {
    let reloaded = run_to_completion(async move { app.operator.reload().await }).await?;
    Ok(Json(reloaded))
}
