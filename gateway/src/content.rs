//! A message's content is a string, or with attachments a list of text and image parts. Each image
//! part stands for one [`Attachment`], in the order of the conversation.

use jitllm_image::{ImageFile, Layout};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::memory::charge::Charge;

pub enum Source {
    Base64(String),
    Url(String),
}

/// A part that is not text. What becomes of it depends on the model, which is not known yet.
pub struct Attachment {
    /// Its place in the request, such as `messages[0].content[1]`.
    pub path: String,
    /// The `type` that the client gave it.
    pub kind: String,
    pub is_in_result: bool,
    pub asks_low_detail: bool,
    pub source: Result<Source, ApiError>,
}

/// An attachment that the model will see.
pub struct Image {
    pub path: String,
    pub file: ImageFile,
    pub file_hash: [u8; 32],
    pub layout: Layout,
    /// A fetched file is not counted with the request's body.
    pub memory: Option<Charge>,
}

pub fn image_part() -> Value {
    json!([{"type": "image"}])
}

fn into_parts(content: Value) -> Vec<Value> {
    match content {
        Value::Array(parts) => parts,
        text => vec![json!({"type": "text", "text": text})],
    }
}

/// A line break parts two texts. Nothing is put around an image, as its family has markup for that.
pub fn join(contents: impl IntoIterator<Item = Value>) -> Value {
    join_to(Vec::new(), contents)
}

/// `parts` have been joined before, and are not read again.
pub fn join_to(mut parts: Vec<Value>, contents: impl IntoIterator<Item = Value>) -> Value {
    for part in contents.into_iter().flat_map(into_parts) {
        let last_text = parts.last_mut().and_then(|last| last.get_mut("text"));
        match (last_text, part["text"].as_str()) {
            (Some(Value::String(before)), Some(text)) => before.extend(["\n", text]),
            _ => parts.push(part),
        }
    }
    match &mut parts[..] {
        [] => "".into(),
        [only] if only["type"] == "text" => only["text"].take(),
        _ => Value::Array(parts),
    }
}

/// Takes a note or `None` for each attachment, and puts the notes in their places.
pub fn replace_with_notes(messages: &mut [Value], notes: Vec<Option<String>>) {
    let mut notes = notes.into_iter();
    for content in messages.iter_mut().filter_map(|one| one.get_mut("content")) {
        if let Value::Array(parts) = content {
            let replace = |part: Value| {
                let note = (part["type"] == "image").then(|| notes.next());
                note.flatten()
                    .flatten()
                    .map_or(vec![part].into(), Value::from)
            };
            *content = join(std::mem::take(parts).into_iter().map(replace));
        }
    }
}
