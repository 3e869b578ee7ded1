//! What is asked of a row of logits, and what comes back.

use xxhash_rust::xxh3::xxh3_64;

/// Below this temperature, sampling is greedy.
const COLDEST: f32 = 1e-5;

/// The logit that a [`LogitsProcessor`] gives to a token that may not be chosen.
pub const FORBIDDEN_LOGIT: f32 = -1e30;

#[derive(Clone, Copy, Debug)]
pub struct SamplingParams {
    pub temperature: f32,
    /// Zero is no limit.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    /// Which of a request's `n` choices this is.
    pub choice: u32,
    /// How many alternatives to report. With `None`, no log-probability is computed at all.
    pub logprobs: Option<u32>,
}

impl SamplingParams {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
        choice: 0,
        logprobs: None,
    };

    pub fn is_greedy(&self) -> bool {
        self.temperature < COLDEST || self.top_k == 1 || self.top_p <= 0.0
    }
}

/// What a bias and the penalties do to one token's logit.
#[derive(Clone, Copy)]
pub struct LogitEdit {
    pub id: u32,
    /// Divides a positive logit, and multiplies any other.
    pub repetition: f32,
    /// Is added after that.
    pub shift: f32,
}

/// Changes logits before they are sampled: biases, penalties and grammars. It describes the changes
/// as data, so that a GPU can make them too. `position` is that of the token to be sampled.
pub trait LogitsProcessor: Sync {
    /// At most one for each token.
    fn edits(&self, position: usize, each: &mut dyn FnMut(LogitEdit));

    /// A bit for each token that may be chosen. Tokens past its end may not.
    fn allowed(&self, position: usize) -> Option<&[u32]>;

    fn apply(&self, position: usize, logits: &mut [f32]) {
        self.edits(position, &mut |edit| {
            if let Some(logit) = logits.get_mut(edit.id as usize) {
                let penalised = match *logit > 0.0 {
                    true => *logit / edit.repetition,
                    false => *logit * edit.repetition,
                };
                *logit = penalised + edit.shift;
            }
        });
        let Some(allowed) = self.allowed(position) else {
            return;
        };
        let words = allowed.iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 {
                    *logit
                } else {
                    FORBIDDEN_LOGIT
                };
            }
        }
    }
}

/// How to get a token from one row of logits.
#[derive(Clone, Copy)]
pub struct SampleRequest<'a> {
    pub params: SamplingParams,
    /// The position that the new token will have.
    pub position: usize,
    /// A token that is already known, of which only the log-probability is wanted.
    pub given: Option<u32>,
    pub processor: Option<&'a dyn LogitsProcessor>,
}

impl SampleRequest<'_> {
    pub const GREEDY: Self = Self {
        params: SamplingParams::GREEDY,
        position: 0,
        given: None,
        processor: None,
    };

    /// The random number for this token, from 0 up to 1. It is a hash and not the next of a
    /// stream, so that a sequence that is computed again draws the same numbers.
    pub fn uniform(&self) -> f64 {
        let key = [
            self.params.seed,
            self.params.choice.into(),
            self.position as u64,
        ];
        let hash = xxh3_64(key.map(u64::to_le_bytes).as_flattened());
        (hash >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// The answer to one [`SampleRequest`].
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Token(SampledToken),
    /// From an embedding model. It is not normalised.
    Embedding(Vec<f32>),
    /// The model produced a NaN or an infinity.
    NotFinite,
}

/// Log-probabilities are the model's own, before the temperature and any processor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SampledToken {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alternative {
    pub id: u32,
    pub logprob: f32,
}
