use std::io::IsTerminal;
use std::time::Duration;

use clap::Args;
use jitllm_gateway::api::{DeviceShare, ModelStats, Stats, Whereabouts};
use jitllm_sys::units::size;

use super::connection::Connection;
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

pub fn print_devices(blocks: &Whereabouts) {
    for DeviceShare {
        id,
        name,
        blocks,
        bytes,
    } in &blocks.devices
    {
        output::line(format_args!(
            "  {id} {blocks} block(s) in {}   {name}",
            size(*bytes)
        ));
    }
    blocks
        .placement_note
        .iter()
        .for_each(|note| output::line(format_args!("  note     {note}")));
}

fn print(stats: &Stats) {
    if stats.models.is_empty() {
        output::line("nothing is loaded; a model loads on its first request");
    }
    stats.models.iter().for_each(print_model);
}

fn print_model(m: &ModelStats) {
    let [resident, budget, read, kv_used, kv_cached, kv_budget] = [
        m.resident_bytes,
        m.budget_bytes,
        m.read_bytes,
        m.kv_used_bytes,
        m.kv_cached_bytes,
        m.kv_budget_bytes,
    ]
    .map(size);
    let ModelStats {
        id,
        sessions,
        tokens_generated,
        tokens_prefilled,
        tokens_restored,
        preemptions,
        ..
    } = m;
    let ModelStats {
        resident_blocks,
        blocks,
        frames,
        page_ins,
        evictions,
        read_requests,
        ..
    } = m;
    let ModelStats {
        live,
        waiting,
        width,
        steps,
        joint_steps,
        ..
    } = m;
    let lines = [
        format!(
            "model {id}   {sessions} session(s)   {tokens_generated} tok generated, {tokens_prefilled} prefilled"
        ),
        format!(
            "  resident {resident} of {budget} budget   {resident_blocks} of {blocks} block(s) in {frames} frame(s)   {}",
            verdict(m.fits, m.read_bytes_per_token)
        ),
        format!(
            "  pager    {page_ins} page-in(s), {evictions} eviction(s), {read} read in {read_requests} request(s)"
        ),
        format!(
            "  batch    {live} live / {waiting} waiting (width {width})   {steps} step(s), {joint_steps} joint"
        ),
        format!(
            "  kv       {kv_used} in use, {kv_cached} cached of {kv_budget}   \
             {tokens_restored} tok restored, {preemptions} preemption(s)"
        ),
        format!(
            "  requests {} held   {} completed, {} cancelled, {} refused, {} failed",
            m.requests_held,
            m.requests_completed,
            m.requests_cancelled,
            m.requests_refused,
            m.requests_failed
        ),
    ];
    output::line(lines.join("\n"));
    if m.device_submissions + m.device_fallbacks > 0 {
        output::line(format_args!(
            "  gpu      {} submission(s), {} read-back(s), {} allocation(s), {} fallback(s)",
            m.device_submissions, m.device_read_backs, m.device_allocations, m.device_fallbacks
        ));
        print_devices(&m.whereabouts);
    }
}
