//! Turns a reply's tokens into text that is safe to send at once.

use std::mem;

use crate::stop_matcher::StopMatcher;
use crate::tokenizer::Tokenizer;

/// The text that one token releases.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TextDelta {
    pub text: String,
    /// The index of the stop string that ended the reply. None of it is in `text`.
    pub stopped_by: Option<usize>,
}

/// Detokenizes one reply. It holds back incomplete UTF-8, and text that may be the start of a stop
/// string.
#[derive(Clone, Debug)]
pub struct TextStream {
    stops: Vec<StopMatcher>,
    strip_leading_space: bool,
    incomplete_character: Vec<u8>,
    held: String,
    stopped_by: Option<usize>,
    shows_control: fn(&[u8]) -> bool,
}

impl TextStream {
    /// No stop string may be empty. For `strip_leading_space`, see
    /// [`Tokenizer::adds_space_prefix`].
    pub fn new(stops: &[String], strip_leading_space: bool) -> Self {
        Self {
            stops: stops.iter().map(|stop| StopMatcher::new(stop)).collect(),
            strip_leading_space,
            incomplete_character: Vec::new(),
            held: String::new(),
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
            self.stopped_by = self
                .stopped_by
                .or(self.stops.iter().position(|stop| stop.bytes == bytes));
            return TextDelta {
                text: self.stopped_by.map(|_| self.finish()).unwrap_or_default(),
                stopped_by: self.stopped_by,
            };
        }
        if !bytes.is_empty() && mem::take(&mut self.strip_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }

        let seen = self.held.len();
        self.append(bytes);
        let fresh = &self.held.as_bytes()[seen..];
        let start = |(index, stop): (usize, &mut StopMatcher)| {
            Some((seen + stop.feed(fresh)? - stop.bytes.len(), index))
        };
        if let Some((earliest, index)) = self.stops.iter_mut().enumerate().filter_map(start).min() {
            self.held.truncate(earliest);
            self.stopped_by = Some(index);
            return TextDelta {
                text: self.finish(),
                stopped_by: self.stopped_by,
            };
        }
        let undecided = self
            .stops
            .iter()
            .map(|stop| stop.matched)
            .max()
            .unwrap_or(0);
        TextDelta {
            text: self.held.drain(..self.held.len() - undecided).collect(),
            stopped_by: None,
        }
    }

    /// Releases held text. A character cut off at the end is dropped.
    pub fn finish(&mut self) -> String {
        self.incomplete_character.clear();
        for stop in &mut self.stops {
            stop.matched = 0;
        }
        mem::take(&mut self.held)
    }

    fn append(&mut self, bytes: &[u8]) {
        let mut pending = mem::take(&mut self.incomplete_character);
        pending.extend_from_slice(bytes);
        let mut chunks = pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.incomplete_character = chunk.invalid().to_vec();
                }
                Err(_) => self.held.push(char::REPLACEMENT_CHARACTER),
            }
        }
    }
}
