//! `jitllm-cli stats` shows each loaded model's counters.

use std::io::IsTerminal;
use std::time::Duration;

use clap::Args;
use jitllm_api::{DeviceShare, LayerSplit, ModelStats, Stats};
use jitllm_sys::units::size;

use super::connection::Connection;
use super::workers::print_workers;
use crate::output;

#[derive(Args)]
#[group(skip)]
pub struct Show {
    /// Show them again every second; with -json, one object a line
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Show {
    pub async fn run(self) -> anyhow::Result<()> {
        loop {
            let stats: Stats = self.connection.control("stats", None).await?;
            if !self.watch {
                return output::report(self.connection.json, &stats, print);
            } else if self.connection.json {
                output::line(serde_json::to_string(&stats)?);
            } else {
                output::write(if std::io::stdout().is_terminal() {
                    "\x1b[H\x1b[2J"
                } else {
                    ""
                });
                print(&stats);
                output::line("");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

pub fn verdict(fits: bool, read_bytes_per_token: u64) -> String {
    if fits {
        "FITS -- no block is ever evicted".into()
    } else {
        format!("PAGES -- {} read per token", size(read_bytes_per_token))
    }
}

pub fn print_devices(split: &LayerSplit) {
    for device in &split.devices {
        let DeviceShare {
            id, name, layers, ..
        } = device;
        let bytes = size(device.bytes);
        output::line(format_args!("  {id} {layers} block(s) in {bytes}   {name}"));
    }
    if split.host_expert_layers > 0 {
        let count = split.host_expert_layers;
        output::line(format_args!("  cpu      the experts of {count} block(s)"));
    }
    if let Some(note) = &split.placement_note {
        output::line(format_args!("  note     {note}"));
    }
}

fn print(stats: &Stats) {
    if stats.models.is_empty() {
        output::line("nothing is loaded; a model loads on its first request");
    }
    for model in &stats.models {
        print_model(model);
    }
    if stats.gateway.memory_limit_bytes > 0 {
        let used = size(stats.gateway.memory_bytes);
        let limit = size(stats.gateway.memory_limit_bytes);
        output::line(format_args!("gateway    {used} in use of {limit}"));
    }
}

fn drafts_line(model: &ModelStats) -> String {
    let drafted = model.drafted_tokens;
    let accepted = model.accepted_tokens;
    let percent = |whole: u64| 100 * accepted / whole.max(1);
    let resident = model
        .draft_resident_bytes
        .map(|bytes| format!("   draft model {} resident", size(bytes)));
    format!(
        "  drafts   {accepted} of {drafted} tok accepted ({}%), {}% of those generated{}",
        percent(drafted),
        percent(model.tokens_generated),
        resident.unwrap_or_default()
    )
}

fn print_model(model: &ModelStats) {
    let resident = size(model.resident_bytes);
    let budget = size(model.budget_bytes);
    let read = size(model.read_bytes);
    let kv_used = size(model.kv_used_bytes);
    let kv_cached = size(model.kv_cached_bytes);
    let kv_budget = size(model.kv_budget_bytes);
    let ModelStats {
        id,
        sessions,
        tokens_generated,
        tokens_prefilled,
        tokens_restored,
        preemptions,
        resident_layers,
        layer_count,
        frames,
        page_ins,
        evictions,
        read_requests,
        live,
        waiting,
        max_batch,
        steps,
        joint_steps,
        ..
    } = model;
    let lines = [
        format!(
            "model {id}   {sessions} session(s)   {tokens_generated} tok generated, \
             {tokens_prefilled} prefilled"
        ),
        format!(
            "  resident {resident} of {budget} budget   {resident_layers} of {layer_count} \
             block(s) in {frames} frame(s)   {}",
            verdict(model.fits, model.read_bytes_per_token)
        ),
        format!(
            "  pager    {page_ins} page-in(s), {evictions} eviction(s), {read} read in \
             {read_requests} request(s)"
        ),
        format!(
            "  batch    {live} live / {waiting} waiting (width {max_batch})   {steps} step(s), \
             {joint_steps} joint"
        ),
        format!(
            "  kv       {kv_used} in use, {kv_cached} cached of {kv_budget}   {tokens_restored} \
             tok restored, {preemptions} preemption(s)"
        ),
        drafts_line(model),
        format!(
            "  requests {} held   {} completed, {} cancelled, {} refused, {} failed",
            model.requests_in_flight,
            model.requests_completed,
            model.requests_cancelled,
            model.requests_refused,
            model.requests_failed
        ),
    ];
    output::line(lines.join("\n"));
    if model.device_submissions + model.device_fallbacks > 0 {
        output::line(format_args!(
            "  gpu      {} submission(s), {} read-back(s), {} allocation(s), {} fallback(s)",
            model.device_submissions,
            model.device_read_backs,
            model.device_allocations,
            model.device_fallbacks
        ));
        print_devices(&model.layers);
    }
    print_workers(&model.workers);
}
