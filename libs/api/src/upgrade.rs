//! These types ask for an upgrade, and say how it ended.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// As long as a worker may take to load its model.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UpgradeRequest {
    /// How long the new server may take to become healthy. The default is ten minutes.
    pub timeout_seconds: Option<f64>,
}

impl UpgradeRequest {
    pub fn timeout(&self) -> Duration {
        // Whole milliseconds print as they were typed.
        let given = |seconds: f64| Duration::from_millis((seconds * 1000.0).round() as u64);
        self.timeout_seconds.map_or(DEFAULT_TIMEOUT, given)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Upgraded {
    pub version: String,
    /// The process that now accepts the connections.
    pub pid: u32,
    /// The ids of the models that it has loaded.
    pub loaded: Vec<String>,
}

impl fmt::Display for Upgraded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { version, pid, .. } = self;
        write!(f, "upgraded: jitllm {version} serves as process {pid}")?;
        if !self.loaded.is_empty() {
            write!(f, ", with {}", self.loaded.join(", "))?;
        }
        Ok(())
    }
}
