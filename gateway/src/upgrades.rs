//! A server's part in its own upgrade: asking for one, and holding its settings still meanwhile.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::future::BoxFuture;
use jitllm_api::{UpgradeRequest, Upgraded};
use tokio::sync::RwLock;

use crate::registry::inheritance::LoadFlags;

/// Carries out an upgrade. The command line implements this, since it owns the processes.
pub type Upgrader =
    Box<dyn Fn(UpgradeRequest) -> BoxFuture<'static, Result<Upgraded, String>> + Send + Sync>;

pub struct Upgrades {
    pub upgrader: Upgrader,
    /// An operator's changes share this lock. An upgrade takes it alone, because the new server
    /// would miss a change that was made while it starts.
    pub changes: RwLock<()>,
    load_flags: Mutex<LoadFlags>,
}

impl Upgrades {
    pub fn new(upgrader: Upgrader, load_flags: LoadFlags) -> Self {
        Self {
            upgrader,
            changes: RwLock::new(()),
            load_flags: Mutex::new(load_flags),
        }
    }

    pub fn load_flags(&self) -> MutexGuard<'_, LoadFlags> {
        self.load_flags
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_load(&self, id: &str, flags: BTreeMap<String, String>) {
        self.load_flags().insert(id.to_owned(), flags);
    }
}
