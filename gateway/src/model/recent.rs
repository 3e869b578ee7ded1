//! A model's recent prompts, which tell why the reuse of a new one ended.

use std::collections::{HashMap, VecDeque};

use jitllm_journal::PrefixCache;

/// Shorter runs of equal tokens are chance.
const RUN: usize = 8;
const MOST_PROMPTS: usize = 256;
const MOST_TOKENS: usize = 1 << 19;
/// Requests that arrive together may each compute this much of a start that they share.
const SLACK: usize = 16;

#[derive(Default)]
pub struct Recent {
    /// With their requests' ids. The first has the number `forgotten`.
    prompts: VecDeque<(String, Vec<u32>)>,
    forgotten: usize,
    tokens: usize,
    /// The number of the last prompt that held a run, and its place there.
    runs: HashMap<[u32; RUN], (usize, usize)>,
}

/// How a prompt relates to the recent ones.
#[derive(Clone, Default)]
pub struct Kinship {
    /// The one with the longest start in common, and that length.
    pub closest: Option<(String, usize)>,
    /// Whether that start is all of either prompt.
    is_whole: bool,
    /// The ranges of its tokens that some recent prompt held, anywhere.
    repeats: Vec<(usize, usize)>,
    len: usize,
}

fn common<'a>(a: impl Iterator<Item = &'a u32>, b: impl Iterator<Item = &'a u32>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

impl Recent {
    /// Compares a prompt with the others, and makes it one of them.
    pub fn meet(&mut self, id: &str, prompt: &[u32]) -> Kinship {
        let rank = |(id, other): &'_ (String, Vec<u32>)| {
            let shared = common(other.iter(), prompt.iter());
            (shared, shared == other.len().min(prompt.len()), id.clone())
        };
        let closest = self
            .prompts
            .iter()
            .map(rank)
            .max_by_key(|(shared, is_whole, _)| (*shared, *is_whole))
            .filter(|(shared, ..)| *shared > 0);
        let (mut done, is_whole) = closest
            .as_ref()
            .map_or((0, false), |(shared, is_whole, _)| (*shared, *is_whole));
        let mut repeats = vec![(0, done)];
        let mut at = done;
        while let Some(run) = prompt[at..].first_chunk() {
            let Some(&(number, place)) = self.runs.get(run) else {
                at += 1;
                continue;
            };
            let (before, after) = self.prompts[number - self.forgotten].1.split_at(place);
            done = at + common(prompt[at..].iter(), after.iter());
            repeats.push((
                at - common(
                    prompt[repeats[repeats.len() - 1].1..at].iter().rev(),
                    before.iter().rev(),
                ),
                done,
            ));
            at = done;
        }
        self.remember(id, prompt);
        Kinship {
            closest: closest.map(|(shared, _, id)| (id, shared)),
            is_whole,
            repeats,
            len: prompt.len(),
        }
    }

    fn remember(&mut self, id: &str, prompt: &[u32]) {
        let number = self.forgotten + self.prompts.len();
        self.runs.extend(
            prompt
                .as_chunks()
                .0
                .iter()
                .enumerate()
                .map(|(index, run)| (*run, (number, index * RUN))),
        );
        self.prompts.push_back((id.into(), prompt.to_vec()));
        self.tokens += prompt.len();
        while (self.prompts.len() > MOST_PROMPTS
            || self.tokens > MOST_TOKENS && self.prompts.len() > 1)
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
            self.forgotten = self.forgotten + 1;
            self.tokens = self.tokens - old.len();
        }
    }
}

impl Kinship {
    pub fn explain(&self, restored: usize, is_on: bool, part: String) -> PrefixCache {
        let shared = self.closest.as_ref().map_or(0, |(_, shared)| *shared);
        let repeated_tokens = self
            .repeats
            .iter()
            .map(|(start, end)| end.saturating_sub(restored.max(*start)))
            .sum();
        let ended = match () {
            () if !is_on => "off",
            () if restored + 1 == self.len && restored > 0 => "extended",
            () if shared > restored + SLACK || restored == 0 && self.is_whole && shared > 1 => {
                "evicted"
            }
            () if restored == 0 && repeated_tokens <= shared => "cold",
            () if self.is_whole || restored > shared => "extended",
            () => "diverged",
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
        let mut recent = Recent::default();
        let base = (0..100).collect::<Vec<u32>>();
        let mut ask = |prompt: &[u32], restored| {
            let cache = recent
                .meet("", prompt)
                .explain(restored, true, String::new());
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
        (0..MOST_PROMPTS as u32).for_each(|other| _ = ask(&[1000 + other; 20], 0));
        assert_eq!(ask(&base, 0), "cold 0");
    }
}
