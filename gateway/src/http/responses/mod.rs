//! Serves OpenAI's Responses API, without storing any state.

pub mod parse;
mod reply;
pub mod schema;

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::Response;
use reply::ResponseBody;
use schema::ResponseRequest;

use super::common::fields::Fields;
use super::common::reply::generate_reply;
use super::state::AppState;
use crate::error::ApiError;
use crate::request::Arrival;

#[utoipa::path(post, path = "/v1/responses", summary = "OpenAI's responses, without state",
    request_body = ResponseRequest,
    responses((status = 200, content((ResponseBody = "application/json"), ("text/event-stream")))),
)]
pub async fn create_response(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    headers: HeaderMap,
    body: Fields,
) -> Result<Response, ApiError> {
    let (request, mut writer) = parse::response_request(body)?;
    let accepted = headers
        .get(header::ACCEPT)
        .and_then(|all| all.to_str().ok());
    writer.prefers_json = accepted.is_some_and(|all| all.starts_with("application/json"));
    generate_reply(&app, arrival, request, writer).await
}
