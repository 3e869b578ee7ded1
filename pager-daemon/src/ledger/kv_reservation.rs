//! Reserves memory for workers' KV caches, in two steps: the ledger promises it, and confirms it
//! once frames of weights have been freed to make room.

use jitllm_paging::claimed_bytes;
use jitllm_proto::pager::{ReserveReply, ReserveRequest};
use tonic::Status;

use super::session::Session;
use super::{Ledger, PREFIX_CACHE_DIVISOR, SessionId};

impl Ledger {
    /// Decides how many of the requested units of KV memory the session gets. It may allocate them
    /// once [`Self::try_confirm_promise`] succeeds.
    pub fn promise_kv(&mut self, request: &ReserveRequest) -> Result<ReserveReply, Status> {
        let id = request.session;
        let unit_bytes = request.unit_bytes.max(1);
        let vital_bytes = request.required_units.saturating_mul(unit_bytes);
        if claimed_bytes(self.claims()).saturating_add(vital_bytes) > self.budget {
            self.kept.clear();
        }
        let session = self.session(id)?;
        let cache_units = self.room_for_prefix_cache(session) / unit_bytes;
        let unclaimed = self.budget.saturating_sub(claimed_bytes(self.claims()));
        let units = request
            .units
            .min(request.needed_units.max(cache_units))
            .min(unclaimed / unit_bytes);

        // An earlier session that also lacks KV memory is served first, so it will not leave to
        // make room for this one.
        let staying = self.idle_claims(|other_id, other| {
            let is_ahead = other_id < id && other.missing_kv_bytes > 0;
            other_id != id && (other.is_pinned() || is_ahead)
        });
        let staying_bytes = claimed_bytes(staying.chain([session.claim(self.budget)]));
        let can_never_fit = staying_bytes.saturating_add(vital_bytes) > self.budget;

        let session = self.session_mut(id)?;
        session.promised_bytes = units * unit_bytes;
        session.asked_for_kv_at = session.now;
        session.missing_kv_bytes = if can_never_fit {
            0
        } else {
            request.required_units.saturating_sub(units) * unit_bytes
        };
        Ok(ReserveReply {
            units,
            can_never_fit,
        })
    }

    /// How much more the session may reserve for KV blocks that no running sequence needs.
    fn room_for_prefix_cache(&self, session: &Session) -> u64 {
        let demands = self.weight_demands(Session::current_demand);
        let room = self.room_for_weights();
        let has_now = session
            .reserved_bytes
            .saturating_sub(session.untrimmable_bytes());
        let mut allowance = (self.budget / PREFIX_CACHE_DIVISOR).saturating_sub(has_now);

        // A cache may cost idle models their frames, but must not make a busy model start to page.
        if demands
            .get(&session.model)
            .is_some_and(|own| !own.is_short())
        {
            let in_use = demands.values().map(|model| {
                if model.is_busy() {
                    model.wanted
                } else {
                    model.floor
                }
            });
            allowance = allowance.min(room.saturating_sub(in_use.sum()));
        }
        // Memory that no model's weights could use is always available.
        let wanted = demands.values().map(|model| model.wanted).sum();
        allowance.max(room.saturating_sub(wanted))
    }

    /// Turns the session's promise into a reservation, if enough frames have been freed.
    pub fn try_confirm_promise(&mut self, id: SessionId) -> Result<Option<()>, Status> {
        let in_use = self.committed_to_frames() + self.reserved_bytes() + self.probe_bytes;
        let budget = self.budget;
        let session = self.session_mut(id)?;
        if in_use + session.promised_bytes > budget {
            return Ok(None);
        }
        session.reserved_bytes += session.promised_bytes;
        session.promised_bytes = 0;
        Ok(Some(()))
    }

    /// Cancels any promise to the session, and takes back `bytes` of its KV memory.
    pub fn release_kv(&mut self, id: SessionId, bytes: u64) {
        if let Some(session) = self.sessions.get_mut(&id) {
            let releasable = session
                .reserved_bytes
                .saturating_sub(session.needs.fixed_bytes);
            session.promised_bytes = 0;
            session.reserved_bytes -= bytes.min(releasable);
        }
    }

    /// The KV and scratch memory of all sessions, and of the dead workers whose state is kept.
    pub fn reserved_bytes(&self) -> u64 {
        let held = self.sessions.values().map(|session| session.reserved_bytes);
        let kept = self.kept.values().map(|kept| kept.claim.reserved);
        held.chain(kept).sum()
    }
}
