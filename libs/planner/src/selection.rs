//! Which GPUs the operator has asked for, among those that the machine has.

use std::collections::BTreeMap;

use jitllm_devices::{Adapter, Candidate, Choice, CpuExperts, Selection, Survey};

/// Where a model's layers are to run. A worker can change it while it serves.
#[derive(Clone, PartialEq)]
pub struct DeviceSettings {
    pub devices: Choice,
    /// `None` is all that fit.
    pub gpu_layers: Option<u32>,
    pub cpu_experts: CpuExperts,
    pub require_gpu: bool,
}

impl DeviceSettings {
    pub const CPU: Self = Self {
        devices: Choice::Cpu,
        gpu_layers: None,
        cpu_experts: CpuExperts::Auto,
        require_gpu: false,
    };

    /// Refuses what asks for a GPU, when no worker has one.
    pub(crate) fn on_cpu_only(&self) -> Result<(), String> {
        match self.require_gpu {
            true => Err(
                "-require-gpu is set, and no worker of -workers has a GPU; change one of them"
                    .into(),
            ),
            false => Ok(()),
        }
    }

    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        match (&self.devices, self.gpu_layers, self.require_gpu) {
            (Choice::Cpu, _, true) => {
                Err("-require-gpu is set, and -devices is cpu; change one of them".into())
            }
            (_, Some(0), true) => {
                Err("-require-gpu is set, and -gpu-layers is 0; change one of them".into())
            }
            (Choice::Cpu, Some(layers @ 1..), _) => Err(format!(
                "-gpu-layers is {layers}, and -devices is cpu; name a GPU in -devices"
            )),
            _ => Ok(()),
        }
    }

    /// A draft model takes what its model leaves of the same devices.
    pub fn for_draft(&self) -> Self {
        Self {
            devices: self.devices.clone(),
            gpu_layers: self.gpu_layers.filter(|layers| *layers == 0),
            cpu_experts: CpuExperts::Auto,
            require_gpu: false,
        }
    }

    /// How many of a model's first layers have their experts on the host, unless that is left open.
    pub(crate) fn stated_host_experts(&self) -> Option<usize> {
        match self.cpu_experts {
            CpuExperts::Auto => self.require_gpu.then_some(0),
            CpuExperts::All => Some(usize::MAX),
            CpuExperts::First(count) => Some(count as usize),
        }
    }

    pub(crate) fn uses_gpus(&self) -> bool {
        self.devices != Choice::Cpu && self.gpu_layers != Some(0)
    }
}

pub struct DeviceSelection {
    pub settings: DeviceSettings,
    pub(crate) found: Selection,
}

impl DeviceSelection {
    /// `survey` is called only if GPUs are wanted.
    pub fn new(settings: DeviceSettings, survey: impl FnOnce() -> Survey) -> Self {
        let found = match settings.uses_gpus() {
            true => settings.devices.select(&survey()),
            false => Selection::default(),
        };
        Self { settings, found }
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.found.candidates
    }

    /// Each candidate's name, by its index.
    pub fn names(&self) -> BTreeMap<usize, String> {
        self.adapters()
            .map(|adapter| (adapter.index, adapter.name.clone()))
            .collect()
    }

    pub(crate) fn adapters(&self) -> impl Iterator<Item = &Adapter> {
        self.candidates().iter().map(|candidate| &candidate.adapter)
    }

    /// The most that the candidates could have beside the host's memory.
    pub(crate) fn own_bytes(&self) -> u64 {
        let cards = self
            .candidates()
            .iter()
            .filter(|one| !one.adapter.shares_host_memory());
        cards
            .map(|card| {
                card.adapter
                    .total_bytes
                    .min(card.stated_bytes.unwrap_or(u64::MAX))
            })
            .sum()
    }
}
