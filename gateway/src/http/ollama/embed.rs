//! Serves Ollama's `/api/embed`, and the older `/api/embeddings` for one text.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::reply::Figures;
use super::schema::{OllamaEmbedRequest, OllamaEmbeddingsRequest};
use super::{load_or_unload, parse};
use crate::error::ApiError;
use crate::generation::{Delta, Generation};
use crate::http::common::fields::Fields;
use crate::http::common::reply::{ReplyFormat, generate_reply};
use crate::http::common::vectors::{Vectors, read_inputs};
use crate::http::state::AppState;
use crate::request::{Arrival, Prompt, Request};

#[derive(Default, Serialize, ToSchema)]
pub struct OllamaEmbeddings {
    model: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    embeddings: Option<Vec<Vec<f32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    embedding: Option<Vec<f32>>,
    #[serde(flatten)]
    #[schema(ignore)]
    figures: Option<Figures>,
}

pub struct EmbedWriter {
    model: String,
    is_single: bool,
    vectors: Vectors,
}

impl EmbedWriter {
    fn reply(&self, figures: Option<Figures>) -> OllamaEmbeddings {
        let mut vectors = self.vectors.normalised();
        OllamaEmbeddings {
            model: self.model.clone(),
            embedding: self.is_single.then(|| vectors.next().unwrap_or_default()),
            embeddings: (!self.is_single).then(|| vectors.collect()),
            figures,
        }
    }
}

impl ReplyFormat for EmbedWriter {
    fn is_stream(&self) -> bool {
        false
    }

    fn push(&mut self, _: &Generation, delta: Delta) -> String {
        self.vectors.add(delta);
        String::new()
    }

    fn to_json(&self, generation: &Generation) -> String {
        let reply = self.reply(Some(Figures::of(generation)));
        serde_json::to_string(&reply).expect("all keys are strings")
    }
}

fn embedding(
    mut body: Fields,
    prompts: Vec<Prompt>,
    is_single: bool,
) -> Result<(Request, EmbedWriter), ApiError> {
    let given = parse::request(&mut body, Vec::new())?;
    let mut request = Request {
        keep_alive: given.keep_alive,
        warnings: given.warnings,
        truncate: (body.flag("truncate")? != Some(false)).then_some(usize::MAX),
        ..Request::new(given.model, prompts)
    };
    let writer = EmbedWriter {
        model: request.model.clone(),
        is_single,
        vectors: Vectors::ask(&mut body, &mut request, 0)?,
    };
    Ok((request, writer))
}

pub fn parse_embed(mut body: Fields) -> Result<(Request, EmbedWriter), ApiError> {
    let prompts = match body.get("input") {
        Some(input) if *input != "" && *input != json!([]) => read_inputs(&mut body)?,
        _ => Vec::new(),
    };
    embedding(body, prompts, false)
}

pub fn parse_embeddings(mut body: Fields) -> Result<(Request, EmbedWriter), ApiError> {
    let text = body.string("prompt")?.filter(|text| !text.is_empty());
    embedding(body, Vec::from_iter(text.map(Prompt::Text)), true)
}

async fn answer(
    app: &AppState,
    arrival: Arrival,
    (request, writer): (Request, EmbedWriter),
) -> Result<Response, ApiError> {
    if !request.prompts.is_empty() {
        return generate_reply(app, arrival, request, writer).await;
    }
    load_or_unload(app, &arrival, &request).await?;
    Ok(Json(writer.reply(None)).into_response())
}

#[utoipa::path(post, path = "/api/embed", summary = "Ollama's embeddings",
    request_body = OllamaEmbedRequest,
    responses((status = 200, body = OllamaEmbeddings)),
)]
pub async fn embed(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    answer(&app, arrival, parse_embed(body)?).await
}

#[utoipa::path(post, path = "/api/embeddings", summary = "Ollama's embedding of one text",
    request_body = OllamaEmbeddingsRequest,
    responses((status = 200, body = OllamaEmbeddings)),
)]
pub async fn embed_one(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    answer(&app, arrival, parse_embeddings(body)?).await
}
