//! `jitllm-cli reload` makes the server read its configuration again.

use clap::Args;
use jitllm_api::Reloaded;
use serde_json::json;

use super::connection::Connection;
use crate::output;

#[derive(Args)]
pub struct Reload {
    #[command(flatten)]
    connection: Connection,
}

impl Reload {
    pub async fn run(self) -> anyhow::Result<()> {
        let reloaded: Reloaded = self.connection.change("reload", &json!({})).await?;
        output::report(self.connection.json, &reloaded, |reloaded| {
            output::line(reloaded)
        })?;
        if !reloaded.warnings.is_empty() {
            anyhow::bail!(
                "the configuration is in force, but not all of it is loaded: {}",
                reloaded.warnings.join(". ")
            );
        }
        Ok(())
    }
}
