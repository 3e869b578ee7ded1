//! Serves `/v1/models`, in a shape that both OpenAI's and Anthropic's clients read.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State, rejection::PathRejection};
use jiff::Timestamp;
use jitllm_api::ModelName;
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::http::state::{AppState, JsonResult};
use crate::registry::Registry;

#[derive(Clone, Serialize, ToSchema)]
pub struct ListedModel {
    pub id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    loaded: bool,
    max_model_len: Option<usize>,
    // Anthropic's clients need the next four.
    r#type: &'static str,
    lifecycle: &'static str,
    display_name: String,
    created_at: String,
    /// An alias names its model here.
    #[serde(skip_serializing_if = "Option::is_none")]
    root: Option<String>,
    #[serde(skip)]
    pub file: PathBuf,
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ListedModel>,
    has_more: bool,
}

impl ListedModel {
    fn new(id: String, file: &str, loaded: bool, context: Option<usize>) -> Self {
        let modified = std::fs::metadata(file).map_or(0, |file| file.mtime());
        Self {
            display_name: id.clone(),
            id,
            object: "model",
            created: modified,
            owned_by: "jitllm",
            loaded,
            max_model_len: context,
            r#type: "model",
            lifecycle: "active",
            created_at: Timestamp::from_second(modified)
                .unwrap_or_default()
                .to_string(),
            root: None,
            file: file.into(),
        }
    }
}

/// Returns the models and aliases that a request may name.
pub async fn usable_models(registry: &Registry) -> Result<Vec<ListedModel>, ApiError> {
    let all = registry.list_models().await?;
    let mut listed = Vec::new();
    for model in all.loaded {
        listed.push(ListedModel::new(
            model.id,
            &model.file,
            true,
            Some(model.context),
        ));
    }
    for model in all.on_disk {
        if !model.disabled {
            listed.push(ListedModel::new(
                model.id,
                &model.file,
                false,
                model.context,
            ));
        }
    }
    for alias in all.aliases {
        if let Some(model) = listed.iter().find(|model| model.id == alias.model) {
            listed.push(ListedModel {
                id: alias.alias,
                root: Some(alias.model),
                ..model.clone()
            });
        }
    }
    Ok(listed)
}

#[utoipa::path(get, path = "/v1/models", summary = "List the models",
    responses((status = 200, body = ModelList)),
)]
pub async fn list_models(State(app): State<Arc<AppState>>) -> JsonResult<ModelList> {
    Ok(Json(ModelList {
        object: "list",
        data: usable_models(&app.registry).await?,
        has_more: false,
    }))
}

#[utoipa::path(get, path = "/v1/models/{id}", summary = "Describe a model",
    params(("id" = ModelName, Path)),
    responses((status = 200, body = ListedModel)),
)]
pub async fn retrieve_model(
    State(app): State<Arc<AppState>>,
    id: Result<Path<String>, PathRejection>,
) -> JsonResult<Option<ListedModel>> {
    let Path(id) =
        id.map_err(|error| ApiError::invalid("model", format!("is not a valid name: {error}")))?;
    let model = app.registry.get(&id)?;
    let directory = app.registry.directory();
    directory.check_enabled(&model.config.id)?;
    let id = directory.untagged(&id);
    let models = usable_models(&app.registry).await?;
    Ok(Json(models.into_iter().find(|model| model.id == id)))
}
