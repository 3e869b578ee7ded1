//! A sequence: one choice of one request, from its submission to its last token.

use jitllm_model::SamplingParams;

use super::hand_over::HandOver;
use super::shares::Account;
use super::tiles::PromptTile;
use crate::cache::Prefix;
use crate::logits::LogitsTracker;

/// Priority, then arrival. Lower is served first and preempted last.
pub type Rank = (i32, u64);

/// What the gateway asks for.
pub struct Request {
    /// Rises with arrival.
    pub id: u64,
    /// Sequences share KV only if this is the same.
    pub owner: u64,
    /// Its owner's share of the work, among those of its priority.
    pub weight: f64,
    pub priority: i32,
    /// The prompt, and then what an earlier worker generated for it.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The positions in the prompt, in order, at which later prompts are likely to part from it.
    pub fork_points: Vec<usize>,
    /// In the order of the prompt.
    pub tiles: Vec<PromptTile>,
    /// Where the second text of a pair starts.
    pub second_text: Option<usize>,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    /// Whether to report the log-probability of each prompt token but the first.
    pub scores_prompt: bool,
    pub hand_over: HandOver,
    pub params: SamplingParams,
    pub logits: Option<Box<LogitsTracker>>,
}

impl Request {
    /// A greedy one that goes on until it is cancelled.
    pub fn new(id: u64, tokens: Vec<u32>) -> Self {
        Self {
            id,
            owner: 0,
            weight: 1.0,
            priority: 0,
            prompt_len: tokens.len(),
            tokens,
            fork_points: Vec::new(),
            tiles: Vec::new(),
            second_text: None,
            max_tokens: u32::MAX as usize,
            ignore_eos: true,
            scores_prompt: false,
            hand_over: HandOver::None,
            params: SamplingParams::GREEDY,
            logits: None,
        }
    }
}

pub struct Sequence {
    /// Its tokens grow as they are generated.
    pub request: Request,
    /// Its root in the prefix tree. Without a prefix cache, each sequence has its own, where only
    /// the next worker looks.
    pub(super) root: u64,
    /// Its key has been charged for its tokens up to here.
    pub(super) charged: usize,
    /// The last step that it was in.
    pub(super) last_step: u64,
    /// The tokens whose keys and values are committed.
    pub computed: usize,
    /// Guesses at its next tokens, which this step verifies.
    pub(super) draft: Vec<u32>,
    /// Accepted tokens that the next step computes again. A recurrent state exists only where a
    /// step ends, so it stays behind after a rejected guess.
    pub(super) replayed: usize,
    /// Its client is not reading.
    pub(super) is_paused: bool,
    pub(super) has_started: bool,
    /// Another worker has counted the tokens that it starts from.
    pub(super) was_handed_over: bool,
    /// A hand-over or the disk cache may hold the tokens that come next.
    pub(super) is_restoring: bool,
    /// The tokens that the prefix cache knew at admission, whether or not it could reuse them.
    pub(super) matched: usize,
    /// How many later arrivals were admitted while this one did not fit.
    pub(super) times_overtaken: usize,
    /// It may preempt another key's sequences only once, or two could evict each other for ever.
    pub(super) may_displace: bool,
    pub(super) leader: Option<Leader>,
    /// Its place among prompts in this step: priority and tokens to go, its own or a follower's.
    pub(super) urgency: (i32, usize),
}

/// A running sequence that is computing a waiting one's first tokens.
#[derive(Clone, Copy)]
pub(super) struct Leader {
    pub id: u64,
    pub shared_tokens: usize,
}

impl Sequence {
    pub(super) fn new(request: Request, shares_prefixes: bool) -> Self {
        Self {
            root: if shares_prefixes {
                request.owner
            } else {
                request.id
            },
            charged: 0,
            last_step: 0,
            request,
            computed: 0,
            draft: Vec::new(),
            replayed: 0,
            is_paused: false,
            has_started: false,
            was_handed_over: false,
            is_restoring: false,
            matched: 0,
            times_overtaken: 0,
            may_displace: true,
            leader: None,
            urgency: (0, 0),
        }
    }

    pub fn id(&self) -> u64 {
        self.request.id
    }

    pub(super) fn rank(&self) -> Rank {
        (self.request.priority, self.request.id)
    }

    pub(super) fn account(&self) -> Account {
        (self.request.priority, self.request.owner)
    }

    pub(super) fn len(&self) -> usize {
        self.request.tokens.len()
    }

    pub(super) fn remaining(&self) -> usize {
        self.len() - self.computed
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.remaining() == 1 + self.replayed && self.len() > self.request.prompt_len
    }

    /// How many of the next `len` tokens have a prompt token after them that is to be scored.
    pub(super) fn scored_tokens(&self, len: usize) -> usize {
        if self.is_scoring() {
            len.min(self.remaining() - 1)
        } else {
            0
        }
    }

    /// How many tokens a step samples that has `len` of its known ones.
    pub(super) fn samples(&self, len: usize) -> usize {
        if len == self.remaining() && !self.request.exports() {
            1 + self.draft.len()
        } else {
            0
        }
    }

    /// What a cache may supply. A token whose logits are needed, such as the last, is computed.
    pub(super) fn reusable(&self) -> Prefix<'_> {
        self.prefix(if self.is_scoring() { 0 } else { self.len() - 1 })
    }

    pub(super) fn prefix(&self, len: usize) -> Prefix<'_> {
        Prefix {
            owner: self.root,
            tokens: &self.request.tokens[..len],
        }
    }

    fn is_scoring(&self) -> bool {
        self.request.scores_prompt && self.len() == self.request.prompt_len
    }
}
