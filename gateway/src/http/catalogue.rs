//! The routes that say which models there are, and whether they can be served.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State, rejection::PathRejection};
use axum::http::StatusCode;
use jitllm_container::ModelFile;
use serde_json::{Value, json};

use super::fields::Parameters;
use crate::api::{Models, StoredModel};
use crate::{ApiError, Server};

async fn catalogue(server: &Server) -> Result<Models, ApiError> {
    let (mut files, mut loaded, mut problems) = (server.registry.files(), Vec::new(), HashMap::new());
    for (model, now) in server.registry.snapshots().await {
        let source = &model.source;
        if let Some(running) = now.loaded {
            files.remove(&source.id);
            loaded.push(running.summary(&source.path, source.settings.threads));
        }
        problems.extend(now.problem.map(|problem| (source.id.clone(), problem.to_string())));
    }
    let settings = server.registry.settings.clone();
    let describe = move |(id, path): (String, std::path::PathBuf)| {
        let file = ModelFile::open(&path);
        let spec = file.as_ref().ok().map(ModelFile::spec);
        StoredModel {
            file: path.display().to_string(),
            file_bytes: path.metadata().map_or(0, |file| file.len()),
            architecture: spec.map(|spec| spec.architecture.clone()),
            context: spec.map(|spec| settings.context(spec.context)),
            problem: file.as_ref().err().map(ToString::to_string).or_else(|| problems.get(&id).cloned()),
            id,
        }
    };
    let on_disk = tokio::task::spawn_blocking(move || files.into_iter().map(describe).collect()).await;
    Ok(Models { loaded, on_disk: on_disk.map_err(|error| ApiError::engine(error.to_string()))? })
}

pub async fn control_list(State(server): State<Arc<Server>>) -> Result<Json<Models>, ApiError> {
    catalogue(&server).await.map(Json)
}

async fn openai_models(server: &Server) -> Result<Vec<Value>, ApiError> {
    let entry = |id: &str, file: &str, loaded: bool, context: Option<usize>| {
        let modified = std::fs::metadata(file).map_or(0, |file| std::os::unix::fs::MetadataExt::mtime(&file));
        json!({
            "id": id, "object": "model", "created": modified, "owned_by": "jitllm",
            "loaded": loaded, "max_model_len": context,
        })
    };
    let Models { loaded, on_disk } = catalogue(server).await?;
    let loaded = loaded.iter().map(|model| entry(&model.id, &model.file, true, Some(model.context)));
    Ok(loaded
        .chain(on_disk.iter().map(|model| entry(&model.id, &model.file, false, model.context)))
        .collect())
}

pub async fn list(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"object": "list", "data": openai_models(&server).await?})))
}

pub async fn retrieve(
    State(server): State<Arc<Server>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|error| ApiError::invalid("model", format!("is not a valid name: {error}")))?;
    server.registry.get(&id)?;
    Ok(Json(openai_models(&server).await?.into_iter().find(|model| model["id"] == id).unwrap_or_default()))
}

/// A model that is on disk counts as ready, since it loads on its first request.
pub async fn health(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Result<Json<Value>, ApiError> {
    if server.is_draining() {
        return Err(ApiError::draining());
    }
    let asked = query.get("model");
    asked.map(|id| server.registry.get(id)).transpose()?;
    let is_asked = |id: &String| asked.is_none_or(|asked| asked == id);
    // A probe of a serving gateway opens no file.
    let running = server.registry.snapshots().await;
    if !running.iter().any(|(model, now)| now.loaded.is_some() && is_asked(&model.source.id)) {
        let stored = catalogue(&server).await?.on_disk.into_iter().filter(|model| is_asked(&model.id));
        if let Some(problems) = stored.map(|model| model.problem).collect::<Option<Vec<_>>>() {
            let none = || "add one to the -models folder with `jitllm convert`".to_owned();
            let why = if problems.is_empty() { none() } else { problems.join("; ") };
            return Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "no_model",
                format!("no model can be served: {why}"),
            ));
        }
    }
    Ok(Json(json!({"status": "ok"})))
}
