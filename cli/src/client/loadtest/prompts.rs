//! Random prompts of a given length, with a shared start.

use serde_json::Value;

/// Past the control and byte tokens at the start of common vocabularies, and within the smallest.
pub const IDS: std::ops::Range<u32> = 260..384;
/// Each is one token in most vocabularies.
const WORDS: [&str; 32] = [
    "the", "and", "was", "for", "with", "they", "have", "from", "one", "day", "time", "very",
    "said", "could", "there", "big", "home", "play", "saw", "went", "good", "new", "tree", "water",
    "light", "house", "small", "found", "made", "long", "way", "old",
];

#[derive(Clone, Copy)]
pub enum Spelling {
    Ids,
    Words { tokens_each: f64 },
}

pub struct Prompts {
    spelling: Spelling,
    shared: Vec<u32>,
    rng: fastrand::Rng,
}

impl Prompts {
    pub fn new(spelling: Spelling, shared_tokens: usize, rng: fastrand::Rng) -> Self {
        let mut prompts = Self {
            spelling,
            shared: Vec::new(),
            rng,
        };
        prompts.shared = prompts.extended(shared_tokens);
        prompts
    }

    fn extended(&mut self, tokens: usize) -> Vec<u32> {
        let len = match self.spelling {
            Spelling::Ids => tokens,
            Spelling::Words { tokens_each } => (tokens as f64 / tokens_each).ceil() as usize,
        };
        self.shared
            .iter()
            .copied()
            .chain(std::iter::repeat_with(|| self.rng.u32(IDS)))
            .take(len)
            .collect()
    }

    pub fn next(&mut self, tokens: usize) -> Value {
        let ids = self.extended(tokens);
        match self.spelling {
            Spelling::Ids => ids.into(),
            Spelling::Words { .. } => ids
                .iter()
                .map(|id| WORDS[*id as usize % WORDS.len()])
                .collect::<Vec<_>>()
                .join(" ")
                .into(),
        }
    }
}
