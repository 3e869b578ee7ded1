//! Keeps a model's recent prompts, to explain why a new one missed the prefix cache.

use std::collections::{HashMap, VecDeque};

use jitllm_journal::PrefixCache;

/// Shorter runs of equal tokens are chance.
const RUN: usize = 8;
const MAX_PROMPTS: usize = 256;
const MAX_TOKENS: usize = 1 << 19;
/// For a prompt's id and its place in the list.
const PROMPT_BYTES: usize = 320;
/// Requests that arrive together may each compute this much of a start that they share.
const SLACK: usize = 16;

#[derive(Default)]
pub struct RecentPrompts {
    /// Each has its request's id. They are numbered from `forgotten` on.
    prompts: VecDeque<(String, Vec<u32>)>,
    forgotten: usize,
    tokens: usize,
    /// This gives the number of the last prompt that held a run, and the run's position there.
    runs: HashMap<[u32; RUN], (usize, usize)>,
}

/// This says what a prompt has in common with the recent ones.
#[derive(Clone, Default)]
pub struct PromptOverlap {
    /// The id of the request with the longest common prefix, and that prefix's length.
    pub closest: Option<(String, usize)>,
    /// That prefix is all of one of the two prompts.
    is_whole: bool,
    /// Some recent prompt held each of these ranges of tokens, at any position.
    repeats: Vec<(usize, usize)>,
    len: usize,
}

fn common_prefix_len<'a>(
    a: impl Iterator<Item = &'a u32>,
    b: impl Iterator<Item = &'a u32>,
) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

impl RecentPrompts {
    /// About how much memory they take.
    pub fn bytes(&self) -> usize {
        let run_bytes = size_of::<([u32; RUN], (usize, usize))>() + 1;
        self.tokens * size_of::<u32>()
            + self.runs.capacity() * run_bytes * 8 / 7
            + self.prompts.capacity() * PROMPT_BYTES
    }

    /// Compares a prompt with the others, and makes it one of them.
    pub fn compare_and_add(&mut self, id: &str, prompt: &[u32]) -> PromptOverlap {
        let rank = |(id, other): &'_ (String, Vec<u32>)| {
            let shared = common_prefix_len(other.iter(), prompt.iter());
            (shared, shared == other.len().min(prompt.len()), id.clone())
        };
        let closest = self
            .prompts
            .iter()
            .map(rank)
            .max_by_key(|(shared, is_whole, _)| (*shared, *is_whole))
            .filter(|(shared, ..)| *shared > 0);
        let shared = closest.as_ref().map_or(0, |(shared, ..)| *shared);
        let is_whole = closest.as_ref().is_some_and(|(_, is_whole, _)| *is_whole);
        let mut repeats = vec![(0, shared)];
        let mut last_end = shared;
        let mut at = shared;
        while let Some(run) = prompt[at..].first_chunk() {
            let Some(&(number, position)) = self.runs.get(run) else {
                at += 1;
                continue;
            };
            let (before, after) = self.prompts[number - self.forgotten].1.split_at(position);
            let ahead = common_prefix_len(prompt[at..].iter(), after.iter());
            let behind = common_prefix_len(prompt[last_end..at].iter().rev(), before.iter().rev());
            last_end = at + ahead;
            repeats.push((at - behind, last_end));
            at = last_end;
        }
        self.remember(id, prompt);
        PromptOverlap {
            closest: closest.map(|(shared, _, id)| (id, shared)),
            is_whole,
            repeats,
            len: prompt.len(),
        }
    }

    fn remember(&mut self, id: &str, prompt: &[u32]) {
        let number = self.forgotten + self.prompts.len();
        let (runs, _) = prompt.as_chunks();
        for (index, run) in runs.iter().enumerate() {
            self.runs.insert(*run, (number, index * RUN));
        }
        self.prompts.push_back((id.into(), prompt.to_vec()));
        self.tokens += prompt.len();
        while (self.prompts.len() > MAX_PROMPTS
            || self.tokens > MAX_TOKENS && self.prompts.len() > 1)
            && let Some((_, old)) = self.prompts.pop_front()
        {
            for run in old.as_chunks().0 {
                if self
                    .runs
                    .get(run)
                    .is_some_and(|(number, _)| *number == self.forgotten)
                {
                    self.runs.remove(run);
                }
            }
            self.forgotten += 1;
            self.tokens -= old.len();
        }
    }
}

impl PromptOverlap {
    pub fn explain(
        &self,
        restored: usize,
        matched: usize,
        is_on: bool,
        part: String,
    ) -> PrefixCache {
        let shared = self.closest.as_ref().map_or(0, |(_, shared)| *shared);
        let repeated_tokens = self
            .repeats
            .iter()
            .map(|(start, end)| end.saturating_sub(restored.max(*start)))
            .sum();
        let is_fully_cached = restored > 0 && restored + 1 == self.len;
        let was_evicted = shared > restored + SLACK || restored == 0 && self.is_whole && shared > 1;
        let ended = if !is_on {
            jitllm_journal::code::CACHE_OFF
        } else if is_fully_cached {
            "extended"
        } else if matched > restored + SLACK {
            jitllm_journal::code::NO_CHECKPOINT
        } else if was_evicted {
            "evicted"
        } else if restored == 0 && repeated_tokens <= shared {
            "cold"
        } else if self.is_whole || restored > shared {
            "extended"
        } else {
            "diverged"
        };
        PrefixCache {
            ended: ended.into(),
            at_token: restored,
            part,
            repeated_tokens,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_counted_to_the_token_wherever_they_have_moved() {
        let mut recent = RecentPrompts::default();
        let base = (0..100).collect::<Vec<u32>>();
        let mut ask = |prompt: &[u32], restored| {
            let cache =
                recent
                    .compare_and_add("", prompt)
                    .explain(restored, restored, true, String::new());
            format!("{} {}", cache.ended, cache.repeated_tokens)
        };
        assert_eq!(ask(&base, 0), "cold 0");
        assert_eq!(
            ask(
                &[&base[..5], &[900, 901, 902], &base[6..91], &[903]].concat(),
                5
            ),
            "diverged 85"
        );
        assert_eq!(ask(&[&base[..], &[904, 905]].concat(), 100), "extended 0");
        assert_eq!(ask(&base, 32), "evicted 68");
        for other in 0..MAX_PROMPTS as u32 {
            ask(&[1000 + other; 20], 0);
        }
        assert_eq!(ask(&base, 0), "cold 0");
    }
}
