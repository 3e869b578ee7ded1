//! `jitllm-cli health` asks whether a server or a pager is ready.

use std::fmt::Display;
use std::time::Duration;

use anyhow::anyhow;
use clap::Args;
use jitllm_proto::pager::StatsRequest;
use jitllm_proto::pager::pager_client::PagerClient;
use jitllm_proto::{PAGER_PROTOCOL, channel, connect};
use serde_json::{Value, json};

use super::connection::Connection;
use crate::output;

const PAGER_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Health {
    /// Ask about this model alone
    #[arg(long, value_name = "ID")]
    model: Option<String>,
    /// Ask the pager at this socket instead
    #[arg(long, value_name = "SOCKET", conflicts_with = "model")]
    pager: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

async fn ping_pager(address: &str) -> anyhow::Result<()> {
    let unreachable = |error: &dyn Display| {
        anyhow!(
            "cannot reach the pager at {address}: {error}; start `jitllmd pager -socket {address}`"
        )
    };
    let ask = async {
        let socket = connect(address).map_err(|error| unreachable(&error))?;
        let channel = channel(socket).await.map_err(|error| unreachable(&error))?;
        let request = StatsRequest {
            protocol: PAGER_PROTOCOL,
        };
        match PagerClient::new(channel).stats(request).await {
            Ok(_) => Ok(()),
            Err(status) => Err(anyhow!("{}", status.message())),
        }
    };
    tokio::time::timeout(PAGER_DEADLINE, ask)
        .await
        .map_err(|error| unreachable(&error))?
}

impl Health {
    pub async fn run(self) -> anyhow::Result<()> {
        let reply: Value = match self.pager {
            Some(address) => {
                ping_pager(&address).await?;
                json!({"status": "ok"})
            }
            None => {
                self.connection
                    .without_key("health", self.model.as_deref().map(|id| ("model", id)))
                    .await?
            }
        };
        output::line(if self.connection.json {
            reply.to_string()
        } else {
            "ready".into()
        });
        if !self.connection.json {
            let warnings = reply["warnings"].as_array().into_iter().flatten();
            for warning in warnings.filter_map(Value::as_str) {
                output::note(format!("warning: {warning}"));
            }
        }
        Ok(())
    }
}
