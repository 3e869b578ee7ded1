//! The device's buffers for a step, made once for the largest. Kernels find them by name.

use jitllm_planner::gpu::BufferSizes;
use wgpu::Buffer;

use crate::Error;
use crate::device::Device;

pub struct Buffers(Vec<(&'static str, Buffer)>);

impl Buffers {
    pub fn new(device: &Device, sizes: &BufferSizes) -> Result<Self, Error> {
        let made = sizes
            .storage
            .iter()
            .map(|(name, bytes)| Ok((*name, device.storage(*bytes)?)));
        made.collect::<Result<_, _>>().map(Self)
    }

    pub fn get(&self, name: &str) -> &Buffer {
        let found = self.0.iter().find(|(known, _)| *known == name);
        &found.expect("a name from BufferSizes").1
    }

    /// These buffers and a kernel's own.
    pub fn with<'a>(&'a self, own: &[(&'a str, &'a Buffer)]) -> Vec<(&'a str, &'a Buffer)> {
        let shared = self.0.iter().map(|(name, buffer)| (*name, buffer));
        shared.chain(own.iter().copied()).collect()
    }
}
