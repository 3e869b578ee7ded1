//! Makes random prompts of a given length, with a shared prefix.

use serde_json::Value;

/// These ids are past the control and byte tokens of common vocabularies, and within the smallest.
pub const IDS: std::ops::Range<u32> = 260..384;
/// Each is one token in most vocabularies.
const WORDS: [&str; 32] = [
    "the", "and", "was", "for", "with", "they", "have", "from", "one", "day", "time", "very",
    "said", "could", "there", "big", "home", "play", "saw", "went", "good", "new", "tree", "water",
    "light", "house", "small", "found", "made", "long", "way", "old",
];

#[derive(Clone, Copy)]
pub enum PromptFormat {
    Ids,
    Words { tokens_each: f64 },
}

impl PromptFormat {
    /// The ids or words that make so many tokens.
    pub fn units(self, tokens: usize) -> usize {
        match self {
            Self::Ids => tokens,
            Self::Words { tokens_each } => (tokens as f64 / tokens_each).ceil() as usize,
        }
    }

    pub fn spell(self, ids: &[u32]) -> Value {
        let words = ids.iter().map(|id| WORDS[*id as usize % WORDS.len()]);
        match self {
            Self::Ids => ids.into(),
            Self::Words { .. } => Vec::from_iter(words).join(" ").into(),
        }
    }
}

pub struct Prompts {
    format: PromptFormat,
    shared: Vec<u32>,
    rng: fastrand::Rng,
}

impl Prompts {
    pub fn new(format: PromptFormat, shared_tokens: usize, rng: fastrand::Rng) -> Self {
        let mut prompts = Self {
            format,
            shared: Vec::new(),
            rng,
        };
        prompts.shared = prompts.extended(shared_tokens);
        prompts
    }

    fn extended(&mut self, tokens: usize) -> Vec<u32> {
        let len = self.format.units(tokens);
        self.shared
            .iter()
            .copied()
            .chain(std::iter::repeat_with(|| self.rng.u32(IDS)))
            .take(len)
            .collect()
    }

    pub fn next(&mut self, tokens: usize) -> Value {
        let ids = self.extended(tokens);
        self.format.spell(&ids)
    }
}
