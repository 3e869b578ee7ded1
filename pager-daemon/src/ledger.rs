//! Who holds how much of the budget. Memory is entered here before it is allocated.

use std::collections::HashMap;

use jitllm_container::Digest;

/// `W` is the memory itself, which goes when its entry does.
struct Weights<W> {
    bytes: u64,
    memory: W,
    last_used: u64,
}

#[derive(Default)]
struct Session {
    lease: Option<Digest>,
    reserved: u64,
}

pub struct Ledger<W> {
    budget: u64,
    models: HashMap<Digest, Weights<W>>,
    sessions: HashMap<u64, Session>,
    clock: u64,
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    NoSession,
    NoRoom { spendable: u64 },
}

impl<W: Clone + Default> Ledger<W> {
    pub fn new(budget: u64) -> Self {
        Self { budget, models: HashMap::new(), sessions: HashMap::new(), clock: 0 }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn reserved(&self) -> u64 {
        self.sessions.values().map(|session| session.reserved).sum()
    }

    /// Free memory, plus cached weights that nobody leases.
    pub fn spendable(&self) -> u64 {
        let leased = self.models.iter().filter(|(digest, _)| self.is_leased(**digest));
        self.budget - self.reserved() - leased.map(|(_, weights)| weights.bytes).sum::<u64>()
    }

    pub fn models(&self) -> impl Iterator<Item = (Digest, &W)> {
        self.models.iter().map(|(digest, weights)| (*digest, &weights.memory))
    }

    pub fn is_leased(&self, digest: Digest) -> bool {
        self.sessions.values().any(|session| session.lease == Some(digest))
    }

    pub fn begin_session(&mut self) -> u64 {
        self.clock += 1;
        self.sessions.insert(self.clock, Session::default());
        self.clock
    }

    /// The session's weights stay cached until their room is needed.
    pub fn end_session(&mut self, session: u64) {
        self.clock += 1;
        let lease = self.sessions.remove(&session).and_then(|session| session.lease);
        if let Some(weights) = lease.and_then(|digest| self.models.get_mut(&digest)) {
            weights.last_used = self.clock;
        }
    }

    /// Leases a model's weights, cached or still to be read, and reserves `extra` beside them.
    pub fn lease(&mut self, session: u64, digest: Digest, bytes: u64, extra: u64) -> Result<W, Refusal> {
        let spendable = self.spendable();
        if extra.saturating_add(if self.is_leased(digest) { 0 } else { bytes }) > spendable {
            return Err(Refusal::NoRoom { spendable });
        }
        let holder = self.sessions.get_mut(&session).ok_or(Refusal::NoSession)?;
        (holder.lease, holder.reserved) = (Some(digest), holder.reserved + extra);
        let weights = self.models.entry(digest).or_insert_with(|| Weights {
            bytes,
            memory: W::default(),
            last_used: 0,
        });
        let memory = weights.memory.clone();
        self.evict_to_budget();
        Ok(memory)
    }

    /// Grants as many of `units` as there is room for.
    pub fn reserve(&mut self, session: u64, unit_bytes: u64, units: u64) -> Result<u64, Refusal> {
        let granted = units.min(self.spendable() / unit_bytes.max(1));
        self.sessions.get_mut(&session).ok_or(Refusal::NoSession)?.reserved += granted * unit_bytes;
        self.evict_to_budget();
        Ok(granted)
    }

    fn evict_to_budget(&mut self) {
        while self.reserved() + self.models.values().map(|weights| weights.bytes).sum::<u64>() > self.budget {
            let cached = self.models.iter().filter(|(digest, _)| !self.is_leased(**digest));
            let Some((&oldest, _)) = cached.min_by_key(|(_, weights)| weights.last_used) else { return };
            self.models.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leased_weights_are_counted_once_and_only_unleased_ones_make_way() {
        let mut ledger = Ledger::<()>::new(100);
        let [a, twin, b] = [(); 3].map(|()| ledger.begin_session());
        ledger.lease(a, Digest(1), 60, 5).unwrap();
        ledger.lease(twin, Digest(1), 60, 5).unwrap();
        assert_eq!(ledger.lease(b, Digest(2), 35, 0), Err(Refusal::NoRoom { spendable: 30 }));
        assert_eq!(ledger.reserve(a, 8, 10), Ok(3));

        ledger.end_session(a);
        ledger.end_session(twin);
        ledger.lease(b, Digest(2), 35, 0).unwrap();
        assert_eq!(ledger.models().count(), 2, "the first model stays cached");
        assert_eq!(ledger.reserve(b, 10, 1), Ok(1));
        assert_eq!(ledger.models().map(|(digest, ())| digest).collect::<Vec<_>>(), [Digest(2)]);
    }
}
