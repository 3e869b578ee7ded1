//! Decides what each step computes. It reads no clock and touches no memory of the model.

mod admission;
mod moving;
mod pages;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jitllm_cpu::attention::PAGE_TOKENS;
use jitllm_proto::worker::{
    Counters, Event, Failure, Finish, Preempted, Submit, Token, event::Kind,
};
use pages::Pages;
pub use pages::common_prefix;
use sequence::Rank;
pub use sequence::{Prefix, Sequence};

use crate::grammar::Grammar;

/// However tight the target, prompts advance by this many tokens a step. Beside a decode they are nearly free.
const LEAST_CHUNK: usize = 4;

pub struct Limits {
    /// Sequences in one step; at most `step_tokens`.
    pub width: usize,
    pub step_tokens: usize,
    /// Prompt tokens in one step. More would keep newcomers waiting.
    pub chunk_tokens: usize,
    /// A prompt is never cut, since its tokens see later ones too. Each must fit in `chunk_tokens`.
    pub whole_prompts: bool,
    /// The work of attending to one earlier position, where a token's pass through the weights is 1.
    pub position_work: f64,
    pub prefix_cache: bool,
    pub end_tokens: Vec<u32>,
}

/// The contents of pages, and the slower cache behind them.
pub trait Store {
    fn copy(&mut self, from: u32, to: u32);
    /// Tries to fill `page`, the last that `prefix` reaches into, with more than its first `have` tokens.
    fn restore(&mut self, page: u32, prefix: Prefix, have: usize) -> Restored;
    /// Offers `page`, which stands for the end of `prefix`.
    fn save(&mut self, page: u32, prefix: Prefix);
    /// Notes that the pages of `prefix` were of use.
    fn refresh(&mut self, pages: &[u32], prefix: Prefix);
}

pub enum Restored {
    /// This many of the tokens are now covered.
    UpTo(usize),
    Miss,
    /// This step has spent its time on reading.
    Later,
}

/// Tokens to compute for the running sequence at `index`.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: usize,
    pub len: usize,
}

#[derive(Default)]
pub struct Plan {
    pub shares: Vec<Share>,
    pub decode_work: f64,
    pub prefill_work: f64,
    pub decode_rows: usize,
    /// Why some sequence is left waiting.
    pub is_kv_full: bool,
    pub is_batch_full: bool,
}

/// How many more pages the next step could use.
pub struct Shortage {
    /// To evict nothing from the cache.
    pub wanted: usize,
    /// To keep no sequence waiting.
    pub needed: usize,
    /// For the largest sequence to run even alone.
    pub vital: usize,
}

pub struct Scheduler {
    limits: Limits,
    pages: Pages,
    /// These hold pages. In order of rank.
    running: Vec<Sequence>,
    waiting: BTreeMap<Rank, Sequence>,
    events: Vec<Event>,
    counters: Counters,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        let (running, waiting, events) = Default::default();
        Self {
            limits,
            pages: Pages::default(),
            running,
            waiting,
            events,
            counters: Counters::default(),
        }
    }

    pub fn submit(&mut self, submit: Submit, grammar: Option<Grammar>) {
        let sequence = Sequence::new(submit, grammar);
        self.waiting.insert(sequence.rank(), sequence);
    }

    pub fn cancel(&mut self, id: u64, store: &mut impl Store) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => _ = self.retire(index, store),
            None => _ = self.waiting_rank(id).map(|rank| self.waiting.remove(&rank)),
        }
    }

    pub fn set_paused(&mut self, id: u64, paused: bool) {
        let waiting = self
            .waiting_rank(id)
            .and_then(|rank| self.waiting.get_mut(&rank));
        if let Some(sequence) =
            waiting.or_else(|| self.running.iter_mut().find(|sequence| sequence.id == id))
        {
            sequence.paused = paused;
        }
    }

    /// Tries each priority in use, which are few, so that cancelling a whole queue is not quadratic.
    fn waiting_rank(&self, id: u64) -> Option<Rank> {
        let next_priority =
            |last: &i32| Some(self.waiting.range((last.checked_add(1)?, 0)..).next()?.0.0);
        let priorities =
            std::iter::successors(self.waiting.keys().next().map(|rank| rank.0), next_priority);
        priorities
            .map(|priority| (priority, id))
            .find(|rank| self.waiting.contains_key(rank))
    }

    pub fn has_work(&self) -> bool {
        self.running
            .iter()
            .chain(self.waiting.values())
            .any(|sequence| !sequence.paused)
    }

    pub fn sequence(&self, share: Share) -> &Sequence {
        &self.running[share.index]
    }

    /// The sequences whose logits are changed before sampling.
    pub fn steered(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.running
            .iter_mut()
            .filter(|sequence| sequence.steering.is_some())
    }

    pub fn tell(&mut self, sequence: u64, kind: Kind) {
        self.events.push(Event {
            sequence,
            kind: Some(kind),
        });
    }

    pub fn step_tokens(&self) -> usize {
        self.limits.step_tokens
    }

    pub fn total_pages(&self) -> usize {
        self.pages.total()
    }

    /// Sequences that want work.
    pub fn demand(&self) -> usize {
        self.running
            .iter()
            .chain(self.waiting.values())
            .filter(|sequence| !sequence.paused)
            .count()
    }

    pub fn shortage(&self) -> Shortage {
        let waiting = || self.waiting.values().filter(|sequence| !sequence.paused);
        let next = waiting().take(self.room_in_batch());
        let wanted = self.running.len()
            + next
                .map(|sequence| sequence.pages_needed() + 1)
                .sum::<usize>();
        let vital = waiting()
            .map(Sequence::pages_needed)
            .max()
            .unwrap_or(0)
            .saturating_sub(self.pages.total());
        let [wanted, needed] = [self.pages.free(), self.pages.available()]
            .map(|there| wanted.saturating_sub(there).max(vital));
        Shortage {
            wanted,
            needed,
            vital,
        }
    }

    pub fn add_pages(&mut self, count: usize) {
        self.pages.grow(count);
    }

    /// Cuts the pool down to `count` pages, unless some sequence holds any. Returns how many went.
    pub fn keep_pages(&mut self, count: usize) -> usize {
        let cut = if self.running.is_empty() {
            self.pages.total().saturating_sub(count)
        } else {
            0
        };
        if cut > 0 {
            self.pages.truncate(count);
        }
        cut
    }

    /// Gives up on the sequence that [`Shortage::vital`] is for.
    pub fn fail_largest(&mut self) {
        let waiting = self.waiting.values().filter(|sequence| !sequence.paused);
        if let Some(rank @ (_, sequence)) = waiting
            .max_by_key(|sequence| sequence.pages_needed())
            .map(Sequence::rank)
        {
            self.waiting.remove(&rank);
            self.events.push(Event {
                sequence,
                kind: Some(Kind::Failed(Failure::NoMemory.into())),
            });
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// `others` has the counters that are not the scheduler's.
    pub fn counters(&self, page_bytes: usize, others: Counters) -> Counters {
        let Counters {
            steps,
            joint_steps,
            tokens_generated,
            tokens_prefilled,
            tokens_restored,
            preemptions,
            ..
        } = self.counters;
        Counters {
            live: self.running.len() as u32,
            waiting: self.waiting.len() as u32,
            kv_used_bytes: ((self.pages.total() - self.pages.available()) * page_bytes) as u64,
            kv_cached_bytes: (self.pages.cached() * page_bytes) as u64,
            steps,
            joint_steps,
            tokens_generated,
            tokens_prefilled,
            tokens_restored,
            preemptions,
            ..others
        }
    }

    /// Plans a step. `allowance` gives the prompt work that may run beside so much decoding.
    pub fn schedule(&mut self, store: &mut impl Store, allowance: impl FnOnce(f64) -> f64) -> Plan {
        self.extend_running(store);
        self.admit(store);
        self.restore(store);

        let mut plan = Plan::default();
        let mut prompts = Vec::new();
        let ready = self
            .running
            .iter()
            .enumerate()
            .filter(|(_, sequence)| !sequence.paused && !sequence.restoring);
        // Resumed readers can make the batch wider than admission did.
        for (index, sequence) in ready.take(self.limits.width) {
            if sequence.is_decoding() {
                plan.shares.push(Share { index, len: 1 });
                plan.decode_work += self.token_work(sequence.computed);
            } else {
                prompts.push(Share { index, len: 0 });
            }
        }
        let waits = self
            .waiting
            .values()
            .any(|sequence| !sequence.paused && sequence.leader.is_none());
        plan.is_batch_full = waits && self.room_in_batch() == 0;
        plan.is_kv_full = waits && !plan.is_batch_full;
        plan.decode_rows = plan.shares.len();
        let tokens = self
            .limits
            .chunk_tokens
            .min(self.limits.step_tokens - plan.shares.len());
        let work = if plan.shares.is_empty() {
            f64::INFINITY
        } else {
            allowance(plan.decode_work)
        };
        plan.prefill_work = self.share_out(&mut prompts, tokens, work);
        for share in prompts.into_iter().filter(|share| share.len > 0) {
            let sequence = &mut self.running[share.index];
            if !std::mem::replace(&mut sequence.started, true) {
                self.counters.tokens_restored += sequence.computed as u64;
                self.events.push(Event {
                    sequence: sequence.id,
                    kind: Some(Kind::Started(sequence.computed as u32)),
                });
            }
            plan.shares.push(share);
        }
        plan.shares.sort_unstable_by_key(|share| share.index);
        plan
    }

    /// Shortest first, so that no prompt waits out a longer one. But the oldest has a quarter
    /// before that, so that none starves. Returns the work handed out.
    fn share_out(&self, prompts: &mut [Share], tokens: usize, work: f64) -> f64 {
        prompts.sort_by_key(|share| self.running[share.index].urgency);
        let mut given = 0;
        let mut spent = 0.0;
        let mut give = |share: &mut Share, tokens: usize, work: f64, least: usize| {
            let sequence = &self.running[share.index];
            if self.limits.whole_prompts && given + sequence.remaining() > tokens {
                return;
            }
            while share.len < sequence.remaining() && given < tokens {
                let next = self.token_work(sequence.computed + share.len);
                if spent + next > work && given >= least {
                    break;
                }
                share.len = share.len + 1;
                given = given + 1;
                spent = spent + next;
            }
        };
        if let Some(oldest) = prompts
            .iter_mut()
            .min_by_key(|share| self.running[share.index].id)
        {
            give(
                oldest,
                if self.limits.whole_prompts {
                    tokens
                } else {
                    tokens.div_ceil(4)
                },
                work / 4.0,
                1,
            );
        }
        prompts
            .iter_mut()
            .for_each(|share| give(share, tokens, work, LEAST_CHUNK));
        spent
    }

    fn token_work(&self, position: usize) -> f64 {
        1.0 + position as f64 * self.limits.position_work
    }

    /// Records a step. `sampled` has an entry for each share that reached its sequence's end, in
    /// order: the token, or `None` where the logits were not finite.
    pub fn commit(&mut self, plan: &Plan, mut sampled: Vec<Option<Token>>, store: &mut impl Store) {
        self.counters.steps += 1;
        self.counters.joint_steps += u64::from(plan.shares.len() > 1);
        // Backwards, so that a removal moves no sequence that is still to come.
        for &Share { index, len } in plan.shares.iter().rev() {
            if !self.running[index].is_decoding() {
                self.counters.tokens_prefilled += len as u64;
            }
            self.advance(index, len, store, true);
            let sequence = &mut self.running[index];
            let kind = if sequence.remaining() > 0 {
                Kind::Prefilled(sequence.computed as u32)
            } else if let Some(mut token) = sampled.pop().flatten() {
                self.counters.tokens_generated += u64::from(token.embedding.is_empty());
                sequence.tokens.push(token.id);
                if !sequence.ignore_eos && self.limits.end_tokens.contains(&token.id) {
                    token.set_finish(Finish::EndToken);
                } else if sequence.tokens.len() >= sequence.max_len {
                    token.set_finish(Finish::Length);
                }
                Kind::Token(token)
            } else {
                Kind::Failed(Failure::NotFinite.into())
            };
            let ended = matches!(
                kind,
                Kind::Failed(_)
                    | Kind::Token(Token {
                        finish: Some(_),
                        ..
                    })
            );
            self.events.push(Event {
                sequence: sequence.id,
                kind: Some(kind),
            });
            if ended {
                self.retire(index, store);
            }
        }
    }

    /// Counts `len` more tokens as computed, and offers them for reuse.
    fn advance(&mut self, index: usize, len: usize, store: &mut impl Store, save: bool) {
        let Sequence {
            owner,
            tokens,
            pages,
            computed,
            has_moved,
            ..
        } = &mut self.running[index];
        let first_page = *computed / PAGE_TOKENS;
        *computed += len;
        if !self.limits.prefix_cache || *has_moved {
            return;
        }
        for page in first_page..computed.div_ceil(PAGE_TOKENS) {
            let end = (*computed).min((page + 1) * PAGE_TOKENS);
            self.pages.publish(
                *owner,
                &mut pages[..=page],
                &tokens[page * PAGE_TOKENS..end],
            );
            if save && end % PAGE_TOKENS == 0 {
                store.save(
                    pages[page],
                    Prefix {
                        owner: *owner,
                        tokens: &tokens[..end],
                    },
                );
            }
        }
    }

    /// Takes a sequence out of the batch. Its pages stay in the cache until they are needed.
    fn retire(&mut self, index: usize, store: &mut impl Store) -> Sequence {
        let mut sequence = self.running.remove(index);
        let computed = std::mem::take(&mut sequence.computed);
        if !std::mem::take(&mut sequence.has_moved) && self.limits.prefix_cache {
            if !computed.is_multiple_of(PAGE_TOKENS) {
                store.save(
                    sequence.pages[computed / PAGE_TOKENS],
                    sequence.prefix(computed),
                );
            }
            store.refresh(&sequence.pages, sequence.prefix(computed));
        }
        self.pages.release(&std::mem::take(&mut sequence.pages));
        sequence
    }

    fn preempt(&mut self, index: usize, store: &mut impl Store) {
        let sequence = self.retire(index, store);
        if sequence.started {
            self.counters.preemptions += 1;
            self.events.push(Event {
                sequence: sequence.id,
                kind: Some(Kind::Preempted(Preempted {})),
            });
        }
        self.waiting.insert(sequence.rank(), sequence);
    }

    fn room_in_batch(&self) -> usize {
        self.limits.width.saturating_sub(
            self.running
                .iter()
                .filter(|sequence| !sequence.paused)
                .count(),
        )
    }
}
