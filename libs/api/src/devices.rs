//! These types list the devices, and say which layers of a model run on each.

use jitllm_devices::Kind;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Devices {
    pub devices: Vec<Device>,
    /// Models may still take this much, on all devices together.
    pub spendable_bytes: u64,
    /// This says why a GPU that this machine has is not listed, and what to do.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Device {
    pub id: String,
    pub name: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub spendable_bytes: u64,
    /// Only a GPU has this field and those after it.
    #[schema(value_type = Option<String>)]
    pub kind: Option<Kind>,
    pub driver: Option<String>,
    #[serde(default)]
    pub features: Vec<String>,
    /// Models hold this much for weights, KV cache and scratch memory.
    pub held_bytes: Option<u64>,
    pub budget_bytes: Option<u64>,
}

/// This says where a model's layers run. Those on the host come first.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct LayerSplit {
    #[serde(rename = "device_blocks")]
    pub device_layers: usize,
    #[serde(rename = "host_blocks")]
    pub host_layers: usize,
    /// So many of the devices' first layers have their routed experts on the host.
    #[serde(rename = "host_expert_blocks")]
    pub host_expert_layers: usize,
    pub devices: Vec<DeviceShare>,
    /// This says why layers are not on a GPU, and what to do.
    pub placement_note: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct DeviceShare {
    pub id: String,
    pub name: String,
    #[serde(rename = "blocks")]
    pub layers: usize,
    /// This counts weights, KV cache and scratch memory.
    pub bytes: u64,
}

impl LayerSplit {
    pub fn describe(&self, cpu_tier: &str, threads: u32) -> String {
        self.list(&format!("cpu ({cpu_tier}, {threads} threads)"))
    }

    /// Lists the layers on each device, and calls the host by the name in `host`.
    pub fn list(&self, host: &str) -> String {
        let mut parts = Vec::new();
        if self.host_layers > 0 {
            parts.push(format!("{} block(s) on {host}", self.host_layers));
        }
        for device in &self.devices {
            parts.push(format!("{} block(s) on {}", device.layers, device.id));
        }
        if self.host_expert_layers > 0 {
            let count = self.host_expert_layers;
            parts.push(format!("the experts of {count} block(s) on {host}"));
        }
        parts.join(", ")
    }
}
