//! The calls that wgpu has no safe form of.
#![allow(unsafe_code)]

use ash::vk;

#[derive(Default)]
pub struct DriverProperties {
    pub total_bytes: u64,
    pub free_bytes: Option<u64>,
    /// Where it is not, the driver imitates the instruction, and floats are faster.
    pub has_int8_dot: bool,
}

pub fn facts(adapter: &wgpu::Adapter) -> DriverProperties {
    // SAFETY: the handle is only queried, and not kept beyond this call.
    let Some(hal) = (unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }) else {
        return DriverProperties::default();
    };
    let instance = hal.shared_instance().raw_instance();
    let device = hal.raw_physical_device();
    let capabilities = hal.physical_device_capabilities();
    if capabilities
        .properties()
        .api_version
        .min(hal.shared_instance().instance_api_version())
        < vk::API_VERSION_1_1
    {
        return DriverProperties::default();
    }
    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    let mut properties = vk::PhysicalDeviceProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    if capabilities.supports_extension(ash::khr::shader_integer_dot_product::NAME) {
        properties = properties.push_next(&mut dots);
    }
    // SAFETY: the device is this instance's, both have Vulkan 1.1, and only supported structures
    // are chained.
    unsafe {
        instance.get_physical_device_memory_properties2(device, &mut memory);
        instance.get_physical_device_properties2(device, &mut properties);
    }
    let heaps = memory.memory_properties;
    let local = heaps.memory_heaps_as_slice().iter().enumerate();
    let largest = local
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size);
    DriverProperties {
        total_bytes: largest.map_or(0, |(_, heap)| heap.size),
        free_bytes: largest
            .filter(|_| has_budget)
            .map(|(heap, _)| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])),
        has_int8_dot: dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
    }
}

/// Lets a device have cooperative matrices, which wgpu calls experimental.
pub fn experimental_features() -> wgpu::ExperimentalFeatures {
    // SAFETY: only this crate's kernels use them, and they serve no request until they have passed
    // the first-use check.
    unsafe { wgpu::ExperimentalFeatures::enabled() }
}

/// Compiles without the checks that wgpu adds to every index, division and loop. They lengthen
/// inner loops, and stop drivers from unrolling them.
pub fn compile(device: &wgpu::Device, name: &str, source: &str) -> wgpu::ShaderModule {
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: Some(name),
        source: wgpu::ShaderSource::Wgsl(source.into()),
    };
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks: false,
        int_div_checks: false,
        force_loop_bounding: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    // SAFETY: the sources are this crate's own. Each loop counts up to a bound, no divisor is zero,
    // and no index into workgroup memory comes from outside. Vulkan's robust access, which wgpu
    // turns on, keeps all others within their buffers.
    unsafe { device.create_shader_module_trusted(descriptor, checks) }
}
