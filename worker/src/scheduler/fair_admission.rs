//! Shares the batch's rows and the KV pool between API keys, by their weights.

use std::collections::BTreeMap;

use super::Scheduler;
use super::sequence::{Rank, Sequence};
use super::shares::Account;

/// What an account's running sequences hold.
#[derive(Clone, Copy, Default)]
struct Usage {
    weight: f64,
    rows: usize,
    tokens: usize,
}

impl Usage {
    fn add(&mut self, sequence: &Sequence) {
        self.weight = sequence.request.weight;
        self.rows += 1;
        self.tokens += sequence.len();
    }

    fn weighted_rows(self) -> f64 {
        self.rows as f64 / self.weight
    }

    fn weighted_tokens(self) -> f64 {
        self.tokens as f64 / self.weight
    }
}

/// Says which sequences may join the batch.
pub(super) struct Rows {
    free: usize,
    /// Empty while one key has the worker to itself.
    usages: BTreeMap<Account, Usage>,
}

impl Rows {
    /// A key that has less than its share may join a full batch, whose sequences then take turns.
    pub fn admit(&self, sequence: &Sequence) -> bool {
        if self.free > 0 {
            return true;
        }
        let account = sequence.account();
        let mut own = self.usages.get(&account).copied().unwrap_or_default();
        own.add(sequence);
        let mut rivals = self.usages.range((account.0, 0)..);
        rivals.any(|(other, usage)| {
            other.1 != account.1 && (own.rows == 1 || own.weighted_rows() <= usage.weighted_rows())
        })
    }

    pub fn take(&mut self, sequence: &Sequence) {
        self.free = self.free.saturating_sub(1);
        if !self.usages.is_empty() {
            let usage = self.usages.entry(sequence.account()).or_default();
            usage.add(sequence);
        }
    }

    pub fn has_any(&self, account: Account) -> bool {
        self.usages.contains_key(&account)
    }

    pub fn are_all_taken(&self) -> bool {
        self.free == 0 && self.usages.is_empty()
    }
}

impl Scheduler {
    fn usages(&self) -> BTreeMap<Account, Usage> {
        let mut usages = BTreeMap::<_, Usage>::new();
        if self.shares.is_contested() {
            for sequence in self.running.iter().filter(|own| !own.is_paused) {
                usages.entry(sequence.account()).or_default().add(sequence);
            }
        }
        usages
    }

    pub(super) fn rows(&self) -> Rows {
        Rows {
            free: self.room_in_batch(),
            usages: self.usages(),
        }
    }

    /// By priority, and then by the virtual time at which each could begin.
    pub(super) fn admission_order(&self) -> Vec<Rank> {
        if !self.shares.is_contested() {
            return self.ready_to_start().map(Sequence::rank).collect();
        }
        let mut times = BTreeMap::new();
        let mut order = Vec::new();
        for sequence in self.ready_to_start() {
            let account = sequence.account();
            let time = times.entry(account).or_insert(self.shares.time_of(account));
            order.push((sequence.rank(), *time));
            *time += sequence.len() as f64 / sequence.request.weight;
        }
        order.sort_by(|(a, own), (b, other)| a.0.cmp(&b.0).then(own.total_cmp(other)));
        order.into_iter().map(|(rank, _)| rank).collect()
    }

    pub(super) fn newest_of(&self, account: Account) -> Option<usize> {
        self.running
            .iter()
            .rposition(|own| own.account() == account)
    }

    /// Whether an account is served after another.
    pub(super) fn is_later(&self, account: Account, other: Account) -> bool {
        let place = |account: Account| (account.0, self.shares.time_of(account));
        place(account) > place(other)
    }

    /// The index of the sequence to preempt when a running one cannot grow.
    pub(super) fn least_entitled(&self) -> usize {
        let last = self.running.len() - 1;
        let priority = self.running[last].request.priority;
        let usages = self.usages();
        let largest = usages
            .range((priority, 0)..)
            .max_by(|(_, a), (_, b)| a.weighted_tokens().total_cmp(&b.weighted_tokens()));
        let newest = largest.and_then(|(account, _)| self.newest_of(*account));
        newest.unwrap_or(last)
    }

    /// The account whose sequences give up their KV for this one. It must have had more work, and
    /// keep its own share of the pool.
    pub(super) fn giving_way_to(&self, sequence: &Sequence) -> Option<Account> {
        let account = sequence.account();
        let mut usages = self.usages();
        let mut own = usages.remove(&account).unwrap_or_default();
        own.add(sequence);
        usages.retain(|other, _| other.1 != account.1 && self.is_later(*other, account));
        let (other, mut theirs) = usages
            .into_iter()
            .max_by(|(_, a), (_, b)| a.weighted_tokens().total_cmp(&b.weighted_tokens()))?;
        theirs.tokens = theirs.tokens.checked_sub(sequence.len())?;
        (own.rows == 1 || own.weighted_tokens() <= theirs.weighted_tokens()).then_some(other)
    }
}
