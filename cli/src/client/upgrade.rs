//! `jitllm-cli upgrade` makes the server start its binary again, and waits for the outcome.

use std::time::Duration;

use clap::Args;
use jitllm_api::UpgradeRequest;
use jitllm_sys::units::parse_duration;

use super::connection::Connection;
use crate::daemon::upgrade::requests;
use crate::output;

#[derive(Args)]
pub struct Upgrade {
    /// How long the new server may take to become healthy [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Ask the `jitllmd serve` with this process id, as its user or root, in place of -addr
    #[arg(long)]
    pid: Option<u32>,
    #[command(flatten)]
    connection: Connection,
}

impl Upgrade {
    pub async fn run(self) -> anyhow::Result<()> {
        let request = UpgradeRequest {
            timeout_seconds: self.timeout.map(|timeout| timeout.as_secs_f64()),
        };
        let upgraded = match self.pid {
            Some(pid) => requests::ask(pid, request).await?,
            None => self.connection.change("upgrade", &request).await?,
        };
        output::report(self.connection.json, &upgraded, |upgraded| {
            output::line(upgraded)
        })
    }
}
