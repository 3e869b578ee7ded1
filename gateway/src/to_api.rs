//! Turns the pager's and the workers' protobuf messages into the control API's types.

use jitllm_api::{Device, DeviceShare, Devices, LayerSplit, PagerStats};
use jitllm_devices::Survey;
use jitllm_proto::pager::{DeviceStats, StatsReply};
use jitllm_proto::worker::{DeviceLayers, LayerPlacement};
use jitllm_sys::host;

pub fn layer_split(placement: &LayerPlacement) -> LayerSplit {
    let share = |device: &DeviceLayers| DeviceShare {
        id: device.id.clone(),
        name: device.name.clone(),
        layers: device.layers as usize,
        bytes: device.bytes,
    };
    let devices: Vec<_> = placement.devices.iter().map(share).collect();
    LayerSplit {
        device_layers: devices.iter().map(|device| device.layers).sum(),
        host_layers: placement.host_layers as usize,
        host_expert_layers: placement.host_expert_layers as usize,
        placement_note: placement.note.clone(),
        devices,
    }
}

pub(crate) fn pager_stats(stats: &StatsReply) -> PagerStats {
    PagerStats {
        pid: stats.pid,
        resident_bytes: stats.resident_bytes,
        reserved_bytes: stats.reserved_bytes,
        budget_bytes: stats.budget_bytes,
    }
}

/// `unspent_bytes` is what is left of the host's budget, and `budgets` come from the pager.
pub fn device_list(unspent_bytes: u64, survey: Survey, budgets: &[DeviceStats]) -> Devices {
    let memory = host::Memory::now();
    let host_spendable = unspent_bytes.min(memory.available_bytes);
    let cpu = Device {
        id: "cpu".into(),
        name: host::cpu_name(),
        total_bytes: memory.cgroup_limit_bytes.unwrap_or(memory.total_bytes),
        free_bytes: memory.available_bytes,
        spendable_bytes: host_spendable,
        kind: None,
        driver: None,
        features: Vec::new(),
        held_bytes: None,
        budget_bytes: None,
    };
    let mut devices = vec![cpu];
    let mut total_spendable = host_spendable;
    for adapter in survey.adapters {
        let usable = adapter.usable_bytes();
        let stats = budgets.iter().find(|stats| stats.key == adapter.key());
        let budget = stats.map_or(usable, |stats| stats.budget_bytes);
        let held = stats.map_or(0, |stats| stats.held_bytes);
        let mut spendable = budget.saturating_sub(held).min(usable);
        if adapter.shares_host_memory() {
            spendable = spendable.min(host_spendable);
        } else {
            total_spendable += spendable;
        }
        let unheld = adapter.total_bytes.saturating_sub(held);
        devices.push(Device {
            id: adapter.id(),
            name: adapter.name,
            total_bytes: adapter.total_bytes,
            free_bytes: adapter.free_bytes.unwrap_or(unheld),
            spendable_bytes: spendable,
            kind: Some(adapter.kind),
            driver: Some(adapter.driver),
            features: adapter.features,
            held_bytes: Some(held),
            budget_bytes: Some(budget),
        });
    }
    Devices {
        devices,
        spendable_bytes: total_spendable,
        problem: survey.obstacle,
    }
}
