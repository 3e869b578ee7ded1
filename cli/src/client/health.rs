//! `jitllm-cli health`

use clap::Args;
use jitllm_gateway::{PagerLink, PagerSource};
use serde_json::{Value, json};

use super::connection::Connection;
use crate::output;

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

impl Health {
    pub async fn run(self) -> anyhow::Result<()> {
        let reply: Value = match self.pager {
            Some(address) => PagerLink::open(PagerSource::Shared { address })
                .await
                .map(|_| json!({"status": "ok"}))?,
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
        Ok(())
    }
}
