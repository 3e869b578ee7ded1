//! What operators ask of the ledger: the budgets, changes to them, and what a change would do.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use jitllm_paging::total;
use jitllm_proto::pager::{ModelStats, PlaceRequest, StatsReply, WeightLimits};
use tonic::Status;

use super::session::Resident;
use super::{Ledger, Model, Wish, present_demand};

impl Ledger {
    pub fn stats(&self) -> StatsReply {
        self.describe(&self.allotted())
    }

    fn allotted(&self) -> BTreeMap<u64, u64> {
        self.models
            .iter()
            .map(|(key, model)| (*key, model.allotted))
            .collect()
    }

    fn describe(&self, shares: &BTreeMap<u64, u64>) -> StatsReply {
        let in_use = shares
            .iter()
            .filter(|(key, _)| self.residents_of(**key).next().is_some());
        let spendable_bytes = self
            .room_for_weights()
            .saturating_sub(in_use.map(|(_, share)| share).sum());
        let describe = |(key, model): (&u64, &Model)| {
            let geometry = model.store.geometry();
            let mut stats = model.store.stats();
            if shares[key] != model.granted {
                stats.read_bytes_per_token = geometry.read_per_token(&geometry.plan(shares[key]));
            }
            let demands = self
                .residents_of(*key)
                .map(|resident| resident.lease_table.activity().recent_demand);
            ModelStats {
                // A stated budget is the model's own only as far as there is room for it.
                budget_bytes: self
                    .stated_budget(*key)
                    .unwrap_or(u64::MAX)
                    .min(shares[key] + spendable_bytes),
                recent_demand_seconds: demands.sum(),
                ..stats
            }
        };
        // Newest first, since a file that failed may be here twice.
        let models: Vec<_> = self.models.iter().rev().map(describe).collect();
        StatsReply {
            pid: std::process::id(),
            budget_bytes: self.budget,
            resident_bytes: models.iter().map(|model| model.resident_bytes).sum(),
            reserved_bytes: self
                .residents
                .values()
                .map(|resident| resident.reserved)
                .sum(),
            spendable_bytes,
            models,
            devices: self.describe_devices(),
            ..StatsReply::default()
        }
    }

    /// Returns the terms that were replaced.
    fn set_terms(&mut self, changes: HashMap<u64, WeightLimits>) -> HashMap<u64, WeightLimits> {
        let swap = |(session, terms)| {
            Some((
                session,
                std::mem::replace(&mut self.residents.get_mut(&session)?.wish.terms, terms),
            ))
        };
        changes.into_iter().filter_map(swap).collect()
    }

    /// Returns the budgets that follow.
    pub fn place(
        &mut self,
        PlaceRequest {
            changes,
            rebalance,
            dry_run,
        }: PlaceRequest,
    ) -> Result<StatsReply, Status> {
        let before = self.set_terms(changes);
        let check = |session: &u64| {
            let wish = &self.residents[session].wish;
            let reserved = self.residents[session].lasting_claim(self.budget).reserved;
            self.check_room(wish, reserved, |other, resident| {
                other != *session && resident.wish.is_firm()
            })
        };
        if let Err(refusal) = before.keys().try_for_each(check) {
            self.set_terms(before);
            return Err(refusal);
        }
        let allotted = self.allotted();
        let shares = if rebalance {
            self.set_allotted(
                &self.shares(|resident| resident.lease_table.activity().recent_demand),
            );
            self.shares(|resident| {
                if resident.lease_table.activity().sequences > 0 {
                    present_demand(resident)
                } else {
                    0.0
                }
            })
        } else {
            self.shares(present_demand)
        };
        let reply = self.describe(&shares);
        self.set_allotted(if dry_run { &allotted } else { &shares });
        if dry_run {
            self.set_terms(before);
        } else if rebalance {
            self.residents
                .values_mut()
                .for_each(|resident| resident.rebalanced_at = Some(Instant::now()));
        }
        Ok(reply)
    }

    /// Whether every model has given back what is no longer its own.
    pub fn has_shrunk(&self) -> bool {
        self.models
            .values()
            .all(|model| model.store.committed_bytes() <= model.allotted)
    }

    /// The budget that a wish would have while it alone is busy.
    pub fn predict(&self, mut wish: Wish, session: Option<u64>) -> Result<u64, Status> {
        let resident = session.and_then(|session| self.residents.get(&session));
        let reserved = resident.map_or(wish.fixed_bytes, |resident| {
            resident.lasting_claim(self.budget).reserved
        });
        wish.fixed_bytes = resident.map_or(wish.fixed_bytes, |resident| resident.wish.fixed_bytes);
        let stays = |other, resident: &Resident| Some(other) != session && resident.wish.is_firm();
        self.check_room(&wish, reserved, |other, resident| {
            stays(other, resident) && (session.is_some() || resident.wish.terms.pin)
        })?;
        let twins = self
            .residents
            .iter()
            .filter(|(other, twin)| Some(**other) != session && twin.wish.digest == wish.digest);
        let stated = twins
            .filter_map(|(_, twin)| twin.wish.terms.maxmem_bytes)
            .chain(wish.terms.maxmem_bytes)
            .max();
        let own = wish.claim(self.budget, reserved);
        let claimed = total(self.lasting_claims(stays).chain([own]));
        Ok(stated
            .unwrap_or(u64::MAX)
            .min(own.floor + self.budget.saturating_sub(claimed)))
    }

    /// Memory that nothing holds or is about to.
    pub fn free_bytes(&self) -> u64 {
        self.room_for_weights()
            .saturating_sub(self.committed_to_frames())
    }
}
