//! What the keeper and the generations say to each other.
//!
//! A keeper keeps the code that it started with, so it talks to all later releases. Add to these
//! types, or else raise [`PROTOCOL`], which makes the next upgrade a restart.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use jitllm_api::Upgraded;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const PROTOCOL: u32 = 1;
/// This variable tells a successor that its standard input is the keeper's socket. The listening
/// sockets come first there, and then [`Order::Start`].
pub const SUCCESSOR_VARIABLE: &str = "JITLLMD_SUCCESSOR";

/// What holds for all generations.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub keeper_pid: u32,
    pub pager_address: String,
    /// The address of systemd's socket, if the server listens on one.
    pub activated: Option<SocketAddr>,
    /// The values that only a restart can change, by their names in a message.
    pub fixed: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The keeper does not read the inheritance, so that it loses nothing of a later release's.
    Start {
        terms: Terms,
        inheritance: Value,
    },
    Serve,
    Describe,
    Resume,
    Retire,
    Reload,
    Stop,
    Ping,
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Ready {
        upgraded: Upgraded,
        drain: Duration,
    },
    Failed(Failure),
    Described(Value),
    /// It accepts no more connections.
    Retired,
    Alive,
}

pub type Outcome = Result<Upgraded, Failure>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub why: String,
    /// Nothing is wrong with the new binary, but it cannot take over from this server.
    pub needs_restart: bool,
}

impl Failure {
    pub fn new(why: impl fmt::Display) -> Self {
        Self {
            why: why.to_string(),
            needs_restart: false,
        }
    }

    pub fn needing_restart(why: String) -> Self {
        Self {
            why,
            needs_restart: true,
        }
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self {
            why: format!("{prefix}: {}", self.why),
            ..self
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.why)
    }
}

impl std::error::Error for Failure {}
