//! Turns a reply's tokens into text that is safe to send at once.

use std::mem;

use crate::Tokenizer;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    pub text: String,
    /// The index of the stop string that ended the reply. None of it is in `text`.
    pub stopped_by: Option<usize>,
}

/// Tokens in, text out, for one reply. Holds back incomplete UTF-8 and possible stop-string starts.
#[derive(Clone, Debug)]
pub struct TextStream {
    stops: Vec<Stop>,
    strip_leading_space: bool,
    incomplete_character: Vec<u8>,
    held: String,
    stopped_by: Option<usize>,
    shows: fn(&[u8]) -> bool,
}

impl TextStream {
    /// No stop string may be empty. For `strip_leading_space`, see [`Tokenizer::adds_space_prefix`].
    pub fn new(stops: &[String], strip_leading_space: bool) -> Self {
        Self {
            stops: stops.iter().map(|stop| Stop::new(stop)).collect(),
            strip_leading_space,
            incomplete_character: Vec::new(),
            held: String::new(),
            stopped_by: None,
            shows: |_| false,
        }
    }

    /// Makes text of the control tokens that `shows` accepts.
    pub fn showing(self, shows: fn(&[u8]) -> bool) -> Self {
        Self { shows, ..self }
    }

    /// Control tokens yield no text, but one whose text is a stop string stops the reply.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Piece {
        let mut bytes = tokenizer.token_bytes(token);
        if self.stopped_by.is_some() || tokenizer.is_control(token) && !(self.shows)(bytes) {
            self.stopped_by = self
                .stopped_by
                .or(self.stops.iter().position(|stop| stop.bytes == bytes));
            return Piece {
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
        let start = |(index, stop): (usize, &mut Stop)| {
            Some((seen + stop.feed(fresh)? - stop.bytes.len(), index))
        };
        if let Some((earliest, index)) = self.stops.iter_mut().enumerate().filter_map(start).min() {
            self.held.truncate(earliest);
            self.stopped_by = Some(index);
            return Piece {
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
        Piece {
            text: self.held.drain(..self.held.len() - undecided).collect(),
            stopped_by: None,
        }
    }

    /// Releases held text. A character cut off at the end is dropped.
    pub fn finish(&mut self) -> String {
        self.incomplete_character.clear();
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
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

/// A Knuth-Morris-Pratt matcher, so that a long stop string costs no more per token than a short one.
#[derive(Clone, Debug)]
struct Stop {
    bytes: Vec<u8>,
    /// For a match of `i + 1` bytes, the longest shorter match that it ends with.
    fallback: Vec<usize>,
    matched: usize,
}

impl Stop {
    fn new(text: &str) -> Self {
        let mut stop = Self {
            bytes: text.into(),
            fallback: vec![0],
            matched: 0,
        };
        for byte in text.bytes().skip(1) {
            stop.advance(byte);
            stop.fallback.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    fn advance(&mut self, byte: u8) {
        while self.matched > 0 && self.bytes[self.matched] != byte {
            self.matched = self.fallback[self.matched - 1];
        }
        self.matched += usize::from(self.bytes[self.matched] == byte);
    }

    /// The offset in `bytes` at which the stop string ends, if it does.
    fn feed(&mut self, bytes: &[u8]) -> Option<usize> {
        let last = bytes.iter().position(|&byte| {
            self.advance(byte);
            self.matched == self.bytes.len()
        });
        Some(last? + 1)
    }
}
