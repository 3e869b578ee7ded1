//! One layer's attention over a prompt and then over decoded tokens, with its right results.

use std::ops::Range;

use jitllm_container::WeightType;
use jitllm_container::layout::RUN_LEN;
use jitllm_model::{AttentionSpec, BLOCK_TOKENS, Chunk, Mask, Rows, TensorId};

use super::seeded::{Weights, dot, error, llama, random, sizes_for};
use crate::Error;
use crate::attention::AttentionLayer;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::kv_pool::KvPool;
use crate::loader::Loader;
use crate::pass::Pass;
use crate::plan::{Plan, PlanShape, StepInput, write_tables};
use crate::recorder::Recorder;

/// The positions of each step. The later ones have few rows, so that their positions are split.
const STEPS: [Range<usize>; 3] = [0..131, 131..138, 138..139];
const LARGE_STEP: Range<usize> = 3840..4096;

pub struct AttentionCase {
    weights: Weights,
    spec: AttentionSpec,
    /// For each position, a row of `hidden` and the result.
    rows: Vec<Vec<f32>>,
    expected: Vec<Vec<f32>>,
}

struct LoadedCase {
    buffers: Buffers,
    pool: KvPool,
    layer: AttentionLayer,
}

impl AttentionCase {
    /// `shape` is the heads, the KV heads and their size.
    pub fn new(shape: [usize; 3], mask: Mask) -> Self {
        let mut model = llama(RUN_LEN, RUN_LEN, shape);
        model
            .attentions_mut()
            .for_each(|attention| attention.mask = mask);
        let spec = *model.attentions().next().expect("a Llama's attention");
        let columns = spec.columns();
        // All are exact in f16. Later keys are larger, so that the top score keeps rising.
        let row = |position: usize| {
            let mut row = random(columns.end, position as u64);
            row.iter_mut()
                .for_each(|value| *value = (*value * 32.0).round() / 32.0);
            let growth = (1 + position / BLOCK_TOKENS) as f32;
            row[columns.keys..columns.values]
                .iter_mut()
                .for_each(|key| *key *= growth);
            row
        };
        let mut case = Self {
            weights: Weights::new(&model, &[WeightType::F32]),
            spec,
            rows: (0..STEPS[2].end).map(row).collect(),
            expected: Vec::new(),
        };
        for step in STEPS {
            for position in step.clone() {
                let seen = match mask {
                    Mask::Causal => 0..position + 1,
                    Mask::Window(len) => (position + 1).saturating_sub(len)..position + 1,
                    Mask::Bidirectional => 0..step.end,
                    Mask::Around(radius) => {
                        position.saturating_sub(radius)..step.end.min(position + radius + 1)
                    }
                };
                let heads =
                    (0..spec.heads).flat_map(|head| case.attend(position, head, seen.clone()));
                case.expected.push(heads.collect());
            }
        }
        case
    }

    fn attend(&self, position: usize, head: usize, seen: Range<usize>) -> Vec<f32> {
        let size = self.spec.head_size;
        let columns = self.spec.columns();
        let kv_head = head / self.spec.heads_per_kv_head() * size;
        let query = &self.rows[position][head * size..][..size];
        let mut sums = vec![0.0; size];
        let mut total = 0.0;
        for row in &self.rows[seen] {
            let weight =
                f64::from(dot(query, &row[columns.keys + kv_head..]) * self.spec.scale).exp();
            total += weight;
            for (sum, value) in sums.iter_mut().zip(&row[columns.values + kv_head..]) {
                *sum += weight * f64::from(*value);
            }
        }
        sums.into_iter().map(|sum| (sum / total) as f32).collect()
    }

    /// With room for a step like this one, and for the positions before it.
    fn load(&self, device: &Device, tokens: usize, end: usize) -> Result<LoadedCase, Error> {
        let program = &self.weights.program;
        let sizes = sizes_for(program, tokens);
        let buffers = Buffers::new(device, &sizes)?;
        let pool = KvPool::new(
            device,
            program,
            &sizes,
            0..1,
            end.div_ceil(BLOCK_TOKENS),
            None,
        )?;
        let loader = Loader::new(device, &buffers, program, &self.weights);
        // Any F32 matrix makes it write its result as floats.
        let readers = std::iter::once(TensorId(0));
        let mut layer = AttentionLayer::load(&loader, 0, self.spec, None, None, readers)?;
        for kernel in layer
            .store
            .iter_mut()
            .map(|store| &mut store.kernel)
            .chain(&mut layer.attend)
        {
            kernel.bind(device, &buffers, &pool)?;
        }
        Ok(LoadedCase {
            buffers,
            pool,
            layer,
        })
    }

    /// Sends a step's inputs, and returns its dispatches.
    fn prepare(
        &self,
        device: &Device,
        case: &LoadedCase,
        step: Range<usize>,
    ) -> Result<Recorder, Error> {
        let program = &self.weights.program;
        let chunks = [Chunk {
            tile_end: 0,
            position: step.start,
            len: step.len(),
            tables: &[(0..step.end.div_ceil(BLOCK_TOKENS) as u32).collect()],
        }];
        let input = StepInput {
            chunks: &chunks,
            token_inputs: &Rows::new(step.len(), program.buffer_widths().token_inputs),
            output_rows: &[],
        };
        let mut words = Vec::new();
        let plan = Plan::write(&PlanShape::of(program, device), &input, &mut words);
        device.write(case.buffers.get("plan"), 0, bytemuck::cast_slice(&words))?;
        words.clear();
        write_tables(&program.kv, &chunks, &mut words);
        device.write(&case.pool.tables, 0, bytemuck::cast_slice(&words))?;
        let rows = step.flat_map(|position| &self.rows[position % self.rows.len()]);
        let hidden: Vec<f32> = rows.copied().collect();
        device.write(case.buffers.get("hidden"), 0, bytemuck::cast_slice(&hidden))?;
        let mut pass = Pass::new(device, plan);
        case.layer.record(&mut pass);
        Ok(pass.recorder)
    }

    pub fn error(&self, device: &Device) -> Result<f32, Error> {
        let case = self.load(device, STEPS[0].len(), STEPS[2].end)?;
        let stride = self.spec.result_width().next_multiple_of(RUN_LEN);
        let mut largest = 0f32;
        for step in STEPS {
            self.prepare(device, &case, step.clone())?.submit(device)?;
            let found = device.download(case.buffers.get("input"), step.len() * stride)?;
            for (found, expected) in found.chunks(stride).zip(&self.expected[step]) {
                largest = largest.max(error(found, expected));
            }
        }
        Ok(largest)
    }

    pub fn timed_job(&self, device: &Device, is_large: bool) -> Result<Recorder, Error> {
        let step = if is_large {
            LARGE_STEP
        } else {
            STEPS[0].clone()
        };
        let case = self.load(device, step.len(), step.end)?;
        self.prepare(device, &case, step)
    }
}
