//! Predicts how fast a model would decode with some settings.

use jitllm_api::Prediction;
use jitllm_container::ModelFile;
use jitllm_devices::{Choice, Survey};
use jitllm_paging::WeightLayout;
use jitllm_proto::worker::LayerPlacement;

use super::config::ModelConfig;
use super::planning::survey_devices;
use super::snapshot::Snapshot;
use crate::error::ApiError;
use crate::to_api::layer_split;

fn layers_by_device(placement: &LayerPlacement) -> Vec<(&str, u32)> {
    let devices = placement.devices.iter();
    devices
        .map(|device| (device.id.as_str(), device.layers))
        .collect()
}

/// What a token reads of the experts that are on the host, though their layers are not.
fn host_expert_bytes(file: &ModelFile, placement: &LayerPlacement) -> f64 {
    let first = placement.host_layers as usize;
    let bytes = file.expert_bytes(first..first + placement.host_expert_layers as usize);
    bytes as f64 * WeightLayout::of(file).routed_share()
}

/// Decoding is bound by memory, so a layer takes as long as its device needs to read it.
async fn estimate_compute_seconds(
    file: &ModelFile,
    placement: &LayerPlacement,
    host_bytes_per_second: f64,
) -> Result<f64, ApiError> {
    let adapters = if placement.devices.is_empty() {
        Vec::new()
    } else {
        survey_devices(true).await?.adapters
    };
    let layer_bytes = file.bytes_per_token() as f64 / file.spec().layers.len() as f64;
    let expert_bytes = host_expert_bytes(file, placement);
    let device_layers = file.spec().layers.len() as f64 - f64::from(placement.host_layers);
    let device_layer_bytes = layer_bytes - expert_bytes / device_layers.max(1.0);
    let mut seconds = expert_bytes / host_bytes_per_second;
    for (id, layers) in layers_by_device(placement) {
        let adapter = adapters.iter().find(|adapter| adapter.id() == id);
        let rate = adapter.and_then(|adapter| adapter.read_bytes_per_second);
        seconds += f64::from(layers) * device_layer_bytes / rate.unwrap_or(host_bytes_per_second);
    }
    Ok(seconds + f64::from(placement.host_layers) * layer_bytes / host_bytes_per_second)
}

pub async fn predict_speed(
    config: ModelConfig,
    snapshot: Snapshot,
) -> Result<Prediction, ApiError> {
    let loaded = snapshot.loaded.as_deref();
    let uses_gpus = config.settings.devices.devices != Choice::Cpu;
    let (file, rates) = config.predict_budget(loaded, true).await?;
    let survey = if uses_gpus {
        survey_devices(false).await?
    } else {
        Survey::default()
    };
    let placement = config.plan_placement(&file, loaded, survey).await?;

    let weight_layout = WeightLayout::of(&file)
        .with_host_layers(placement.host_layers, placement.host_expert_layers);
    let read_bytes_per_token =
        weight_layout.read_per_token(&weight_layout.plan(rates.budget_bytes));
    let is_measured = loaded.is_some()
        && layers_by_device(&placement) == layers_by_device(&snapshot.placement)
        && placement.host_expert_layers == snapshot.placement.host_expert_layers;
    let compute = if is_measured {
        snapshot.counters.token_compute_seconds
    } else {
        estimate_compute_seconds(&file, &placement, rates.memory_bytes_per_second).await?
    };
    let disk = read_bytes_per_token as f64 / rates.disk_bytes_per_second.max(1.0);
    // Layers are read ahead of their turn, but an expert only once its router has chosen it.
    let seconds = if file.spec().experts().is_some() {
        compute + disk
    } else {
        compute.max(disk)
    };
    let fits = weight_layout.host_bytes <= rates.budget_bytes;
    Ok(Prediction {
        id: config.id,
        weight_bytes: weight_layout.weight_bytes,
        budget_bytes: rates.budget_bytes,
        fits,
        read_bytes_per_token,
        tokens_per_second: 1.0 / seconds.max(1e-9),
        resident_tokens_per_second: 1.0 / compute.max(1e-9),
        layers: layer_split(&placement),
        disk_bytes_per_second: (!fits).then_some(rates.disk_bytes_per_second),
    })
}
