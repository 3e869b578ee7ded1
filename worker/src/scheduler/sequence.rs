use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::worker::{Sampling, Submit};

use crate::grammar::Grammar;
use crate::steering::Steering;

/// Priority, then arrival. Lower is served first and preempted last.
pub type Rank = (i32, u64);

/// The first tokens of a sequence, and whose they are. Every cache is keyed on both.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub owner: u64,
    pub tokens: &'a [u32],
}

impl Prefix<'_> {
    pub fn first(self, len: usize) -> Self {
        Self {
            tokens: &self.tokens[..len],
            ..self
        }
    }
}

pub struct Sequence {
    pub id: u64,
    pub priority: i32,
    pub sampling: Sampling,
    pub(super) owner: u64,
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    pub pages: Vec<u32>,
    /// Tokens whose keys and values are in `pages`.
    pub computed: usize,
    pub prompt_len: usize,
    scores_prompt: bool,
    pub steering: Option<Box<Steering>>,
    pub(super) max_len: usize,
    pub(super) ignore_eos: bool,
    pub(super) paused: bool,
    pub(super) started: bool,
    /// The disk may hold the tokens that come next.
    pub(super) restoring: bool,
    /// Its KV is from before a move of blocks, so no other sequence may reuse it.
    pub(super) has_moved: bool,
    /// How many later arrivals were admitted while this one did not fit.
    pub(super) overtaken: usize,
    /// A sequence that is computing this one's first tokens, and how many they share.
    pub(super) leader: Option<(u64, usize)>,
    /// Its place among prompts in this step: priority and tokens to go, its own or a follower's.
    pub(super) urgency: (i32, usize),
}

impl Sequence {
    pub fn new(submit: Submit, grammar: Option<Grammar>) -> Self {
        Self {
            id: submit.sequence,
            priority: submit.priority,
            sampling: submit.sampling.unwrap_or_default(),
            owner: submit.owner,
            prompt_len: submit.prompt.len(),
            scores_prompt: submit.score_prompt,
            steering: submit
                .steering
                .and_then(|settings| Steering::new(settings, grammar))
                .map(Box::new),
            max_len: submit.prompt.len() + submit.max_tokens as usize,
            tokens: [submit.prompt, submit.generated].concat(),
            pages: Vec::new(),
            computed: 0,
            ignore_eos: submit.ignore_eos,
            paused: false,
            started: false,
            restoring: false,
            has_moved: false,
            overtaken: 0,
            leader: None,
            urgency: (0, 0),
        }
    }

    pub(super) fn rank(&self) -> Rank {
        (self.priority, self.id)
    }

    pub fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.remaining() == 1 && self.tokens.len() > self.prompt_len
    }

    /// For the tokens that exist. Nothing is set aside for those still to be generated.
    pub(super) fn pages_needed(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS)
    }

    /// Whether every position that it computes now needs logits.
    pub fn is_scoring(&self) -> bool {
        self.scores_prompt && self.tokens.len() == self.prompt_len
    }

    /// The last token is always computed, for its logits.
    pub(super) fn reusable(&self) -> Prefix<'_> {
        self.prefix(if self.is_scoring() {
            0
        } else {
            self.tokens.len() - 1
        })
    }

    pub(super) fn prefix(&self, len: usize) -> Prefix<'_> {
        Prefix {
            owner: self.owner,
            tokens: &self.tokens[..len],
        }
    }
}
