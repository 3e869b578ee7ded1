use clap::Args;
use jitllm_gateway::api::{HeldRequest, Requests};
use reqwest::Method;

use super::connection::Connection;
use crate::output;

#[derive(Args)]
#[group(skip)]
pub struct Show {
    /// Show only this request, by its x-request-id
    id: Option<String>,
    /// Cancel a request
    #[arg(long, value_name = "ID", conflicts_with = "id")]
    cancel: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Show {
    pub async fn run(self) -> anyhow::Result<()> {
        let method = if self.cancel.is_some() { Method::DELETE } else { Method::GET };
        let query = self.cancel.as_deref().or(self.id.as_deref()).map(|id| ("id", id));
        let held: Requests = self.connection.call(method, "jitllm/v1/requests", query).await?;
        output::report(self.connection.json, &held, |Requests { requests }| {
            output::line(format_args!(
                "{} ({})",
                if self.cancel.is_some() { "cancelled" } else { "held" },
                requests.len()
            ));
            if !requests.is_empty() {
                let titles =
                    ["id", "model", "stage", "priority", "age", "prompt", "generated"].map(String::from);
                output::table("  ", [titles].into_iter().chain(requests.iter().map(row)));
            }
        })
    }
}

fn row(request: &HeldRequest) -> [String; 7] {
    [
        request.id.clone(),
        request.model.clone(),
        request.stage.clone(),
        request.priority.to_string(),
        format!("{:.1}s", request.age_ms / 1e3),
        format!("{}/{}", request.prefilled_tokens, request.prompt_tokens),
        format!("{}/{}", request.generated_tokens, request.max_tokens),
    ]
}
