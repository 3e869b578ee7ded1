//! Finds the adapters, and what each offers.

use std::sync::OnceLock;

use jitllm_devices::{Adapter, Kind};

use crate::variants::Variant;
use crate::{Error, vulkan};

/// `-NAME` turns a feature off, and `+NAME` uses it even where it is slower, as in `-coop,+int8`.
pub const FEATURES_VARIABLE: &str = "JITLLM_GPU_FEATURES";

/// Keeps the drivers loaded. NVIDIA's cannot be loaded again after a process has unloaded it about
/// 30 times.
static KEPT_INSTANCE: OnceLock<wgpu::Instance> = OnceLock::new();

/// What kernels may use.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    subgroups: bool,
    f16: bool,
    int8: bool,
    /// The side of its square cooperative matrices, which multiply f16 and sum in f32.
    pub coop_side: Option<usize>,
    pub least_subgroup: u32,
    pub most_subgroup: u32,
    /// In a workgroup. It is a power of two.
    pub most_threads: usize,
}

/// Whether [`FEATURES_VARIABLE`] has this sign before the variant's name.
pub fn is_asked(sign: char, variant: Variant) -> bool {
    let word = format!("{sign}{}", variant.name());
    let changes = std::env::var(FEATURES_VARIABLE).unwrap_or_default();
    changes.split(',').any(|change| change.trim() == word)
}

impl Features {
    pub fn of(adapter: &wgpu::Adapter) -> Self {
        let offered = adapter.features();
        let info = adapter.get_info();
        // A quad must lie within one subgroup.
        let subgroups = offered.contains(wgpu::Features::SUBGROUP)
            && info.subgroup_min_size >= 4
            && !is_asked('-', Variant::Subgroups);
        let f16 = offered.contains(wgpu::Features::SHADER_F16) && !is_asked('-', Variant::F16);
        let has_int8 = vulkan::facts(adapter).has_int8_dot || is_asked('+', Variant::Int8);
        Self {
            subgroups,
            f16,
            int8: has_int8 && !is_asked('-', Variant::Int8),
            coop_side: coop_side(adapter)
                .filter(|_| subgroups && f16 && !is_asked('-', Variant::Coop)),
            least_subgroup: info.subgroup_min_size,
            most_subgroup: info.subgroup_max_size,
            most_threads: most_threads(adapter),
        }
    }

    pub fn allow(self, variant: Variant) -> bool {
        match variant {
            Variant::Plain => true,
            Variant::Subgroups => self.subgroups,
            Variant::F16 => self.f16,
            Variant::Int8 => self.int8,
            Variant::Coop => self.coop_side.is_some(),
        }
    }
}

fn most_threads(adapter: &wgpu::Adapter) -> usize {
    let limits = adapter.limits();
    let allowed = limits
        .max_compute_invocations_per_workgroup
        .min(limits.max_compute_workgroup_size_x);
    1 << allowed.min(1024).ilog2()
}

fn coop_side(adapter: &wgpu::Adapter) -> Option<usize> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let subgroup = adapter.get_info().subgroup_max_size;
    let memory = adapter.limits().max_compute_workgroup_storage_size;
    let offered = adapter.cooperative_matrix_properties();
    let suits = |&(side, needed_memory): &(u32, u32)| {
        let is_offered = offered.iter().any(|one| {
            [one.m_size, one.n_size, one.k_size] == [side; 3]
                && (one.ab_type, one.cr_type) == (F16, F32)
        });
        // Attention gives each row from one to eight threads.
        is_offered && needed_memory <= memory && (side..=4 * side).contains(&subgroup)
    };
    let (side, _) = [(16, 44 << 10), (8, 28 << 10)].into_iter().find(suits)?;
    let is_usable = adapter
        .features()
        .contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    is_usable.then_some(side as usize)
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
fn enumerate() -> Vec<wgpu::Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
    if adapters.iter().any(|one| kind(one) != Kind::Software) {
        KEPT_INSTANCE.get_or_init(|| instance);
    }
    adapters.sort_by_cached_key(|adapter| (kind(adapter), adapter.get_info().device_pci_bus_id));
    adapters
}

pub(crate) fn find(index: usize) -> Result<wgpu::Adapter, Error> {
    let found = enumerate().into_iter().nth(index);
    found.ok_or_else(|| Error::DeviceFailed("it has gone".into()))
}

pub(crate) fn describe(index: usize, adapter: &wgpu::Adapter) -> Adapter {
    let info = adapter.get_info();
    let limits = adapter.limits();
    let facts = vulkan::facts(adapter);
    let features = Features::of(adapter);
    let named = [
        Variant::Subgroups,
        Variant::F16,
        Variant::Int8,
        Variant::Coop,
    ];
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
        features: named
            .into_iter()
            .filter(|variant| features.allow(*variant))
            .map(Variant::name)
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
