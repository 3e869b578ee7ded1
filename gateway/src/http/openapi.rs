//! `/openapi.json`. Bodies are read field by field, so their schemas are written out in `openapi.json` beside this file.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::Value;

use crate::{ApiError, Server};

/// It lists the models' names, so that a client made from it can send a request that runs.
pub async fn document(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    let mut document: Value = serde_json::from_str(include_str!("openapi.json"))
        .map_err(|error| ApiError::engine(error.to_string()))?;
    document["info"]["version"] = env!("CARGO_PKG_VERSION").into();
    let names: Vec<_> = super::catalogue::openai_models(&server)
        .await?
        .iter()
        .map(|model| model["id"].clone())
        .collect();
    if !names.is_empty() {
        document["components"]["schemas"]["Model"]["enum"] = names.into();
    }
    Ok(Json(document))
}
