//! Accounts for GPU memory while a worker moves its layers.
//!
//! The pager moves nothing itself. A worker *queries* how much room each device has, *reserves*
//! what it plans to use, moves its layers, and *commits* what it holds in the end.

use std::collections::HashMap;
use std::sync::Arc;

use jitllm_proto::pager::{
    CommitDevicesRequest, DeviceReservation, DeviceView, QueryDevicesReply, QueryDevicesRequest,
    Room,
};
use tonic::Status;

use super::session::Session;
use super::{Ledger, SessionId};

impl Ledger {
    fn sessions_except(&self, except: Option<SessionId>) -> impl Iterator<Item = &Session> {
        self.sessions
            .iter()
            .filter(move |(id, _)| Some(**id) != except)
            .map(|(_, session)| session)
    }

    pub(super) fn held_on(&self, device: &str, except: Option<SessionId>) -> u64 {
        self.sessions_except(except)
            .map(|session| session.devices.held(device))
            .sum()
    }

    pub(super) fn claimed_on(&self, device: &str, except: Option<SessionId>) -> u64 {
        self.sessions_except(except)
            .map(|session| session.devices.claimed(device))
            .sum()
    }

    /// The largest budget that any session's `-devices` gives for this device.
    fn stated_device_budget(&self, device: &str, except: Option<SessionId>) -> Option<u64> {
        self.sessions_except(except)
            .filter_map(|session| session.devices.by_device.get(device)?.stated_budget)
            .max()
    }

    /// What all models together may use of the device.
    pub(super) fn device_budget(&self, device: &str) -> u64 {
        let capacity = self.device_bytes.get(device).copied().unwrap_or(0);
        capacity.min(self.stated_device_budget(device, None).unwrap_or(u64::MAX))
    }

    /// Whether `holder` must give up GPU memory that `asker` wants. A move costs an upload, so
    /// outside a rebalancing only an idle model gives way, and only to a busy one.
    pub(super) fn gives_way(&self, holder: &Session, asker: &Session) -> bool {
        if holder.is_pinned() {
            return false;
        }
        let cannot_move = holder.devices.is_required && holder.is_busy();
        let is_outranked =
            self.rebalancing && !cannot_move && holder.device_priority() < asker.device_priority();
        is_outranked || asker.is_busy() && !holder.is_busy()
    }

    /// What the session could have of a device now, and after those who give way have done so.
    pub(super) fn room_on(
        &self,
        id: SessionId,
        device: &str,
        budget: u64,
        gives_way: impl Fn(&Session) -> bool,
    ) -> Room {
        let mut kept = 0;
        for other in self.sessions_except(Some(id)) {
            if other.devices.is_moving {
                kept += other.devices.claimed(device);
            } else if !gives_way(other) {
                kept += other.devices.claimed(device) - other.idle_cache_on(device);
            }
        }
        Room {
            free_bytes: budget.saturating_sub(self.claimed_on(device, Some(id))),
            attainable_bytes: budget.saturating_sub(kept),
        }
    }

    /// What models could use of a device in all, given what this session's driver reports.
    fn device_capacity(&self, id: SessionId, view: &DeviceView) -> u64 {
        let known = self.device_bytes.get(&view.key).copied();
        let Some(usable_bytes) = view.usable_bytes else {
            return known.unwrap_or(0);
        };
        // During another worker's move, the driver counts what that one has reserved but not yet
        // allocated as free, so its figure would be too high.
        let other_is_moving = self
            .sessions_except(Some(id))
            .any(|other| other.devices.is_moving && other.devices.claimed(&view.key) > 0);
        match known {
            Some(bytes) if other_is_moving => bytes,
            _ if view.shares_host_memory => view.within(self.budget).max(known.unwrap_or(0)),
            _ if view.knows_free => usable_bytes + self.held_on(&view.key, None),
            _ => usable_bytes,
        }
    }

    /// Unless this is a dry run, the session counts as moving until it commits.
    pub fn query_devices(
        &mut self,
        request: QueryDevicesRequest,
    ) -> Result<QueryDevicesReply, Status> {
        let id = request.session;
        let asker = self.sessions.get(&id).filter(|_| !request.dry_run);
        let gives_way = |holder: &Session| match asker {
            Some(asker) => self.gives_way(holder, asker),
            None => !holder.is_pinned(),
        };
        let mut rooms = Vec::new();
        let mut capacities = Vec::new();
        for view in &request.devices {
            let capacity = self.device_capacity(id, view);
            let stated = self
                .stated_device_budget(&view.key, Some(id))
                .max(view.stated_bytes);
            let budget = capacity.min(stated.unwrap_or(u64::MAX));
            rooms.push(self.room_on(id, &view.key, budget, gives_way));
            capacities.push((view.key.clone(), capacity));
        }
        if !request.dry_run {
            let devices = &mut self.session_mut(id)?.devices;
            devices.is_moving = true;
            devices
                .by_device
                .retain(|_, holding| holding.held_bytes > 0);
            for (view, room) in request.devices.into_iter().zip(&rooms) {
                let holding = devices.by_device.entry(view.key).or_default();
                holding.stated_budget = view.stated_bytes;
                holding.last_attainable_bytes = room.attainable_bytes;
                holding.shares_host_memory = view.shares_host_memory;
            }
            self.device_bytes.extend(capacities);
        }
        Ok(QueryDevicesReply { rooms })
    }

    /// Records what the session wants, so that others are asked to give way.
    pub fn promise_devices(&mut self, wanted: DeviceReservation) -> Result<(), Status> {
        let session = self.session_mut(wanted.session)?;
        for (device, holding) in &mut session.devices.by_device {
            holding.promised_bytes = wanted.bytes.get(device).copied().unwrap_or(0);
        }
        Ok(())
    }

    /// What other sessions do not hold of the device.
    fn available_to(&self, id: SessionId, device: &str) -> u64 {
        self.device_budget(device)
            .saturating_sub(self.held_on(device, Some(id)))
    }

    /// Whether the session can have what it was promised, or there is nobody left to wait for.
    pub fn can_reserve_devices(&self, id: SessionId) -> bool {
        let Some(session) = self.sessions.get(&id) else {
            return true;
        };
        session.devices.by_device.iter().all(|(device, holding)| {
            let available = holding.held_bytes.max(self.available_to(id, device));
            let other_is_leaving = self
                .sessions_except(Some(id))
                .any(|other| other.devices.is_moving && other.devices.held(device) > 0);
            holding.promised_bytes <= available || !other_is_leaving
        })
    }

    /// Grants as much of the promise as is available now, and returns what the session then holds.
    pub fn reserve_devices(&mut self, id: SessionId) -> Result<DeviceReservation, Status> {
        let mut bytes = HashMap::new();
        for (device, holding) in &self.session(id)?.devices.by_device {
            let granted = holding.promised_bytes.min(self.available_to(id, device));
            bytes.insert(device.clone(), holding.held_bytes.max(granted));
        }
        for (device, holding) in &mut self.session_mut(id)?.devices.by_device {
            holding.held_bytes = bytes[device];
            holding.promised_bytes = 0;
        }
        Ok(DeviceReservation { session: id, bytes })
    }

    /// Ends the session's move, and records what it really holds.
    pub fn commit_devices(&mut self, request: CommitDevicesRequest) -> Result<(), Status> {
        let held = request.reservation.unwrap_or_default();
        let session = self.session_mut(held.session)?;
        for (device, holding) in &mut session.devices.by_device {
            holding.held_bytes = held.bytes.get(device).copied().unwrap_or(0);
            holding.promised_bytes = 0;
            holding.grown_kv_bytes = request.grown_bytes.get(device).copied().unwrap_or(0);
        }
        session.devices.is_moving = false;
        session.devices.wants_more = request.is_short;
        session.devices.is_required = request.is_required;
        let weight_layout = session
            .full_geometry
            .with_host_layers(request.host_layers, request.host_expert_layers);
        if weight_layout.host_bytes != session.needs.weight_layout.host_bytes {
            session.needs.weight_layout = Arc::new(weight_layout);
        }
        Ok(())
    }

    pub fn no_worker_is_moving(&self) -> bool {
        self.sessions
            .values()
            .all(|session| !session.devices.is_moving)
    }
}
