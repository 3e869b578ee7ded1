//! Serves `/v1/embeddings`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use jitllm_api::Timings;
use serde::Serialize;
use utoipa::ToSchema;

use super::schema::EmbeddingRequest;
use crate::error::ApiError;
use crate::generation::{Delta, Generation};
use crate::http::common::fields::{Fields, expected};
use crate::http::common::options;
use crate::http::common::reply::{ReplyFormat, generate_reply};
use crate::http::common::schema::TimingsSchema;
use crate::http::common::vectors::{Vectors, read_inputs, read_truncation};
use crate::http::state::AppState;
use crate::request::{Arrival, Request};

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    #[schema(inline)]
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    #[schema(inline)]
    usage: EmbeddingUsage,
    #[schema(value_type = TimingsSchema)]
    jitllm: Timings,
}

pub struct EmbeddingWriter {
    in_base64: bool,
    vectors: Vectors,
}

impl EmbeddingWriter {
    fn item(&self, index: usize, vector: Vec<f32>) -> Embedding {
        let embedding = if self.in_base64 {
            let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
            Vector::Base64(base64::prelude::BASE64_STANDARD.encode(bytes))
        } else {
            Vector::Floats(vector)
        };
        Embedding {
            object: "embedding",
            index,
            embedding,
        }
    }
}

impl ReplyFormat for EmbeddingWriter {
    fn is_stream(&self) -> bool {
        false
    }

    fn push(&mut self, _: &Generation, delta: Delta) -> String {
        self.vectors.add(delta);
        String::new()
    }

    fn to_json(&self, generation: &Generation) -> String {
        let tokens = generation.prompt_tokens();
        let vectors = self.vectors.normalised().enumerate();
        let reply = Embeddings {
            object: "list",
            data: vectors.map(|(index, one)| self.item(index, one)).collect(),
            model: generation.loaded.model.id.clone(),
            usage: EmbeddingUsage {
                prompt_tokens: tokens,
                total_tokens: tokens,
            },
            jitllm: generation.timings(),
        };
        // A `Value` would spell each f32 with the digits of an f64.
        serde_json::to_string(&reply).expect("all keys are strings")
    }
}

#[utoipa::path(post, path = "/v1/embeddings", summary = "Texts to vectors of unit length",
    request_body = EmbeddingRequest,
    responses((status = 200, body = Embeddings)),
)]
pub async fn embeddings(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, writer) = parse_embedding_request(body)?;
    generate_reply(&app, arrival, request, writer).await
}

pub fn parse_embedding_request(mut body: Fields) -> Result<(Request, EmbeddingWriter), ApiError> {
    let model = options::model(&mut body)?;
    let prompts = read_inputs(&mut body)?;
    let others: [(_, &[_]); 3] = [
        ("add_special_tokens", &["true"]),
        ("normalize", &["true"]),
        ("stream", &["false"]),
    ];
    options::refuse(&mut body, &others, "leave it out")?;
    let in_base64 = match body.string("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => {
            return Err(expected(
                "encoding_format",
                "float or base64",
                &other.into(),
            ));
        }
    };
    let mut request = Request {
        truncate: read_truncation(&mut body)?,
        priority: options::priority(&mut body)?,
        ..Request::new(model, prompts)
    };
    let vectors = Vectors::ask(&mut body, &mut request, 1)?;
    Ok((request, EmbeddingWriter { in_base64, vectors }))
}
