//! Admits workers in their order of arrival, once the budget has room for their models.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use jitllm_paging::turns::MAX_TURN_SLOTS;
use jitllm_paging::{Claim, HEADROOM_DIVISOR, LeaseTable, claimed_bytes};
use jitllm_proto::pager::OpenReply;
use jitllm_sys::socket::send_descriptors;
use tonic::Status;

use super::kept_state::StateFiles;
use super::session::{ModelNeeds, Session};
use super::{Ledger, Model, ModelId, SessionId, session_ended};
use crate::frame_store::FrameStore;
use crate::weight_file::WeightFile;

fn cannot_share_memory(error: io::Error) -> Status {
    Status::internal(format!(
        "cannot create shared memory: {error}; check that /dev/shm is writable"
    ))
}

impl Ledger {
    /// Refuses a model that would not fit even if every session left but those that `stays`
    /// accepts.
    pub(super) fn check_room(
        &self,
        needs: &ModelNeeds,
        reserved: u64,
        stays: impl Fn(SessionId, &Session) -> bool,
    ) -> Result<(), Status> {
        let own = needs.claim(self.budget, reserved);
        let others: Vec<_> = self.idle_claims(stays).collect();
        let maxmem = needs.limits.maxmem_bytes;
        needs
            .weight_layout
            .check_room(&needs.name, maxmem, own, &others, self.budget)
            .map_err(Status::resource_exhausted)
    }

    /// Includes room for the KV cache to grow. Two workers that only just fit together would each
    /// wait for the other's KV memory.
    pub(super) fn claim_with_headroom(&self, needs: &ModelNeeds) -> Claim {
        let headroom = self.budget / HEADROOM_DIVISOR;
        needs.claim(self.budget, needs.fixed_bytes + headroom)
    }

    /// Puts the session in line, and admits it if it is first and there is room. Returns the
    /// descriptor of its lease table once it is admitted.
    pub fn try_admit(
        &mut self,
        id: SessionId,
        needs: &ModelNeeds,
        file: &Arc<WeightFile>,
    ) -> Result<Option<OwnedFd>, Status> {
        self.check_room(needs, needs.fixed_bytes, |_, other| other.is_pinned())?;
        let pending = self.pending.get_mut(&id).ok_or_else(session_ended)?;
        pending.needs = Some(needs.clone());

        // A successor that takes over the memory of the dead worker waits in no line.
        let kept = self.take_kept_state(needs);
        if kept.is_none() && !self.has_room_for(id, needs) {
            return Ok(None);
        }
        let (state_files, inherited_bytes) = match kept {
            Some(kept) => (kept.files, kept.claim.reserved),
            None => (StateFiles::create().map_err(cannot_share_memory)?, 0),
        };

        let (lease_table, lease_table_fd) =
            LeaseTable::create(needs.weight_layout.units.len()).map_err(cannot_share_memory)?;
        let model = self.find_or_add_model(needs, file)?;
        let lease_table = Arc::new(lease_table);
        // Loading counts as work, or else the new worker would be the first to lose its frames.
        lease_table.set_sequences(1, self.now);
        self.models[&model]
            .store
            .attach(lease_table.clone(), file.clone());
        let pending = self.pending.remove(&id).ok_or_else(session_ended)?;
        let session = Session {
            needs: needs.clone(),
            model,
            state_files,
            now: self.now,
            activity: lease_table.activity(self.now),
            lease_table,
            socket: pending.socket,
            turn_slot: self.free_turn_slot(),
            reserved_bytes: inherited_bytes,
            promised_bytes: needs.fixed_bytes.saturating_sub(inherited_bytes),
            missing_kv_bytes: 0,
            asked_for_kv_at: self.now,
            sampled_demand: 1,
            demand_sampled_at: self.now,
            rebalanced_at: None,
            may_be_asked_at: None,
            devices: Default::default(),
            full_geometry: needs.weight_layout.clone(),
        };
        self.sessions.insert(id, session);
        Ok(Some(lease_table_fd))
    }

    fn has_room_for(&mut self, id: SessionId, needs: &ModelNeeds) -> bool {
        let mut earlier = self.pending.range(..id);
        if earlier.any(|(_, earlier)| earlier.needs.is_some()) {
            return false;
        }
        // If nobody can be asked to leave, waiting for headroom would be waiting for ever.
        let own = if self.sessions.values().all(Session::is_pinned) {
            needs.claim(self.budget, needs.fixed_bytes)
        } else {
            self.claim_with_headroom(needs)
        };
        let fits = |ledger: &Self| {
            claimed_bytes(ledger.claims().chain([own])) + ledger.missing_kv_bytes() <= ledger.budget
        };
        if !fits(self) {
            self.kept.clear();
        }
        fits(self)
    }

    fn free_turn_slot(&self) -> Option<usize> {
        (0..MAX_TURN_SLOTS).find(|slot| {
            self.sessions
                .values()
                .all(|other| other.turn_slot != Some(*slot))
        })
    }

    fn find_or_add_model(
        &mut self,
        needs: &ModelNeeds,
        file: &Arc<WeightFile>,
    ) -> Result<ModelId, Status> {
        for (id, model) in &mut self.models {
            if (model.digest, model.node) == (needs.digest, needs.node) && !model.has_failed() {
                model.forget = false;
                return Ok(*id);
            }
        }
        let store = FrameStore::start(
            file.clone(),
            needs.weight_layout.clone(),
            needs.node,
            self.readers,
            self.changed.clone(),
        )
        .map_err(cannot_share_memory)?;
        let model = Model {
            digest: needs.digest,
            node: needs.node,
            store,
            target_bytes: 0,
            granted_bytes: 0,
            forget: false,
            last_session_ended_at: self.now,
        };
        let id = self.next_id();
        self.models.insert(id, model);
        Ok(id)
    }

    /// Sends the worker the descriptors of its shared memory, once the model's frames are filled.
    pub fn try_finish_open(
        &mut self,
        id: SessionId,
        lease_table: &OwnedFd,
        turns: &OwnedFd,
    ) -> Result<Option<OpenReply>, Status> {
        let session = self.sessions.get_mut(&id).ok_or_else(session_ended)?;
        let model = &self.models[&session.model];
        if let Some(failure) = model.store.frame_map().failure() {
            return Err(Status::data_loss(failure));
        }
        if model.granted_bytes < model.target_bytes || !model.store.is_filled() {
            return Ok(None);
        }
        let [frames, frame_map] = model.store.descriptors();
        let [blocks, catalog] = &session.state_files.0;
        send_descriptors(
            &session.socket,
            &[frames, frame_map, lease_table, turns, blocks, catalog],
        )?;
        model.store.begin_serving();
        session.may_be_asked_at = Some(self.now);
        Ok(Some(OpenReply {
            floor_bytes: session.needs.floor(self.budget),
            turn_slot: session.turn_slot.map(|slot| slot as u32),
            inherited_bytes: session
                .reserved_bytes
                .saturating_sub(session.needs.fixed_bytes),
        }))
    }
}
