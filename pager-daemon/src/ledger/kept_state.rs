//! Keeps a dead worker's KV pool, and its reservation, for the worker that takes its place.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use jitllm_paging::{Claim, claimed_bytes};
use jitllm_sys::mapping::memory_file;

use super::session::{ModelNeeds, Session};
use super::{Ledger, SessionId};

/// A successor starts at once. If none has come by then, its gateway has gone too.
const KEPT_FOR: Duration = Duration::from_secs(5);

/// The files of a worker's KV pool and of its catalog. Only workers look inside.
pub struct StateFiles(pub [OwnedFd; 2]);

impl StateFiles {
    pub fn create() -> io::Result<Self> {
        Ok(Self([
            memory_file("jitllm-kv")?,
            memory_file("jitllm-kv-catalog")?,
        ]))
    }
}

pub struct KeptState {
    pub files: StateFiles,
    pub claim: Claim,
    until: Duration,
}

impl Ledger {
    /// Its socket has closed, so no thread of that process can write to the files any more.
    pub(super) fn keep_state(&mut self, id: SessionId, session: Session) {
        if !session.needs.keeps_state || session.may_be_asked_at.is_none() {
            return;
        }
        let kept = KeptState {
            files: session.state_files,
            claim: Claim {
                floor: 0,
                ..session.needs.claim(self.budget, session.reserved_bytes)
            },
            until: self.now + KEPT_FOR,
        };
        self.kept.insert(id, kept);
    }

    /// The session is about to end on purpose.
    pub fn keep_no_state(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.needs.keeps_state = false;
        }
    }

    pub(super) fn expire_kept_states(&mut self) {
        self.kept.retain(|_, kept| kept.until > self.now);
    }

    /// Frees the state of the model's predecessor, or returns it if it may be used and still fits.
    pub(super) fn take_kept_state(&mut self, needs: &ModelNeeds) -> Option<KeptState> {
        let predecessor = needs.predecessor?;
        let kept = self.kept.remove(&predecessor.session)?;
        let own = needs.claim(self.budget, kept.claim.reserved.max(needs.fixed_bytes));
        let fits = claimed_bytes(self.claims().chain([own])) <= self.budget;
        (predecessor.is_trusted && kept.claim.digest == needs.digest && fits).then_some(kept)
    }
}
