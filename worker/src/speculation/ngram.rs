//! Guesses that a sequence goes on as it did the last time that it ended as it does now.
//!
//! It looks in the sequence's own tokens, and in recent replies to the same owner. A plain scan
//! needs no index, and reads a thousandth of the bytes that attention does for the same context.

use std::collections::HashMap;

use super::acceptance::Evidence;
use super::drafter::{Draft, Drafter, Guess, Target};
use crate::Error;
use crate::scheduler::Request;

/// A longer match is no better evidence.
const LONGEST_MATCH: usize = 32;
/// After a copied text has been changed, the copy is likely to go on within this many tokens.
const NEARBY: usize = 24;
/// The tokens of replies that are kept for each owner, and the owners that they are kept for.
const RECENT_TOKENS: usize = 16 << 10;
const RECENT_OWNERS: usize = 64;
/// So much of a prompt is kept before its reply, so that the reply's first tokens can be found.
const LEAD: usize = 8;
/// It stands between replies, and is no token.
const BOUNDARY: u32 = u32::MAX;

pub struct Ngrams {
    /// The owner that was served last comes first. `None` if no replies are to be kept.
    recent: Option<Vec<(u64, Vec<u32>)>>,
    /// For each sequence, where in itself it last found a good match.
    sources: HashMap<u64, usize>,
}

/// The `len` tokens before `end` are the same as the sequence's last.
#[derive(Clone, Copy, Default)]
struct Match {
    len: usize,
    end: usize,
}

impl Match {
    fn at(text: &[u32], end: usize, tokens: &[u32]) -> Self {
        let pairs = text[..end].iter().rev().zip(tokens.iter().rev());
        let len = pairs
            .take(LONGEST_MATCH)
            .take_while(|(a, b)| a == b)
            .count();
        Self { len, end }
    }

    /// The longest match of two tokens or more, and of those the latest. It must beat `best`.
    fn longest(text: &[u32], tokens: &[u32], mut best: Self) -> Self {
        const STRIDE: usize = 64;
        let [.., before, last] = *tokens else {
            return best;
        };
        for start in (0..text.len().saturating_sub(1)).step_by(STRIDE).rev() {
            if best.len == LONGEST_MATCH {
                break;
            }
            let part = &text[start..text.len().min(start + STRIDE + 1)];
            let pairs = || {
                part.iter()
                    .zip(&part[1..])
                    .map(|(a, b)| (*a == before) & (*b == last))
            };
            // Without a branch, so that it is compiled to vector instructions.
            if !pairs().fold(false, |found, is_same| found | is_same) {
                continue;
            }
            for (index, _) in pairs().enumerate().rev().filter(|(_, is_same)| *is_same) {
                let found = Self::at(text, start + index + 2, tokens);
                if found.len > best.len {
                    best = found;
                }
            }
        }
        best
    }
}

impl Ngrams {
    pub fn new(keeps_replies: bool) -> Self {
        Self {
            recent: keeps_replies.then(Vec::new),
            sources: HashMap::new(),
        }
    }

    fn guess(&mut self, request: &Request, room: usize) -> Vec<Guess> {
        let tokens = &request.tokens[..];
        let earlier = &tokens[..tokens.len() - 1];
        let mut own = Match::default();
        if let Some(&source) = self.sources.get(&request.id) {
            let ends = source..earlier.len().min(source + NEARBY + room);
            let nearby = ends.rev().map(|end| Match::at(earlier, end + 1, tokens));
            own = nearby.max_by_key(|found| found.len).unwrap_or_default();
        }
        own = Match::longest(earlier, tokens, own);

        let mut replies = self.recent.iter().flatten();
        let replies = replies.find(|(owner, _)| *owner == request.owner);
        let replies = replies.map_or(&[][..], |(_, replies)| replies);
        let known = Match::longest(replies, tokens, own);
        let mut next: Vec<u32> = Vec::new();
        if own.len > 0 {
            // A match that runs into the sequence's end is a loop.
            next.extend(tokens[own.end..].iter().cycle().take(room));
        }
        let mut len = own.len;
        if known.len > own.len {
            let rest = replies[known.end..].iter().take(room).copied();
            let from_reply: Vec<_> = rest.take_while(|token| *token != BOUNDARY).collect();
            if !from_reply.is_empty() {
                len = known.len;
            }
            // A reply that ends soon after the match must not cut short a draft that it agrees with.
            if !next.starts_with(&from_reply) {
                next = from_reply;
            }
        } else if own.len > 3 {
            self.sources.insert(request.id, own.end);
        }
        let guess = |(len, token)| Guess {
            token,
            evidence: Evidence::Repeat(len),
        };
        (len..).zip(next).map(guess).collect()
    }
}

impl Drafter for Ngrams {
    fn extend(&mut self, drafts: &mut [&mut Draft], _: &mut Target) -> Result<(), Error> {
        for draft in drafts {
            draft.guesses = self.guess(draft.request, draft.room);
        }
        Ok(())
    }

    fn round_seconds(&self, _: usize) -> f64 {
        0.0
    }

    fn forget(&mut self, request: &Request) {
        self.sources.remove(&request.id);
        let has_reply = request.tokens.len() > request.prompt_len + 1;
        let Some(recent) = self.recent.as_mut().filter(|_| has_reply) else {
            return;
        };
        let known = recent.iter().position(|(owner, _)| *owner == request.owner);
        let mut replies = known
            .map(|index| recent.remove(index).1)
            .unwrap_or_default();
        let reply = &request.tokens[request.prompt_len.saturating_sub(LEAD)..];
        let reply = &reply[reply.len().saturating_sub(RECENT_TOKENS - 1)..];
        replies.drain(..(replies.len() + reply.len() + 1).saturating_sub(RECENT_TOKENS));
        replies.extend(reply);
        replies.push(BOUNDARY);
        recent.truncate(RECENT_OWNERS - 1);
        recent.insert(0, (request.owner, replies));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(id: u64, owner: u64, prompt: &str, reply: &str) -> Request {
        let tokens = prompt.bytes().chain(reply.bytes()).map(u32::from).collect();
        Request {
            owner,
            prompt_len: prompt.len(),
            ..Request::new(id, tokens)
        }
    }

    fn guess(ngrams: &mut Ngrams, request: &Request) -> String {
        let guesses = ngrams.guess(request, 6);
        guesses
            .iter()
            .map(|guess| guess.token as u8 as char)
            .collect()
    }

    #[test]
    fn it_follows_the_longest_match_and_a_loop() {
        let mut ngrams = Ngrams::new(false);
        for padding in 0..130 {
            let prompt = format!(
                "{}the cat sat on a mat; a rat ran {}",
                "-".repeat(padding),
                "_".repeat(70)
            );
            assert_eq!(
                guess(&mut ngrams, &request(padding as u64, 0, &prompt, "cat ")),
                "sat on"
            );
        }
        assert_eq!(guess(&mut ngrams, &request(200, 0, "xy", "abab")), "ababab");
        assert_eq!(guess(&mut ngrams, &request(201, 0, "abc", "a")), "");
        assert_eq!(guess(&mut ngrams, &request(202, 0, "a", "")), "");
    }

    #[test]
    fn a_copy_goes_on_from_where_it_was_changed() {
        let mut ngrams = Ngrams::new(false);
        let prompt = "(z) def old(a, b): 0123456789012345678901234567890123456789 (y)";
        assert_eq!(guess(&mut ngrams, &request(0, 0, prompt, "def ")), "old(a,");
        assert_eq!(
            guess(&mut ngrams, &request(0, 0, prompt, "def NEW(")),
            "a, b):"
        );
    }

    #[test]
    fn a_reply_is_a_draft_only_for_its_own_key() {
        for (keeps_replies, owner, expected) in [(true, 1, "ret"), (true, 2, ""), (false, 1, "")] {
            let mut ngrams = Ngrams::new(keeps_replies);
            ngrams.forget(&request(0, 1, "tell me", " a secret"));
            ngrams.forget(&request(1, 1, "and", " more"));
            assert_eq!(
                guess(&mut ngrams, &request(2, owner, "so", " sec")),
                expected
            );
        }
    }

    #[test]
    fn a_loop_goes_on_past_the_end_of_an_earlier_reply() {
        let mut ngrams = Ngrams::new(true);
        ngrams.forget(&request(0, 1, "x", "ababababa"));
        assert_eq!(guess(&mut ngrams, &request(1, 1, "y", "abab")), "ababab");
        assert_eq!(guess(&mut ngrams, &request(2, 1, "y", "ababa")), "bababa");
    }

    #[test]
    fn what_is_kept_is_bounded() {
        let mut ngrams = Ngrams::new(true);
        for id in 0..200 {
            ngrams.forget(&request(id, id / 2, "go", &"x".repeat(id as usize * 100)));
        }
        let recent = ngrams.recent.unwrap();
        assert_eq!(recent.len(), RECENT_OWNERS);
        assert_eq!(
            recent.iter().map(|(_, kept)| kept.len()).max(),
            Some(RECENT_TOKENS)
        );
    }
}
