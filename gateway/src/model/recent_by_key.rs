//! Keeps each key's recent prompts apart, or a reply would tell of other keys' prompts.

use std::collections::{BTreeMap, HashMap};

use super::recent_prompts::{PromptOverlap, RecentPrompts};
use crate::memory::account::Memory;
use crate::memory::charge::Charge;
use crate::memory::ledger::Purpose;

/// A model's prompts get one part in this many of the gateway's memory.
const MEMORY_SHARE: usize = 32;

#[derive(Default)]
pub struct RecentByKey {
    /// Each has the number of its last use.
    owners: HashMap<u64, (u64, RecentPrompts)>,
    by_last_use: BTreeMap<u64, u64>,
    uses: u64,
    bytes: usize,
    charge: Option<Charge>,
}

impl RecentByKey {
    /// When room is short, the key that was seen longest ago is forgotten.
    pub fn compare_and_add(
        &mut self,
        owner: u64,
        id: &str,
        prompt: &[u32],
        memory: &Memory,
    ) -> PromptOverlap {
        let mut recent = self.remove(owner).unwrap_or_default();
        let overlap = recent.compare_and_add(id, prompt);
        self.uses += 1;
        self.bytes += recent.bytes();
        self.by_last_use.insert(self.uses, owner);
        self.owners.insert(owner, (self.uses, recent));

        let most_bytes = memory.usage().limit_bytes / MEMORY_SHARE;
        let new_charge = || Charge::new(&memory.open_account(), Purpose::Work);
        let mut charge = self.charge.take().unwrap_or_else(new_charge);
        while (self.bytes > most_bytes || charge.try_grow_to(self.bytes).is_err())
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.remove(oldest);
        }
        charge.shrink_to(self.bytes);
        self.charge = Some(charge);
        overlap
    }

    fn remove(&mut self, owner: u64) -> Option<RecentPrompts> {
        let (last_use, recent) = self.owners.remove(&owner)?;
        self.by_last_use.remove(&last_use);
        self.bytes -= recent.bytes();
        Some(recent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_keys_take_a_bounded_share_and_a_busy_one_is_kept() {
        let limit = 128 << 20;
        let memory = Memory::new(limit);
        let idle = memory.usage().used_bytes;
        let mut recent = RecentByKey::default();
        let prompt = Vec::from_iter(0..1000);
        let mut is_known = |owner| {
            let overlap = recent.compare_and_add(owner, "", &prompt, &memory);
            overlap.closest.is_some()
        };
        assert!(!is_known(0));
        for owner in 1..1000 {
            assert!(!is_known(owner));
            assert!(owner % 50 != 0 || is_known(0));
        }
        assert!(!is_known(1));
        let used = memory.usage().used_bytes - idle;
        assert!((limit / 64..=limit / MEMORY_SHARE).contains(&used));
    }
}
