//! Small models with seeded weights, and the plain arithmetic that kernels are compared with.

use std::sync::Arc;

use jitllm_container::seeded::random_blocks;
use jitllm_container::{Extent, Layout, Tensor, TensorPlan, WeightType, layout};
use jitllm_model::{BatchLimits, LlamaShape, ModelSpec, Program, Rope, RopePairing, TensorId};
use jitllm_planner::gpu::BufferSizes;

use crate::{Error, WeightReader};

const NORM_EPSILON: f32 = 1e-5;

pub fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 4.0 * rng.f32() - 2.0).collect()
}

/// The largest difference, over the root mean square of what was expected. It is infinite if a
/// value is not finite.
pub fn error(found: &[f32], expected: &[f32]) -> f32 {
    let differences = found[..expected.len()].iter().zip(expected).map(|(a, b)| {
        if a.is_finite() {
            (a - b).abs()
        } else {
            f32::INFINITY
        }
    });
    differences.fold(0.0, f32::max) / (dot(expected, expected) / expected.len() as f32).sqrt()
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let products = a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b));
    products.sum::<f64>() as f32
}

pub fn sizes_for(program: &Program, tokens: usize) -> BufferSizes {
    let limits = BatchLimits {
        tokens,
        chunk_tokens: tokens,
    };
    BufferSizes::new(program, limits)
}

/// A Llama of one layer.
pub fn llama(
    width: usize,
    ffn_width: usize,
    [heads, kv_heads, head_size]: [usize; 3],
) -> ModelSpec {
    let shape = LlamaShape {
        layers: 1,
        width,
        ffn_width,
        heads,
        kv_heads,
        head_size,
        vocab_size: 16,
        context: 4096,
        norm_epsilon: NORM_EPSILON,
        rope: Rope::plain(1e4, head_size, RopePairing::Adjacent),
    };
    ModelSpec::llama(String::new(), shape)
}

/// Seeded weights, cut into extents of 32 rows with a page each.
pub struct Weights {
    pub program: Arc<Program>,
    pub tensors: Vec<Tensor>,
    /// Each tensor as a GGUF has it.
    blocks: Vec<Vec<u8>>,
    pages: Vec<Vec<u8>>,
}

impl Weights {
    /// The matrices take turns among `types`, and fall back on F16.
    pub fn new(spec: &ModelSpec, types: &[WeightType]) -> Self {
        let mut weights = Self {
            program: Arc::new(Program::new(spec, spec.context)),
            tensors: Vec::new(),
            blocks: Vec::new(),
            pages: Vec::new(),
        };
        for (seed, mut plan) in TensorPlan::all(spec).enumerate() {
            let mut extents = Vec::new();
            let mut add = |rows, page| {
                extents.push(Extent {
                    page: weights.pages.len(),
                    offset: 0,
                    rows,
                });
                weights.pages.push(page);
            };
            let blocks;
            if plan.layout == Layout::Vector {
                blocks = bytemuck::cast_slice(&random(plan.cols, seed as u64)).to_vec();
                add(1, blocks.clone());
            } else {
                let ty = types[seed / 2 % types.len()];
                plan.ty = if plan.cols.is_multiple_of(ty.block_len()) {
                    ty
                } else {
                    WeightType::F16
                };
                blocks = random_blocks(plan.ty, plan.rows, plan.cols, seed as u64);
                for blocks in blocks.chunks(32 * plan.ty.row_bytes(plan.cols)) {
                    let rows = blocks.len() / plan.ty.row_bytes(plan.cols);
                    let mut page = vec![0; plan.stored_bytes(rows)];
                    layout::pack(plan.ty, plan.cols, blocks, &mut page);
                    add(rows, page);
                }
            }
            weights.blocks.push(blocks);
            weights.tensors.push(Tensor { plan, extents });
        }
        weights
    }

    fn values(&self, id: TensorId) -> Vec<f32> {
        let plan = &self.tensors[id.0].plan;
        let mut values = vec![0.0; plan.rows * plan.cols];
        plan.ty.dequantise(&self.blocks[id.0], &mut values);
        values
    }

    pub fn times(&self, matrix: TensorId, x: &[f32]) -> Vec<f32> {
        let values = self.values(matrix);
        values.chunks(x.len()).map(|row| dot(row, x)).collect()
    }

    pub fn norm(&self, weights: TensorId, x: &[f32]) -> Vec<f32> {
        let scale = (dot(x, x) / x.len() as f32 + NORM_EPSILON).sqrt().recip();
        let pairs = x.iter().zip(self.values(weights));
        pairs.map(|(x, weight)| x * scale * weight).collect()
    }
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
