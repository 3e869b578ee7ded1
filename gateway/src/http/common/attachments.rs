//! Reads content that may hold images, in any API's spelling.

use serde_json::Value;

use super::fields::{Fields, expected};
use super::parts::{self, try_text};
use crate::content::{self, Attachment, Source};
use crate::error::{ApiError, excerpt};

fn url_source(path: &str, mut url: String) -> Result<Source, ApiError> {
    if !url.starts_with("data:") {
        return Ok(Source::Url(url));
    }
    let comma = url.find(',').filter(|at| url[..*at].ends_with(";base64"));
    let wanted = "a URL such as data:image/png;base64,DATA";
    let comma = comma.ok_or_else(|| expected(path, wanted, &excerpt(&url).into()))?;
    url.drain(..=comma);
    Ok(Source::Base64(url))
}

/// Some clients put a whole data URL where only its data belongs.
fn inline_source(path: &str, data: String) -> Result<Source, ApiError> {
    match data.starts_with("data:") {
        true => url_source(path, data),
        false => Ok(Source::Base64(data)),
    }
}

fn openai_source(part: &mut Fields) -> Result<Source, ApiError> {
    let path = part.path("image_url");
    let wanted = "a data URL, since no files are stored";
    let url = match part.take("image_url") {
        Some(Value::String(url)) => url,
        Some(other) => Fields::of(&path, other)?.required_string("url", wanted)?,
        None => return Err(part.missing("image_url", wanted)),
    };
    url_source(&path, url)
}

fn anthropic_source(part: &mut Fields) -> Result<Source, ApiError> {
    let source = part.object("source")?;
    let mut source = source.ok_or_else(|| part.missing("source", "the image"))?;
    match source.string("type")?.as_deref() {
        Some("base64") => {
            let data = source.required_string("data", "the image in base64")?;
            inline_source(&source.path("data"), data)
        }
        Some("url") => {
            let url = source.required_string("url", "the image's URL")?;
            url_source(&source.path("url"), url)
        }
        other => {
            let wanted = "base64 or url, since no files are stored";
            Err(expected(&source.path("type"), wanted, &other.into()))
        }
    }
}

/// Gathers a conversation's attachments, in the order of its messages.
#[derive(Default)]
pub struct Attachments(pub Vec<Attachment>);

impl Attachments {
    /// Returns the content of a part whose `type` has been taken.
    pub fn part(
        &mut self,
        role: &str,
        kind: Option<&str>,
        part: &mut Fields,
    ) -> Result<Value, ApiError> {
        if !matches!(role, "user" | "tool") {
            return parts::part_text(kind, part).map(Value::from);
        }
        if let Some(text) = try_text(kind, part)? {
            return Ok(text.into());
        }
        let nested_detail = part.get("image_url").and_then(|image| image.get("detail"));
        let asks_low_detail = nested_detail.or(part.get("detail")) == Some(&"low".into());
        let source = match kind {
            Some("image_url" | "input_image") => openai_source(part),
            Some("image") => anthropic_source(part),
            _ => {
                let refusal = expected(part.own_path(), "text or an image", &kind.into());
                if role == "user" {
                    return Err(refusal);
                }
                Err(refusal)
            }
        };
        self.0.push(Attachment {
            path: part.own_path().into(),
            kind: kind.unwrap_or_default().into(),
            is_in_result: role == "tool",
            asks_low_detail,
            source,
        });
        Ok(content::image_part())
    }

    /// Takes a field that is a string or an array of parts.
    pub fn content(
        &mut self,
        role: &str,
        holder: &mut Fields,
        name: &str,
    ) -> Result<Option<Value>, ApiError> {
        parts::content_with(holder, name, &mut |kind, part| self.part(role, kind, part))
    }

    /// Takes Ollama's `images`, and returns the content of each.
    pub fn listed(&mut self, role: &str, holder: &mut Fields) -> Result<Vec<Value>, ApiError> {
        let path = holder.path("images");
        let images = match holder.take("images") {
            None => Vec::new(),
            Some(Value::Array(images)) => images,
            Some(other) => return Err(expected(&path, "an array of images in base64", &other)),
        };
        if !images.is_empty() && !matches!(role, "user" | "tool") {
            let fix = "put images in a user's message or a tool's";
            return Err(ApiError::unsupported(&path, fix));
        }
        let add = |(index, image): (usize, Value)| {
            let path = format!("{path}[{index}]");
            let source = match image {
                Value::String(data) => inline_source(&path, data),
                other => Err(expected(&path, "an image in base64", &other)),
            };
            self.0.push(Attachment {
                path,
                kind: "image".into(),
                is_in_result: role == "tool",
                asks_low_detail: false,
                source,
            });
            content::image_part()
        };
        Ok(images.into_iter().enumerate().map(add).collect())
    }
}
