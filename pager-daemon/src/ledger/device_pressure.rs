//! Decides which worker must give up GPU memory, and which is offered more.
//!
//! Both happen in the same way. The pager asks the worker to query the devices again, and the
//! worker finds less room than it holds, or more.

use std::collections::BTreeSet;

use jitllm_proto::pager::RECONSIDER_DEVICES;

use super::session::Session;
use super::{Ledger, SessionId};

impl Ledger {
    /// Asks one worker at a time for each device, so that each sees what the last one did. Returns
    /// whether the ledger must keep polling.
    pub(super) fn relieve_device_pressure(&mut self) -> bool {
        let mut to_ask = BTreeSet::new();
        for device in self.device_bytes.keys() {
            if self.claimed_on(device, None) > self.device_budget(device) {
                to_ask.extend(self.next_to_give_way(device));
            }
        }
        // A worker may give a claim up again before its move ends. If that counted as new room, two
        // workers could set each other querying for ever.
        if self.no_worker_is_moving() {
            let gainers = self.sessions_with_new_room();
            if to_ask.is_empty() {
                let priority = |id: &SessionId| self.sessions[id].device_priority();
                let neediest = gainers
                    .into_iter()
                    .max_by(|a, b| priority(a).partial_cmp(&priority(b)).unwrap_or(a.cmp(b)));
                to_ask.extend(neediest);
            }
        }
        for (id, session) in &mut self.sessions {
            if to_ask.contains(id) && !session.devices.is_moving {
                session.devices.is_moving = true;
                session.notify(RECONSIDER_DEVICES);
            }
        }
        // Nothing tells the pager when a holder becomes idle, so it polls while a busy worker waits
        // for that.
        let users = || {
            self.sessions
                .values()
                .filter(|session| !session.devices.by_device.is_empty())
        };
        users().count() > 1 && users().any(|user| user.devices.wants_more && user.is_busy())
    }

    /// The sessions that want more GPU memory, and could get more than when they last queried.
    ///
    /// Where there is less room than before, it notes that, so that the next rise counts as new.
    fn sessions_with_new_room(&mut self) -> Vec<SessionId> {
        let mut offers = Vec::new();
        for (&id, session) in &self.sessions {
            if !session.devices.wants_more {
                continue;
            }
            for device in session.devices.by_device.keys() {
                let gives_way = |holder: &Session| self.gives_way(holder, session);
                let room = self.room_on(id, device, self.device_budget(device), gives_way);
                offers.push((id, device.clone(), room.attainable_bytes));
            }
        }
        let mut gainers = Vec::new();
        for (id, device, attainable) in offers {
            if let Some(session) = self.sessions.get_mut(&id)
                && let Some(holding) = session.devices.by_device.get_mut(&device)
            {
                if attainable > holding.last_attainable_bytes {
                    gainers.push(id);
                } else {
                    holding.last_attainable_bytes = attainable;
                }
            }
        }
        gainers
    }

    /// Returns `None` while some holder of the device is already moving, since that may be enough.
    fn next_to_give_way(&self, device: &str) -> Option<SessionId> {
        let mut askers = Vec::new();
        let mut holders = Vec::new();
        for (&id, session) in &self.sessions {
            let held = session.devices.held(device);
            if session.devices.claimed(device) > held {
                askers.push(session);
            } else if held > 0 {
                holders.push((id, session));
            }
        }
        if holders.iter().any(|(_, holder)| holder.devices.is_moving) {
            return None;
        }
        // If nobody is asking, then the budget has shrunk, and even a pinned model must follow.
        holders.retain(|(_, holder)| {
            askers.is_empty()
                || holder.idle_cache_on(device) > 0
                || askers.iter().any(|asker| self.gives_way(holder, asker))
        });
        let mut order = self.eviction_order();
        if self.rebalancing {
            let demand = |id: &SessionId| self.sessions[id].recent_demand();
            order.sort_by(|a, b| demand(a).total_cmp(&demand(b)));
        }
        // Pinned sessions are not in that order, and come last.
        let rank = |id: &SessionId| {
            order
                .iter()
                .position(|other| other == id)
                .unwrap_or(usize::MAX)
        };
        holders.into_iter().map(|(id, _)| id).min_by_key(rank)
    }
}
