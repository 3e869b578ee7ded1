//! What the scheduler tells the gateway about a sequence.

use jitllm_model::SampledToken;

use crate::cache::Parcel;

pub struct Event {
    pub sequence: u64,
    pub kind: EventKind,
}

pub enum EventKind {
    /// Its first step is about to run.
    Started {
        /// The prompt tokens that a cache supplied.
        restored: usize,
        /// Those that the prefix cache knew, with or without a state to go on from.
        matched: usize,
    },
    /// One of its tiles is through the tower.
    Encoded {
        seconds: f64,
    },
    /// This many tokens are computed so far.
    Prefilled(usize),
    /// The log-probabilities of the prompt's tokens from `position` on.
    Scored {
        position: usize,
        tokens: Vec<SampledToken>,
    },
    Token {
        token: SampledToken,
        finish: Option<Finish>,
        /// On the first token of a step: the length of the draft that it verified.
        drafted: usize,
        /// Whether the draft had this token.
        was_drafted: bool,
    },
    Exported {
        parcel: Parcel,
        /// What it took to write.
        seconds: f64,
    },
    /// It has taken what it could of its hand-over, and has this many tokens.
    Received(usize),
    /// It ends the sequence.
    Embedding(Vec<f32>),
    Preempted,
    /// It ends the sequence.
    Failed(Failure),
}

#[derive(Clone, Copy)]
pub enum Finish {
    EndToken,
    Length,
}

#[derive(Clone)]
pub enum Failure {
    NotFinite,
    NoMemory,
    /// The same for the tower, or for a tile's embeddings.
    NoImageMemory,
    /// `-require-gpu` is set, and layers are on the host.
    NoDevice,
    /// Why its grammar cannot be enforced.
    Grammar(String),
    /// Why weights that it needs cannot be read.
    Unreadable(String),
}
