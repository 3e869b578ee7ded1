//! The control routes that load, unload, disable and reload.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::Value;

use super::control::Reply;
use super::fields::Fields;
use crate::api::{Change, Reloaded};
use crate::{ApiError, Server};

/// A change must not stop halfway because its caller has left.
pub async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Reply<T> {
    tokio::spawn(work)
        .await
        .map_err(|error| ApiError::engine(error.to_string()))?
        .map(Json)
}

fn done(name: String, change: &str) -> Change {
    Change {
        name,
        change: change.into(),
    }
}

fn only_id(mut body: Fields) -> Result<String, ApiError> {
    let id = body
        .string("id")?
        .ok_or_else(|| body.missing("id", "the model's id"))?;
    body.refuse_rest().map(|()| id)
}

pub async fn load(State(server): State<Arc<Server>>, mut body: Fields) -> Reply<Change> {
    let file = body
        .string("file")?
        .ok_or_else(|| body.missing("file", "a path, or a name under -models"))?;
    let id = body.string("id")?;
    let given = body.object("flags")?.map(Fields::rest).unwrap_or_default();
    body.refuse_rest()?;
    let text = |value: Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let flags: BTreeMap<_, _> = given
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name, text(value)))
        .collect();
    to_the_end(async move { Ok(done(server.operator.load(file, id, flags).await?, "loaded")) })
        .await
}

pub async fn unload(State(server): State<Arc<Server>>, body: Fields) -> Reply<Change> {
    let model = server.registry.get(&only_id(body)?)?;
    model.unload().await;
    Ok(Json(done(model.source.id.clone(), "unloaded")))
}

pub async fn disable(State(server): State<Arc<Server>>, body: Fields) -> Reply<Change> {
    to_the_end(async move {
        Ok(done(
            server.operator.set_disabled(&only_id(body)?, true).await?,
            "disabled",
        ))
    })
    .await
}

pub async fn enable(State(server): State<Arc<Server>>, body: Fields) -> Reply<Change> {
    to_the_end(async move {
        Ok(done(
            server.operator.set_disabled(&only_id(body)?, false).await?,
            "enabled",
        ))
    })
    .await
}

pub async fn reload(State(server): State<Arc<Server>>) -> Reply<Reloaded> {
    to_the_end(async move { server.reload().await }).await
}
