//! Reads the text of a message's content, whose parts come in many kinds.

use base64::Engine;
use serde_json::Value;

use super::fields::{Fields, expected};
use crate::content;
use crate::error::ApiError;

/// Reads one part, whose `type` has been taken.
type ReadPart<'a> = dyn FnMut(Option<&str>, &mut Fields) -> Result<Value, ApiError> + 'a;

/// `None` if the part is not text.
pub fn try_text(kind: Option<&str>, part: &mut Fields) -> Result<Option<String>, ApiError> {
    let text = match kind {
        None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
            part.required_string("text", "the part's text")?
        }
        Some("refusal") => part.required_string("refusal", "the part's text")?,
        Some("search_result") => {
            let lines = [
                part.string("title")?,
                part.string("source")?,
                text(part, "content")?,
            ];
            join_present(lines)
        }
        Some("document") => match document_text(part)? {
            None => return Ok(None),
            text => join_present([part.string("title")?, part.string("context")?, text]),
        },
        Some(_) => return Ok(None),
    };
    Ok(Some(text))
}

fn join_present(lines: [Option<String>; 3]) -> String {
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn document_text(document: &mut Fields) -> Result<Option<String>, ApiError> {
    let Some(mut source) = document.object("source")? else {
        return Err(document.missing("source", "the document's text"));
    };
    let is_text = source
        .string("media_type")?
        .is_some_and(|media| media.starts_with("text/"));
    match source.string("type")?.as_deref() {
        Some("text") => source.required_string("data", "the text").map(Some),
        Some("content") => text(&mut source, "content"),
        Some("base64") if is_text => {
            let data = source.required_string("data", "the text in base64")?;
            let bytes = base64::prelude::BASE64_STANDARD
                .decode(data)
                .map_err(|why| {
                    ApiError::invalid(&source.path("data"), format!("must be base64: {why}"))
                })?;
            Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
        }
        _ => Ok(None),
    }
}

/// Returns the text of a part whose `type` has been taken.
pub fn part_text(kind: Option<&str>, part: &mut Fields) -> Result<String, ApiError> {
    let wanted = "a text part, since only users' turns and tools' results hold anything else";
    try_text(kind, part)?.ok_or_else(|| expected(part.own_path(), wanted, &kind.into()))
}

/// Takes a field that is a string or an array of parts, and joins the parts' contents.
pub fn content_with(
    holder: &mut Fields,
    name: &str,
    read_part: &mut ReadPart,
) -> Result<Option<Value>, ApiError> {
    let forms = "a string, or an array of parts";
    let parts = match holder.take(name) {
        None => return Ok(None),
        Some(text @ Value::String(_)) => return Ok(Some(text)),
        Some(other) => Fields::each(&holder.path(name), other, forms)?,
    };
    let contents = parts
        .into_iter()
        .map(|mut part| read_part(part.string("type")?.as_deref(), &mut part));
    let contents = contents.collect::<Result<Vec<_>, _>>()?;
    Ok(Some(content::join(contents)))
}

pub fn text(holder: &mut Fields, name: &str) -> Result<Option<String>, ApiError> {
    let mut read_part = |kind: Option<&str>, part: &mut Fields| Ok(part_text(kind, part)?.into());
    let content = content_with(holder, name, &mut read_part)?;
    Ok(content.and_then(|text| text.as_str().map(str::to_owned)))
}
