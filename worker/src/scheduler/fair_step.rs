//! Divides a step between API keys, token by token, in the order of their virtual times.

use std::collections::{BTreeMap, VecDeque};

use super::Scheduler;
use super::plan::{Prefill, ScheduledSeq};
use super::shares::Account;

/// A key that is far ahead still gets a token in so many steps, so that its streams never freeze.
const MOST_SKIPPED_STEPS: u64 = 8;

/// What one key runs in a step.
#[derive(Default)]
pub(super) struct Portion {
    pub decodes: Vec<ScheduledSeq>,
    pub prompts: Vec<ScheduledSeq>,
    /// The most that its prompts get.
    pub prompt_work: f64,
}

/// What one key could run in a step, and what it has been given so far.
#[derive(Default)]
struct Bid {
    weight: f64,
    time: f64,
    /// Those that have waited longest come first.
    decodes: VecDeque<ScheduledSeq>,
    prompt_tokens: usize,
    /// The work of each of those.
    token_work: f64,
    granted_tokens: usize,
    granted: Portion,
    /// It can take no more in this step.
    is_shut_out: bool,
}

impl Bid {
    /// Its streams and its prompts each get the same part of what they ask for.
    fn prefers_prompt(&self, prompt_tokens: usize) -> bool {
        let decoded = self.granted.decodes.len();
        self.granted_tokens * (decoded + self.decodes.len()) <= decoded * prompt_tokens
    }

    fn grant_decode(&mut self, room: &mut Room) {
        room.rows -= 1;
        self.granted.decodes.extend(self.decodes.pop_front());
    }
}

/// What is left of a step.
struct Room {
    rows: usize,
    prefill: Prefill,
    /// The step ends only after this many more tokens, since a smaller one wastes the machine.
    least_tokens: usize,
}

impl Scheduler {
    /// Returns the portions in the order in which they are served.
    pub(super) fn divide_step(
        &mut self,
        ready: Vec<ScheduledSeq>,
        budget: Prefill,
    ) -> Vec<Portion> {
        let mut bids = Vec::from_iter(self.collect_bids(ready, budget));
        bids.sort_by(|(a, own), (b, other)| a.0.cmp(&b.0).then(own.time.total_cmp(&other.time)));
        let prompting = bids.iter().rfind(|(_, bid)| bid.prompt_tokens > 0);
        let last_with_prompt = prompting.map(|(account, _)| account.0);
        let rows = self.limits.efficient_rows.min(self.limits.max_batch);
        let mut room = Room {
            rows: self.limits.max_batch,
            prefill: budget,
            // A prompt's tokens need no logits, so more of them fit in the same time.
            least_tokens: rows * (1 + usize::from(last_with_prompt.is_some())),
        };
        for level in bids.chunk_by_mut(|a, b| a.0.0 == b.0.0) {
            let priority = level[0].0.0;
            // A quarter is kept for worse priorities, so that no prompt starves.
            let kept = match last_with_prompt > Some(priority) {
                true => room.prefill.tokens / 4,
                false => 0,
            };
            room.prefill.tokens -= kept;
            let reached = self.serve_level(level, &mut room);
            room.prefill.tokens += kept;
            // A key that is kept waiting is owed what the others get meanwhile.
            let waiting = self.ready_to_start().map(|sequence| sequence.account());
            let waiting = waiting.filter(|account| account.0 == priority);
            let clock = waiting.fold(reached, |clock, own| clock.min(self.shares.time_of(own)));
            self.shares.advance_clock(priority, clock);
        }
        bids.into_iter().map(|(_, bid)| bid.granted).collect()
    }

    fn collect_bids(
        &self,
        mut ready: Vec<ScheduledSeq>,
        budget: Prefill,
    ) -> BTreeMap<Account, Bid> {
        ready.sort_by_key(|scheduled| self.running[scheduled.index].last_step);
        let mut bids = BTreeMap::new();
        for scheduled in ready {
            let sequence = &self.running[scheduled.index];
            let bid = bids.entry(sequence.account()).or_insert_with(|| Bid {
                weight: sequence.request.weight,
                time: self.shares.time_of(sequence.account()),
                ..Bid::default()
            });
            if sequence.is_decoding() {
                bid.decodes.push_back(scheduled);
            } else if let tokens @ 1.. = self.runnable_tokens(&scheduled, budget) {
                bid.prompt_tokens += tokens;
                let work = self
                    .limits
                    .token_work(sequence.computed + tokens.min(budget.tokens));
                bid.token_work = bid.token_work.max(work);
                bid.granted.prompts.push(scheduled);
            }
        }
        bids.retain(|_, bid| bid.prompt_tokens > 0 || !bid.decodes.is_empty());
        bids
    }

    /// Serves the keys of one priority until the one whose turn it is wants no more. Returns the
    /// virtual time that it has reached.
    fn serve_level(&self, bids: &mut [(Account, Bid)], room: &mut Room) -> f64 {
        for (_, bid) in &mut *bids {
            let latest = bid.decodes.back().map(|own| &self.running[own.index]);
            if latest.is_some_and(|own| own.last_step + MOST_SKIPPED_STEPS <= self.totals.steps)
                && room.rows > 0
            {
                bid.grant_decode(room);
                bid.time += 1.0 / bid.weight;
            }
        }
        let mut reached = f64::MIN;
        let mut is_turn_over = false;
        while !is_turn_over || room.least_tokens > 0 {
            let open = bids.iter_mut().map(|(_, bid)| bid);
            let open = open.filter(|bid| !bid.is_shut_out);
            let Some(bid) = open.min_by(|a, b| a.time.total_cmp(&b.time)) else {
                break;
            };
            if self.grant_token(bid, room) {
                reached = bid.time;
                bid.time += 1.0 / bid.weight;
                room.least_tokens = room.least_tokens.saturating_sub(1);
            } else {
                bid.is_shut_out = true;
                is_turn_over |= room.rows > 0 && reached > f64::MIN;
            }
        }
        reached
    }

    /// False if the key can take no more.
    fn grant_token(&self, bid: &mut Bid, room: &mut Room) -> bool {
        let is_first = bid.granted_tokens == 0;
        let may_prompt = bid.granted_tokens < bid.prompt_tokens
            && room.prefill.tokens > 0
            && (is_first && room.rows > 0 || !is_first && room.prefill.work > 0.0);
        let may_decode = room.rows > 0 && !bid.decodes.is_empty();
        let wanted = bid.prompt_tokens.min(self.limits.chunk_tokens);
        if may_prompt && (!may_decode || bid.prefers_prompt(wanted)) {
            room.rows -= usize::from(is_first);
            room.prefill.tokens -= 1;
            room.prefill.work -= bid.token_work;
            bid.granted_tokens += 1;
            bid.granted.prompt_work += bid.token_work;
            return true;
        }
        if may_decode {
            bid.grant_decode(room);
        }
        may_decode
    }
}
