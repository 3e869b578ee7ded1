//! Anthropic's Messages API.

mod parse;
mod reply;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
pub use parse::conversation;
use serde_json::{Value, json};

use super::fields::Fields;
use super::options::{self, saturate};
use super::reply::answer;
use super::tokens;
use crate::{ApiError, Arrival, Prompt, Request, Server};

pub async fn messages(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    mut body: Fields,
) -> Result<Response, ApiError> {
    options::refuse(
        &mut body,
        &[("mcp_servers", &["[]"]), ("container", &[]), ("n", &["1"])],
        "leave it out",
    )?;
    options::refuse(
        &mut body,
        &[("response_format", &[]), ("stop", &["[]"])],
        "use `output_config.format` and `stop_sequences`",
    )?;
    let (conversation, warnings) = parse::conversation(&mut body)?;
    let max_tokens = body
        .integer("max_tokens", 1..=i128::MAX)?
        .ok_or_else(|| body.missing("max_tokens", "the most tokens to generate"))?;
    let schema = match body
        .object("output_config")?
        .map(|mut config| config.object("format"))
        .transpose()?
        .flatten()
    {
        None => options::schema("output_format", body.object("output_format")?)?,
        format => options::schema("output_config.format", format)?,
    };
    let request = Request {
        max_tokens: Some(saturate(max_tokens)),
        stop: options::stops(&mut body, "stop_sequences")?,
        schema,
        warnings,
        ..options::request(&mut body, vec![Prompt::Chat(conversation)])?
    };
    answer(
        &server,
        arrival,
        request,
        reply::Reply::new(body.flag("stream")?.unwrap_or(false)),
    )
    .await
}

pub async fn count_tokens(
    State(server): State<Arc<Server>>,
    mut body: Fields,
) -> Result<Json<Value>, ApiError> {
    let prompt = Prompt::Chat(parse::conversation(&mut body)?.0);
    let (tokens, _) = tokens::of(&server, &options::model(&mut body)?, prompt, true).await?;
    Ok(Json(json!({"input_tokens": tokens.len()})))
}
