//! Estimates the most memory that rendering and tokenizing a request's text can take.

use serde_json::Value;

use super::info::ModelInfo;
use crate::request::{Prompt, Query};
use crate::task::MOST_THREADS;

/// For each byte of any text: its copies, its tokens and their offsets.
const KEPT_BYTES: usize = 16;
/// For each value of a chat, which is copied for the template and for each likely successor.
const VALUE_BYTES: usize = 1024;
/// About what a template writes around a value.
const MARKUP_BYTES: usize = 16;

#[derive(Default)]
struct TextSize {
    bytes: usize,
    values: usize,
}

impl TextSize {
    fn plain(bytes: usize) -> Self {
        Self { bytes, values: 0 }
    }

    fn of(prompt: &Prompt) -> Self {
        match prompt {
            Prompt::Text(text) => Self::plain(text.len()),
            Prompt::Infill(infill) => Self::plain(infill.bytes()),
            Prompt::Tokens(_) => Self::default(),
            Prompt::Chat(chat) => {
                let mut size = Self::default();
                let values = chat.messages.iter().chain(&chat.tools.shown);
                for value in values.chain(chat.variables.values()) {
                    size.add(value);
                }
                size
            }
        }
    }

    fn add(&mut self, value: &Value) {
        self.values += 1;
        self.bytes += MARKUP_BYTES;
        match value {
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => {
                self.bytes += fields.keys().map(String::len).sum::<usize>();
                fields.values().for_each(|field| self.add(field));
            }
            _ => {}
        }
    }
}

impl ModelInfo {
    pub fn tokenizing_bytes(&self, prompts: &[Prompt], query: Option<&Query>) -> usize {
        let pairs = query.into_iter().flat_map(|query| {
            let own = query.text.len() + query.instruction.as_ref().map_or(0, String::len);
            let pair = move |document: &String| TextSize::plain(own + document.len());
            query.documents.iter().map(pair)
        });
        let sizes: Vec<_> = prompts.iter().map(TextSize::of).chain(pairs).collect();
        let bytes: usize = sizes.iter().map(|size| size.bytes).sum();
        let values: usize = sizes.iter().map(|size| size.values).sum();
        let longest = sizes.iter().map(|size| size.bytes).max().unwrap_or(0);
        let longest = longest.min(self.most_text_bytes());
        let at_once = longest * sizes.len().min(MOST_THREADS);
        let encoding_bytes = at_once.min(bytes) * self.tokenizer.worst_memory_per_byte();
        encoding_bytes + bytes * KEPT_BYTES + values * VALUE_BYTES
    }
}
