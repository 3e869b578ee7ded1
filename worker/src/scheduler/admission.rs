//! Which sequences get room in the cache: growth, preemption, admission and restoring.

use super::Scheduler;
use super::sequence::{Leader, Sequence};
use crate::cache::{BlockStore, PrefixMatch, Restored, common_prefix};

/// Smaller requests may pass one that does not fit this often. Then room is kept for it.
const MAX_OVERTAKES: usize = 16;
/// Bounds the cache lookups of a step while the pool is full. After this many sequences that did
/// not fit, only those get in that fit without any help from the cache.
const MAX_PASSED_OVER: usize = 8;
/// Waiting a step for another sequence's work pays when it saves this many tokens.
const WORTH_WAITING: usize = 16;

impl Scheduler {
    /// Reserves room for the next step of each running sequence, preempting others if need be.
    pub(super) fn reserve_for_running(&mut self, store: &mut impl BlockStore) {
        let mut index = 0;
        while let Some(sequence) = self.running.get(index) {
            if sequence.is_paused || self.cache.reserve(sequence.id(), sequence.len()) {
                index += 1;
                continue;
            }
            let victim = self.last_paused().unwrap_or_else(|| self.least_entitled());
            self.preempt(victim, store);
            if victim < index {
                index -= 1;
            }
        }
    }

    pub(super) fn admit_waiting(&mut self, store: &mut impl BlockStore) {
        for sequence in &mut self.running {
            sequence.urgency = (sequence.request.priority, sequence.remaining());
        }
        let mut rows = self.rows();
        if rows.are_all_taken() {
            return;
        }
        let mut passed_over = Vec::new();
        for rank in self.admission_order() {
            let is_blocked = passed_over
                .iter()
                .any(|rank| self.waiting[rank].times_overtaken >= MAX_OVERTAKES);
            if rows.are_all_taken() || is_blocked {
                break;
            }
            // The room that comes free is kept for the key whose turn it is, though not from a key
            // that runs nothing.
            let account = self.waiting[&rank].account();
            let is_anothers_turn = passed_over.first().is_some_and(|first| {
                let other = self.waiting[first].account();
                other.0 == account.0 && self.is_later(account, other) && rows.has_any(account)
            });
            let next = &self.waiting[&rank];
            if is_anothers_turn || !rows.admit(next) || self.awaits_readers(next) {
                continue;
            }
            let len = self.waiting[&rank].len();
            if passed_over.len() >= MAX_PASSED_OVER
                && !self.cache.has_room(&PrefixMatch::default(), len)
            {
                continue;
            }
            let Some(mut sequence) = self.waiting.remove(&rank) else {
                continue;
            };
            if self.waits_for_leader(&mut sequence) {
                self.waiting.insert(rank, sequence);
            } else if let Some(found) = self.make_room(&mut sequence, store) {
                rows.take(&sequence);
                self.start(sequence, &found, store);
                for rank in &passed_over {
                    self.waiting
                        .entry(*rank)
                        .and_modify(|waiting| waiting.times_overtaken += 1);
                }
            } else {
                self.waiting.insert(rank, sequence);
                passed_over.push(rank);
            }
        }
    }

    /// Continues newcomers from the disk cache, until it misses or this step's time is spent.
    pub(super) fn restore_from_disk(&mut self, store: &mut impl BlockStore) {
        for sequence in &mut self.running {
            while sequence.is_restoring && !sequence.request.hand_over.is_receiving() {
                match self
                    .cache
                    .restore(sequence.id(), sequence.reusable(), store)
                {
                    Restored::UpTo(covered) => sequence.computed = covered,
                    Restored::Miss => sequence.is_restoring = false,
                    Restored::Later => break,
                }
            }
        }
    }

    fn last_paused(&self) -> Option<usize> {
        self.running.iter().rposition(|sequence| sequence.is_paused)
    }

    /// Whether a running sequence is about to compute the start of this one, so that a burst with
    /// one prefix computes it once. The leader takes on its follower's urgency.
    fn waits_for_leader(&mut self, sequence: &mut Sequence) -> bool {
        if sequence
            .leader
            .and_then(|leader| self.unfinished(leader))
            .is_none()
        {
            sequence.leader = self.find_leader(sequence);
        }
        let Some(leader) = sequence.leader else {
            return false;
        };
        let Some(index) = self.unfinished(leader) else {
            return false;
        };
        self.cache.add_checkpoint(leader.id, leader.shared_tokens);
        let running = &mut self.running[index];
        let urgency = (sequence.request.priority, sequence.len() - running.computed);
        running.urgency = running.urgency.min(urgency);
        true
    }

    /// The leader's index, if it is still on its way through the shared tokens.
    fn unfinished(&self, leader: Leader) -> Option<usize> {
        self.running.iter().position(|running| {
            running.id() == leader.id
                && !running.is_paused
                && running.computed < leader.shared_tokens
        })
    }

    fn find_leader(&self, sequence: &Sequence) -> Option<Leader> {
        if !self.cache.reuses_prefixes() {
            return None;
        }
        let wanted = sequence.reusable();
        let prefilling = self.running.iter().filter(|running| {
            running.request.owner == wanted.owner
                && !running.is_paused
                && running.computed < running.request.prompt_len
        });
        let candidates = prefilling.map(|running| Leader {
            id: running.id(),
            shared_tokens: common_prefix(&running.request.tokens, wanted.tokens),
        });
        let best = candidates.max_by_key(|leader| leader.shared_tokens)?;
        let saved = best
            .shared_tokens
            .saturating_sub(self.cache.match_prefix(wanted).reusable);
        let is_whole = best.shared_tokens == wanted.tokens.len();
        (saved >= WORTH_WAITING || saved > 1 && is_whole).then_some(best)
    }

    /// What the cache has of a sequence, if there is room for the rest. Paused sequences give way,
    /// and then those of a key that is over its share.
    fn make_room(
        &mut self,
        sequence: &mut Sequence,
        store: &mut impl BlockStore,
    ) -> Option<PrefixMatch> {
        if !self.cache.could_hold(sequence.len()) {
            return None;
        }
        let mut giving_way = None;
        loop {
            let mut found = self.cache.match_prefix(sequence.reusable());
            if let Some(start) = self
                .limits
                .tiles
                .doubtful_tile(&sequence.request, found.reusable)
            {
                found = self.cache.match_prefix(sequence.prefix(start));
            }
            if self.cache.has_room(&found, sequence.len()) {
                return Some(found);
            }
            let victim = self.last_paused().or_else(|| {
                if sequence.may_displace {
                    giving_way = self.giving_way_to(sequence);
                    sequence.may_displace = giving_way.is_none();
                }
                self.newest_of(giving_way?)
            });
            self.preempt(victim?, store);
        }
    }

    fn start(&mut self, mut sequence: Sequence, found: &PrefixMatch, store: &mut impl BlockStore) {
        let all = sequence.prefix(sequence.len());
        self.cache.admit(
            sequence.id(),
            all,
            &sequence.request.fork_points,
            found,
            store,
        );
        sequence.computed = found.reusable;
        sequence.matched = found.matched;
        sequence.urgency = (sequence.request.priority, sequence.remaining());
        sequence.is_restoring =
            self.cache.reuses_prefixes() || sequence.request.hand_over.is_receiving();
        sequence.times_overtaken = 0;
        sequence.may_displace = false;
        sequence.leader = None;
        self.note_export_started(&sequence);
        let index = self
            .running
            .partition_point(|other| other.rank() < sequence.rank());
        self.running.insert(index, sequence);
    }
}
