//! What one worker holds of each GPU's memory.

use std::collections::BTreeMap;

/// One worker's part of one device.
#[derive(Default)]
pub struct DeviceHolding {
    pub held_bytes: u64,
    /// The part of `held_bytes` by which its KV pool has grown. While the worker is idle, that is
    /// only a prefix cache.
    pub grown_kv_bytes: u64,
    /// What it will hold once other workers have given way.
    pub promised_bytes: u64,
    /// Its budget from `-devices`.
    pub stated_budget: Option<u64>,
    /// What it could get when it last queried, or less if that has fallen since.
    pub last_attainable_bytes: u64,
    pub shares_host_memory: bool,
}

#[derive(Default)]
pub struct DeviceHoldings {
    /// Each device that the worker may use, by its key.
    pub by_device: BTreeMap<String, DeviceHolding>,
    /// It has queried the devices, or has been asked to, and has not committed yet.
    pub is_moving: bool,
    /// It would put more layers on GPUs if there were room.
    pub wants_more: bool,
    /// It cannot work without what it holds.
    pub is_required: bool,
}

impl DeviceHoldings {
    fn bytes_on(&self, device: &str, bytes: impl Fn(&DeviceHolding) -> u64) -> u64 {
        self.by_device.get(device).map_or(0, bytes)
    }

    pub fn held(&self, device: &str) -> u64 {
        self.bytes_on(device, |holding| holding.held_bytes)
    }

    /// What it holds, or what it has been promised if that is more.
    pub fn claimed(&self, device: &str) -> u64 {
        self.bytes_on(device, |holding| {
            holding.held_bytes.max(holding.promised_bytes)
        })
    }

    pub fn grown_kv(&self, device: &str) -> u64 {
        self.bytes_on(device, |holding| {
            holding.grown_kv_bytes.min(holding.held_bytes)
        })
    }

    /// What it holds on integrated GPUs, which counts against the host's budget too.
    pub fn bytes_in_host_memory(&self) -> u64 {
        self.by_device
            .values()
            .filter(|holding| holding.shares_host_memory)
            .map(|holding| holding.held_bytes)
            .sum()
    }
}
