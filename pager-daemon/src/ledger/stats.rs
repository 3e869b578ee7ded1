//! Describes the ledger for `jitllm-cli stats` and the metrics.

use jitllm_proto::pager::{DeviceStats, ModelStats, StatsReply};

use super::session::Session;
use super::weight_budgets::Shares;
use super::{Ledger, ModelId};

impl Ledger {
    pub fn stats(&self) -> StatsReply {
        self.stats_with(&self.targets())
    }

    /// The stats as they would be if the models had these shares.
    pub(super) fn stats_with(&self, shares: &Shares) -> StatsReply {
        let in_use = shares
            .iter()
            .filter(|(id, _)| self.sessions_of(**id).next().is_some())
            .map(|(_, share)| share)
            .sum();
        let spendable_bytes = self.room_for_weights().saturating_sub(in_use);
        // The newest come first, because a file that failed and was opened again is here twice.
        let models: Vec<_> = self
            .models
            .keys()
            .rev()
            .map(|id| self.model_stats(*id, shares[id], spendable_bytes))
            .collect();
        let device_stats = |device: &String| DeviceStats {
            key: device.clone(),
            budget_bytes: self.device_budget(device),
            held_bytes: self.held_on(device, None),
        };
        StatsReply {
            pid: std::process::id(),
            budget_bytes: self.budget,
            resident_bytes: models.iter().map(|model| model.resident_bytes).sum(),
            reserved_bytes: self.reserved_bytes(),
            spendable_bytes,
            models,
            devices: self.device_bytes.keys().map(device_stats).collect(),
            ..StatsReply::default()
        }
    }

    fn model_stats(&self, id: ModelId, share: u64, spendable_bytes: u64) -> ModelStats {
        let model = &self.models[&id];
        let mut stats = model.store.stats();
        if share != model.granted_bytes {
            let weight_layout = model.store.weight_layout();
            stats.read_bytes_per_token = weight_layout.read_per_token(&weight_layout.plan(share));
        }
        // A model gets its `-maxmem` only as far as there is room for it.
        let stated = self.stated_budget(id).unwrap_or(u64::MAX);
        stats.budget_bytes = stated.min(share + spendable_bytes);
        stats.node = model.node;
        stats.recent_demand_seconds = self.sessions_of(id).map(Session::recent_demand).sum();
        stats
    }
}
