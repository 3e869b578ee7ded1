//! `models`, `place` and `devices`: what is loaded, and where.

use clap::Args;
use jitllm_gateway::api::{Devices, LoadedModel, Models, Placements, StoredModel};
use jitllm_sys::units::size;

use super::connection::Connection;
use super::stats::verdict;
use crate::output;

fn blocks(model: &LoadedModel) -> String {
    format!("{} block(s) on cpu ({}, {} threads)", model.host_blocks, model.cpu_tier, model.threads)
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    connection: Connection,
}

impl List {
    pub async fn run(self) -> anyhow::Result<()> {
        let loaded = |model: &LoadedModel| {
            [
                model.id.clone(),
                model.architecture.clone(),
                format!("context {}", model.context),
                blocks(model),
            ]
        };
        let stored = |model: &StoredModel| {
            let context = model.context.map(|context| format!("context {context}")).unwrap_or_default();
            let (architecture, problem) = (model.architecture.clone(), model.problem.clone());
            [
                model.id.clone(),
                architecture.unwrap_or_default(),
                context,
                size(model.file_bytes),
                problem.unwrap_or_default(),
            ]
        };
        output::report(
            self.connection.json,
            &self.connection.control::<Models>("models", None).await?,
            |models| {
                output::line(format_args!("loaded ({})", models.loaded.len()));
                output::table("  ", models.loaded.iter().map(loaded));
                output::line(format_args!("on disk ({})", models.on_disk.len()));
                output::table("  ", models.on_disk.iter().map(stored));
            },
        )
    }
}

#[derive(Args)]
pub struct Place {
    /// Show only this model
    #[arg(long, value_name = "ID")]
    model: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Place {
    pub async fn run(self) -> anyhow::Result<()> {
        let places: Placements =
            self.connection.control("place", self.model.as_deref().map(|id| ("model", id))).await?;
        output::report(self.connection.json, &places, |places| {
            if places.models.is_empty() {
                output::line(format_args!(
                    "{} loaded; a model loads on its first request",
                    match &self.model {
                        Some(id) => format!("{id} is not"),
                        None => "nothing is".into(),
                    }
                ));
            }
            for place in &places.models {
                let (model, resident, budget) =
                    (&place.model, size(place.resident_bytes), size(place.budget_bytes));
                output::line(format_args!("model {}   {}", model.id, blocks(model)));
                output::line(format_args!(
                    "  resident {resident} of {budget} budget   {}",
                    verdict(place.fits)
                ));
                output::line(format_args!(
                    "  kv       up to {}, context {}",
                    size(model.kv_budget_bytes),
                    model.context
                ));
            }
        })
    }
}

#[derive(Args)]
pub struct ListDevices {
    #[command(flatten)]
    connection: Connection,
}

impl ListDevices {
    pub async fn run(self) -> anyhow::Result<()> {
        output::report(
            self.connection.json,
            &self.connection.control::<Devices>("devices", None).await?,
            |all| {
                output::table(
                    "",
                    all.devices.iter().map(|device| {
                        [
                            device.id.clone(),
                            device.name.clone(),
                            format!("{} free of {}", size(device.free_bytes), size(device.total_bytes)),
                        ]
                    }),
                );
                output::line(format_args!("spendable {}", size(all.spendable_bytes)));
            },
        )
    }
}
