//! The routes that say which models there are, and whether they can be served.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State, rejection::PathRejection};
use axum::http::StatusCode;
use jitllm_container::ModelFile;
use serde_json::{Value, json};

use super::fields::Parameters;
use crate::api::{Canary, ListedAlias, LoadedModel, Models, StoredModel};
use crate::error::blocking;
use crate::{Alias, ApiError, Entry, Server};

async fn catalogue(server: &Server) -> Result<Models, ApiError> {
    let mut entries = server.registry.entries();
    let mut loaded = Vec::new();
    let mut problems = HashMap::new();
    let directory = server.registry.directory();
    let current = server
        .registry
        .snapshots()
        .await
        .into_iter()
        .filter(|(_, now)| !now.is_outgoing);
    for (model, now) in current.filter(|(model, _)| !directory.is_disabled(&model.source.id)) {
        if let Some(running) = now.loaded {
            entries.remove(&model.source.id);
            loaded.push(LoadedModel {
                problem: now.problem.as_ref().map(ApiError::to_string),
                ..running.summary(&model.source, &now.blocks)
            });
        }
        problems.extend(
            now.problem
                .map(|problem| (model.source.id.clone(), problem.to_string())),
        );
    }
    let list = |(alias, Alias { model, canaries }): (&String, &Alias)| ListedAlias {
        alias: alias.clone(),
        model: model.clone(),
        canaries: canaries
            .iter()
            .cloned()
            .map(|(model, share)| Canary { model, share })
            .collect(),
    };
    let aliases = directory.setup.aliases.iter().map(list).collect();
    let describe = move |(id, Entry { path, settings }): (String, Entry)| {
        let file = ModelFile::open(&path);
        let spec = file.as_ref().ok().map(ModelFile::spec);
        StoredModel {
            file: path.display().to_string(),
            file_bytes: path.metadata().map_or(0, |file| file.len()),
            architecture: spec.map(|spec| spec.architecture.clone()),
            context: spec.map(|spec| settings.worker.context(spec.context)),
            problem: file
                .as_ref()
                .err()
                .map(ToString::to_string)
                .or_else(|| problems.get(&id).cloned()),
            disabled: directory.is_disabled(&id),
            id,
        }
    };
    let on_disk = blocking(move || Ok(entries.into_iter().map(describe).collect())).await?;
    Ok(Models {
        loaded,
        on_disk,
        aliases,
    })
}

pub async fn control_list(State(server): State<Arc<Server>>) -> Result<Json<Models>, ApiError> {
    catalogue(&server).await.map(Json)
}

pub async fn openai_models(server: &Server) -> Result<Vec<Value>, ApiError> {
    let entry = |id: &str, file: &str, loaded: bool, context: Option<usize>| {
        let modified =
            std::fs::metadata(file).map_or(0, |file| std::os::unix::fs::MetadataExt::mtime(&file));
        json!({
            "id": id, "object": "model", "created": modified, "owned_by": "jitllm",
            "loaded": loaded, "max_model_len": context,
            // For Anthropic's clients.
            "type": "model", "lifecycle": "active",
            "display_name": id, "created_at": jiff::Timestamp::from_second(modified).unwrap_or_default().to_string(),
        })
    };
    let Models {
        loaded,
        on_disk,
        aliases,
    } = catalogue(server).await?;
    let loaded = loaded
        .iter()
        .map(|model| entry(&model.id, &model.file, true, Some(model.context)));
    let enabled = on_disk.iter().filter(|model| !model.disabled);
    let mut models: Vec<_> = loaded
        .chain(enabled.map(|model| entry(&model.id, &model.file, false, model.context)))
        .collect();
    for ListedAlias { alias, model, .. } in aliases {
        if let Some(mut listed) = models.iter().find(|listed| listed["id"] == model).cloned() {
            listed["id"] = alias.into();
            listed["root"] = model.into();
            models.push(listed);
        }
    }
    Ok(models)
}

pub async fn list(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(
        json!({"object": "list", "data": openai_models(&server).await?, "has_more": false}),
    ))
}

pub async fn retrieve(
    State(server): State<Arc<Server>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) =
        id.map_err(|error| ApiError::invalid("model", format!("is not a valid name: {error}")))?;
    server
        .registry
        .directory()
        .check_enabled(&server.registry.get(&id)?.source.id)?;
    Ok(Json(
        openai_models(&server)
            .await?
            .into_iter()
            .find(|model| model["id"] == id)
            .unwrap_or_default(),
    ))
}

/// A model that is on disk counts as ready, since it loads on its first request.
pub async fn health(
    State(server): State<Arc<Server>>,
    Parameters(query): Parameters,
) -> Result<Json<Value>, ApiError> {
    if server.is_draining() {
        return Err(ApiError::draining());
    }
    let asked = query
        .get("model")
        .map(|name| server.registry.get(name))
        .transpose()?;
    let is_asked = |id: &String| asked.as_ref().is_none_or(|asked| asked.source.id == *id);
    // A probe of a serving gateway opens no file.
    let directory = server.registry.directory();
    let snapshots = server.registry.snapshots().await;
    let mut serving = snapshots
        .iter()
        .filter(|(_, now)| now.loaded.is_some() && now.problem.is_none());
    if !serving
        .any(|(model, _)| is_asked(&model.source.id) && !directory.is_disabled(&model.source.id))
    {
        let Models {
            loaded, on_disk, ..
        } = catalogue(&server).await?;
        let stored = on_disk.into_iter().filter(|model| is_asked(&model.id));
        let problem = |model: StoredModel| {
            directory
                .check_enabled(&model.id)
                .err()
                .map(|why| why.to_string())
                .or(model.problem)
        };
        let of_loaded = loaded
            .into_iter()
            .filter(|model| is_asked(&model.id))
            .map(|model| model.problem);
        if let Some(problems) = of_loaded
            .chain(stored.map(problem))
            .collect::<Option<Vec<_>>>()
        {
            let none = || "add one to the -models folder with `jitllm convert`".to_owned();
            let why = if problems.is_empty() {
                none()
            } else {
                problems.join("; ")
            };
            let what = if asked.is_some() {
                "this model cannot"
            } else {
                "no model can"
            };
            return Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "no_model",
                format!("{what} be served: {why}"),
            ));
        }
    }
    Ok(Json(json!({"status": "ok"})))
}
