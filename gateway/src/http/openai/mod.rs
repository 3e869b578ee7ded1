//! OpenAI's completions and chat completions.

mod embeddings;
mod logprobs;
mod parse;
mod reply;

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
pub use embeddings::embeddings;
pub use parse::conversation;

use super::fields::Fields;
use super::reply::answer;
use crate::{ApiError, Arrival, Server};

pub async fn completions(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, reply) = parse::completion(body)?;
    answer(&server, arrival, request, reply).await
}

pub async fn chat(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, reply) = parse::chat(body)?;
    answer(&server, arrival, request, reply).await
}
