//! A prefill worker *exports* a prompt's state in parcels, and a decode worker *receives* them.
//!
//! To the receiver they are only a cache, so it computes whatever does not come.

use jitllm_model::GroupBlock;

use super::event::EventKind;
use super::plan::StepPlan;
use super::sequence::Sequence;
use super::shares::Account;
use super::{Request, Scheduler};
use crate::cache::{BlockStore, Parcel, Restored};

/// A key's next export waits while two or more are unread, and have so many tokens together.
const MOST_UNREAD_TOKENS: usize = 4096;

/// An export, from its start until the gateway says that it has been read.
pub(super) struct Unread {
    account: Account,
    tokens: usize,
    is_computed: bool,
}

/// A sequence's part in a hand-over, and how far that has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum HandOver {
    #[default]
    None,
    Exports {
        /// The tokens that the receiver has, or has been sent.
        sent: usize,
    },
    Receives {
        /// That of the sequence that exports.
        id: u64,
        next_parcel: usize,
        next_piece: usize,
    },
}

/// What a step has computed for another worker.
pub struct Outgoing {
    pub id: u64,
    /// Each with its index.
    pub blocks: Vec<(usize, GroupBlock)>,
    /// It has no pieces yet.
    pub parcel: Parcel,
}

impl Request {
    pub(super) fn exports(&self) -> bool {
        matches!(self.hand_over, HandOver::Exports { .. })
    }
}

impl Scheduler {
    /// Leaves the last token to the receiver, which needs its logits. False if none is left.
    pub(super) fn prepare_export(&self, request: &mut Request) -> bool {
        let HandOver::Exports { sent } = &mut request.hand_over else {
            return true;
        };
        // The gateway knows which tokens the receiver has seen, but not where it can go on from.
        if !self.cache.can_resume_anywhere() {
            *sent = 0;
        }
        // Its grammar came along only to be refused before the request starts.
        request.logits = None;
        let len = self.limits.tiles.cut_before_last_token(request);
        request.fork_points.retain(|point| *point <= len);
        len > 0
    }

    /// Parcels take memory until they are read, so exports keep only a little ahead of their readers.
    pub(super) fn awaits_readers(&self, sequence: &Sequence) -> bool {
        if !sequence.request.exports() || self.unread.contains_key(&sequence.id()) {
            return false;
        }
        // A prompt may still pass much longer ones.
        let is_ahead = |other: &&Unread| {
            other.account == sequence.account()
                && (other.is_computed || other.tokens <= 2 * sequence.len())
        };
        let ahead = self.unread.values().filter(is_ahead);
        let tokens: usize = ahead.clone().map(|other| other.tokens).sum();
        tokens >= MOST_UNREAD_TOKENS && ahead.count() >= 2
    }

    pub(super) fn note_export_started(&mut self, sequence: &Sequence) {
        if sequence.request.exports() {
            let unread = Unread {
                account: sequence.account(),
                tokens: sequence.len(),
                is_computed: false,
            };
            self.unread.insert(sequence.id(), unread);
        }
    }

    /// Call it when the plan has run, before it is committed.
    pub fn outgoing(&self, plan: &StepPlan) -> Vec<Outgoing> {
        let mut all = Vec::new();
        for scheduled in &plan.sequences {
            let sequence = &self.running[scheduled.index];
            let end = sequence.computed + scheduled.len;
            let is_last = end == sequence.len();
            if let HandOver::Exports { sent } = sequence.request.hand_over
                && (end > sent || is_last)
            {
                all.push(Outgoing {
                    id: scheduled.id,
                    blocks: self.cache.blocks_to_send(scheduled.id, sent, end),
                    parcel: Parcel {
                        end,
                        pieces: Vec::new(),
                        is_last,
                    },
                });
            }
        }
        all
    }

    /// Tells the gateway of a parcel that took so many `seconds` to write.
    pub fn note_exported(&mut self, id: u64, parcel: Parcel, seconds: f64) {
        if let Some(sequence) = self.find(id) {
            sequence.request.hand_over = HandOver::Exports { sent: parcel.end };
        }
        if let Some(unread) = self.unread.get_mut(&id) {
            unread.is_computed = parcel.is_last;
        }
        self.emit(id, EventKind::Exported { parcel, seconds });
    }

    /// The first one for an id opens its hand-over.
    pub fn add_parcel(&mut self, id: u64, parcel: Parcel) {
        let parcels = self.inbound.entry(id).or_default();
        if parcel.is_last || !parcel.pieces.is_empty() {
            parcels.push(parcel);
        }
    }

    /// Whether some sequence may be waiting for another worker.
    pub fn is_receiving(&self) -> bool {
        !self.inbound.is_empty()
    }

    /// Until a prefill worker has begun on it, it takes no room from others. Further choices wait
    /// for all of it, and then share the first one's blocks.
    pub(super) fn awaits_parcels(&self, sequence: &Sequence) -> bool {
        let HandOver::Receives { id, .. } = sequence.request.hand_over else {
            return false;
        };
        self.inbound
            .get(&id)
            .is_some_and(|parcels| match parcels.last() {
                Some(last) => !last.is_last && sequence.request.params.choice > 0,
                None => true,
            })
    }

    /// Continues each receiver from its parcels, until this step's time for that is spent.
    pub(super) fn receive_parcels(&mut self, store: &mut impl BlockStore) {
        for index in (0..self.running.len()).rev() {
            if !self.has_received_all(index, store) {
                continue;
            }
            let sequence = &mut self.running[index];
            sequence.request.hand_over = HandOver::None;
            sequence.was_handed_over = true;
            let (id, tokens) = (sequence.id(), sequence.computed);
            // The prefill worker has charged its key for those.
            sequence.charged = sequence.charged.max(tokens);
            self.emit(id, EventKind::Received(tokens));
            if !self.cache.has_its_windows(id) {
                self.preempt(index, store);
            }
        }
    }

    /// True if this is a receiver, and there is no more for it to take.
    fn has_received_all(&mut self, index: usize, store: &mut impl BlockStore) -> bool {
        let sequence = &mut self.running[index];
        let HandOver::Receives {
            id,
            mut next_parcel,
            mut next_piece,
        } = sequence.request.hand_over
        else {
            return false;
        };
        let Some(parcels) = self.inbound.get(&id) else {
            return true;
        };
        while let Some(parcel) = parcels.get(next_parcel) {
            let all = sequence.prefix(sequence.len());
            match self
                .cache
                .receive(sequence.id(), all, parcel, &mut next_piece, store)
            {
                Restored::UpTo(committed) => sequence.computed = committed,
                Restored::Miss => return true,
                Restored::Later => break,
            }
            if parcel.is_last {
                return true;
            }
            next_parcel += 1;
            next_piece = 0;
        }
        sequence.request.hand_over = HandOver::Receives {
            id,
            next_parcel,
            next_piece,
        };
        false
    }
}

impl HandOver {
    pub fn receiving(id: u64) -> Self {
        Self::Receives {
            id,
            next_parcel: 0,
            next_piece: 0,
        }
    }

    /// After a preemption, a receiver reads its parcels again.
    pub(super) fn rewind(&mut self) {
        if let Self::Receives { id, .. } = *self {
            *self = Self::receiving(id);
        }
    }

    pub(super) fn is_receiving(self) -> bool {
        matches!(self, Self::Receives { .. })
    }
}
