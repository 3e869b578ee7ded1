//! A server's part in its own upgrade: asking for one, and holding its settings still meanwhile.

use futures_util::future::BoxFuture;
use jitllm_api::{UpgradeRequest, Upgraded};
use tokio::sync::RwLock;

/// Carries out an upgrade. The command line implements this, since it owns the processes.
pub type Upgrader =
    Box<dyn Fn(UpgradeRequest) -> BoxFuture<'static, Result<Upgraded, String>> + Send + Sync>;

pub struct Upgrades {
    pub upgrader: Upgrader,
    /// An operator's changes share this lock. An upgrade takes it alone, because the new server
    /// would miss a change that was made while it starts.
    pub changes: RwLock<()>,
}

impl Upgrades {
    pub fn new(upgrader: Upgrader) -> Self {
        Self {
            upgrader,
            changes: RwLock::new(()),
        }
    }
}
