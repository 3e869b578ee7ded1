//! Finds the adapters, and what each offers.

use jitllm_devices::{Adapter, Kind};

use crate::vulkan;

/// Turns features off or on, as in `-subgroups,-f16,+int8`, for a driver that gets one wrong.
pub const FEATURES_VARIABLE: &str = "JITLLM_GPU_FEATURES";

/// What kernels may use.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub subgroups: bool,
    pub f16: bool,
    /// Packed dot products, on activations rounded to bytes.
    pub int8: bool,
}

impl Features {
    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        let offered = adapter.features();
        let changes = std::env::var(FEATURES_VARIABLE).unwrap_or_default();
        let says = |word: &str| changes.split(',').any(|change| change.trim() == word);
        Self {
            // A quad must lie within one subgroup.
            subgroups: offered.contains(wgpu::Features::SUBGROUP)
                && adapter.get_info().subgroup_min_size >= 4
                && !says("-subgroups"),
            f16: offered.contains(wgpu::Features::SHADER_F16) && !says("-f16"),
            int8: (vulkan::facts(adapter).has_int8_dot || says("+int8")) && !says("-int8"),
        }
    }
}

fn kind(adapter: &wgpu::Adapter) -> Kind {
    match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => Kind::Discrete,
        wgpu::DeviceType::IntegratedGpu => Kind::Integrated,
        wgpu::DeviceType::Cpu => Kind::Software,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => Kind::Virtual,
    }
}

/// The best kind first, and then by bus address, which unlike the loader's order no desktop setting
/// changes.
pub(crate) fn enumerate() -> Vec<wgpu::Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
    adapters.sort_by_cached_key(|adapter| (kind(adapter), adapter.get_info().device_pci_bus_id));
    adapters
}

pub(crate) fn describe(index: usize, adapter: &wgpu::Adapter) -> Adapter {
    let info = adapter.get_info();
    let limits = adapter.limits();
    let facts = vulkan::facts(adapter);
    let Features {
        subgroups,
        f16,
        int8,
    } = Features::of(adapter);
    let features = [("subgroups", subgroups), ("f16", f16), ("int8", int8)];
    Adapter {
        index,
        name: info.name,
        kind: kind(adapter),
        driver: format!("{} {}", info.driver, info.driver_info),
        bus_id: info.device_pci_bus_id,
        total_bytes: facts.total_bytes,
        free_bytes: facts.free_bytes,
        // Kernels count bytes in 32 bits.
        binding_bytes: limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(i32::MAX as u64),
        features: features
            .into_iter()
            .filter(|(_, has)| *has)
            .map(|(name, _)| name.into())
            .collect(),
        read_bytes_per_second: None,
    }
}

/// This loads every driver into the calling process.
pub fn adapters() -> Vec<Adapter> {
    enumerate()
        .iter()
        .enumerate()
        .map(|(index, adapter)| describe(index, adapter))
        .collect()
}
