//! The devices, and which blocks are on each.

use jitllm_devices::{Adapter, Kind, Survey};
use jitllm_proto::pager::DeviceStats;
use jitllm_proto::worker::{DeviceLayers, LayerPlacement};
use jitllm_sys::host;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Devices {
    pub devices: Vec<Device>,
    /// What models may still take, on all devices together.
    pub spendable_bytes: u64,
    /// Why a GPU that this machine has is not listed, and what to do.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub id: String,
    pub name: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub spendable_bytes: u64,
    /// The rest is for adapters only.
    pub kind: Option<Kind>,
    pub driver: Option<String>,
    #[serde(default)]
    pub features: Vec<String>,
    /// By models, for weights, KV and scratch.
    pub held_bytes: Option<u64>,
    pub budget_bytes: Option<u64>,
}

impl Devices {
    /// `unspent_bytes` is what is left of the host's budget, and `books` are the pager's.
    pub fn new(unspent_bytes: u64, survey: Survey, books: &[DeviceStats]) -> Self {
        let memory = host::Memory::now();
        let on_host = unspent_bytes.min(memory.available_bytes);
        let cpu = Device {
            id: "cpu".into(),
            name: host::cpu_name(),
            total_bytes: memory.cgroup_limit_bytes.unwrap_or(memory.total_bytes),
            free_bytes: memory.available_bytes,
            spendable_bytes: on_host,
            kind: None,
            driver: None,
            features: Vec::new(),
            held_bytes: None,
            budget_bytes: None,
        };
        let mut devices = vec![cpu];
        let mut spendable_bytes = on_host;
        for adapter in survey.adapters {
            let id = adapter.id();
            let usable = adapter.usable_bytes();
            let shares = adapter.shares_host_memory();
            let book = books.iter().find(|book| book.key == adapter.key());
            let (budget, held) =
                book.map_or((usable, 0), |book| (book.budget_bytes, book.held_bytes));
            let spendable = budget.saturating_sub(held).min(usable).min(if shares {
                on_host
            } else {
                u64::MAX
            });
            spendable_bytes += if shares { 0 } else { spendable };
            let Adapter {
                name,
                kind,
                driver,
                total_bytes,
                free_bytes,
                features,
                ..
            } = adapter;
            devices.push(Device {
                id,
                name,
                total_bytes,
                free_bytes: free_bytes.unwrap_or(total_bytes.saturating_sub(held)),
                spendable_bytes: spendable,
                kind: Some(kind),
                driver: Some(driver),
                features,
                held_bytes: Some(held),
                budget_bytes: Some(budget),
            });
        }
        Self {
            devices,
            spendable_bytes,
            problem: survey.obstacle,
        }
    }
}

/// Where a model's blocks are. Those on the host come first.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Whereabouts {
    pub device_blocks: usize,
    pub host_blocks: usize,
    pub devices: Vec<DeviceShare>,
    /// Why blocks are not on a GPU, and what to do.
    pub placement_note: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceShare {
    pub id: String,
    pub name: String,
    pub blocks: usize,
    /// Weights, KV and scratch.
    pub bytes: u64,
}

impl From<&LayerPlacement> for Whereabouts {
    fn from(blocks: &LayerPlacement) -> Self {
        let share = |DeviceLayers {
                         id,
                         name,
                         blocks,
                         bytes,
                     }| DeviceShare {
            id,
            name,
            blocks: blocks as usize,
            bytes,
        };
        let devices: Vec<_> = blocks.devices.iter().cloned().map(share).collect();
        Self {
            device_blocks: devices.iter().map(|device| device.blocks).sum(),
            host_blocks: blocks.on_host as usize,
            placement_note: blocks.note.clone(),
            devices,
        }
    }
}

impl Whereabouts {
    pub fn describe(&self, cpu_tier: &str, threads: u32) -> String {
        self.list(&format!("cpu ({cpu_tier}, {threads} threads)"))
    }

    /// `host` is what to call the host.
    pub fn list(&self, host: &str) -> String {
        let on_host =
            (self.host_blocks > 0).then(|| format!("{} block(s) on {host}", self.host_blocks));
        let on_devices = self
            .devices
            .iter()
            .map(|device| format!("{} block(s) on {}", device.blocks, device.id));
        on_host
            .into_iter()
            .chain(on_devices)
            .collect::<Vec<_>>()
            .join(", ")
    }
}
