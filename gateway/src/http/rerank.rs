//! Serves reranking, in the form that Cohere's two versions, Jina and vLLM share.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use jitllm_api::{ModelName, Timings};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::common::fields::{Fields, expected};
use super::common::options::{self, saturate};
use super::common::reply::{ReplyFormat, generate_reply, new_id};
use super::common::schema::TimingsSchema;
use super::common::vectors::{MAX_INPUTS, read_truncation};
use super::state::AppState;
use crate::error::ApiError;
use crate::generation::{Delta, Generation};
use crate::request::{Arrival, Query, Request};

/// These have the same handler as `/v1/rerank`. OpenAPI needs an id for each.
pub const OTHER_PATHS: [(&str, &str); 2] = [
    ("/v2/rerank", "rerank_v2"),
    ("/rerank", "rerank_unversioned"),
];

#[derive(Serialize, ToSchema)]
pub struct RerankRequest {
    model: ModelName,
    query: String,
    #[schema(min_items = 1, max_items = 2048)]
    documents: Vec<RerankDocument>,
    #[schema(minimum = 1)]
    top_n: Option<usize>,
    return_documents: Option<bool>,
    /// The fields that make up the text of a document that is an object. The default is `text`.
    rank_fields: Option<Vec<String>>,
    /// What makes a document relevant, for Qwen3-Reranker.
    instruction: Option<String>,
    /// Cuts a document that does not fit the context beside the query.
    truncate: Option<bool>,
    /// Cuts each document so that its pair has so many tokens, or with -1 fits the context.
    #[schema(minimum = -1)]
    truncate_prompt_tokens: Option<isize>,
    /// Cuts each document to so many tokens, and to the context.
    #[schema(minimum = 1)]
    max_tokens_per_doc: Option<usize>,
    priority: Option<i32>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the body")]
enum RerankDocument {
    Text(String),
    #[schema(value_type = Object)]
    Fields(()),
}

#[derive(Serialize, ToSchema)]
struct RerankResult {
    index: usize,
    relevance_score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    document: Option<Value>,
}

#[derive(Serialize, ToSchema)]
struct RerankUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Ranking {
    id: String,
    model: String,
    /// The best comes first.
    results: Vec<RerankResult>,
    #[schema(inline)]
    usage: RerankUsage,
    #[schema(value_type = TimingsSchema)]
    jitllm: Timings,
}

pub struct RankingWriter {
    top_n: usize,
    /// Empty unless they are to be returned.
    documents: Vec<Value>,
    logits: Vec<f32>,
}

impl ReplyFormat for RankingWriter {
    fn is_stream(&self) -> bool {
        false
    }

    fn push(&mut self, _: &Generation, delta: Delta) -> String {
        self.logits[delta.choice] = delta.token.embedding.first().copied().unwrap_or_default();
        String::new()
    }

    fn to_json(&self, generation: &Generation) -> String {
        let mut order = Vec::from_iter(0..self.logits.len());
        // Logits still differ where their scores have reached 1.
        order.sort_by(|a, b| self.logits[*b].total_cmp(&self.logits[*a]));
        let result = |index: usize| RerankResult {
            index,
            relevance_score: 1.0 / (1.0 + f64::from(-self.logits[index]).exp()),
            document: self.documents.get(index).cloned(),
        };
        let tokens = generation.prompt_tokens();
        let ranking = Ranking {
            id: new_id("rerank-"),
            model: generation.loaded.model.id.clone(),
            results: order.into_iter().take(self.top_n).map(result).collect(),
            usage: RerankUsage {
                prompt_tokens: tokens,
                total_tokens: tokens,
            },
            jitllm: generation.timings(),
        };
        json!(ranking).to_string()
    }
}

#[utoipa::path(post, path = "/v1/rerank", summary = "Documents in the order of their relevance",
    request_body = RerankRequest,
    responses((status = 200, body = Ranking)),
)]
pub async fn rerank(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, writer) = parse_rerank(body)?;
    generate_reply(&app, arrival, request, writer).await
}

fn read_rank_fields(body: &mut Fields) -> Result<Vec<String>, ApiError> {
    let given = body.take("rank_fields").unwrap_or(json!(["text"]));
    let names = serde_json::from_value::<Vec<String>>(given.clone()).ok();
    let is_usable = |names: &Vec<String>| {
        let distinct = std::collections::HashSet::<&String>::from_iter(names);
        !names.is_empty() && distinct.len() == names.len()
    };
    let wanted = "an array of different fields' names";
    let refuse = || expected("rank_fields", wanted, &given);
    names.filter(is_usable).ok_or_else(refuse)
}

fn document_text(index: usize, document: &Value, names: &[String]) -> Result<String, ApiError> {
    if let Some(text) = document.as_str() {
        return Ok(text.into());
    }
    let field = |name: &String| {
        document[name].as_str().ok_or_else(|| {
            let wanted = "a string, or an object with a string in `text` or each of `rank_fields`";
            expected(&format!("documents[{index}]"), wanted, document)
        })
    };
    Ok(names
        .iter()
        .map(field)
        .collect::<Result<Vec<_>, _>>()?
        .join("\n"))
}

fn read_documents(body: &mut Fields) -> Result<Vec<Value>, ApiError> {
    match body.take("documents") {
        Some(Value::Array(all)) if all.len() > MAX_INPUTS => {
            let count = all.len();
            let message = format!("holds {count} texts; send at most {MAX_INPUTS} at once");
            Err(ApiError::invalid("documents", message))
        }
        Some(Value::Array(all)) if !all.is_empty() => Ok(all),
        Some(other) => Err(expected(
            "documents",
            "an array of at least one text",
            &other,
        )),
        None => Err(body.missing("documents", "the texts to rank")),
    }
}

pub fn parse_rerank(mut body: Fields) -> Result<(Request, RankingWriter), ApiError> {
    let fix = "a document is scored whole, so split it yourself or set `truncate`";
    let unsupported: [(_, &[_]); 2] = [("max_chunks_per_doc", &["1"]), ("relevant_spans", &[])];
    options::refuse(&mut body, &unsupported, fix)?;
    let model = options::model(&mut body)?;
    let text = body.required_string("query", "the text to rank the documents by")?;
    let documents = read_documents(&mut body)?;
    let names = read_rank_fields(&mut body)?;
    let texts = documents.iter().enumerate();
    let texts = texts.map(|(index, document)| document_text(index, document, &names));
    let mut count = |name| {
        let count = body.integer(name, 1..=i128::MAX);
        count.map(|count| count.map(|count| saturate(count) as usize))
    };
    let top_n = count("top_n")?.unwrap_or(usize::MAX);
    let document_tokens = count("max_tokens_per_doc")?;
    let query = Query {
        text,
        instruction: body.string("instruction")?,
        documents: texts.collect::<Result<_, _>>()?,
        document_tokens,
    };
    let as_object = |document: Value| match document {
        Value::String(text) => json!({"text": text}),
        object => object,
    };
    let writer = RankingWriter {
        top_n,
        logits: vec![0.0; documents.len()],
        documents: match body.flag("return_documents")? {
            Some(true) => documents.into_iter().map(as_object).collect(),
            _ => Vec::new(),
        },
    };
    let request = Request {
        query: Some(query),
        max_tokens: Some(1),
        truncate: read_truncation(&mut body)?.or(document_tokens.map(|_| usize::MAX)),
        priority: options::priority(&mut body)?,
        ..Request::new(model, Vec::new())
    };
    Ok((request, writer))
}
