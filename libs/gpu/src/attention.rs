//! The kernels of attention. They rotate queries and keys as they read them.

use jitllm_model::ops::Rotation;
use jitllm_model::{AttentionSpec, Mask, Program, RopePairing, TensorId};
use jitllm_planner::gpu::{TaskShape, VECTOR_VALUES};
use wgpu::Buffer;

use crate::Error;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::kernel::{BoundKernel, Variables, float, variables};
use crate::loader::{Loader, input_workgroups};
use crate::pass::Pass;

/// One layer's attention, apart from the kernels that are bound to the KV pool.
pub struct AttentionLayer {
    pub layer: usize,
    spec: AttentionSpec,
    /// Those that all its kernels share.
    variables: Variables,
    merge: BoundKernel,
}

/// The kernels that are bound to the KV pool, and so are bound again when that grows.
pub struct CacheKernels {
    store: BoundKernel,
    /// For decoding, and for prompts.
    attend: [BoundKernel; 2],
    /// The layer's KV group, and the number of groups.
    group: [usize; 2],
}

/// One slot of all blocks of the KV pool.
pub struct Slot<'a> {
    pub buffer: &'a Buffer,
    pub block_bytes: usize,
    /// The step's block tables.
    pub tables: &'a Buffer,
}

impl AttentionLayer {
    pub fn load(
        loader: &Loader,
        layer: usize,
        spec: AttentionSpec,
        rotation: Option<Rotation>,
        rope_width: usize,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let mut variables = variables![
            heads = spec.heads,
            kv_heads = spec.kv_heads,
            head_size = spec.head_size,
            rope_width = rope_width,
        ];
        let input = loader.input_variables(spec.query_width(), readers);
        let merge = loader.bind("merge", [variables.clone(), input].concat(), &[])?;
        let columns = spec.columns();
        variables.extend(variables![
            keys_column = columns.keys,
            values_column = columns.values,
            qkv_width = columns.end,
            rope_dims = rotation.map_or(0, |rotation| rotation.dims),
            rope_table = rotation.map_or(0, |rotation| rotation.table_offset),
            adjacent = rotation.is_some_and(|rotation| rotation.pairing == RopePairing::Adjacent),
        ]);
        Ok(Self {
            layer,
            spec,
            variables,
            merge,
        })
    }

    pub fn bind_cache(
        &self,
        device: &Device,
        buffers: &Buffers,
        program: &Program,
        slot: Slot,
    ) -> Result<CacheKernels, Error> {
        let spec = &self.spec;
        let buffers = buffers.with(&[("cache", slot.buffer), ("tables", slot.tables)]);
        let shared = [
            self.variables.clone(),
            variables![block_vectors = slot.block_bytes / 16],
        ]
        .concat();
        let [decode, prefill] = TaskShape::of(spec).rows.map(|rows| {
            let own = variables![
                rows = rows,
                chunk_lanes = spec.head_size.div_ceil(VECTOR_VALUES).next_power_of_two(),
                window = spec
                    .window()
                    .map_or(0, |window| window.min(program.context)),
                bidirectional = spec.mask == Mask::Bidirectional,
                attention_scale = float(spec.scale),
            ];
            device.bind("attend", [shared.clone(), own].concat(), &buffers)
        });
        Ok(CacheKernels {
            store: device.bind("store", shared, &buffers)?,
            attend: [decode?, prefill?],
            group: [program.kv.group_of(self.layer), program.kv.groups().len()],
        })
    }

    /// From the queries, keys and values in `hidden` to the result in `input`.
    pub fn record(&self, pass: &mut Pass, kernels: &CacheKernels) {
        let spec = &self.spec;
        let tokens = pass.plan.tokens;
        let [group, groups] = kernels.group;
        let vectors = spec.kv_heads * spec.head_size.div_ceil(VECTOR_VALUES);
        pass.recorder.run(
            "rope_store",
            &kernels.store,
            &kernels.group,
            [vectors.div_ceil(64), tokens],
        );
        for (kernel, tasks) in kernels.attend.iter().zip(pass.plan.tasks_for(spec)) {
            if tasks.count > 0 {
                let arguments = [group, groups, tasks.first_word];
                pass.recorder.run(
                    "attention",
                    kernel,
                    &arguments,
                    [tasks.count, spec.kv_heads],
                );
            }
        }
        let workgroups = [input_workgroups(spec.query_width(), 64), tokens];
        pass.recorder
            .run("attention_merge", &self.merge, &[], workgroups);
    }
}
