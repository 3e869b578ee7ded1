//! Generates `/openapi.json` from the routes' attributes and their types.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::openai::models::usable_models;
use super::state::{AppState, JsonResult};
use super::{anthropic, control, infill, monitoring, ollama, openai, rerank, responses, tokenize};
use crate::error::ErrorBody;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "jitllm",
        description = "`null` counts as absent, and unknown fields are ignored. The control routes \
            that change the server refuse unknown fields instead."
    ),
    paths(
        openai::chat,
        openai::completions,
        responses::create_response,
        anthropic::messages,
        anthropic::count_tokens,
        openai::embeddings::embeddings,
        rerank::rerank,
        infill::infill,
        ollama::chat,
        ollama::generate,
        ollama::embed::embed,
        ollama::embed::embed_one,
        ollama::models::version,
        ollama::models::tags,
        ollama::models::loaded,
        ollama::models::show,
        tokenize::tokenize,
        tokenize::detokenize,
        openai::models::list_models,
        openai::models::retrieve_model,
        monitoring::liveness,
        monitoring::readiness,
        monitoring::metrics,
        monitoring::status_page,
        control::models::list_all_models,
        control::models::load,
        control::models::unload,
        control::models::disable,
        control::models::enable,
        control::models::reload,
        control::upgrade::upgrade,
        control::stats::stats,
        control::stats::devices,
        control::placement::show,
        control::placement::change,
        control::requests::list,
        control::requests::cancel,
        control::history::diagnose,
        control::history::compare,
        control::history::history,
    ),
    components(schemas(ErrorBody))
)]
struct ApiDoc;

/// An untagged enum becomes `oneOf`, which rejects a value that fits two forms, as `[]` does. The
/// parsers take the first form that fits, which is `anyOf`.
fn allow_overlapping_forms(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            if let Some(forms) = fields.shift_remove("oneOf") {
                fields.insert("anyOf".into(), forms);
            }
            for field in fields.values_mut() {
                allow_overlapping_forms(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                allow_overlapping_forms(item);
            }
        }
        _ => {}
    }
}

/// Adds what every route has in common, so that no route's attribute repeats it.
fn complete_operation(path: &str, operation: &mut Value) {
    let error = match path.starts_with(ollama::PREFIX) {
        true => json!({"type": "object", "properties": {"error": {"type": "string"}}}),
        false => json!({"$ref": "#/components/schemas/Error"}),
    };
    let error = json!({"schema": error});
    operation["responses"]["200"]["description"] = "Done".into();
    operation["responses"]["default"] =
        json!({"description": "Refused or failed", "content": {"application/json": error}});
    // The generated tags are the paths of Rust modules.
    operation["tags"] = json!([]);
}

fn document() -> Value {
    let mut generated = ApiDoc::openapi();
    generated.info.contact = None;
    let mut document = json!(generated);
    allow_overlapping_forms(&mut document);
    for (path, id) in rerank::OTHER_PATHS {
        let mut methods = document["paths"]["/v1/rerank"].clone();
        methods["post"]["operationId"] = id.into();
        document["paths"][path] = methods;
    }
    // The empty requirement is there because a server may have no keys.
    document["security"] = json!([{}, {"key": []}]);
    document["components"]["securitySchemes"]["key"] = json!({"type": "http", "scheme": "bearer"});
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (_, operation) in methods.as_object_mut().into_iter().flatten() {
            complete_operation(path, operation);
        }
    }
    document
}

/// The document lists the models' names, so that a client made from it can send a request that
/// runs.
pub async fn serve_document(State(app): State<Arc<AppState>>) -> JsonResult<Value> {
    let mut document = document();
    let models = usable_models(&app.registry).await?;
    if !models.is_empty() {
        let names = models.into_iter().map(|model| model.id);
        document["components"]["schemas"]["Model"]["enum"] = names.collect();
    }
    Ok(Json(document))
}
