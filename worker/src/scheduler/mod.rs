//! Decides what each step computes. It counts in tokens, and reads no clock.
//!
//! A step is [`Scheduler::schedule`], then [`Scheduler::batch`] for the model to run, and then
//! [`Scheduler::commit`] with the model's outputs.

mod admission;
mod commit;
mod drafts;
mod event;
mod fair_admission;
mod fair_step;
mod hand_over;
mod plan;
mod sequence;
mod shares;
pub mod testing;
#[cfg(test)]
mod tests;
mod tiles;

use std::collections::BTreeMap;

pub use drafts::AcceptedRows;
pub use event::{Event, EventKind, Failure, Finish};
pub use hand_over::{HandOver, Outgoing};
pub use plan::StepPlan;
pub use sequence::Request;
use sequence::{Rank, Sequence};
pub use tiles::{PromptTile, TileRules};

use crate::cache::{BlockStore, CacheManager, Parcel, Shortage};

pub struct Limits {
    /// Sequences in one step. It is at most `step_tokens`.
    pub max_batch: usize,
    /// With fewer rows, most of a step's time goes to reading the weights.
    pub efficient_rows: usize,
    pub step_tokens: usize,
    /// Prompt tokens in one step. More would keep newcomers waiting.
    pub chunk_tokens: usize,
    /// A prompt is never split, as in an encoder. Each must then fit in `chunk_tokens`.
    pub whole_prompts: bool,
    /// The work of attending to one earlier position, where a token's pass through the weights is
    /// 1.
    pub position_work: f64,
    pub end_tokens: Vec<u32>,
    /// A reply leaves a checkpoint before each of these.
    pub fork_tokens: Vec<u32>,
    pub tiles: TileRules,
}

impl Limits {
    /// In passes of one token through the weights.
    pub fn token_work(&self, position: usize) -> f64 {
        1.0 + position as f64 * self.position_work
    }
}

/// Since the worker started.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub steps: u64,
    /// Steps with more than one sequence.
    pub joint_steps: u64,
    pub tokens_generated: u64,
    pub tokens_prefilled: u64,
    pub tokens_restored: u64,
    pub preemptions: u64,
    pub tokens_drafted: u64,
    pub tokens_accepted: u64,
}

pub struct Scheduler {
    pub limits: Limits,
    pub cache: CacheManager,
    pub totals: Totals,
    /// Those that the cache manager has admitted, in order of rank.
    running: Vec<Sequence>,
    waiting: BTreeMap<Rank, Sequence>,
    shares: shares::Shares,
    /// The parcels so far of each hand-over to this worker.
    inbound: BTreeMap<u64, Vec<Parcel>>,
    /// By sequence.
    unread: BTreeMap<u64, hand_over::Unread>,
    events: Vec<Event>,
    ended: Vec<Request>,
}

impl Scheduler {
    pub fn new(limits: Limits, cache: CacheManager) -> Self {
        Self {
            limits,
            cache,
            totals: Totals::default(),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            shares: Default::default(),
            inbound: BTreeMap::new(),
            unread: BTreeMap::new(),
            events: Vec::new(),
            ended: Vec::new(),
        }
    }

    pub fn submit(&mut self, mut request: Request) {
        self.limits.tiles.name_tiles(&mut request);
        if !self.prepare_export(&mut request) {
            return self.note_exported(request.id, Parcel::NO_MORE, 0.0);
        }
        let sequence = Sequence::new(request, self.cache.reuses_prefixes());
        self.waiting.insert(sequence.rank(), sequence);
    }

    /// Ends a sequence, or the hand-over from one. A sequence that has already ended is ignored.
    pub fn cancel(&mut self, id: u64, store: &mut impl BlockStore) {
        self.inbound.remove(&id);
        self.unread.remove(&id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id() == id) {
            self.end(index, store);
        } else if let Some(rank) = self.waiting_rank(id) {
            self.ended
                .extend(self.waiting.remove(&rank).map(|sequence| sequence.request));
        }
    }

    /// Cancels a sequence, and tells the gateway why.
    pub fn fail(&mut self, id: u64, failure: Failure, store: &mut impl BlockStore) {
        self.cancel(id, store);
        self.emit(id, EventKind::Failed(failure));
    }

    pub fn fail_all(&mut self, failure: &Failure, store: &mut impl BlockStore) {
        let ids: Vec<_> = self.sequences().map(Sequence::id).collect();
        for id in ids {
            self.fail(id, failure.clone(), store);
        }
    }

    /// Gives up on the sequence that [`Shortage::required`] is for.
    pub fn fail_longest(&mut self, store: &mut impl BlockStore) {
        if let Some(longest) = self.ready_to_start().max_by_key(|sequence| sequence.len()) {
            self.fail(longest.id(), Failure::NoMemory, store);
        }
    }

    pub fn set_paused(&mut self, id: u64, is_paused: bool) {
        if let Some(sequence) = self.find(id) {
            sequence.is_paused = is_paused;
        }
    }

    /// Empties the cache, whose contents are lost. Running sequences start again from their tokens.
    pub fn lose_state(&mut self, store: &mut impl BlockStore) {
        self.cache.clear();
        for index in (0..self.running.len()).rev() {
            self.preempt(index, store);
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// The requests that have ended since the last call, with all their tokens.
    pub fn take_ended(&mut self) -> Vec<Request> {
        std::mem::take(&mut self.ended)
    }

    pub fn running_count(&self) -> usize {
        self.running.len()
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub fn has_work(&self) -> bool {
        self.running.iter().any(|sequence| !sequence.is_paused)
            || self.ready_to_start().next().is_some()
    }

    /// The sequences that want work.
    pub fn demand(&self) -> usize {
        self.sequences()
            .filter(|sequence| !sequence.is_paused)
            .count()
    }

    /// The work of the next step's decoding. `None` if no stream is running.
    pub fn decode_work(&self) -> Option<f64> {
        let streams = self
            .running
            .iter()
            .filter(|own| own.is_decoding() && !own.is_paused);
        streams
            .map(|own| self.limits.token_work(own.computed))
            .reduce(|a, b| a + b)
    }

    /// The length of the longest sequence.
    pub fn longest(&self) -> usize {
        self.sequences().map(Sequence::len).max().unwrap_or(0)
    }

    /// What the cache lacks for the next step.
    pub fn shortage(&mut self) -> Shortage {
        self.update_shares();
        let mut rows = self.rows();
        let next = self.ready_to_start().filter(|sequence| {
            let is_admitted = rows.admit(sequence);
            if is_admitted {
                rows.take(sequence);
            }
            is_admitted
        });
        let longest = self.ready_to_start().map(Sequence::len).max();
        self.cache
            .shortage(next.map(Sequence::len), longest.unwrap_or(0))
    }

    fn update_shares(&mut self) {
        let all = self.running.iter().chain(self.waiting.values());
        self.shares
            .update(all.filter(|sequence| !sequence.is_paused));
    }

    /// Each with its draft.
    pub fn running_requests(&mut self) -> impl Iterator<Item = (&mut Request, &mut Vec<u32>)> {
        self.running
            .iter_mut()
            .map(|sequence| (&mut sequence.request, &mut sequence.draft))
    }

    fn find(&mut self, id: u64) -> Option<&mut Sequence> {
        match self.waiting_rank(id) {
            Some(rank) => self.waiting.get_mut(&rank),
            None => self.running.iter_mut().find(|sequence| sequence.id() == id),
        }
    }

    fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().chain(self.waiting.values())
    }

    fn ready_to_start(&self) -> impl Iterator<Item = &Sequence> {
        self.waiting
            .values()
            .filter(|sequence| !sequence.is_paused)
            .filter(|sequence| !self.awaits_parcels(sequence) && !self.awaits_readers(sequence))
    }

    fn room_in_batch(&self) -> usize {
        let active = self
            .running
            .iter()
            .filter(|sequence| !sequence.is_paused)
            .count();
        self.limits.max_batch.saturating_sub(active)
    }

    /// Tries each priority in use, which are few, so that cancelling a whole queue is not
    /// quadratic.
    fn waiting_rank(&self, id: u64) -> Option<Rank> {
        let mut least = i32::MIN;
        loop {
            let (&(priority, _), _) = self.waiting.range((least, 0)..).next()?;
            if self.waiting.contains_key(&(priority, id)) {
                return Some((priority, id));
            }
            least = priority.checked_add(1)?;
        }
    }

    fn emit(&mut self, sequence: u64, kind: EventKind) {
        self.events.push(Event { sequence, kind });
    }

    /// Takes a sequence out of the batch. Its state stays cached until the room is needed.
    fn retire(&mut self, index: usize, store: &mut impl BlockStore) -> Sequence {
        let mut sequence = self.running.remove(index);
        self.cache
            .release(sequence.id(), sequence.prefix(sequence.computed), store);
        sequence.computed = 0;
        sequence.replayed = 0;
        sequence.request.hand_over.rewind();
        sequence.draft.clear();
        for tile in &mut sequence.request.tiles {
            tile.embeddings = None;
        }
        sequence
    }

    fn end(&mut self, index: usize, store: &mut impl BlockStore) {
        let sequence = self.retire(index, store);
        self.ended.push(sequence.request);
    }

    fn preempt(&mut self, index: usize, store: &mut impl BlockStore) {
        let sequence = self.retire(index, store);
        if sequence.has_started {
            self.totals.preemptions += 1;
            self.emit(sequence.id(), EventKind::Preempted);
        }
        self.waiting.insert(sequence.rank(), sequence);
    }
}
