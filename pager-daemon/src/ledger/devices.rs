//! Who holds how much of each GPU.
//!
//! A move costs an upload, so a busy model keeps what it has, and only idle ones give way. The pager moves
//! nothing itself: it asks a worker to look again, and that finds more room or less than it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jitllm_proto::pager::RECONSIDER_DEVICES;
use jitllm_proto::pager::{
    CommitDevicesRequest, DeviceReservation, DeviceStats, DeviceView, QueryDevicesReply,
    QueryDevicesRequest, Room,
};
use tonic::Status;

use super::Ledger;
use super::admission::session_ended;
use super::pressure::TICK;
use super::session::Resident;

/// One session's part of one device.
#[derive(Default)]
struct Share {
    held: u64,
    /// The part of that which is only a prefix cache while the session is idle.
    grown: u64,
    /// What it is to hold once others have given way.
    promised: u64,
    stated: Option<u64>,
    /// What it could attain when it last looked, or less if that has fallen since.
    seen: u64,
    shares_host_memory: bool,
}

#[derive(Default)]
pub struct Tenancy {
    /// The devices that it may use.
    shares: BTreeMap<String, Share>,
    /// It has been asked to look, or has looked, and has not settled yet.
    is_moving: bool,
    is_short: bool,
    is_required: bool,
}

impl Resident {
    /// What it reserves of the host's memory that is not KV there, and so is never trimmed.
    pub(super) fn steady_bytes(&self) -> u64 {
        let shared = self
            .gpus
            .shares
            .values()
            .filter(|share| share.shares_host_memory);
        self.wish.fixed_bytes + shared.map(|share| share.held).sum::<u64>()
    }

    fn holds(&self, device: &str) -> u64 {
        self.gpus.shares.get(device).map_or(0, |share| share.held)
    }

    fn claims(&self, device: &str) -> u64 {
        self.gpus
            .shares
            .get(device)
            .map_or(0, |share| share.held.max(share.promised))
    }

    /// What even a pinned model gives up.
    fn idle_cache(&self, device: &str) -> u64 {
        self.gpus
            .shares
            .get(device)
            .filter(|_| !self.is_busy())
            .map_or(0, |share| share.grown.min(share.held))
    }

    fn ask_to_look(&mut self) {
        if !std::mem::replace(&mut self.gpus.is_moving, true) {
            self.tell(RECONSIDER_DEVICES);
        }
    }
}

impl Ledger {
    fn on_device(&self, device: &str, bytes: impl Fn(&Resident, &str) -> u64, but: u64) -> u64 {
        self.residents
            .iter()
            .filter(|(session, _)| **session != but)
            .map(|(_, other)| bytes(other, device))
            .sum()
    }

    fn stated_for(&self, device: &str, but: u64) -> Option<u64> {
        let others = self
            .residents
            .iter()
            .filter(|(session, _)| **session != but);
        others
            .filter_map(|(_, other)| other.gpus.shares.get(device)?.stated)
            .max()
    }

    /// The largest budget that a loaded model states, within what the device has.
    fn device_budget(&self, device: &str) -> u64 {
        self.device_bytes
            .get(device)
            .copied()
            .unwrap_or(0)
            .min(self.stated_for(device, 0).unwrap_or(u64::MAX))
    }

    fn gives_way(&self, holder: &Resident, asker: &Resident) -> bool {
        let rank = |resident: &Resident| {
            (
                resident.is_busy(),
                resident.lease_table.activity().recent_demand,
            )
        };
        let by_demand = self.rebalancing
            && !(holder.gpus.is_required && holder.is_busy())
            && rank(holder) < rank(asker);
        !holder.wish.terms.pin && (by_demand || asker.is_busy() && !holder.is_busy())
    }

    fn room(
        &self,
        session: u64,
        device: &str,
        budget: u64,
        gives_way: impl Fn(&Resident) -> bool,
    ) -> Room {
        let kept = |other: &Resident, device: &str| match other.gpus.is_moving {
            true => other.claims(device),
            false if gives_way(other) => 0,
            false => other.claims(device) - other.idle_cache(device),
        };
        Room {
            free_bytes: budget.saturating_sub(self.on_device(device, Resident::claims, session)),
            attainable_bytes: budget.saturating_sub(self.on_device(device, kept, session)),
        }
    }

    fn measure(&self, session: u64, view: &DeviceView) -> u64 {
        let mut others = self
            .residents
            .iter()
            .filter(|(other, _)| **other != session);
        let known = self.device_bytes.get(&view.key);
        let Some(usable_bytes) = view.usable_bytes else {
            return known.copied().unwrap_or(0);
        };
        match known {
            // What another has reserved and not yet allocated would be counted as free too.
            Some(bytes)
                if others.any(|(_, other)| other.gpus.is_moving && other.claims(&view.key) > 0) =>
            {
                *bytes
            }
            _ if view.shares_host_memory => {
                view.within(self.budget).max(known.copied().unwrap_or(0))
            }
            _ if view.knows_free => usable_bytes + self.on_device(&view.key, Resident::holds, 0),
            _ => usable_bytes,
        }
    }

    pub fn query_devices(
        &mut self,
        QueryDevicesRequest {
            session,
            devices,
            dry_run,
        }: QueryDevicesRequest,
    ) -> Result<QueryDevicesReply, Status> {
        let mut rooms = Vec::new();
        let mut measured = Vec::new();
        let asker = self.residents.get(&session).filter(|_| !dry_run);
        for view in &devices {
            let bytes = self.measure(session, view);
            let stated = self.stated_for(&view.key, session).max(view.stated_bytes);
            let gives_way = |holder: &Resident| {
                asker.map_or(!holder.wish.terms.pin, |asker| {
                    self.gives_way(holder, asker)
                })
            };
            rooms.push(self.room(
                session,
                &view.key,
                bytes.min(stated.unwrap_or(u64::MAX)),
                gives_way,
            ));
            measured.push((view.key.clone(), bytes));
        }
        if !dry_run {
            let tenancy = &mut self
                .residents
                .get_mut(&session)
                .ok_or_else(session_ended)?
                .gpus;
            tenancy.is_moving = true;
            tenancy.shares.retain(|_, share| share.held > 0);
            for (view, room) in devices.into_iter().zip(&rooms) {
                let share = tenancy.shares.entry(view.key).or_default();
                share.stated = view.stated_bytes;
                share.seen = room.attainable_bytes;
                share.shares_host_memory = view.shares_host_memory;
            }
            self.device_bytes.extend(measured);
        }
        Ok(QueryDevicesReply { rooms })
    }

    pub fn promise_devices(
        &mut self,
        DeviceReservation { session, bytes }: DeviceReservation,
    ) -> Result<(), Status> {
        let tenancy = &mut self
            .residents
            .get_mut(&session)
            .ok_or_else(session_ended)?
            .gpus;
        tenancy
            .shares
            .iter_mut()
            .for_each(|(device, share)| share.promised = bytes.get(device).copied().unwrap_or(0));
        Ok(())
    }

    fn unheld(&self, session: u64, device: &str) -> u64 {
        self.device_budget(device)
            .saturating_sub(self.on_device(device, Resident::holds, session))
    }

    /// Whether the session can have what was promised, or there is nobody left to wait for.
    pub fn can_occupy(&self, session: u64) -> bool {
        let is_there = |(device, share): (&String, &Share)| {
            let leaving = |other: &Resident, device: &str| {
                u64::from(other.gpus.is_moving && other.holds(device) > 0)
            };
            share.promised <= share.held.max(self.unheld(session, device))
                || self.on_device(device, leaving, session) == 0
        };
        self.residents
            .get(&session)
            .is_none_or(|resident| resident.gpus.shares.iter().all(is_there))
    }

    /// Keeps as much of the promise as can be kept now.
    pub fn reserve_devices(&mut self, session: u64) -> Result<DeviceReservation, Status> {
        let devices = self
            .residents
            .get(&session)
            .ok_or_else(session_ended)?
            .gpus
            .shares
            .keys();
        let mut bytes: std::collections::HashMap<_, _> = devices
            .map(|device| (device.clone(), self.unheld(session, device)))
            .collect();
        for (device, share) in &mut self
            .residents
            .get_mut(&session)
            .ok_or_else(session_ended)?
            .gpus
            .shares
        {
            share.held = share
                .held
                .max(std::mem::take(&mut share.promised).min(bytes[device]));
            bytes.insert(device.clone(), share.held);
        }
        Ok(DeviceReservation { session, bytes })
    }

    pub fn end_move(&mut self, request: CommitDevicesRequest) -> Result<(), Status> {
        let DeviceReservation { session, bytes } = request.reservation.unwrap_or_default();
        let Resident {
            gpus, wish, whole, ..
        } = self.residents.get_mut(&session).ok_or_else(session_ended)?;
        for (device, share) in &mut gpus.shares {
            share.held = bytes.get(device).copied().unwrap_or(0);
            share.promised = 0;
            share.grown = request.grown_bytes.get(device).copied().unwrap_or(0);
        }
        gpus.is_moving = false;
        gpus.is_short = request.is_short;
        gpus.is_required = request.is_required;
        let geometry = whole.with_host_blocks(request.host_blocks);
        if geometry.host_bytes != wish.geometry.host_bytes {
            wish.geometry = Arc::new(geometry);
        }
        Ok(())
    }

    /// Asks one worker at a time, so that each sees what the last has done. Returns when to call again.
    pub(super) fn settle_devices(&mut self) -> Option<Duration> {
        let mut asked = BTreeSet::new();
        for device in self.device_bytes.keys() {
            if self.on_device(device, Resident::claims, 0) > self.device_budget(device) {
                asked.extend(self.next_to_leave(device));
            }
        }
        let mut offers = Vec::new();
        for (session, resident) in self
            .residents
            .iter()
            .filter(|(_, resident)| resident.gpus.is_short)
        {
            for device in resident.gpus.shares.keys() {
                let room = self.room(*session, device, self.device_budget(device), |holder| {
                    self.gives_way(holder, resident)
                });
                offers.push((*session, device.clone(), room.attainable_bytes));
            }
        }
        // A claim may be given up again before its move ends. To count it would set two workers looking in turn for ever.
        offers.retain(|_| self.devices_are_settled());
        let mut hopeful = Vec::new();
        for (session, device, attainable) in offers {
            let Some(share) = self
                .residents
                .get_mut(&session)?
                .gpus
                .shares
                .get_mut(&device)
            else {
                continue;
            };
            hopeful.extend((attainable > share.seen).then_some(session));
            share.seen = share.seen.min(attainable);
        }
        if asked.is_empty() {
            let urgency = |session: &u64| {
                (
                    self.residents[session].is_busy(),
                    self.residents[session].lease_table.activity().recent_demand,
                )
            };
            asked.extend(
                hopeful
                    .into_iter()
                    .max_by(|a, b| urgency(a).partial_cmp(&urgency(b)).unwrap_or(a.cmp(b))),
            );
        }
        self.residents
            .iter_mut()
            .filter(|(session, _)| asked.contains(session))
            .for_each(|(_, resident)| resident.ask_to_look());
        // Nothing tells the pager when a holder falls idle.
        let waits = |resident: &Resident| resident.gpus.is_short && resident.is_busy();
        let holders = self
            .residents
            .values()
            .filter(|resident| !resident.gpus.shares.is_empty());
        (holders.clone().count() > 1 && holders.clone().any(waits)).then_some(TICK)
    }

    /// Nobody while some holder is already on its way out.
    fn next_to_leave(&self, device: &str) -> Option<u64> {
        let is_promised = |resident: &Resident| resident.claims(device) > resident.holds(device);
        let askers: Vec<_> = self
            .residents
            .values()
            .filter(|resident| is_promised(resident))
            .collect();
        let holders = || {
            self.residents
                .iter()
                .filter(|(_, holder)| holder.holds(device) > 0 && !is_promised(holder))
        };
        if holders().any(|(_, holder)| holder.gpus.is_moving) {
            return None;
        }
        // Without an asker, it is the budget that has shrunk, and even a pin must follow.
        let yielding = holders().filter(|(_, holder)| {
            askers.is_empty()
                || holder.idle_cache(device) > 0
                || askers.iter().any(|asker| self.gives_way(holder, asker))
        });
        let mut order = self.leaving_order();
        if self.rebalancing {
            let demand =
                |session: &u64| self.residents[session].lease_table.activity().recent_demand;
            order.sort_by(|a, b| demand(a).total_cmp(&demand(b)));
        }
        let place = |session: u64| {
            order
                .iter()
                .position(|other| *other == session)
                .unwrap_or(usize::MAX)
        };
        yielding
            .map(|(session, _)| *session)
            .min_by_key(|session| place(*session))
    }

    pub fn devices_are_settled(&self) -> bool {
        self.residents
            .values()
            .all(|resident| !resident.gpus.is_moving)
    }

    pub(super) fn describe_devices(&self) -> Vec<DeviceStats> {
        let describe = |key: &String| DeviceStats {
            key: key.clone(),
            budget_bytes: self.device_budget(key),
            held_bytes: self.on_device(key, Resident::holds, 0),
        };
        self.device_bytes.keys().map(describe).collect()
    }
}
