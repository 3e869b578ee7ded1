//! Gives each model its budget for weights, out of what KV caches and scratch memory leave.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::fair_share::{WeightDemand, divide};
use super::session::Session;
use super::{Ledger, Model, ModelId};

/// Bytes for each model's weights.
pub type Shares = BTreeMap<ModelId, u64>;

impl Ledger {
    /// The largest `-maxmem` among the sessions of one file, raised so that a pinned one loses no
    /// frames.
    pub(super) fn stated_budget(&self, model: ModelId) -> Option<u64> {
        let maxmem = self
            .sessions_of(model)
            .filter_map(|session| session.needs.limits.maxmem_bytes)
            .max()?;
        let floors = self
            .sessions_of(model)
            .map(|session| session.needs.floor(self.budget));
        Some(floors.fold(maxmem, u64::max))
    }

    /// What each model asks for, if it has a session and its file can still be read.
    pub(super) fn weight_demands(
        &self,
        demand_of: impl Fn(&Session) -> f64,
    ) -> BTreeMap<ModelId, WeightDemand> {
        let mut demands = BTreeMap::new();
        for (&id, model) in &self.models {
            let sessions = || self.sessions_of(id);
            let Some(floor) = sessions()
                .map(|session| session.needs.floor(self.budget))
                .max()
            else {
                continue;
            };
            if model.has_failed() {
                continue;
            }
            let weight_layout = model.store.weight_layout();
            let wanted = self
                .stated_budget(id)
                .unwrap_or(u64::MAX)
                .min(weight_layout.host_bytes);
            let demand = WeightDemand {
                minimum: weight_layout.least_bytes(),
                floor: floor.min(wanted),
                wanted,
                current: model.target_bytes,
                idle_for: sessions().map(Session::idle_for).min().unwrap_or_default(),
                load: sessions().map(&demand_of).sum(),
            };
            demands.insert(id, demand);
        }
        demands
    }

    /// Each model's share. A model without a session keeps what it has while nobody else needs it.
    pub(super) fn shares(&self, demand_of: impl Fn(&Session) -> f64) -> Shares {
        let (ids, demands): (Vec<_>, Vec<_>) = self.weight_demands(demand_of).into_iter().unzip();
        let room = self.room_for_weights();
        let mut shares: Shares = ids.into_iter().zip(divide(room, &demands)).collect();
        let mut spare = room - shares.values().sum::<u64>();

        let mut cached: Vec<_> = self
            .models
            .iter()
            .filter(|(id, _)| !shares.contains_key(id))
            .collect();
        cached.sort_by_key(|(_, model)| Reverse(model.last_session_ended_at));
        for (id, model) in cached {
            let stays = !model.forget && model.granted_bytes <= spare && !model.has_failed();
            let share = if stays { model.granted_bytes } else { 0 };
            shares.insert(*id, share);
            spare -= share;
        }
        shares
    }

    pub(super) fn targets(&self) -> Shares {
        self.models
            .iter()
            .map(|(id, model)| (*id, model.target_bytes))
            .collect()
    }

    pub(super) fn set_targets(&mut self, shares: &Shares) {
        for (id, model) in &mut self.models {
            model.target_bytes = shares[id];
        }
    }

    /// Whether every model has freed what is no longer its own.
    pub fn has_shrunk(&self) -> bool {
        self.models
            .values()
            .all(|model| model.store.committed_bytes() <= model.target_bytes)
    }

    /// A model shrinks to its share at once, but grows only into memory that others have already
    /// freed. That keeps the total within the budget at every moment.
    pub(super) fn update_weight_budgets(&mut self) {
        self.update_geometries();
        self.set_targets(&self.shares(Session::current_demand));
        self.grant(|model| model.target_bytes.min(model.granted_bytes));

        let mut free = self.free_bytes();
        self.grant(|model| {
            if model.granted_bytes == model.target_bytes {
                return model.granted_bytes;
            }
            let committed = model.store.committed_bytes();
            let granted = model
                .target_bytes
                .min(committed + free)
                .max(model.granted_bytes);
            free -= granted.saturating_sub(committed).min(free);
            granted
        });

        self.models.retain(|id, model| {
            let is_in_use = self.sessions.values().any(|session| session.model == *id);
            is_in_use || model.store.committed_bytes() > 0
        });
    }

    /// Workers of one file share its frames, so those must suit the one with the most layers on the
    /// host.
    fn update_geometries(&mut self) {
        for (id, model) in &mut self.models {
            let largest = self
                .sessions
                .values()
                .filter(|session| session.model == *id)
                .map(|session| &session.needs.weight_layout)
                .max_by_key(|weight_layout| weight_layout.host_bytes);
            if let Some(weight_layout) = largest {
                model.store.set_geometry(weight_layout, model.granted_bytes);
            }
        }
    }

    fn grant(&mut self, mut bytes_for: impl FnMut(&Model) -> u64) {
        for model in self.models.values_mut() {
            let granted = bytes_for(model);
            if granted != model.granted_bytes {
                model.granted_bytes = granted;
                model.store.set_budget(granted);
                self.last_grant_at = self.now;
            }
        }
    }
}
