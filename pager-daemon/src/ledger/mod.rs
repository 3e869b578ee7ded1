//! Who holds how much of the budget. Memory is entered here before it is allocated.

mod admission;
mod allot;
mod devices;
mod placing;
mod pressure;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot::{Tenant, allot};
use jitllm_container::Digest;
use jitllm_paging::Claim;
use jitllm_paging::turns::Turns;
use session::Resident;
pub use session::Wish;
use tokio::net::UnixStream;
use tokio::sync::Notify;

use crate::store::Store;

struct Model {
    digest: Digest,
    store: Store,
    /// Its share, and how much of that the store has so far. The rest is still on its way from others.
    allotted: u64,
    granted: u64,
    /// Its frames are not to stay cached after its last session.
    forget: bool,
    left_at: Instant,
}

/// A session that has not been let in.
struct Visitor {
    socket: Arc<UnixStream>,
    wish: Option<Wish>,
}

pub struct Ledger {
    budget: u64,
    models: BTreeMap<u64, Model>,
    /// Both by session, which is the order of arrival.
    visitors: BTreeMap<u64, Visitor>,
    residents: BTreeMap<u64, Resident>,
    /// The last id of a session or a model.
    serial: u64,
    turns: Turns,
    /// For the stores.
    progress: Arc<Notify>,
    moved_at: Instant,
    /// Taken from free memory while the bandwidth is measured.
    pub probe_bytes: u64,
    /// What models could have of each GPU when its driver was last asked.
    device_bytes: BTreeMap<String, u64>,
    /// While this is set, GPUs go by recent demand.
    pub rebalancing: bool,
}

impl Ledger {
    pub fn new(budget: u64, turns: Turns, progress: Arc<Notify>) -> Self {
        let (models, visitors, residents) = Default::default();
        Self {
            budget,
            models,
            visitors,
            residents,
            serial: 0,
            turns,
            progress,
            moved_at: Instant::now(),
            probe_bytes: 0,
            device_bytes: BTreeMap::new(),
            rebalancing: false,
        }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn begin_session(&mut self, socket: Arc<UnixStream>) -> u64 {
        self.serial += 1;
        self.visitors
            .insert(self.serial, Visitor { socket, wish: None });
        self.serial
    }

    /// The session's frames stay cached until their room is needed.
    pub fn end_session(&mut self, session: u64) {
        self.visitors.remove(&session);
        let Some(resident) = self.residents.remove(&session) else {
            return;
        };
        resident
            .turn_slot
            .into_iter()
            .for_each(|turn_slot| self.turns.vacate(turn_slot));
        if let Some(model) = self.models.get_mut(&resident.model) {
            model.store.detach(&resident.lease_table);
            model.left_at = Instant::now();
        }
    }

    pub fn forget(&mut self, digest: &str) {
        let named = self
            .models
            .values_mut()
            .filter(|model| model.digest.to_string() == digest);
        named.for_each(|model| model.forget = true);
    }

    pub fn store_of(&self, session: u64) -> Option<&Store> {
        Some(&self.models.get(&self.residents.get(&session)?.model)?.store)
    }

    fn residents_of(&self, model: u64) -> impl Iterator<Item = &Resident> + Clone {
        self.residents
            .values()
            .filter(move |resident| resident.model == model)
    }

    fn claims(&self) -> impl Iterator<Item = Claim> {
        self.residents
            .values()
            .map(|resident| resident.claim(self.budget))
    }

    fn lasting_claims(
        &self,
        counts: impl Fn(u64, &Resident) -> bool,
    ) -> impl Iterator<Item = Claim> {
        let counted = self
            .residents
            .iter()
            .filter(move |(session, resident)| counts(**session, resident));
        counted.map(|(_, resident)| resident.lasting_claim(self.budget))
    }

    fn lacking_kv(&self) -> u64 {
        self.residents.values().map(|resident| resident.lacks).sum()
    }

    fn room_for_weights(&self) -> u64 {
        self.budget.saturating_sub(
            self.probe_bytes + self.claims().map(|claim| claim.reserved).sum::<u64>(),
        )
    }

    fn committed_to_frames(&self) -> u64 {
        self.models
            .values()
            .map(|model| model.store.committed_bytes())
            .sum()
    }

    /// The largest `-maxmem` among the ids of one file, but not so little that a pinned one would lose frames.
    fn stated_budget(&self, model: u64) -> Option<u64> {
        let wishes = self.residents_of(model).map(|resident| &resident.wish);
        let stated = wishes
            .clone()
            .filter_map(|wish| wish.terms.maxmem_bytes)
            .max()?;
        Some(
            wishes
                .map(|wish| wish.floor(self.budget))
                .fold(stated, u64::max),
        )
    }

    /// The models that have sessions and can still be read.
    fn tenants(&self, demand: impl Fn(&Resident) -> f64) -> (Vec<u64>, Vec<Tenant>) {
        let readable = self
            .models
            .iter()
            .filter(|(_, model)| model.store.frame_map().failure().is_none());
        let tenant = |(&key, model): (&u64, &Model)| {
            let geometry = model.store.geometry();
            let residents = self.residents_of(key);
            let want = self
                .stated_budget(key)
                .unwrap_or(u64::MAX)
                .min(geometry.host_bytes);
            let tenant = Tenant {
                least: geometry.least_bytes(),
                floor: residents
                    .clone()
                    .map(|resident| resident.wish.floor(self.budget))
                    .max()?
                    .min(want),
                want,
                has: model.allotted,
                idle_for: residents
                    .clone()
                    .map(|resident| resident.lease_table.activity().idle_for)
                    .min()?,
                demand: residents.map(&demand).sum(),
            };
            Some((key, tenant))
        };
        readable.filter_map(tenant).unzip()
    }

    /// Each model's share. Those without a session keep what they have while that is spare.
    fn shares(&self, demand: impl Fn(&Resident) -> f64) -> BTreeMap<u64, u64> {
        let (keys, tenants) = self.tenants(demand);
        let room = self.room_for_weights();
        let mut shares: BTreeMap<_, _> = keys.into_iter().zip(allot(room, &tenants)).collect();
        let mut spare = room - shares.values().sum::<u64>();
        let mut cached: Vec<_> = self
            .models
            .iter()
            .filter(|(key, _)| !shares.contains_key(key))
            .collect();
        cached.sort_by_key(|(_, model)| model.left_at.elapsed());
        for (key, model) in cached {
            let stays = !model.forget
                && model.granted <= spare
                && model.store.frame_map().failure().is_none();
            shares.insert(*key, if stays { model.granted } else { 0 });
            spare -= shares[key];
        }
        shares
    }

    /// Moves memory towards where it should be. Returns when to call again, if nothing happens before.
    pub fn settle(&mut self) -> Option<Duration> {
        self.residents
            .values_mut()
            .for_each(Resident::sample_demand);
        for (key, model) in &mut self.models {
            let wishes = self
                .residents
                .values()
                .filter(|resident| resident.model == *key)
                .map(|resident| &resident.wish);
            if let Some(wish) = wishes.max_by_key(|wish| wish.geometry.host_bytes) {
                model.store.set_geometry(&wish.geometry, model.granted);
            }
        }
        self.set_allotted(&self.shares(present_demand));
        self.grant(|model| model.allotted.min(model.granted));
        let mut free = self
            .room_for_weights()
            .saturating_sub(self.committed_to_frames());
        self.grant(|model| {
            if model.granted == model.allotted {
                return model.granted;
            }
            let committed = model.store.committed_bytes();
            let granted = model.allotted.min(committed + free).max(model.granted);
            free -= granted.saturating_sub(committed).min(free);
            granted
        });
        let in_use: Vec<_> = self
            .residents
            .values()
            .map(|resident| resident.model)
            .collect();
        self.models
            .retain(|key, model| in_use.contains(key) || model.store.committed_bytes() > 0);
        self.settle_devices()
            .into_iter()
            .chain(self.relieve_pressure())
            .min()
    }

    fn set_allotted(&mut self, shares: &BTreeMap<u64, u64>) {
        self.models
            .iter_mut()
            .for_each(|(key, model)| model.allotted = shares[key]);
    }

    fn grant(&mut self, mut amount: impl FnMut(&Model) -> u64) {
        for model in self.models.values_mut() {
            let granted = amount(model);
            if std::mem::replace(&mut model.granted, granted) != granted {
                model.store.set_budget(granted);
                self.moved_at = Instant::now();
            }
        }
    }
}

fn present_demand(resident: &Resident) -> f64 {
    if resident.is_busy() {
        resident.demand.0 as f64
    } else {
        0.0
    }
}
