//! `jitllm-cli devices` shows each device's free memory.

use clap::Args;
use jitllm_api::{Device, Devices};
use jitllm_sys::units::size;

use super::connection::Connection;
use crate::output;

#[derive(Args)]
pub struct ListDevices {
    #[command(flatten)]
    connection: Connection,
}

impl ListDevices {
    pub async fn run(self) -> anyhow::Result<()> {
        let devices = self.connection.control("devices", None).await?;
        output::report(self.connection.json, &devices, print)
    }
}

fn row(device: &Device) -> [String; 4] {
    let free = size(device.free_bytes);
    let memory = format!("{free} free of {}", size(device.total_bytes));
    let mut gpu = String::new();
    if let Some(kind) = device.kind
        && let Some(held) = device.held_bytes
        && let Some(budget) = device.budget_bytes
    {
        gpu = format!(
            "{kind}; models hold {} of a {} budget",
            size(held),
            size(budget)
        );
    }
    [device.id.clone(), device.name.clone(), memory, gpu]
}

fn print(all: &Devices) {
    output::table("", all.devices.iter().map(row));
    output::line(format_args!("spendable {}", size(all.spendable_bytes)));
    if let Some(problem) = &all.problem {
        output::line(problem);
    }
}
