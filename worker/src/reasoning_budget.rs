//! Closes a reply's reasoning when it has used its budget of tokens.

use std::sync::Arc;

use memchr::memmem;

/// The closing may wait this many tokens for a character, or for the opening marker, to be whole.
const MOST_DELAY: usize = 32;

/// The text of each token.
pub type Vocabulary = Arc<[Vec<u8>]>;

/// It reads text and not ids, since a model may spell a marker in several ways.
pub struct ReasoningBudget {
    pub tokens: usize,
    /// A reply reasons if it starts with one of these, after any white space.
    pub openings: Vec<String>,
    pub end_marker: String,
    /// The tokens that are forced on the model. They hold the end marker.
    pub closing: Vec<u32>,
    pub vocabulary: Vocabulary,
}

fn ends_within_character(text: &[u8]) -> bool {
    let tail = &text[text.len().saturating_sub(3)..];
    let last = tail.utf8_chunks().last();
    last.and_then(|chunk| str::from_utf8(chunk.invalid()).err())
        .is_some_and(|error| error.error_len().is_none())
}

impl ReasoningBudget {
    /// The token that must follow `generated` and then `guessed`. It depends on nothing else.
    pub fn forced_after(&self, generated: &[u32], guessed: &[u32]) -> Option<u32> {
        let len = generated.len() + guessed.len();
        if len.checked_sub(self.tokens)? >= MOST_DELAY + self.closing.len() {
            return None;
        }
        let mut reply = generated.iter().chain(guessed);
        let mut text = Vec::new();
        for count in 0..=len.min(self.tokens + MOST_DELAY) {
            if count >= self.tokens && self.can_close(&text) {
                let since = len - count;
                let is_followed = reply.eq(self.closing.get(..since)?);
                return self.closing.get(since).copied().filter(|_| is_followed);
            }
            text.extend(self.vocabulary.get(*reply.next()? as usize)?);
        }
        None
    }

    fn can_close(&self, text: &[u8]) -> bool {
        let start = text.trim_ascii_start();
        let mut openings = self.openings.iter();
        openings.any(|opening| start.starts_with(opening.as_bytes()))
            && memmem::find(text, self.end_marker.as_bytes()).is_none()
            && !ends_within_character(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a model that wants to write `wish` writes, when each byte is a token.
    fn reply(opening: &str, tokens: usize, wish: &str) -> String {
        let budget = ReasoningBudget {
            tokens,
            openings: vec![opening.into()],
            end_marker: "</t>".into(),
            closing: "\n</t>".bytes().map(u32::from).collect(),
            vocabulary: (0..=255).map(|byte| vec![byte]).collect(),
        };
        let mut wished = wish.bytes().map(u32::from);
        let mut reply = Vec::new();
        loop {
            let (generated, guessed) = reply.split_at(reply.len() / 2);
            match budget
                .forced_after(generated, guessed)
                .or_else(|| wished.next())
            {
                Some(token) => reply.push(token),
                None => break,
            }
        }
        String::from_utf8(reply.into_iter().map(|id| id as u8).collect()).unwrap()
    }

    #[test]
    fn only_open_reasoning_is_closed_and_never_within_a_character() {
        assert_eq!(reply("", 3, "abcde"), "abc\n</t>de");
        assert_eq!(reply("", 0, "abc"), "\n</t>abc");
        assert_eq!(reply("", 2, "a日b"), "a日\n</t>b");
        assert_eq!(reply("", 6, "a</t>bcdef"), "a</t>bcdef");
        assert_eq!(reply("<t>", 1, "\n<t>ab"), "\n<t>\n</t>ab");
        assert_eq!(reply("<t>", 2, "Use <t> here"), "Use <t> here");
    }
}
