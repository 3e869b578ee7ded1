//! Applies an operator's changes to `-maxmem` and `-pin`, or predicts what they would do.

use std::collections::HashMap;
use std::mem;

use jitllm_paging::claimed_bytes;
use jitllm_proto::pager::{PlaceRequest, StatsReply, WeightLimits};
use tonic::Status;

use super::session::{ModelNeeds, Session};
use super::{Ledger, SessionId};

type LimitsBySession = HashMap<SessionId, WeightLimits>;

impl Ledger {
    /// Makes all of the changes or none, and returns the budgets that follow from them.
    pub fn place(&mut self, request: PlaceRequest) -> Result<StatsReply, Status> {
        let old_limits = self.replace_limits(request.changes);
        if let Err(refusal) = old_limits.keys().try_for_each(|id| self.check_limits(*id)) {
            self.replace_limits(old_limits);
            return Err(refusal);
        }
        let old_targets = self.targets();
        let shares = if request.rebalance {
            // Idle models are divided by their recent demand, but those with sequences to run still
            // come first.
            self.set_targets(&self.shares(Session::recent_demand));
            self.shares(|session| match session.activity.sequences {
                0 => 0.0,
                _ => session.current_demand(),
            })
        } else {
            self.shares(Session::current_demand)
        };
        let reply = self.stats_with(&shares);
        if request.dry_run {
            self.set_targets(&old_targets);
            self.replace_limits(old_limits);
            return Ok(reply);
        }
        self.set_targets(&shares);
        if request.rebalance {
            for session in self.sessions.values_mut() {
                session.rebalanced_at = Some(self.now);
            }
        }
        Ok(reply)
    }

    /// Returns the limits that were replaced. Sessions that have ended are skipped.
    fn replace_limits(&mut self, changes: LimitsBySession) -> LimitsBySession {
        let mut replaced = HashMap::new();
        for (id, limits) in changes {
            if let Some(session) = self.sessions.get_mut(&id) {
                replaced.insert(id, mem::replace(&mut session.needs.limits, limits));
            }
        }
        replaced
    }

    /// Refuses limits that do not fit beside what other sessions are guaranteed.
    fn check_limits(&self, id: SessionId) -> Result<(), Status> {
        let session = self.session(id)?;
        let reserved = session.idle_claim(self.budget).reserved;
        self.check_room(&session.needs, reserved, |other_id, other| {
            other_id != id && other.needs.is_guaranteed()
        })
    }

    /// The budget that a model's weights would have while it is the only busy one. `id` is its
    /// session, if it is loaded.
    pub fn predict_budget(
        &self,
        mut needs: ModelNeeds,
        id: Option<SessionId>,
    ) -> Result<u64, Status> {
        let mut reserved = needs.fixed_bytes;
        if let Some(session) = id.and_then(|id| self.sessions.get(&id)) {
            reserved = session.idle_claim(self.budget).reserved;
            needs.fixed_bytes = session.needs.fixed_bytes;
        }
        let stays = |other_id, other: &Session| Some(other_id) != id && other.needs.is_guaranteed();
        // Only a pin keeps a new model out, but any guarantee can refuse new limits for a loaded
        // one.
        self.check_room(&needs, reserved, |other_id, other| {
            stays(other_id, other) && (id.is_some() || other.is_pinned())
        })?;
        let maxmem = self
            .sessions
            .iter()
            .filter(|(other_id, other)| {
                Some(**other_id) != id && other.needs.digest == needs.digest
            })
            .filter_map(|(_, same_file)| same_file.needs.limits.maxmem_bytes)
            .chain(needs.limits.maxmem_bytes)
            .max();
        let own = needs.claim(self.budget, reserved);
        let claimed = claimed_bytes(self.idle_claims(stays).chain([own]));
        let available = own.floor + self.budget.saturating_sub(claimed);
        Ok(maxmem.unwrap_or(u64::MAX).min(available))
    }
}
