//! The kernels against plain arithmetic, on the first adapter. `scripts/test` installs a software
//! one.

mod layers;
mod products;
mod reference;
mod sampling;

use std::collections::HashMap;
use std::sync::Arc;

use jitllm_container::seeded::random_blocks;
use jitllm_container::{Extent, Layout, Tensor, TensorPlan, WeightType, layout};
use jitllm_model::{BatchLimits, LlamaShape, ModelSpec, Program, Rope, RopePairing, TensorId};
use jitllm_planner::gpu::BufferSizes;
use wgpu::{Buffer, BufferUsages};

use crate::buffers::Buffers;
use crate::device::Device;
use crate::loader::Loader;
use crate::{Error, Features, WeightReader};

/// Each kernel that asks about a feature is built with it and without.
const FEATURES: [Features; 4] = [
    Features {
        subgroups: false,
        f16: false,
        int8: false,
    },
    Features {
        subgroups: true,
        f16: true,
        int8: false,
    },
    Features {
        subgroups: true,
        f16: false,
        int8: true,
    },
    Features {
        subgroups: false,
        f16: true,
        int8: true,
    },
];

fn open(features: Features) -> Device {
    let mut device = Device::open(0).expect("a Vulkan driver, such as mesa-vulkan-drivers");
    assert!(
        device.features.subgroups && device.features.f16,
        "{:?} cannot run every variant",
        device.adapter
    );
    device.features = features;
    device
}

fn download(device: &Device, buffer: &Buffer) -> Vec<f32> {
    let bytes = buffer.size() as usize;
    let readable = device
        .allocate(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
        .unwrap();
    let mut encoder = device.encoder();
    encoder.copy_buffer_to_buffer(buffer, 0, &readable, 0, None);
    device.submit(encoder, &[(&readable, bytes)]).unwrap();
    device
        .read(&readable, bytes, |bytes| {
            bytemuck::cast_slice(bytes).to_vec()
        })
        .unwrap()
}

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 4.0 * rng.f32() - 2.0).collect()
}

/// The largest difference, over the root mean square of what was expected.
fn error(found: &[f32], expected: &[f32]) -> f32 {
    assert!(
        found.len() >= expected.len()
            && found[..expected.len()]
                .iter()
                .all(|value| value.is_finite())
    );
    let largest = found
        .iter()
        .zip(expected)
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, f32::max);
    largest
        / (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt()
}

fn buffers_for(device: &Device, program: &Program, tokens: usize) -> Buffers {
    let limits = BatchLimits {
        tokens,
        chunk_tokens: tokens,
    };
    Buffers::new(device, &BufferSizes::new(program, limits)).unwrap()
}

fn spec(width: usize, ffn_width: usize, [heads, kv_heads, head_size]: [usize; 3]) -> ModelSpec {
    let shape = LlamaShape {
        layers: 2,
        width,
        ffn_width,
        heads,
        kv_heads,
        head_size,
        vocab_size: 1031,
        context: 4096,
        norm_epsilon: 1e-5,
        rope: Rope::plain(1e4, head_size, RopePairing::Adjacent),
    };
    ModelSpec {
        residual_scale: 0.75,
        ..ModelSpec::llama(String::new(), shape)
    }
}

/// Seeded weights, cut into extents of 32 rows with a page each.
struct Weights {
    program: Arc<Program>,
    tensors: Vec<Tensor>,
    values: HashMap<String, Vec<f32>>,
    pages: Vec<Vec<u8>>,
}

impl Weights {
    /// The matrices take turns among `types`, and fall back on F16.
    fn new(spec: &ModelSpec, types: &[WeightType]) -> Self {
        let mut weights = Self {
            program: Arc::new(Program::new(spec, spec.context)),
            tensors: Vec::new(),
            values: HashMap::new(),
            pages: Vec::new(),
        };
        for (seed, mut plan) in TensorPlan::all(spec).enumerate() {
            let mut values = random(plan.rows * plan.cols, seed as u64);
            let mut extents = Vec::new();
            let mut add = |rows, page| {
                extents.push(Extent {
                    page: weights.pages.len(),
                    offset: 0,
                    rows,
                });
                weights.pages.push(page);
            };
            if plan.layout == Layout::Vector {
                add(1, bytemuck::cast_slice(&values).to_vec());
            } else {
                let ty = types[seed / 2 % types.len()];
                plan.ty = if plan.cols.is_multiple_of(ty.block_len()) {
                    ty
                } else {
                    WeightType::F16
                };
                let blocks = random_blocks(plan.ty, plan.rows, plan.cols, seed as u64);
                plan.ty.dequantise(&blocks, &mut values);
                for blocks in blocks.chunks(32 * plan.ty.row_bytes(plan.cols)) {
                    let rows = blocks.len() / plan.ty.row_bytes(plan.cols);
                    let mut page = vec![0; plan.stored_bytes(rows)];
                    layout::pack(plan.ty, plan.cols, blocks, &mut page);
                    add(rows, page);
                }
            }
            weights.values.insert(plan.name.clone(), values);
            weights.tensors.push(Tensor { plan, extents });
        }
        weights
    }

    fn times(&self, name: &str, x: &[f32]) -> Vec<f32> {
        self.values[name]
            .chunks(x.len())
            .map(|row| dot(row, x))
            .collect()
    }

    fn norm(&self, name: &str, x: &[f32]) -> Vec<f32> {
        let scale = (dot(x, x) / x.len() as f32 + 1e-5).sqrt().recip();
        x.iter()
            .zip(&self.values[name])
            .map(|(x, weight)| x * scale * weight)
            .collect()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let products = a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b));
    products.sum::<f64>() as f32
}

impl WeightReader for Weights {
    fn tensor(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.0]
    }

    fn read(
        &self,
        extent: Extent,
        len: usize,
        take: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        take(&self.pages[extent.page][..len])
    }
}
