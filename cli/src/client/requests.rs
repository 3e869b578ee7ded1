//! `jitllm-cli requests` lists the requests in flight, looks one up, or cancels one.

use clap::Args;
use jitllm_api::{InFlightRequest, Requests};
use jitllm_journal::Record;
use reqwest::Method;

use super::connection::Connection;
use crate::output;

#[derive(Args)]
#[group(skip)]
pub struct Show {
    /// Show only this request, held or ended, by its x-request-id
    id: Option<String>,
    /// Cancel a request
    #[arg(long, value_name = "ID", conflicts_with = "id")]
    cancel: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Show {
    pub async fn run(self) -> anyhow::Result<()> {
        let method = if self.cancel.is_some() {
            Method::DELETE
        } else {
            Method::GET
        };
        let query = self
            .cancel
            .as_deref()
            .or(self.id.as_deref())
            .map(|id| ("id", id));
        let found: Requests = self
            .connection
            .call(method, "jitllm/v1/requests", query)
            .await?;
        output::report(
            self.connection.json,
            &found,
            |Requests { requests, ended }| {
                if !requests.is_empty() || ended.is_empty() {
                    output::line(format_args!(
                        "{} ({})",
                        if self.cancel.is_some() {
                            "cancelled"
                        } else {
                            "held"
                        },
                        requests.len()
                    ));
                }
                if !requests.is_empty() {
                    let titles = [
                        "id",
                        "model",
                        "stage",
                        "priority",
                        "age",
                        "prompt",
                        "generated",
                    ]
                    .map(String::from);
                    output::table("  ", [titles].into_iter().chain(requests.iter().map(row)));
                }
                for record in ended {
                    print_ended(record);
                }
            },
        )
    }
}

fn print_ended(record: &Record) {
    let Record {
        timings,
        model,
        route,
        ..
    } = record;
    let code = record
        .code
        .as_ref()
        .map(|code| format!(" ({code})"))
        .unwrap_or_default();
    output::line(format_args!(
        "{}   {}{code}   {model} {route}   {:.3}",
        timings.request_id,
        record.outcome.name(),
        timings.received_at
    ));
    let list = |times: &[(&str, f64)]| {
        times
            .iter()
            .map(|(name, ms)| format!("{name} {ms:.1}"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let stages = [
        ("upload", timings.upload_ms),
        ("load", timings.load_ms),
        ("tokenize", timings.tokenize_ms),
        ("queued", timings.queued_ms),
        ("image", timings.image_ms),
        ("prefill", timings.prefill_ms),
        ("decode", timings.decode_ms),
        ("total", timings.total_ms),
    ];
    let waits = [
        ("disk", timings.paging_ms),
        ("KV", record.kv_wait_ms),
        ("other prompts", record.interference_ms),
        ("other models", record.other_model_ms),
        ("CPU", record.cpu_wait_ms),
        ("client", timings.client_stall_ms),
    ];
    let cache = timings.prefix_cache.as_ref().map(|cache| {
        format!(
            "{} at token {} in {}, with {} repeated after it",
            cache.ended, cache.at_token, cache.part, cache.repeated_tokens
        )
    });
    let worker = timings.worker.as_deref().unwrap_or("-");
    let workers = match &timings.prefill_worker {
        Some(first) => format!(
            "{first}, then {worker} after a hand-over of {:.1} ms",
            timings.handover_ms
        ),
        None => worker.into(),
    };
    let rows = [
        ("stages, ms", list(&stages)),
        ("waits, ms", list(&waits)),
        (
            "tokens",
            format!(
                "{} in the prompt, {} of them reused, {} generated",
                record.prompt_tokens, timings.restored_tokens, record.generated_tokens
            ),
        ),
        ("prefix cache", cache.unwrap_or("-".into())),
        ("worker", workers),
    ];
    output::table("  ", rows.map(|(name, text)| [name.into(), text]));
}

fn row(request: &InFlightRequest) -> [String; 7] {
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
