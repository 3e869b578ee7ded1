//! Serves Ollama's version, its lists of models, and its description of one.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::schema::OllamaShowRequest;
use crate::error::ApiError;
use crate::http::common::fields::Fields;
use crate::http::openai::models::usable_models;
use crate::http::state::{AppState, JsonResult};
use crate::model::info::ModelInfo;
use crate::registry::LATEST;
use crate::registry::file_cache::{FileCache, FileSummary};
use crate::task::blocking;

/// Clients choose features by Ollama's version, so this is the one whose API is served.
const OLLAMA_VERSION: &str = "0.24.0";
/// Ollama's clients read a time this far off as never.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Serialize, ToSchema)]
pub struct OllamaVersion {
    version: &'static str,
    jitllm: &'static str,
}

#[derive(Serialize, ToSchema)]
struct Details {
    parent_model: &'static str,
    format: &'static str,
    family: String,
    families: Vec<String>,
    parameter_size: String,
    quantization_level: String,
}

#[derive(Serialize, ToSchema)]
struct OllamaModel {
    name: String,
    model: String,
    modified_at: String,
    size: u64,
    digest: String,
    #[schema(inline)]
    details: Details,
    #[serde(flatten)]
    #[schema(ignore)]
    running: Option<Running>,
}

#[derive(Serialize, ToSchema)]
struct Running {
    expires_at: String,
    size_vram: u64,
    context_length: usize,
}

#[derive(Serialize, ToSchema)]
pub struct OllamaModels {
    #[schema(inline)]
    models: Vec<OllamaModel>,
}

#[derive(Serialize, ToSchema)]
pub struct OllamaShown {
    modelfile: &'static str,
    parameters: String,
    /// In Jinja.
    template: String,
    #[schema(inline)]
    details: Details,
    #[schema(value_type = Object)]
    model_info: Map<String, Value>,
    capabilities: Vec<&'static str>,
    modified_at: String,
}

impl Details {
    fn of(file: &FileSummary) -> Self {
        let count = file.parameters as f64;
        let family = &file.spec.architecture;
        let weight_type = file.weight_type.map(|ty| ty.to_string().to_uppercase());
        Self {
            parent_model: "",
            format: "jlm",
            family: family.clone(),
            families: vec![family.clone()],
            parameter_size: match count {
                1e9.. => format!("{:.1}B", count / 1e9),
                _ => format!("{:.2}M", count / 1e6),
            },
            quantization_level: weight_type.unwrap_or_default(),
        }
    }
}

/// `None` if the file cannot be read, since Ollama's lists have no place for a problem.
fn describe(files: &FileCache, id: &str, path: &Path) -> Option<OllamaModel> {
    let summary = files.summary(path).ok()?;
    let metadata = path.metadata().ok()?;
    let tag = if id.contains(':') { "" } else { LATEST };
    let name = format!("{id}{tag}");
    Some(OllamaModel {
        model: name.clone(),
        name,
        modified_at: Timestamp::try_from(metadata.modified().ok()?)
            .ok()?
            .to_string(),
        size: metadata.len(),
        digest: summary.digest.clone(),
        details: Details::of(&summary),
        running: None,
    })
}

#[utoipa::path(get, path = "/api/version", summary = "The version of Ollama's API",
    responses((status = 200, body = OllamaVersion)),
)]
pub async fn version() -> Json<OllamaVersion> {
    Json(OllamaVersion {
        version: OLLAMA_VERSION,
        jitllm: env!("CARGO_PKG_VERSION"),
    })
}

#[utoipa::path(get, path = "/api/tags", summary = "Ollama's list of the models",
    responses((status = 200, body = OllamaModels)),
)]
pub async fn tags(State(app): State<Arc<AppState>>) -> JsonResult<OllamaModels> {
    let usable = usable_models(&app.registry).await?;
    let files = app.registry.files.clone();
    blocking(move || {
        let listed = usable.iter();
        let models = listed.filter_map(|model| describe(&files, &model.id, &model.file));
        Ok(Json(OllamaModels {
            models: models.collect(),
        }))
    })
    .await
}

#[utoipa::path(get, path = "/api/ps", summary = "Ollama's list of the loaded models",
    responses((status = 200, body = OllamaModels)),
)]
pub async fn loaded(State(app): State<Arc<AppState>>) -> JsonResult<OllamaModels> {
    let snapshots = app.registry.snapshots().await;
    let files = app.registry.files.clone();
    blocking(move || {
        let mut models = Vec::new();
        for (model, snapshot) in snapshots {
            let Some(loaded) = snapshot.loaded.filter(|_| !snapshot.is_outgoing) else {
                continue;
            };
            let Some(listed) = describe(&files, &model.config.id, &model.config.path) else {
                continue;
            };
            let devices = snapshot.placement.devices.iter();
            let size_vram = devices.map(|device| device.bytes).sum();
            let layers = loaded.model.spec.layers.len() as u64;
            let host_share = u64::from(snapshot.placement.host_layers);
            let unloads_in = snapshot.unloads_in.unwrap_or(FOR_EVER).min(FOR_EVER);
            models.push(OllamaModel {
                // Clients show the share of this that is on a GPU.
                size: size_vram + loaded.model.weight_bytes * host_share / layers,
                running: Some(Running {
                    expires_at: (Timestamp::now() + unloads_in).to_string(),
                    size_vram,
                    context_length: loaded.longest_sequence(),
                }),
                ..listed
            });
        }
        Ok(Json(OllamaModels { models }))
    })
    .await
}

fn capabilities(model: &ModelInfo) -> Vec<&'static str> {
    if model.spec.reranker.is_some() {
        return vec!["rerank"];
    } else if model.embeds() {
        return vec!["embedding"];
    }
    let template = |has_tools| model.template(has_tools).ok();
    let all = [
        ("completion", true),
        ("tools", template(true).is_some_and(|one| one.takes_tools())),
        ("vision", model.spec.vision.is_some()),
        ("insert", model.infill.is_some()),
        (
            "thinking",
            template(false).is_some_and(|one| one.can_think()),
        ),
    ];
    let held = all.into_iter().filter(|(_, is_held)| *is_held);
    held.map(|(name, _)| name).collect()
}

/// The keys are those of a GGUF. Clients size their prompts by the context, so that is the one that
/// is served.
fn model_info(file: &FileSummary, context: usize) -> Map<String, Value> {
    let spec = &file.spec;
    let family = &spec.architecture;
    let attention = spec.attentions().next();
    let sizes = [
        ("context_length", Some(context)),
        ("embedding_length", Some(spec.embedding_size())),
        ("block_count", Some(spec.layers.len())),
        ("vocab_size", Some(spec.vocab_size)),
        ("attention.head_count", attention.map(|one| one.heads)),
        ("attention.head_count_kv", attention.map(|one| one.kv_heads)),
    ];
    let mut info = Map::new();
    info.insert("general.architecture".into(), json!(family));
    info.insert("general.basename".into(), json!(spec.name));
    info.insert("general.parameter_count".into(), file.parameters.into());
    for (key, size) in sizes {
        info.extend(size.map(|size| (format!("{family}.{key}"), size.into())));
    }
    info
}

/// Older clients say `name`.
pub fn parse_show(mut body: Fields) -> Result<String, ApiError> {
    let names = [body.string("model")?, body.string("name")?];
    let name = names.into_iter().flatten().find(|name| !name.is_empty());
    name.ok_or_else(|| body.missing("model", "a name from /api/tags"))
}

#[utoipa::path(post, path = "/api/show", summary = "Ollama's description of a model",
    request_body = OllamaShowRequest,
    responses((status = 200, body = OllamaShown)),
)]
pub async fn show(State(app): State<Arc<AppState>>, body: Fields) -> JsonResult<OllamaShown> {
    let name = parse_show(body)?;
    let path = app.registry.get(&name)?.config.path.clone();
    let (model, context) = app.registry.model_info(&name).await?;
    let files = app.registry.files.clone();
    blocking(move || {
        let file = files.summary(&path).map_err(ApiError::engine)?;
        let listed = describe(&files, &name, &path);
        let template = model.template(false).map(|one| one.source());
        Ok(Json(OllamaShown {
            modelfile: "",
            parameters: format!("num_ctx {context}"),
            template: template.unwrap_or_default().into(),
            details: Details::of(&file),
            model_info: model_info(&file, context),
            capabilities: capabilities(&model),
            modified_at: listed.map(|one| one.modified_at).unwrap_or_default(),
        }))
    })
    .await
}
