//! Records which part of a request each prompt token came from, to explain misses of the prefix
//! cache.

use std::fmt;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Template,
    Tools,
    Message(usize),
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Template => f.write_str("template"),
            Self::Tools => f.write_str("tools"),
            Self::Message(index) => write!(f, "messages[{index}]"),
        }
    }
}

/// For diagnostics only: parts are found by searching the rendered text, so one that the template
/// rewrites can be reported as `Template`.
#[derive(Clone, Debug, Default)]
pub struct PartMap {
    token_spans: Vec<(Range<usize>, Part)>,
}

impl PartMap {
    /// Gives each part every token that overlaps its bytes. `token_ends` are ascending byte
    /// offsets.
    pub(crate) fn new(byte_spans: &[(Range<usize>, Part)], token_ends: &[usize]) -> Self {
        let token_holding = |byte: usize| token_ends.partition_point(|&end| end <= byte);
        let to_tokens = |bytes: &Range<usize>| {
            token_holding(bytes.start)..token_holding(bytes.end.saturating_sub(1)) + 1
        };
        Self {
            token_spans: byte_spans
                .iter()
                .map(|(bytes, part)| (to_tokens(bytes), *part))
                .collect(),
        }
    }

    pub fn part_at(&self, token_index: usize) -> Part {
        let span = self
            .token_spans
            .iter()
            .find(|(tokens, _)| tokens.contains(&token_index));
        span.map_or(Part::Template, |(_, part)| *part)
    }
}
