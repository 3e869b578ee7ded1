//! Overrides are what operators have set with `jitllm-cli`, in place of the configuration.

use std::collections::BTreeMap;
use std::mem::replace;
use std::path::PathBuf;

use jitllm_devices::{Choice, CpuExperts, Workers};
use jitllm_planner::DeviceSettings;
use serde::{Deserialize, Serialize};

use crate::settings::ModelSettings;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    pub disabled: bool,
    pub budget: Option<BudgetOverride>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<DeviceOverride>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DeviceChoice {
    pub devices: Choice,
    pub gpu_layers: Option<u32>,
    #[serde(default, skip_serializing_if = "CpuExperts::is_auto")]
    pub cpu_experts: CpuExperts,
    #[serde(default, skip_serializing_if = "Workers::is_one")]
    pub workers: Workers,
}

impl From<&ModelSettings> for DeviceChoice {
    fn from(settings: &ModelSettings) -> Self {
        Self {
            devices: settings.devices.devices.clone(),
            gpu_layers: settings.devices.gpu_layers,
            cpu_experts: settings.devices.cpu_experts,
            workers: settings.workers.clone(),
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DeviceOverride {
    pub set: DeviceChoice,
    /// The override lapses once the configuration says something other than this.
    pub configured: DeviceChoice,
}

impl DeviceOverride {
    pub fn applied_to(&self, settings: &ModelSettings) -> ModelSettings {
        ModelSettings {
            devices: DeviceSettings {
                devices: self.set.devices.clone(),
                gpu_layers: self.set.gpu_layers,
                cpu_experts: self.set.cpu_experts,
                ..settings.devices
            },
            workers: self.set.workers.clone(),
            ..settings.clone()
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct BudgetOverride {
    /// `None` shares by demand.
    pub maxmem_bytes: Option<u64>,
    /// The override lapses once the configuration says something other than this.
    pub configured_bytes: Option<u64>,
}

/// `None` leaves an override as it is, which another server may have set.
#[derive(Clone, Default, PartialEq)]
pub struct OverrideChange {
    pub disabled: Option<bool>,
    pub budget: Option<Option<BudgetOverride>>,
    pub place: Option<Option<DeviceOverride>>,
}

/// By model.
pub type OverrideChanges = BTreeMap<String, OverrideChange>;

impl OverrideChange {
    /// Returns the change that takes this one back.
    pub fn apply(self, to: &mut Overrides) -> Self {
        Self {
            disabled: self.disabled.map(|new| replace(&mut to.disabled, new)),
            budget: self.budget.map(|new| replace(&mut to.budget, new)),
            place: self.place.map(|new| replace(&mut to.place, new)),
        }
    }
}

/// Where overrides outlast a restart.
#[derive(Clone)]
pub struct OverridesFile {
    pub folder: PathBuf,
}
