//! An [`Account`] is one holder's part of the gateway's [`Memory`].

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::Notify;

use super::ledger::{AccountId, Ledger, Usage, Wait};

/// A client that has sent or read this much more is not slow, so its wait starts anew.
const PROGRESS_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Memory(Arc<Mutex<Ledger>>);

impl Memory {
    pub fn new(limit_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Ledger::new(limit_bytes))))
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn usage(&self) -> Usage {
        self.ledger().usage
    }

    pub fn open_account(&self) -> Account {
        let (id, eviction) = self.ledger().open();
        Account(Arc::new(Holder {
            memory: self.clone(),
            id,
            eviction,
            client: Mutex::default(),
        }))
    }
}

#[derive(Default)]
struct ClientState {
    /// `None` from the end of a request's body to the end of its reply.
    expected: Option<Wait>,
    is_socket_full: bool,
    moved_bytes: usize,
}

impl ClientState {
    fn wait(&self) -> Option<Wait> {
        self.is_socket_full.then_some(Wait::Read).or(self.expected)
    }
}

struct Holder {
    memory: Memory,
    id: AccountId,
    eviction: Arc<Notify>,
    client: Mutex<ClientState>,
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.memory.ledger().close(self.id);
    }
}

#[derive(Clone)]
pub struct Account(Arc<Holder>);

/// A request that no server has received has no limit.
impl Default for Account {
    fn default() -> Self {
        Memory::new(usize::MAX / 4).open_account()
    }
}

impl Account {
    pub fn memory(&self) -> &Memory {
        &self.0.memory
    }

    pub(super) fn id(&self) -> AccountId {
        self.0.id
    }

    /// Returns when the holder must free all that it has.
    pub async fn evicted(&self) {
        self.0.eviction.notified().await;
    }

    /// Starts the wait for the client anew, or with `None` ends it.
    pub fn expect(&self, wait: Option<Wait>) {
        self.update_client(|client| {
            client.expected = wait;
            true
        });
    }

    pub fn note_traffic(&self, bytes: usize) {
        self.update_client(|client| {
            client.moved_bytes += bytes;
            client.moved_bytes >= PROGRESS_BYTES
        });
    }

    pub fn note_full_socket(&self, is_full: bool) {
        self.update_client(|client| {
            std::mem::replace(&mut client.is_socket_full, is_full) != is_full
        });
    }

    /// `change` returns whether the wait starts anew.
    fn update_client(&self, change: impl FnOnce(&mut ClientState) -> bool) {
        let mut client = self.0.client.lock().unwrap_or_else(PoisonError::into_inner);
        if change(&mut client) {
            client.moved_bytes = 0;
            let wait = client.wait().map(|wait| (wait, Instant::now()));
            self.memory().ledger().set_wait(self.id(), wait);
        }
    }
}
