//! Finds added tokens, which are matched in the text before the model sees it.

use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};

use crate::Error;

/// Says whether the text of a control token at these bytes may become that token.
pub type AllowControl<'a> = &'a dyn Fn(Range<usize>) -> bool;

#[derive(Default)]
pub struct AddedToken {
    pub id: u32,
    pub text: String,
    pub control: bool,
    pub single_word: bool,
    pub strips_space_before: bool,
    pub strips_space_after: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Segment {
    Text,
    Token(u32),
}

pub struct AddedTokens {
    /// Ordered by id, and numbered as `matcher` numbers its patterns.
    tokens: Vec<AddedToken>,
    matcher: AhoCorasick,
}

impl AddedTokens {
    pub fn new(mut tokens: Vec<AddedToken>) -> Result<Self, Error> {
        tokens.retain(|token| !token.text.is_empty());
        tokens.sort_by_key(|token| token.id);
        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.text))
            .map_err(Error::vocabulary)?;
        Ok(Self { tokens, matcher })
    }

    pub fn strip_spaces_after(&mut self, ids: &[u32]) {
        for id in ids {
            if let Ok(index) = self.tokens.binary_search_by_key(id, |token| token.id) {
                self.tokens[index].strips_space_after = true;
            }
        }
    }

    pub fn contains(&self, id: u32) -> bool {
        self.tokens
            .binary_search_by_key(&id, |token| token.id)
            .is_ok()
    }

    /// Covers `text` with non-empty segments. A control token that `allow_control` refuses stays in
    /// its text.
    pub fn split(&self, text: &str, allow_control: AllowControl) -> Vec<(Range<usize>, Segment)> {
        let mut segments = Vec::new();
        let mut covered = 0;
        let mut searched = 0;
        while let Some(found) = self.matcher.find(Input::new(text).range(searched..)) {
            let Some((mut bytes, token)) = self.longest_usable(text, found, allow_control) else {
                searched = found.start() + 1;
                continue;
            };
            if token.strips_space_before {
                bytes.start = covered + text[covered..bytes.start].trim_end().len();
            }
            if token.strips_space_after {
                bytes.end = text.len() - text[bytes.end..].trim_start().len();
            }
            if covered < bytes.start {
                segments.push((covered..bytes.start, Segment::Text));
            }
            covered = bytes.end;
            searched = bytes.end;
            segments.push((bytes, Segment::Token(token.id)));
        }
        if covered < text.len() {
            segments.push((covered..text.len(), Segment::Text));
        }
        segments
    }

    /// Tries shorter tokens at the same start too. Otherwise a client could hide the template's
    /// token by adding text that makes it the start of a longer one.
    fn longest_usable(
        &self,
        text: &str,
        mut found: aho_corasick::Match,
        allow_control: AllowControl,
    ) -> Option<(Range<usize>, &AddedToken)> {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        loop {
            let token = &self.tokens[found.pattern().as_usize()];
            let Range { start, end } = found.range();
            let inside_word =
                || text[..start].ends_with(is_word) || text[end..].starts_with(is_word);
            if (!token.control || allow_control(start..end))
                && !(token.single_word && inside_word())
            {
                return Some((start..end, token));
            }
            found = self
                .matcher
                .find(Input::new(text).range(start..end - 1))
                .filter(|m| m.start() == start)?;
        }
    }
}
