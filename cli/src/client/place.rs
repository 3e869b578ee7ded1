use clap::Args;
use jitllm_devices::Choice;
use jitllm_gateway::api::{Placement, Placements, Prediction, UnloadedBudget};
use jitllm_sys::units::size;
use serde_json::{Value, json};

use super::connection::Connection;
use super::models::blocks;
use super::stats::{print_devices, verdict};
use crate::model_flags::{Budget, GpuLayers, budget, gpu_layers};
use crate::output;

#[derive(Args)]
pub struct Place {
    /// The model to show or to change
    #[arg(long, value_name = "ID")]
    model: Option<String>,
    /// Set its weights' budget, now and after restarts; auto shares -host-mem by demand
    #[arg(long, value_name = "SIZE", requires = "model", value_parser = budget)]
    maxmem: Option<Budget>,
    /// Move its blocks, now and after restarts: auto, cpu, all, or a list such as vulkan:0=3G,vulkan:1
    #[arg(long, value_name = "LIST", requires = "model")]
    devices: Option<Choice>,
    /// The most blocks to put on GPUs, or all that fit
    #[arg(long, value_name = "N", requires = "model", value_parser = gpu_layers)]
    gpu_layers: Option<GpuLayers>,
    /// Divide host and GPU memory by recent demand, among the loaded models that have no -maxmem or pin
    #[arg(long)]
    rebalance: bool,
    /// Change nothing; say whether it would fit, and how fast it would decode
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Place {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self {
            model,
            maxmem,
            devices,
            gpu_layers,
            rebalance,
            dry_run,
            connection,
        } = self;
        let places: Placements = if maxmem.is_some()
            || devices.is_some()
            || gpu_layers.is_some()
            || rebalance
            || dry_run
        {
            let maxmem = maxmem.map(|Budget(bytes)| bytes.map_or(Value::from("auto"), Value::from));
            let gpu_layers =
                gpu_layers.map(|GpuLayers(count)| count.map_or(Value::from("all"), Value::from));
            let body = json!({
                "model": model, "maxmem": maxmem, "devices": devices, "gpu_layers": gpu_layers,
                "rebalance": rebalance, "dry_run": dry_run,
            });
            connection.change("place", &body).await?
        } else {
            connection
                .control("place", model.as_deref().map(|id| ("model", id)))
                .await?
        };
        output::report(connection.json, &places, |places| {
            if dry_run {
                output::line("dry run: nothing was changed");
            }
            if model.is_none() {
                print_table(places);
            } else if !dry_run {
                places.models.iter().for_each(print_model);
                for UnloadedBudget {
                    id,
                    maxmem_bytes,
                    pinned,
                    devices,
                    gpu_layers,
                } in &places.unloaded
                {
                    let most = gpu_layers
                        .map(|count| format!(", for at most {count} block(s)"))
                        .unwrap_or_default();
                    let budget = maxmem_bytes.map_or_else(|| rule(None, *pinned).into(), size);
                    output::line(format_args!(
                        "{id} is not loaded; it loads on its first request, with budget {budget} and devices {devices}{most}"
                    ));
                }
            }
            places.predictions.iter().for_each(print_prediction);
        })
    }
}

fn rule(maxmem_bytes: Option<u64>, pinned: bool) -> &'static str {
    match (maxmem_bytes, pinned) {
        (Some(_), true) => "set, pinned",
        (Some(_), false) => "set",
        (None, true) => "pinned",
        (None, false) => "auto",
    }
}

fn print_table(
    Placements {
        pager,
        models,
        unloaded,
        ..
    }: &Placements,
) {
    let [budget, resident, reserved] = [
        pager.budget_bytes,
        pager.resident_bytes,
        pager.reserved_bytes,
    ]
    .map(size);
    output::line(format_args!(
        "host {budget} budget   {resident} weights, {reserved} KV and scratch"
    ));
    let titles = [
        "model", "weights", "resident", "budget", "rule", "demand", "on gpu", "state",
    ]
    .map(String::from);
    let loaded = models.iter().map(|place| {
        let [weights, resident, budget] = [
            place.model.weight_bytes,
            place.resident_bytes,
            place.budget_bytes,
        ]
        .map(size);
        let blocks = &place.model.blocks;
        let rule = rule(place.maxmem_bytes, place.model.pinned);
        let demand = format!("{:.1} s", place.recent_demand_seconds);
        [
            place.model.id.clone(),
            weights,
            resident,
            budget,
            rule.into(),
            demand,
            format!(
                "{} of {}",
                blocks.device_blocks,
                blocks.device_blocks + blocks.host_blocks
            ),
            verdict(place.fits, place.read_bytes_per_token),
        ]
    });
    let unloaded = unloaded.iter().map(
        |UnloadedBudget {
             id,
             maxmem_bytes,
             pinned,
             ..
         }| {
            let budget = maxmem_bytes.map_or("-".into(), size);
            [
                id,
                "-",
                "-",
                &budget,
                rule(*maxmem_bytes, *pinned),
                "-",
                "-",
                "not loaded",
            ]
            .map(String::from)
        },
    );
    output::table("", [titles].into_iter().chain(loaded).chain(unloaded));
}

fn print_model(place @ Placement { model, .. }: &Placement) {
    let [resident, budget, weights, least, kv] = [
        place.resident_bytes,
        place.budget_bytes,
        model.weight_bytes,
        place.least_bytes,
        model.kv_budget_bytes,
    ]
    .map(size);
    let lines = [
        format!("model {}   {}", model.id, blocks(model)),
        format!(
            "  resident {resident} of {budget} budget   {}",
            verdict(place.fits, place.read_bytes_per_token)
        ),
        format!(
            "  weights  {weights}, workable from {least}   budget {}",
            rule(place.maxmem_bytes, model.pinned)
        ),
        format!("  kv       up to {kv}, context {}", model.context),
    ];
    output::line(lines.join("\n"));
    print_devices(&model.blocks);
}

fn print_prediction(
    prediction @ Prediction {
        id,
        tokens_per_second,
        resident_tokens_per_second,
        ..
    }: &Prediction,
) {
    let [weights, budget] = [prediction.weight_bytes, prediction.budget_bytes].map(size);
    let verdict = verdict(prediction.fits, prediction.read_bytes_per_token);
    output::line(format_args!(
        "model {id}   {weights} of weights in a {budget} budget, when it alone is busy   {verdict}"
    ));
    print_devices(&prediction.blocks);
    let reason = prediction.disk_bytes_per_second.map(|rate| {
        format!(
            ", against {resident_tokens_per_second:.1} if it fitted; the disk reads {}/s",
            size(rate as u64)
        )
    });
    output::line(format_args!(
        "  predicted {tokens_per_second:.1} tokens per second{}",
        reason.unwrap_or_default()
    ));
}
