//! Counts the tokens that each API key has had computed, for weighted fair queueing.
//!
//! An account's *virtual time* is those tokens divided by its weight, and the earliest is served first.
//! Accounts exist only while several keys have work, so a key owes nothing for an idle machine.

use std::collections::BTreeMap;

use super::sequence::Sequence;

/// A key that was idle, or wanted less than its share, may run this many tokens ahead of the others.
/// So a short prompt has a step to itself.
const HEAD_START: f64 = 64.0;

/// A priority and an owner. Keys compete only within a priority.
pub(super) type Account = (i32, u64);

#[derive(Default)]
pub(super) struct Shares {
    /// For each priority, the virtual time up to which work has been handed out.
    clocks: BTreeMap<i32, f64>,
    times: BTreeMap<Account, f64>,
}

impl Shares {
    pub fn is_contested(&self) -> bool {
        !self.times.is_empty()
    }

    pub fn time_of(&self, account: Account) -> f64 {
        self.times.get(&account).copied().unwrap_or_default()
    }

    /// Opens and closes accounts to suit the sequences that want work.
    pub fn update<'a>(&mut self, active: impl Iterator<Item = &'a Sequence> + Clone) {
        let mut owners = active.clone().map(|sequence| sequence.request.owner);
        let first = owners.next();
        if owners.all(|owner| Some(owner) == first) {
            return *self = Self::default();
        }
        let mut times = BTreeMap::new();
        for sequence in active {
            let account = sequence.account();
            times.entry(account).or_insert_with(|| {
                let clock = *self.clocks.entry(account.0).or_default();
                let earliest = clock - HEAD_START / sequence.request.weight;
                match self.times.get(&account) {
                    Some(time) => time.max(earliest),
                    None if sequence.has_started => clock,
                    None => earliest,
                }
            });
        }
        // A debt outlasts its key's requests, or a key could shed it between two of them.
        for (account, time) in &self.times {
            if *time > self.clocks[&account.0] {
                times.entry(*account).or_insert(*time);
            }
        }
        self.times = times;
    }

    pub fn charge(&mut self, sequence: &Sequence, tokens: usize) {
        if let Some(time) = self.times.get_mut(&sequence.account()) {
            *time += tokens as f64 / sequence.request.weight;
        }
    }

    pub fn advance_clock(&mut self, priority: i32, time: f64) {
        let clock = self.clocks.entry(priority).or_default();
        *clock = clock.max(time);
    }
}
