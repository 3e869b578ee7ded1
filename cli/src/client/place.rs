//! `jitllm-cli place` shows or changes the models' memory budgets and devices.

use clap::Args;
use jitllm_api::{
    ModelName, NumberOrText, Placement, PlacementRequest, Placements, Prediction, UnloadedBudget,
};
use jitllm_devices::{Choice, CpuExperts, Workers};
use jitllm_sys::units::size;

use super::connection::Connection;
use super::models::describe_layers;
use super::stats::{print_devices, verdict};
use super::workers::print_workers;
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
    /// Move its blocks, now and after restarts: auto, cpu, all, or a list such as
    /// vulkan:0=3G,vulkan:1
    #[arg(long, value_name = "LIST", requires = "model")]
    devices: Option<Choice>,
    /// The most blocks to put on GPUs, or all that fit
    #[arg(long, value_name = "N", requires = "model", value_parser = gpu_layers)]
    gpu_layers: Option<GpuLayers>,
    /// Blocks whose routed experts stay on the host: auto, all, none, or so many of the first
    #[arg(long, value_name = "N", requires = "model")]
    cpu_experts: Option<CpuExperts>,
    /// Add or drain workers, now and after restarts: a number, per-device, per-node, or
    /// 'prefill=DEVICES;decode=DEVICES'
    #[arg(long, value_name = "N", requires = "model")]
    workers: Option<Workers>,
    /// Divide host and GPU memory by recent demand, among the loaded models that have no -maxmem or
    /// pin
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
            cpu_experts,
            workers,
            rebalance,
            dry_run,
            connection,
        } = self;
        let show = || connection.control("place", model.as_deref().map(|id| ("model", id)));
        let changes_workers = workers.is_some();
        let before: Option<Placements> = match changes_workers && !dry_run {
            true => Some(show().await?),
            false => None,
        };
        let places: Placements = if maxmem.is_some()
            || devices.is_some()
            || gpu_layers.is_some()
            || cpu_experts.is_some()
            || workers.is_some()
            || rebalance
            || dry_run
        {
            let request = PlacementRequest {
                model: model.clone().map(ModelName),
                maxmem: maxmem.map(|Budget(bytes)| number_or(bytes, "auto")),
                devices,
                gpu_layers: gpu_layers
                    .map(|GpuLayers(count)| number_or(count.map(u64::from), "all")),
                cpu_experts: cpu_experts.map(|experts| NumberOrText::Text(experts.to_string())),
                workers: workers.map(|workers| NumberOrText::Text(workers.to_string())),
                rebalance,
                dry_run,
            };
            connection.change("place", &request).await?
        } else {
            show().await?
        };
        if let Some(before) = before {
            warn_of_shorter_context(&before, &places);
        }
        if changes_workers && dry_run {
            output::note(
                "the prediction leaves out -workers; each worker gets only its part of the cores \
                 and of the room for KV, which may shorten the context",
            );
        }
        output::report(connection.json, &places, |places| {
            if dry_run {
                output::line("dry run: nothing was changed");
            }
            if model.is_none() {
                print_table(places);
            } else if !dry_run {
                for placement in &places.models {
                    print_model(placement);
                }
                for unloaded in &places.unloaded {
                    print_unloaded(unloaded);
                }
            }
            for prediction in &places.predictions {
                print_prediction(prediction);
            }
        })
    }
}

fn warn_of_shorter_context(before: &Placements, after: &Placements) {
    let context = |places: &Placements| places.models.first().map(|own| own.model.context);
    if let Some((before, now)) = context(before).zip(context(after))
        && now < before
    {
        output::note(format_args!(
            "the context fell from {before} to {now} tokens, since the workers divide the room \
             for KV; raise -host-mem, or lower -workers"
        ));
    }
}

fn number_or(number: Option<u64>, word: &str) -> NumberOrText {
    match number {
        Some(number) => NumberOrText::Number(number),
        None => NumberOrText::Text(word.into()),
    }
}

fn print_unloaded(model: &UnloadedBudget) {
    let UnloadedBudget { id, devices, .. } = model;
    let limit = match model.gpu_layers {
        Some(count) => format!(", for at most {count} block(s)"),
        None => String::new(),
    };
    let budget = match model.maxmem_bytes {
        Some(bytes) => size(bytes),
        None => budget_rule(None, model.pinned).into(),
    };
    output::line(format_args!(
        "{id} is not loaded; it loads on its first request, with budget {budget} and devices \
         {devices}{limit}"
    ));
}

fn budget_rule(maxmem_bytes: Option<u64>, pinned: bool) -> &'static str {
    match (maxmem_bytes, pinned) {
        (Some(_), true) => "set, pinned",
        (Some(_), false) => "set",
        (None, true) => "pinned",
        (None, false) => "auto",
    }
}

fn print_table(places: &Placements) {
    let Placements {
        pager,
        models,
        unloaded,
        ..
    } = places;
    let budget = size(pager.budget_bytes);
    let resident = size(pager.resident_bytes);
    let reserved = size(pager.reserved_bytes);
    output::line(format_args!(
        "host {budget} budget   {resident} weights, {reserved} KV and scratch"
    ));
    let titles = [
        "model", "weights", "resident", "budget", "rule", "demand", "on gpu", "state",
    ]
    .map(String::from);
    let loaded = models.iter().map(|place| {
        let weights = size(place.model.weight_bytes);
        let resident = size(place.resident_bytes);
        let budget = size(place.budget_bytes);
        let layers = &place.model.layers;
        let budget_rule = budget_rule(place.maxmem_bytes, place.model.pinned);
        let demand = format!("{:.1} s", place.recent_demand_seconds);
        [
            place.model.id.clone(),
            weights,
            resident,
            budget,
            budget_rule.into(),
            demand,
            format!(
                "{} of {}",
                layers.device_layers,
                layers.device_layers + layers.host_layers
            ),
            verdict(place.fits, place.read_bytes_per_token),
        ]
    });
    let unloaded = unloaded.iter().map(|model| {
        let budget = model.maxmem_bytes.map_or("-".into(), size);
        [
            &model.id,
            "-",
            "-",
            &budget,
            budget_rule(model.maxmem_bytes, model.pinned),
            "-",
            "-",
            "not loaded",
        ]
        .map(String::from)
    });
    output::table("", [titles].into_iter().chain(loaded).chain(unloaded));
}

fn print_model(place: &Placement) {
    let model = &place.model;
    let resident = size(place.resident_bytes);
    let budget = size(place.budget_bytes);
    let weights = size(model.weight_bytes);
    let min_budget = size(place.min_bytes);
    let kv = size(model.kv_budget_bytes);
    let lines = [
        format!("model {}   {}", model.id, describe_layers(model)),
        format!(
            "  resident {resident} of {budget} budget   {}",
            verdict(place.fits, place.read_bytes_per_token)
        ),
        format!(
            "  weights  {weights}, workable from {min_budget}   budget {}",
            budget_rule(place.maxmem_bytes, model.pinned)
        ),
        format!("  kv       up to {kv}, context {}", model.context),
    ];
    output::line(lines.join("\n"));
    print_devices(&model.layers);
    print_workers(&place.workers);
}

fn print_prediction(prediction: &Prediction) {
    let Prediction {
        id,
        tokens_per_second,
        resident_tokens_per_second,
        ..
    } = prediction;
    let weights = size(prediction.weight_bytes);
    let budget = size(prediction.budget_bytes);
    let verdict = verdict(prediction.fits, prediction.read_bytes_per_token);
    output::line(format_args!(
        "model {id}   {weights} of weights in a {budget} budget, when it alone is busy   {verdict}"
    ));
    print_devices(&prediction.layers);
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
