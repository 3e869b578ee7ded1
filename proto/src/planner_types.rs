//! Converts between messages and the planner's types, which know no protocol.

use jitllm_devices::Candidate;
use jitllm_planner::{DeviceMemory, DeviceSettings, PlacementReport, WorkerLimits};

use crate::pager::{DeviceView, Room};
use crate::worker::{DeviceLayers, LayerPlacement, Load, Place, Speculate};

impl From<&Load> for WorkerLimits {
    fn from(load: &Load) -> Self {
        Self {
            threads: load.threads as usize,
            context: load.context as usize,
            max_batch: load.max_batch as usize,
            max_batch_tokens: load.max_batch_tokens.map(|tokens| tokens as usize),
            kv_bytes: load.kv_bytes,
            kv_type: load.kv_type.parse().unwrap_or_default(),
            has_disk_cache: load.disk_cache.is_some(),
            maxmem_bytes: load.maxmem_bytes,
            pin: load.pin,
            uses_prediction_head: load.draft.is_none()
                && matches!(load.speculate(), Speculate::Auto | Speculate::Mtp),
        }
    }
}

impl From<&DeviceSettings> for Place {
    fn from(settings: &DeviceSettings) -> Self {
        Self {
            devices: settings.devices.to_string(),
            gpu_layers: settings.gpu_layers,
            cpu_experts: settings.cpu_experts.to_string(),
            require_gpu: settings.require_gpu,
        }
    }
}

impl TryFrom<Place> for DeviceSettings {
    type Error = String;

    fn try_from(place: Place) -> Result<Self, String> {
        Ok(Self {
            devices: place.devices.parse()?,
            gpu_layers: place.gpu_layers,
            cpu_experts: place.cpu_experts.parse()?,
            require_gpu: place.require_gpu,
        })
    }
}

impl From<&Candidate> for DeviceView {
    fn from(
        Candidate {
            adapter,
            stated_bytes,
        }: &Candidate,
    ) -> Self {
        Self {
            key: adapter.key(),
            usable_bytes: Some(adapter.usable_bytes()),
            knows_free: adapter.free_bytes.is_some(),
            stated_bytes: *stated_bytes,
            shares_host_memory: adapter.shares_host_memory(),
        }
    }
}

impl From<Room> for DeviceMemory {
    fn from(room: Room) -> Self {
        Self {
            free_bytes: room.free_bytes,
            attainable_bytes: room.attainable_bytes,
        }
    }
}

impl From<PlacementReport> for LayerPlacement {
    fn from(report: PlacementReport) -> Self {
        let devices = report.devices.into_iter().map(|device| DeviceLayers {
            id: device.id,
            name: device.name,
            layers: device.layers as u32,
            bytes: device.bytes,
        });
        Self {
            host_layers: report.host_layers as u32,
            host_expert_layers: report.host_expert_layers as u32,
            devices: devices.collect(),
            note: report.note,
            is_short: report.is_short,
        }
    }
}
