//! The accounts of the memory budget: which worker and which model holds how much.
//!
//! Memory is always entered here before it is allocated. A call from a worker only records what
//! the worker wants. [`Ledger::reconcile`] then moves memory towards that, and the call waits until
//! its `try_` method succeeds.
//!
//! It reads no clock. Its owner calls [`Ledger::set_time`] before each use.

mod admission;
mod device_holdings;
mod device_pressure;
mod devices;
mod fair_share;
mod kept_state;
mod kv_reservation;
mod limits;
mod pressure;
mod session;
mod stats;
mod weight_budgets;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use jitllm_container::Digest;
use jitllm_paging::Claim;
use jitllm_paging::turns::Turns;
use tokio::sync::Notify;
use tonic::Status;

use crate::frame_store::FrameStore;
pub use session::ModelNeeds;
use session::{PendingSession, Session};

/// How often workers' activity is polled while they compete for memory. Otherwise the pager sleeps.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Even when the weights do not all fit, a session may use the budget divided by this as a prefix
/// cache.
const PREFIX_CACHE_DIVISOR: u64 = 16;

/// Ids count up from 1, so their order is the order of arrival.
pub type SessionId = u64;
type ModelId = u64;

/// The weights of one model file, which all sessions that use that file share.
struct Model {
    digest: Digest,
    node: Option<u32>,
    store: FrameStore,
    /// The model's share of the budget.
    target_bytes: u64,
    /// How much of that share the store may use so far. Other models are still freeing the rest.
    granted_bytes: u64,
    /// Its frames are to be freed after its last session, and not kept as a cache.
    forget: bool,
    last_session_ended_at: Duration,
}

impl Model {
    fn has_failed(&self) -> bool {
        self.store.frame_map().failure().is_some()
    }
}

pub struct Ledger {
    budget: u64,
    /// The machine's uptime, as are all times here.
    now: Duration,
    /// The threads that read each model's weights. With none, the owner runs the stores' jobs.
    readers: usize,
    kept: BTreeMap<SessionId, kept_state::KeptState>,
    models: BTreeMap<ModelId, Model>,
    pending: BTreeMap<SessionId, PendingSession>,
    sessions: BTreeMap<SessionId, Session>,
    /// The last id that was given to a session or a model.
    last_id: u64,
    turns: Turns,
    /// Given to each frame store, so that it can ask for the ledger to be reconciled.
    changed: Arc<Notify>,
    last_grant_at: Duration,
    /// What the measurement of memory bandwidth is using.
    pub probe_bytes: u64,
    /// What models could use of each GPU when its driver was last asked.
    device_bytes: BTreeMap<String, u64>,
    /// While this is set, GPU memory goes to the models with the most recent demand.
    pub rebalancing: bool,
}

impl Ledger {
    pub fn new(budget: u64, readers: usize, turns: Turns, changed: Arc<Notify>) -> Self {
        Self {
            budget,
            now: Duration::ZERO,
            readers,
            kept: BTreeMap::new(),
            models: BTreeMap::new(),
            pending: BTreeMap::new(),
            sessions: BTreeMap::new(),
            last_id: 0,
            turns,
            changed,
            last_grant_at: Duration::ZERO,
            probe_bytes: 0,
            device_bytes: BTreeMap::new(),
            rebalancing: false,
        }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// Also reads how busy each worker is.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
        for session in self.sessions.values_mut() {
            session.now = now;
            session.activity = session.lease_table.activity(now);
        }
    }

    /// `socket` must not block.
    pub fn begin_session(&mut self, socket: UnixStream) -> SessionId {
        let id = self.next_id();
        self.pending.insert(
            id,
            PendingSession {
                socket,
                needs: None,
            },
        );
        id
    }

    /// The model's frames stay cached until their memory is needed.
    pub fn end_session(&mut self, id: SessionId) {
        self.pending.remove(&id);
        let Some(session) = self.sessions.remove(&id) else {
            return;
        };
        if let Some(turn_slot) = session.turn_slot {
            self.turns.leave_queue(turn_slot);
        }
        if let Some(model) = self.models.get_mut(&session.model) {
            model.store.detach(&session.lease_table);
            model.last_session_ended_at = self.now;
        }
        self.keep_state(id, session);
    }

    /// Frees the frames of a model file as soon as no session uses them.
    pub fn forget(&mut self, digest: &str) {
        for model in self.models.values_mut() {
            if model.digest.to_string() == digest {
                model.forget = true;
            }
        }
    }

    /// Moves memory towards where it should be, and asks workers to give some up if need be.
    /// Returns how soon to call it again, even if nothing happens in the meantime.
    pub fn reconcile(&mut self) -> Option<Duration> {
        for session in self.sessions.values_mut() {
            session.sample_demand();
        }
        self.expire_kept_states();
        self.update_weight_budgets();
        let devices_are_contested = self.relieve_device_pressure();
        let host_is_contested = self.relieve_host_pressure();
        (devices_are_contested || host_is_contested || !self.kept.is_empty())
            .then_some(POLL_INTERVAL)
    }

    pub fn store_of(&self, id: SessionId) -> Option<&FrameStore> {
        let session = self.sessions.get(&id)?;
        Some(&self.models.get(&session.model)?.store)
    }

    /// Those of models that are only cached too.
    pub fn stores(&self) -> impl Iterator<Item = &FrameStore> {
        self.models.values().map(|model| &model.store)
    }

    /// Memory that nothing holds or is about to hold.
    pub fn free_bytes(&self) -> u64 {
        self.room_for_weights()
            .saturating_sub(self.committed_to_frames())
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn session(&self, id: SessionId) -> Result<&Session, Status> {
        self.sessions.get(&id).ok_or_else(session_ended)
    }

    fn session_mut(&mut self, id: SessionId) -> Result<&mut Session, Status> {
        self.sessions.get_mut(&id).ok_or_else(session_ended)
    }

    fn sessions_of(&self, model: ModelId) -> impl Iterator<Item = &Session> {
        self.sessions
            .values()
            .filter(move |session| session.model == model)
    }

    fn claims(&self) -> impl Iterator<Item = Claim> {
        self.sessions
            .values()
            .map(|session| session.claim(self.budget))
            .chain(self.kept.values().map(|kept| kept.claim))
    }

    /// What the sessions that `include` accepts would still claim if they were idle.
    fn idle_claims(
        &self,
        include: impl Fn(SessionId, &Session) -> bool,
    ) -> impl Iterator<Item = Claim> {
        self.sessions
            .iter()
            .filter(move |(id, session)| include(**id, session))
            .map(|(_, session)| session.idle_claim(self.budget))
    }

    fn missing_kv_bytes(&self) -> u64 {
        self.sessions
            .values()
            .map(|session| session.missing_kv_bytes)
            .sum()
    }

    fn room_for_weights(&self) -> u64 {
        let reserved: u64 = self.claims().map(|claim| claim.reserved).sum();
        self.budget.saturating_sub(self.probe_bytes + reserved)
    }

    fn committed_to_frames(&self) -> u64 {
        self.models
            .values()
            .map(|model| model.store.committed_bytes())
            .sum()
    }
}

fn session_ended() -> Status {
    Status::failed_precondition("the pager session has ended")
}
