//! Which workers are asked to leave, when taking frames is not enough.

use std::cmp::Reverse;
use std::time::Duration;

use jitllm_paging::total;
use jitllm_proto::pager::{LEAVE_IF_IDLE, LEAVE_WHEN_DONE, TRIM_KV};

use super::{Ledger, present_demand};

/// How often activity is looked at while memory is contested. Otherwise the pager sleeps.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// A worker is not worth restarting for less than this part of what busy models lack.
const WORTHWHILE_SHARE: u64 = 10;

impl Ledger {
    pub(super) fn relieve_pressure(&mut self) -> Option<Duration> {
        let (keys, tenants) = self.tenants(present_demand);
        let busy = || tenants.iter().filter(|tenant| tenant.demand > 0.0);
        let shortfall: u64 = busy()
            .map(|tenant| tenant.want.saturating_sub(tenant.has))
            .sum();
        let is_blocked = self.make_way();
        let is_crowded = is_blocked || shortfall > 0;
        for (key, tenant) in keys.iter().zip(&tenants) {
            self.models[key]
                .store
                .frame_map()
                .set_pressure(tenant.has < tenant.want, is_crowded);
        }
        let budget = self.budget;
        for resident in self
            .residents
            .values_mut()
            .filter(|resident| is_crowded && !resident.is_busy())
        {
            if resident.reserved > resident.lasting_claim(budget).reserved {
                resident.ask(TRIM_KV);
            }
        }
        let idle_models = keys
            .iter()
            .zip(&tenants)
            .filter(|(_, tenant)| tenant.demand == 0.0);
        self.send_idle_away(
            shortfall,
            &idle_models.map(|(key, _)| *key).collect::<Vec<_>>(),
        );
        for resident in self
            .residents
            .values_mut()
            .filter(|resident| !keys.contains(&resident.model))
        {
            // Its file has failed, and a new worker would open it afresh.
            resident.ask(LEAVE_IF_IDLE);
        }
        let is_contested = self.residents.len() > 1
            && busy().next().is_some()
            && tenants.iter().any(|tenant| tenant.has < tenant.want);
        (is_blocked || is_contested || self.moved_at.elapsed() < TICK).then_some(TICK)
    }

    /// The sessions that can be asked, those whose loss matters least first.
    pub(super) fn leaving_order(&self) -> Vec<u64> {
        let mut order: Vec<_> = self
            .residents
            .iter()
            .filter(|(_, resident)| !resident.wish.terms.pin)
            .collect();
        order.sort_by_cached_key(|(_, resident)| {
            (
                resident.lacks > 0,
                resident.is_busy(),
                resident.wish.is_firm(),
                Reverse(resident.lease_table.activity().idle_for),
            )
        });
        order.into_iter().map(|(session, _)| *session).collect()
    }

    /// Clears room for guarantees, for vital KV and for the first in line. Returns whether any of that waits.
    fn make_way(&mut self) -> bool {
        let budget = self.budget;
        let first = self
            .visitors
            .values()
            .find_map(|visitor| visitor.wish.as_ref());
        let newcomer = first.map(|wish| self.claim_with_headroom(wish));
        let mut leaving = Vec::new();
        for session in self.leaving_order() {
            let staying = self
                .residents
                .iter()
                .filter(|(session, _)| !leaving.contains(*session));
            // An idle worker's KV is about to be trimmed, which may be enough.
            let held = staying.clone().map(|(_, other)| {
                if other.is_busy() {
                    other.claim(budget)
                } else {
                    other.lasting_claim(budget)
                }
            });
            if total(held.chain(newcomer)) + staying.map(|(_, other)| other.lacks).sum::<u64>()
                <= budget
            {
                break;
            }
            leaving.push(session);
        }
        for session in &leaving {
            self.residents
                .entry(*session)
                .and_modify(|resident| resident.ask(LEAVE_WHEN_DONE));
        }
        newcomer.is_some() || total(self.claims()) + self.lacking_kv() > budget
    }

    /// Busy models are short although the idle have lost their frames, so the idle lose their workers too.
    fn send_idle_away(&mut self, mut shortfall: u64, idle_models: &[u64]) {
        for session in self.leaving_order() {
            let Some(resident) = self.residents.get_mut(&session) else {
                continue;
            };
            let gain = total([resident.claim(self.budget)]);
            let may_go = idle_models.contains(&resident.model) && !resident.wish.is_firm();
            if may_go && (1..=gain * WORTHWHILE_SHARE).contains(&shortfall) {
                resident.ask(LEAVE_IF_IDLE);
                shortfall = shortfall.saturating_sub(gain);
            }
        }
    }
}
