//! Splits text into words with a pre-tokenizer's pattern, without backtracking.
//!
//! A backtracking engine gives up on long runs of one character. The usual patterns need one only
//! for the look-ahead in their last branches, which is applied here by hand.

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};

/// A run of whitespace, less its last character when a word follows.
const SPACE_BRANCHES: &str = r"|\s+(?!\S)|\s+";

pub struct Splitter {
    regex: Regex,
    keeps_matches: bool,
    keeps_gaps: bool,
}

impl Splitter {
    /// `None` if the pattern needs a backtracking engine.
    pub fn new(pattern: &str) -> Option<Self> {
        // These would compile, as nested repetitions that match something else.
        if ["?+", "++", "]*+", "}*+"]
            .iter()
            .any(|possessive| pattern.contains(possessive))
        {
            return None;
        }
        let patterns = pattern
            .strip_suffix(SPACE_BRANCHES)
            .map_or(vec![pattern], |words| vec![words, r"\s+"]);
        // Patterns are written for Oniguruma, where `$` ends a line.
        Regex::builder()
            .syntax(syntax::Config::new().multi_line(true))
            .build_many(&patterns)
            .ok()
            .map(|regex| Self {
                regex,
                keeps_matches: true,
                keeps_gaps: true,
            })
    }

    /// Drops the matches, or if `inverted` the gaps between them.
    pub fn removing(self, inverted: bool) -> Self {
        Self {
            keeps_matches: inverted,
            keeps_gaps: !inverted,
            ..self
        }
    }

    /// Visits each match and each gap between matches that is kept, in order.
    pub fn split<E>(
        &self,
        text: &str,
        mut visit: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut covered = 0;
        let mut searched = 0;
        while searched < text.len() {
            let input = Input::new(text).range(searched..);
            // Most matches start where the last one ended, and an anchored search needs no backward
            // pass.
            let anchored = self.regex.search(&input.clone().anchored(Anchored::Yes));
            let Some(found) = anchored.or_else(|| self.regex.search(&input)) else {
                break;
            };
            let start = found.start();
            let mut end = found.end();
            if found.pattern().as_usize() == 1 && end < text.len() {
                let last = text.floor_char_boundary(end - 1);
                end = if last > start { last } else { end };
            }
            let gap = (&text[covered..start], self.keeps_gaps);
            for (word, is_kept) in [gap, (&text[start..end], self.keeps_matches)] {
                if is_kept && !word.is_empty() {
                    visit(word)?;
                }
            }
            covered = end;
            searched = if found.is_empty() {
                text.ceil_char_boundary(end + 1)
            } else {
                end
            };
        }
        if self.keeps_gaps && covered < text.len() {
            visit(&text[covered..])
        } else {
            Ok(())
        }
    }
}
