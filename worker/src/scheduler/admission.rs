//! Who gets KV pages: growth, preemption, admission and restoring.

use jitllm_cpu::attention::PAGE_TOKENS;

use super::pages::{Match, common_prefix};
use super::{Restored, Scheduler, Sequence, Store};

/// Smaller requests may pass one that does not fit this often. Then room is kept for it.
const MOST_OVERTAKES: usize = 16;
/// Bounds the cache lookups of a step while the pool is full. Past it, only those that need no cache get in.
const MOST_MISFITS: usize = 8;
/// Waiting a step for another sequence's work pays when it saves this many tokens.
const WORTH_WAITING: usize = 16;

impl Scheduler {
    /// Gives each running sequence the page for its next token, preempting others if need be.
    pub(super) fn extend_running(&mut self, store: &mut impl Store) {
        let short = |sequence: &Sequence| {
            !sequence.paused && sequence.pages.len() < sequence.pages_needed()
        };
        while let Some(index) = self.running.iter().position(short) {
            match self.pages.allocate() {
                Some(page) => self.running[index].pages.push(page),
                None => self.preempt(
                    self.paused_holder().unwrap_or(self.running.len() - 1),
                    store,
                ),
            }
        }
    }

    fn paused_holder(&self) -> Option<usize> {
        self.running.iter().rposition(|sequence| sequence.paused)
    }

    pub(super) fn admit(&mut self, store: &mut impl Store) {
        for sequence in &mut self.running {
            sequence.urgency = (sequence.priority, sequence.remaining());
        }
        let mut room = self.room_in_batch();
        if room == 0 {
            return;
        }
        let mut misfits = Vec::new();
        let ranks: Vec<_> = self
            .waiting
            .values()
            .filter(|sequence| !sequence.paused)
            .map(Sequence::rank)
            .collect();
        for rank in ranks {
            let blocked = misfits
                .iter()
                .any(|rank| self.waiting[rank].overtaken >= MOST_OVERTAKES);
            if room == 0 || blocked {
                break;
            }
            let fits_uncached =
                self.waiting[&rank].pages_needed() + self.running.len() <= self.pages.available();
            if misfits.len() >= MOST_MISFITS && !fits_uncached {
                continue;
            }
            let Some(mut sequence) = self.waiting.remove(&rank) else {
                continue;
            };
            if self.follows_leader(&mut sequence) {
                self.waiting.insert(rank, sequence);
            } else if let Some(found) = self.make_room(&sequence, store) {
                self.start(sequence, found, store);
                room -= 1;
                for rank in &misfits {
                    self.waiting
                        .entry(*rank)
                        .and_modify(|misfit| misfit.overtaken += 1);
                }
            } else {
                self.waiting.insert(rank, sequence);
                misfits.push(rank);
            }
        }
    }

    /// Whether a running sequence is about to compute the start of this one, so that a burst with one
    /// prefix computes it once. The leader takes on its follower's urgency.
    fn follows_leader(&mut self, sequence: &mut Sequence) -> bool {
        let still_ahead = |(id, shared): (u64, usize)| {
            self.running
                .iter()
                .position(|leader| leader.id == id && !leader.paused && leader.computed < shared)
        };
        if self.limits.prefix_cache && sequence.leader.and_then(still_ahead).is_none() {
            let prefilling = self.running.iter().filter(|leader| {
                leader.owner == sequence.owner
                    && !leader.paused
                    && leader.computed < leader.prompt_len
            });
            let best = prefilling
                .map(|leader| {
                    (
                        leader.id,
                        common_prefix(&leader.tokens, sequence.reusable().tokens),
                    )
                })
                .max_by_key(|(_, shared)| *shared);
            sequence.leader = best.filter(|(_, shared)| {
                let saved = shared.saturating_sub(self.pages.find(sequence.reusable()).tokens());
                saved >= WORTH_WAITING || saved > 1 && *shared == sequence.reusable().tokens.len()
            });
        }
        let Some(index) = sequence.leader.and_then(still_ahead) else {
            return false;
        };
        let leader = &mut self.running[index];
        leader.urgency = leader
            .urgency
            .min((sequence.priority, sequence.tokens.len() - leader.computed));
        true
    }

    /// What the cache has of a sequence, if there is room for the rest. Stalled readers give way.
    fn make_room(&mut self, sequence: &Sequence, store: &mut impl Store) -> Option<Match> {
        if sequence.pages_needed() > self.pages.total() {
            return None;
        }
        loop {
            let found = self.pages.find(sequence.reusable());
            let held = found
                .full
                .iter()
                .filter(|page| self.pages.holders(**page) > 0)
                .count();
            // A spare page for each running sequence, or the newcomer would soon be preempted.
            if sequence.pages_needed() - held + self.running.len() <= self.pages.available() {
                return Some(found);
            }
            self.preempt(self.paused_holder()?, store);
        }
    }

    fn start(&mut self, mut sequence: Sequence, found: Match, store: &mut impl Store) {
        found.full.iter().for_each(|page| self.pages.hold(*page));
        sequence.computed = found.full.len() * PAGE_TOKENS;
        sequence.pages.clone_from(&found.full);
        let missing = sequence.pages_needed() - found.full.len();
        // These may evict the partly matching page, but nothing overwrites it before the copy.
        sequence
            .pages
            .extend(std::iter::from_fn(|| self.pages.allocate()).take(missing));
        if let Some((page, _)) = found.partial {
            store.copy(page, sequence.pages[found.full.len()]);
        }
        sequence.urgency = (sequence.priority, sequence.tokens.len() - found.tokens());
        sequence.restoring = self.limits.prefix_cache;
        sequence.overtaken = 0;
        sequence.leader = None;
        let index = self
            .running
            .partition_point(|other| other.rank() < sequence.rank());
        self.running.insert(index, sequence);
        self.advance(index, found.partial.map_or(0, |(_, len)| len), store, false);
    }

    /// Continues newcomers from the slower cache, a page at a time, until it misses.
    pub(super) fn restore(&mut self, store: &mut impl Store) {
        for index in 0..self.running.len() {
            while let sequence = &mut self.running[index]
                && sequence.restoring
            {
                let have = sequence.computed;
                let page = sequence.computed / PAGE_TOKENS;
                let end = sequence
                    .reusable()
                    .tokens
                    .len()
                    .min((page + 1) * PAGE_TOKENS);
                let restored = if have < end {
                    store.restore(sequence.pages[page], sequence.prefix(end), have)
                } else {
                    Restored::Miss
                };
                match restored {
                    Restored::UpTo(covered) => {
                        sequence.restoring = covered == end;
                        self.advance(index, covered - have, store, false);
                    }
                    Restored::Miss => sequence.restoring = false,
                    Restored::Later => break,
                }
            }
        }
    }
}
