//! Turns a reply's tokens into text that is safe to send at once.

use std::mem;

use crate::stop_filter::{StopFilter, TextDelta};
use crate::tokenizer::Tokenizer;

/// Detokenizes one reply. It holds back incomplete UTF-8, and text that may be the start of a stop
/// string.
#[derive(Clone, Debug)]
pub struct TextStream {
    stops: StopFilter,
    strip_leading_space: bool,
    incomplete_character: Vec<u8>,
    stopped_by: Option<String>,
    shows_control: fn(&[u8]) -> bool,
}

impl TextStream {
    /// No stop string may be empty. For `strip_leading_space`, see
    /// [`Tokenizer::adds_space_prefix`].
    pub fn new(stops: &[String], strip_leading_space: bool) -> Self {
        Self {
            stops: StopFilter::new(stops),
            strip_leading_space,
            incomplete_character: Vec::new(),
            stopped_by: None,
            shows_control: |_| false,
        }
    }

    /// Keeps the text of the control tokens that `shows_control` accepts.
    pub fn showing(self, shows_control: fn(&[u8]) -> bool) -> Self {
        Self {
            shows_control,
            ..self
        }
    }

    /// Control tokens yield no text, but one whose text is a stop string stops the reply.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> TextDelta {
        let mut bytes = tokenizer.token_bytes(token);
        if self.stopped_by.is_some() || tokenizer.is_control(token) && !(self.shows_control)(bytes)
        {
            let stop = self.stops.find(bytes).map(str::to_owned);
            self.stopped_by = self.stopped_by.take().or(stop);
            let stopped_by = self.stopped_by.clone();
            let text = stopped_by.as_ref().map(|_| self.finish());
            return TextDelta {
                text: text.unwrap_or_default(),
                stopped_by,
            };
        }
        if !bytes.is_empty() && mem::take(&mut self.strip_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let text = self.decode(bytes);
        let delta = self.stops.push(&text);
        self.stopped_by.clone_from(&delta.stopped_by);
        delta
    }

    /// Releases held text. A character cut off at the end is dropped.
    pub fn finish(&mut self) -> String {
        self.incomplete_character.clear();
        self.stops.finish()
    }

    fn decode(&mut self, bytes: &[u8]) -> String {
        let mut text = String::new();
        let mut pending = mem::take(&mut self.incomplete_character);
        pending.extend_from_slice(bytes);
        let mut chunks = pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.incomplete_character = chunk.invalid().to_vec();
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        text
    }
}
