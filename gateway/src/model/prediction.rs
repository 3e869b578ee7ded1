//! How fast a model would decode with some settings.

use jitllm_devices::{Choice, Survey};
use jitllm_paging::Geometry;
use jitllm_proto::worker::LayerPlacement;

use super::{Snapshot, Source, survey};
use crate::ApiError;
use crate::api::{Prediction, Whereabouts};

fn shares(blocks: &LayerPlacement) -> Vec<(&str, u32)> {
    blocks
        .devices
        .iter()
        .map(|device| (device.id.as_str(), device.blocks))
        .collect()
}

pub async fn predict(source: Source, now: Snapshot) -> Result<Prediction, ApiError> {
    let loaded = now.loaded.as_deref();
    let uses_gpus = source.settings.devices.devices != Choice::Cpu;
    let (file, rates) = source.predict(loaded, true).await?;
    let blocks = source
        .foresee(
            &file,
            loaded,
            if uses_gpus {
                survey(false).await?
            } else {
                Survey::default()
            },
        )
        .await?;

    let geometry = Geometry::of(&file).with_host_blocks(blocks.on_host);
    let read_bytes_per_token = geometry.read_per_token(&geometry.plan(rates.budget_bytes));
    let compute = if loaded.is_some() && shares(&blocks) == shares(&now.blocks) {
        now.counters.token_compute_seconds
    } else {
        let adapters = if blocks.devices.is_empty() {
            Vec::new()
        } else {
            survey(true).await?.adapters
        };
        let rate = |id| {
            adapters
                .iter()
                .find(|adapter| adapter.id() == id)?
                .read_bytes_per_second
        };
        let on_devices = shares(&blocks)
            .into_iter()
            .map(|(id, count)| (count, rate(id)));
        let block_bytes = file.bytes_per_token() as f64 / file.spec().layers as f64;
        let seconds = |(count, rate): (u32, Option<f64>)| {
            f64::from(count) * block_bytes / rate.unwrap_or(rates.memory_bytes_per_second)
        };
        on_devices
            .chain([(blocks.on_host, None)])
            .map(seconds)
            .sum()
    };
    let disk = read_bytes_per_token as f64 / rates.disk_bytes_per_second.max(1.0);
    // Layers are read ahead of their turn, but an expert only once its router has chosen it.
    let seconds = if file.spec().experts.is_some() {
        compute + disk
    } else {
        compute.max(disk)
    };
    let fits = geometry.host_bytes <= rates.budget_bytes;
    Ok(Prediction {
        id: source.id,
        weight_bytes: geometry.weight_bytes,
        budget_bytes: rates.budget_bytes,
        fits,
        read_bytes_per_token,
        tokens_per_second: 1.0 / seconds.max(1e-9),
        resident_tokens_per_second: 1.0 / compute.max(1e-9),
        blocks: Whereabouts::from(&blocks),
        disk_bytes_per_second: (!fits).then_some(rates.disk_bytes_per_second),
    })
}
