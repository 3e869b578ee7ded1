//! The kernels of attention. They rotate queries and keys as they read them.

use jitllm_model::ops::Rotation;
use jitllm_model::{AttentionSpec, KvType, Mask, RopePairing, TensorId};
use jitllm_planner::gpu::{TaskShape, VECTOR_VALUES};
use wgpu::Buffer;

use crate::Error;
use crate::cache_kernel::CacheKernel;
use crate::kernel::{BoundKernel, Variables, float, variables};
use crate::loader::{Loader, input_workgroups};
use crate::pass::Pass;
use crate::plan::Records;
use crate::variants::{KernelKind, Variant};

/// The vectors that a workgroup merges, and the threads for each: for few spans, and for many.
const MERGE_SHAPES: [(usize, usize); 2] = [(64, 1), (8, 16)];
/// Up to so many spans for each token are few.
const FEW_SPANS: usize = 4;

/// Rotates the keys in `hidden`, and writes them and the values to the cache.
pub struct StoreKernel {
    pub kernel: CacheKernel,
    vectors: usize,
}

impl StoreKernel {
    pub fn new(
        loader: &Loader,
        layer: usize,
        spec: &AttentionSpec,
        rotation: Option<Rotation>,
    ) -> Self {
        let variables = [head_variables(loader, spec), rotation_variables(rotation)];
        Self {
            kernel: CacheKernel::new(loader, "store", layer, variables.concat()),
            vectors: spec.kv_heads * spec.kv_shape().head_size.div_ceil(VECTOR_VALUES),
        }
    }

    pub fn record(&self, pass: &mut Pass) {
        let workgroups = [self.vectors.div_ceil(64), pass.plan.tokens];
        self.kernel.record(
            &mut pass.recorder,
            "rope_store",
            Records::default(),
            workgroups,
        );
    }
}

pub struct AttentionLayer {
    spec: AttentionSpec,
    /// `None` for a layer that reads another's keys and values.
    pub store: Option<StoreKernel>,
    /// For decoding, and for prompts.
    pub attend: [CacheKernel; 2],
    /// One for each of [`MERGE_SHAPES`].
    merge: [BoundKernel; 2],
    pub sinks: Option<Buffer>,
}

impl AttentionLayer {
    pub fn load(
        loader: &Loader,
        layer: usize,
        spec: AttentionSpec,
        rotation: Option<Rotation>,
        sinks: Option<TensorId>,
        readers: impl Iterator<Item = TensorId>,
    ) -> Result<Self, Error> {
        let shape = spec.kv_shape();
        let columns = spec.columns();
        let heads = head_variables(loader, &spec);
        let sinks = sinks.map(|id| loader.vector(id)).transpose()?;
        let own: Vec<_> = sinks.iter().map(|buffer| ("sinks", buffer)).collect();
        let merging = [
            heads.clone(),
            loader.input_variables(spec.result_width(), readers),
            variables![
                has_sinks = sinks.is_some(),
                gated = spec.is_gated,
                gate_column = columns.rest
            ],
        ];
        let [for_few, for_many] = MERGE_SHAPES.map(|(width, lanes)| {
            let shape = variables![width = width, lanes = lanes];
            loader.bind("merge", [merging.concat(), shape].concat(), &own)
        });
        let merge = [for_few?, for_many?];

        let shared = [heads, rotation_variables(rotation)].concat();
        let device = loader.device;
        let task_shape = TaskShape::of(&spec);
        let coop_side = task_shape.coop_side(device.coop_side(KernelKind::Attention));
        let [decode_rows, prompt_rows] = task_shape.rows(coop_side);
        let kernels = [
            (decode_rows, Variant::Plain),
            (
                prompt_rows,
                coop_side.map_or(Variant::Plain, |_| Variant::Coop),
            ),
        ];
        let attend = kernels.map(|(rows, variant)| {
            let name = match variant {
                Variant::Coop => "attend_coop",
                _ => "attend",
            };
            let own = variables![
                is_planted = device.faults.is_planted(KernelKind::Attention, variant),
                rows = rows,
                chunk_lanes = shape
                    .value_size()
                    .div_ceil(VECTOR_VALUES)
                    .next_power_of_two(),
                window = spec
                    .mask
                    .lookback()
                    .map_or(0, |window| window.min(loader.program.context)),
                is_around = matches!(spec.mask, Mask::Around(_)),
                attention_scale = float(spec.scale),
            ];
            CacheKernel::new(loader, name, layer, [shared.clone(), own].concat())
        });
        let stores = spec.kv_from.is_none();
        Ok(Self {
            spec,
            store: stores.then(|| StoreKernel::new(loader, layer, &spec, rotation)),
            attend,
            merge,
            sinks,
        })
    }

    /// From the queries, keys and values in `hidden` to the result.
    pub fn record(&self, pass: &mut Pass) {
        let spec = &self.spec;
        let tokens = pass.plan.tokens;
        if let Some(store) = &self.store {
            store.record(pass);
        }
        let tasks = pass.plan.tasks_for(spec);
        for (kernel, dispatches) in self.attend.iter().zip(&tasks.dispatches) {
            for &records in dispatches {
                let workgroups = [records.count, spec.kv_heads];
                kernel.record(&mut pass.recorder, "attention", records, workgroups);
            }
        }
        let kind = usize::from(tasks.all_parts > FEW_SPANS * tokens);
        let (width, _) = MERGE_SHAPES[kind];
        let workgroups = [input_workgroups(spec.result_width(), width), tokens];
        let merge = &self.merge[kind];
        pass.recorder
            .run("attention_merge", merge, &[tasks.parts], workgroups);
    }
}

fn head_variables(loader: &Loader, spec: &AttentionSpec) -> Variables {
    let shape = spec.kv_shape();
    let columns = spec.columns();
    variables![
        heads = spec.heads,
        kv_heads = spec.kv_heads,
        head_size = shape.head_size,
        value_size = shape.value_size(),
        latent = spec.latent.is_some(),
        quantised = shape.kv_type == KvType::Q8_0,
        largest = float(shape.kv_type.largest()),
        inputs_width = loader.inputs_width,
        keys_column = columns.keys,
        values_column = columns.values,
        qkv_width = columns.end,
    ]
}

fn rotation_variables(rotation: Option<Rotation>) -> Variables {
    variables![
        rope_start = rotation.map_or(0, |rotation| rotation.start),
        rope_dims = rotation.map_or(0, |rotation| rotation.dims),
        rope_table = rotation.map_or(0, |rotation| rotation.table_offset),
        adjacent = rotation.is_some_and(|rotation| rotation.pairing == RopePairing::Adjacent),
        scales_queries = rotation.is_some_and(|rotation| rotation.scales_queries),
    ]
}
