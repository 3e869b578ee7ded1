//! Finds stop strings in text that arrives in pieces.

use std::mem;
use std::sync::Arc;

/// The text that one piece releases.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TextDelta {
    pub text: String,
    /// The stop string that ended the reply. None of it is in `text`.
    pub stopped_by: Option<String>,
}

/// With a Knuth-Morris-Pratt table, a long stop string costs no more per token than a short one.
#[derive(Debug)]
struct Stop {
    text: String,
    /// For a match of `i + 1` bytes, the longest shorter match that it ends with.
    fallback: Vec<usize>,
}

impl Stop {
    fn new(text: &str) -> Self {
        let mut stop = Self {
            text: text.into(),
            fallback: vec![0],
        };
        let mut matched = 0;
        for byte in text.bytes().skip(1) {
            matched = stop.advance(matched, byte);
            stop.fallback.push(matched);
        }
        stop
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        let bytes = self.text.as_bytes();
        while matched > 0 && bytes[matched] != byte {
            matched = self.fallback[matched - 1];
        }
        matched + usize::from(bytes[matched] == byte)
    }

    /// The offset in `text` at which the stop string ends, if it does.
    fn feed(&self, matched: &mut usize, text: &str) -> Option<usize> {
        let last = text.bytes().position(|byte| {
            *matched = self.advance(*matched, byte);
            *matched == self.text.len()
        });
        Some(last? + 1)
    }
}

/// Holds back text that may be the start of a stop string. Clones share their tables.
#[derive(Clone, Debug)]
pub struct StopFilter {
    stops: Arc<[Stop]>,
    /// For each stop string, how many of its first bytes the text so far ends with.
    matched: Vec<usize>,
    held: String,
}

impl StopFilter {
    /// No stop string may be empty.
    pub fn new(stops: &[String]) -> Self {
        Self {
            stops: stops.iter().map(|stop| Stop::new(stop)).collect(),
            matched: vec![0; stops.len()],
            held: String::new(),
        }
    }

    /// The stop string that is just this text.
    pub(crate) fn find(&self, bytes: &[u8]) -> Option<&str> {
        let mut texts = self.stops.iter().map(|stop| stop.text.as_str());
        texts.find(|text| text.as_bytes() == bytes)
    }

    pub fn push(&mut self, text: &str) -> TextDelta {
        let seen = self.held.len();
        self.held += text;
        let start = |(stop, matched): (&Stop, &mut usize)| {
            let end = seen + stop.feed(matched, text)?;
            Some((end - stop.text.len(), stop.text.clone()))
        };
        let found = self.stops.iter().zip(&mut self.matched).filter_map(start);
        if let Some((earliest, stop)) = found.min_by_key(|(start, _)| *start) {
            self.held.truncate(earliest);
            return TextDelta {
                text: self.finish(),
                stopped_by: Some(stop),
            };
        }
        let undecided = self.matched.iter().max().unwrap_or(&0);
        TextDelta {
            text: self.held.drain(..self.held.len() - undecided).collect(),
            stopped_by: None,
        }
    }

    /// Releases held text.
    pub fn finish(&mut self) -> String {
        self.matched.fill(0);
        mem::take(&mut self.held)
    }
}
