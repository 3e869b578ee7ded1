//! Letting sessions in, and reserving their KV and scratch.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use jitllm_paging::turns::DESKS;
use jitllm_paging::{Claim, LeaseTable, total};
use jitllm_proto::pager::{OpenReply, ReserveReply, ReserveRequest};
use jitllm_sys::socket::send_descriptors;
use tonic::Status;

use super::session::Resident;
use super::{Ledger, Model, Visitor, Wish, present_demand};
use crate::source::Source;
use crate::store::Store;

/// Even where weights do not all fit, a session may have this part of the budget as a prefix cache.
const CACHE_SHARE: u64 = 16;

pub(super) fn session_ended() -> Status {
    Status::failed_precondition("the pager session has ended")
}

fn no_segment(error: std::io::Error) -> Status {
    Status::internal(format!(
        "cannot create shared memory: {error}; check that /dev/shm is writable"
    ))
}

impl Ledger {
    /// Refuses a wish that would not fit even if all other sessions left but those that `stay`.
    pub(super) fn check_room(
        &self,
        wish: &Wish,
        reserved: u64,
        stay: impl Fn(u64, &Resident) -> bool,
    ) -> Result<(), Status> {
        let own: _ = wish.claim(self.budget, reserved);
        let others: Vec<_> = self.lasting_claims(stay).collect();
        let checked = wish.geometry.check_room(
            &wish.name,
            wish.terms.maxmem_bytes,
            own,
            &others,
            self.budget,
        );
        checked.map_err(Status::resource_exhausted)
    }

    /// Two workers that barely fit together would each wait for the other's KV.
    pub(super) fn claim_with_headroom(&self, wish: &Wish) -> Claim {
        wish.claim(self.budget, wish.fixed_bytes + self.budget / CACHE_SHARE)
    }

    /// Puts the session in line, and lets it in if it is first and there is room. Returns its seat then.
    pub fn try_admit(
        &mut self,
        session: u64,
        wish: &Wish,
        source: &Arc<Source>,
    ) -> Result<Option<OwnedFd>, Status> {
        self.check_room(wish, wish.fixed_bytes, |_, other| other.wish.terms.pin)?;
        self.visitors
            .get_mut(&session)
            .ok_or_else(session_ended)?
            .wish = Some(wish.clone());
        let is_first = self
            .visitors
            .range(..session)
            .all(|(_, earlier)| earlier.wish.is_none());
        let is_alone = self.residents.values().all(|other| other.wish.terms.pin);
        let own = if is_alone {
            wish.claim(self.budget, wish.fixed_bytes)
        } else {
            self.claim_with_headroom(wish)
        };
        if !is_first || total(self.claims().chain([own])) + self.lacking_kv() > self.budget {
            return Ok(None);
        }
        let (lease_table, seat_fd) =
            LeaseTable::create(wish.geometry.units.len()).map_err(no_segment)?;
        let model = self.model_for(wish, source)?;
        let lease_table = Arc::new(lease_table);
        // Loading is work, or else the newcomer would be the first to lose its frames.
        lease_table.set_sequences(1);
        self.models[&model]
            .store
            .attach(lease_table.clone(), source.clone());
        let Visitor { socket, .. } = self.visitors.remove(&session).ok_or_else(session_ended)?;
        let resident = Resident {
            turn_slot: (0..DESKS).find(|turn_slot| {
                self.residents
                    .values()
                    .all(|other| other.turn_slot != Some(*turn_slot))
            }),
            wish: wish.clone(),
            reserved: 0,
            promised: wish.fixed_bytes,
            lacks: 0,
            asked_for_kv_at: Instant::now(),
            demand: (1, Instant::now()),
            rebalanced_at: None,
            may_be_asked_at: None,
            gpus: Default::default(),
            whole: wish.geometry.clone(),
            model,
            lease_table,
            socket,
        };
        self.residents.insert(session, resident);
        Ok(Some(seat_fd))
    }

    fn model_for(&mut self, wish: &Wish, source: &Arc<Source>) -> Result<u64, Status> {
        let usable = |model: &Model| {
            model.digest == wish.digest && model.store.frame_map().failure().is_none()
        };
        if let Some((key, model)) = self.models.iter_mut().find(|(_, model)| usable(model)) {
            model.forget = false;
            return Ok(*key);
        }
        let store = Store::start(source.clone(), wish.geometry.clone(), self.progress.clone())
            .map_err(no_segment)?;
        let model = Model {
            digest: wish.digest,
            store,
            allotted: 0,
            granted: 0,
            forget: false,
            left_at: Instant::now(),
        };
        self.serial += 1;
        self.models.insert(self.serial, model);
        Ok(self.serial)
    }

    /// Once its frames are filled, hands the session its descriptors.
    pub fn try_complete(
        &mut self,
        session: u64,
        lease_table: &OwnedFd,
        turns: &OwnedFd,
    ) -> Result<Option<OpenReply>, Status> {
        let resident = self.residents.get_mut(&session).ok_or_else(session_ended)?;
        let Model {
            store,
            allotted,
            granted,
            ..
        } = &self.models[&resident.model];
        if let Some(failure) = store.frame_map().failure() {
            return Err(Status::data_loss(failure));
        } else if granted < allotted || !store.is_filled() {
            return Ok(None);
        }
        let [frames, frame_map] = store.descriptors();
        send_descriptors(&*resident.socket, &[frames, frame_map, lease_table, turns])?;
        store.begin_serving();
        resident.may_be_asked_at = Some(Instant::now());
        let turn_slot = resident.turn_slot.map(|turn_slot| turn_slot as u32);
        Ok(Some(OpenReply {
            floor_bytes: resident.wish.floor(self.budget),
            turn_slot,
        }))
    }

    /// Decides how many units the session gets. They are its own once [`Self::try_keep_promise`] says so.
    pub fn promise(&mut self, request: &ReserveRequest) -> Result<ReserveReply, Status> {
        let resident = self
            .residents
            .get(&request.session)
            .ok_or_else(session_ended)?;
        let (keys, tenants) = self.tenants(present_demand);
        let room = self.room_for_weights();
        let beside = |bytes: u64| room.saturating_sub(bytes);
        let mut for_cache = (self.budget / CACHE_SHARE)
            .saturating_sub(resident.reserved.saturating_sub(resident.steady_bytes()));
        // A cache may cost idle models frames, but must not make a busy one start to page.
        if keys
            .iter()
            .zip(&tenants)
            .any(|(key, own)| *key == resident.model && own.has >= own.want)
        {
            let in_use = tenants.iter().map(|tenant| {
                if tenant.demand > 0.0 {
                    tenant.want
                } else {
                    tenant.floor
                }
            });
            for_cache = for_cache.min(beside(in_use.sum()));
        }
        let for_cache = for_cache.max(beside(tenants.iter().map(|tenant| tenant.want).sum()));
        let unit = request.unit_bytes.max(1);
        let unclaimed = self.budget.saturating_sub(total(self.claims()));
        let units = request
            .units
            .min(request.needed_units.max(for_cache / unit))
            .min(unclaimed / unit);

        // An earlier session that lacks KV too cannot finish and leave before this one has.
        let staying = self.lasting_claims(|session, other| {
            session != request.session
                && (other.wish.terms.pin || session < request.session && other.lacks > 0)
        });
        let staying = total(staying.chain([resident.claim(self.budget)]));
        let hopeless =
            staying.saturating_add(request.vital_units.saturating_mul(unit)) > self.budget;
        let resident = self
            .residents
            .get_mut(&request.session)
            .ok_or_else(session_ended)?;
        resident.promised = units * unit;
        resident.asked_for_kv_at = Instant::now();
        resident.lacks = if hopeless {
            0
        } else {
            request.vital_units.saturating_sub(units) * unit
        };
        Ok(ReserveReply { units, hopeless })
    }

    /// Succeeds once the frames have made way.
    pub fn try_keep_promise(&mut self, session: u64) -> Result<Option<()>, Status> {
        let held = self.committed_to_frames()
            + self
                .residents
                .values()
                .map(|other| other.reserved)
                .sum::<u64>();
        let resident = self.residents.get_mut(&session).ok_or_else(session_ended)?;
        Ok((held + self.probe_bytes + resident.promised <= self.budget)
            .then(|| resident.reserved += std::mem::take(&mut resident.promised)))
    }

    /// Takes back any promise, and `bytes` of KV.
    pub fn release(&mut self, session: u64, bytes: u64) {
        if let Some(resident) = self.residents.get_mut(&session) {
            resident.promised = 0;
            resident.reserved -=
                bytes.min(resident.reserved.saturating_sub(resident.wish.fixed_bytes));
        }
    }
}
