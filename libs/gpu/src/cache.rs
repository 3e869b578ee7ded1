//! One layer's share of the KV pool, and the kernels that use it.

use jitllm_container::{ModelSpec, RopePairing};
use jitllm_cpu::attention::{KvShape, PAGE_TOKENS};
use wgpu::Buffer;

use crate::Error;
use crate::device::Device;
use crate::kernel::{Bound, Variables, float, variables};
use crate::plan::{Plan, task_rows};
use crate::recorder::Recorder;
use crate::scratch::{Scratch, qkv_columns};

/// Values of a head in one 16-byte vector.
const CHUNK: usize = 8;

/// Of one page.
pub fn layer_bytes(spec: &ModelSpec) -> usize {
    spec.kv_heads * 2 * PAGE_TOKENS * spec.head_size.div_ceil(CHUNK) * 16
}

pub fn head_variables(spec: &ModelSpec) -> Variables {
    let [keys, values, end] = qkv_columns(spec);
    variables![
        heads = spec.heads,
        kv_heads = spec.kv_heads,
        head_size = spec.head_size,
        rope_dims = spec.rope.dims,
        rope_floats = spec.rope_floats(),
        adjacent = spec.rope.pairing == RopePairing::Adjacent,
        keys_column = keys,
        values_column = values,
        qkv_width = end,
    ]
}

/// Pairs the place of each f16 in one layer of a page on the host with its place on a device.
pub fn layout_pairs(spec: &ModelSpec) -> Vec<(u32, u32)> {
    let shape = KvShape {
        layers: 1,
        kv_heads: spec.kv_heads,
        head_size: spec.head_size,
    };
    let padded = spec.head_size.next_multiple_of(CHUNK);
    let mut pairs = Vec::new();
    for head in 0..spec.kv_heads {
        let start = head * 2 * PAGE_TOKENS * padded;
        for (slot, dim) in
            (0..PAGE_TOKENS).flat_map(|slot| (0..spec.head_size).map(move |dim| (slot, dim)))
        {
            let key = start + (dim / CHUNK * PAGE_TOKENS + slot) * CHUNK + dim % CHUNK;
            let value = start + (PAGE_TOKENS + slot) * padded + dim;
            let on_host = shape.places(head, slot, dim).into_iter().zip([key, value]);
            pairs.extend(on_host.map(|(host, device)| (host as u32, device as u32)));
        }
    }
    pairs
}

pub struct Cache {
    pub buffer: Buffer,
    store: Bound,
    attend: [Bound; 2],
    copy: Bound,
}

impl Cache {
    pub fn new(
        (device, scratch): (&Device, &Scratch),
        (spec, layer): (&ModelSpec, usize),
        tables: &Buffer,
        pages: usize,
    ) -> Result<Self, Error> {
        let buffer = device.storage(pages * layer_bytes(spec))?;
        let buffers = scratch.with(&[("cache", &buffer), ("tables", tables)]);
        let table = spec.rope_table(layer);
        let heads = [
            head_variables(spec),
            variables![rotates = table.is_some(), rope_table = table.unwrap_or(0)],
        ]
        .concat();
        let [decode, prefill] = task_rows(spec).map(|rows| {
            let own = variables![
                rows = rows,
                chunk_lanes = spec.head_size.div_ceil(CHUNK).next_power_of_two(),
                window = spec.window(layer).map_or(0, |size| size.min(spec.context)),
                looks_ahead = spec.traits.encoder,
                attention_scale = float(spec.scales.attention),
            ];
            device.bind("attend", [heads.clone(), own].concat(), &buffers)
        });
        let store = device.bind("store", heads, &buffers)?;
        let copy = device.bind("copy", Vec::new(), &buffers)?;
        Ok(Self {
            store,
            attend: [decode?, prefill?],
            copy,
            buffer,
        })
    }

    pub fn record_copy(&self, recorder: &mut Recorder, spec: &ModelSpec, (from, to): (u32, u32)) {
        let vectors = layer_bytes(spec) / 16;
        recorder.run(
            "kv_copy",
            &self.copy,
            &[from as usize, to as usize, vectors],
            [vectors / 64, 1],
        );
    }

    /// From the QKV product to each head's partial sums.
    pub fn record(&self, recorder: &mut Recorder, spec: &ModelSpec, plan: &Plan) {
        let chunks = spec.kv_heads * spec.head_size.div_ceil(CHUNK);
        recorder.run(
            "rope_store",
            &self.store,
            &[],
            [chunks.div_ceil(64), plan.tokens],
        );
        for (kernel, (first, count)) in self
            .attend
            .iter()
            .zip(plan.tasks)
            .filter(|(_, (_, count))| *count > 0)
        {
            recorder.run("attention", kernel, &[first], [count, spec.kv_heads]);
        }
    }
}
