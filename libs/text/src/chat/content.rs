//! Gives a template each message's content in a form that it renders: a string, or a list of parts.
//!
//! Until then all content is a string, in which an image is its number between two marks. So turns
//! are joined and moved in one way, with or without images.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::control_marks::{self, IMAGE};
use super::probe_chats::{self, NEEDLE, call_turn, result_turn, tool};
use crate::prompt::Chat;

#[derive(Clone, Default)]
pub struct ContentShape {
    /// The template drops or refuses a string, as SmolVLM's first one does.
    needs_parts: bool,
    /// The roles in whose turns the template writes an image's marker.
    image_roles: Vec<&'static str>,
    /// In other turns this takes the image's place. Its tokens are marked.
    image_marker: String,
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Turns each list of text and image parts into a string. The chat must have been escaped.
pub fn flatten(chat: &mut Chat) {
    let mut images = 0;
    for content in chat
        .messages
        .iter_mut()
        .filter_map(|one| one.get_mut("content"))
    {
        let has_image = |parts: &&Vec<Value>| parts.iter().any(|part| part["type"] == "image");
        let Some(parts) = content.as_array().filter(has_image) else {
            continue;
        };
        let mut text = String::new();
        for part in parts {
            if part["type"] == "image" {
                text += &format!("{IMAGE}{images}{IMAGE}");
                images += 1;
            }
            text += part["text"].as_str().unwrap_or_default();
        }
        *content = text.into();
    }
}

/// The texts before, between and after a content's images.
pub fn texts(content: &str) -> impl Iterator<Item = &str> {
    content.split(IMAGE).step_by(2)
}

/// The numbers of a flattened chat's images, in the order that they now have.
pub fn image_numbers(chat: &Chat) -> Vec<usize> {
    let contents = chat
        .messages
        .iter()
        .filter_map(|one| one["content"].as_str());
    let numbers = contents.flat_map(|content| content.split(IMAGE).skip(1).step_by(2));
    numbers.filter_map(|number| number.parse().ok()).collect()
}

impl ContentShape {
    /// `run` returns a template's marked output, or `None` if it refuses a chat.
    pub fn detect(run: impl Fn(&Chat) -> Option<String>) -> Self {
        let shows = |content: Value| {
            let turn = json!({"role": "user", "content": content});
            run(&probe_chats::chat(vec![turn], vec![])).is_some_and(|text| text.contains(NEEDLE))
        };
        Self {
            needs_parts: !shows(NEEDLE.into()) && shows(json!([text_part(NEEDLE)])),
            ..Self::default()
        }
    }

    pub fn with_images(
        &self,
        written: &[&str],
        anchor: &str,
        run: impl Fn(&Chat) -> Option<String>,
    ) -> Self {
        let anchor = control_marks::marked(anchor);
        let writes_marker = |role: &&'static str| {
            let content = format!("{IMAGE}0{IMAGE}{NEEDLE}");
            let user = |content: &str| json!({"role": "user", "content": content});
            let chat = match *role {
                "user" => probe_chats::chat(vec![user(&content)], vec![]),
                _ => {
                    let messages = vec![user("a"), call_turn(&["c"]), result_turn(&content)];
                    probe_chats::chat(messages, vec![tool("f")])
                }
            };
            let hopeful = Self {
                image_roles: vec![role],
                ..self.clone()
            };
            run(&hopeful.apply(&chat))
                .is_some_and(|text| text.contains(NEEDLE) && text.matches(&anchor).count() == 1)
        };
        Self {
            needs_parts: self.needs_parts,
            image_roles: ["user", "tool"].into_iter().filter(writes_marker).collect(),
            image_marker: written.iter().copied().map(control_marks::marked).collect(),
        }
    }

    pub fn apply<'a>(&self, chat: &'a Chat) -> Cow<'a, Chat> {
        let mut shaped = Cow::Borrowed(chat);
        for (index, message) in chat.messages.iter().enumerate() {
            if let Some(content) = message["content"].as_str()
                && (self.needs_parts || content.contains(IMAGE))
            {
                let takes_images = self.image_roles.iter().any(|role| message["role"] == *role);
                shaped.to_mut().messages[index]["content"] = self.shape(content, takes_images);
            }
        }
        shaped
    }

    fn shape(&self, content: &str, takes_images: bool) -> Value {
        if takes_images && content.contains(IMAGE) {
            let mut parts = Vec::new();
            for (index, text) in texts(content).enumerate() {
                parts.extend((index > 0).then(|| json!({"type": "image"})));
                parts.extend((!text.is_empty()).then(|| text_part(text)));
            }
            return parts.into();
        }
        let text = texts(content).collect::<Vec<_>>().join(&self.image_marker);
        match self.needs_parts {
            true => json!([text_part(&text)]),
            false => text.into(),
        }
    }
}
