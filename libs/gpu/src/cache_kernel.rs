//! A kernel that uses the KV pool, and so is bound again whenever that grows.

use wgpu::Buffer;

use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::kernel::{BoundKernel, Variables, variables};
use crate::kv_pool::KvPool;
use crate::loader::Loader;
use crate::plan::Records;
use crate::recorder::Recorder;

pub struct CacheKernel {
    name: &'static str,
    layer: usize,
    variables: Variables,
    /// Its weights, under the names that it knows them by.
    pub own: Vec<(&'static str, Buffer)>,
    /// The layer's KV group, and the number of groups.
    group: [usize; 2],
    bound: Option<BoundKernel>,
}

impl CacheKernel {
    pub fn new(loader: &Loader, name: &'static str, layer: usize, variables: Variables) -> Self {
        let layout = &loader.program.kv;
        Self {
            name,
            layer,
            variables,
            own: Vec::new(),
            group: [layout.group_of(layer), layout.groups().len()],
            bound: None,
        }
    }

    pub fn bind(&mut self, device: &Device, buffers: &Buffers, pool: &KvPool) -> Result<(), Error> {
        let slot = pool.slot_of(self.layer);
        let mut own = vec![("cache", slot.buffer), ("tables", &pool.tables)];
        own.extend(self.own.iter().map(|(name, buffer)| (*name, buffer)));
        let place = variables![block_bytes = slot.block_bytes, layer_offset = slot.offset];
        let variables = [self.variables.clone(), place].concat();
        self.bound = Some(device.bind(self.name, variables, &buffers.with(&own))?);
        Ok(())
    }

    pub fn weights(&self) -> impl Iterator<Item = &Buffer> {
        self.own.iter().map(|(_, buffer)| buffer)
    }

    /// `records` are its tasks or its chunks in the plan.
    pub fn record(
        &self,
        recorder: &mut Recorder,
        label: &'static str,
        records: Records,
        [x, y]: [usize; 2],
    ) {
        let kernel = self
            .bound
            .as_ref()
            .expect("a pool, which a step has checked for");
        let [group, groups] = self.group;
        let arguments = [group, groups, records.first_word];
        recorder.run_counted(label, kernel, &arguments, [x, y, 1], records.flop);
    }
}
