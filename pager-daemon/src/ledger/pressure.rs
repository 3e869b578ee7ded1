//! Asks workers to trim their KV caches or to leave, when taking frames away frees too little.

use std::cmp::Reverse;

use jitllm_paging::claimed_bytes;
use jitllm_proto::pager::{LEAVE_IF_IDLE, LEAVE_WHEN_DONE, TRIM_KV};

use super::fair_share::WeightDemand;
use super::session::Session;
use super::{Ledger, ModelId, POLL_INTERVAL, SessionId};

/// An idle worker is asked to leave only if that frees at least the shortfall divided by this. A
/// smaller gain is not worth a restart.
const WORTHWHILE_DIVISOR: u64 = 10;

impl Ledger {
    /// Returns whether the ledger must keep polling, because memory is contested or still moving.
    pub(super) fn relieve_host_pressure(&mut self) -> bool {
        let demands = self.weight_demands(Session::current_demand);
        let shortfall: u64 = demands
            .values()
            .filter(|model| model.is_busy())
            .map(|model| model.wanted.saturating_sub(model.current))
            .sum();
        let is_blocked = self.evict_for_blocked_workers();
        let memory_is_contested = is_blocked || shortfall > 0;
        for (id, demand) in &demands {
            self.models[id]
                .store
                .frame_map()
                .set_pressure(demand.is_short(), memory_is_contested);
        }
        if memory_is_contested {
            self.trim_idle_kv_caches();
        }
        self.evict_idle_workers(shortfall, |id| {
            demands.get(&id).is_some_and(|model| !model.is_busy())
        });
        for session in self.sessions.values_mut() {
            if !demands.contains_key(&session.model) {
                // Its file has failed, and a new worker would open it afresh.
                session.ask(LEAVE_IF_IDLE);
            }
        }
        let is_contested = self.sessions.len() > 1
            && demands.values().any(WeightDemand::is_busy)
            && demands.values().any(WeightDemand::is_short);
        is_blocked || is_contested || self.now - self.last_grant_at < POLL_INTERVAL
    }

    /// The sessions that are not pinned, starting with the one whose loss matters least.
    pub(super) fn eviction_order(&self) -> Vec<SessionId> {
        let mut order: Vec<_> = self
            .sessions
            .iter()
            .filter(|(_, session)| !session.is_pinned())
            .collect();
        order.sort_by_cached_key(|(_, session)| {
            (
                session.missing_kv_bytes > 0,
                session.is_busy(),
                session.needs.is_guaranteed(),
                Reverse(session.idle_for()),
            )
        });
        order.into_iter().map(|(id, _)| *id).collect()
    }

    fn trim_idle_kv_caches(&mut self) {
        for session in self.sessions.values_mut() {
            let kept = session.idle_claim(self.budget).reserved;
            if !session.is_busy() && session.reserved_bytes > kept {
                session.ask(TRIM_KV);
            }
        }
    }

    /// Makes room for guarantees, for KV memory that a worker cannot do without, and for the first
    /// worker in line. Returns whether any of those is still waiting.
    fn evict_for_blocked_workers(&mut self) -> bool {
        let first_in_line = self
            .pending
            .values()
            .find_map(|pending| pending.needs.as_ref());
        let newcomer = first_in_line.map(|needs| self.claim_with_headroom(needs));
        let mut leaving = Vec::new();
        for candidate in self.eviction_order() {
            let mut claims = Vec::from_iter(newcomer);
            let mut missing_kv = 0;
            for (id, session) in &self.sessions {
                if leaving.contains(id) {
                    continue;
                }
                // An idle worker's KV cache is about to be trimmed, which may be enough.
                claims.push(if session.is_busy() {
                    session.claim(self.budget)
                } else {
                    session.idle_claim(self.budget)
                });
                missing_kv += session.missing_kv_bytes;
            }
            if claimed_bytes(claims) + missing_kv <= self.budget {
                break;
            }
            leaving.push(candidate);
        }
        for id in &leaving {
            if let Some(session) = self.sessions.get_mut(id) {
                session.ask(LEAVE_WHEN_DONE);
            }
        }
        newcomer.is_some() || claimed_bytes(self.claims()) + self.missing_kv_bytes() > self.budget
    }

    /// Busy models lack `shortfall` bytes although idle models have already lost their frames, so
    /// idle models lose their workers too.
    fn evict_idle_workers(&mut self, mut shortfall: u64, is_idle: impl Fn(ModelId) -> bool) {
        for id in self.eviction_order() {
            let Some(session) = self.sessions.get_mut(&id) else {
                continue;
            };
            let gain = claimed_bytes([session.claim(self.budget)]);
            let may_leave = is_idle(session.model) && !session.needs.is_guaranteed();
            if may_leave && (1..=gain * WORTHWHILE_DIVISOR).contains(&shortfall) {
                session.ask(LEAVE_IF_IDLE);
                shortfall = shortfall.saturating_sub(gain);
            }
        }
    }
}
