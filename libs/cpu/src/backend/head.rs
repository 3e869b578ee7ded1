//! The ops that end a step: they turn the residual stream into tokens or embeddings.

use std::ops::Range;
use std::sync::PoisonError;

use jitllm_model::ops::{AfterPooling, LogitScaling, Norm, Projection, weights_of};
use jitllm_model::{Activation, Activations, BackendError, Output, PooledActivation, Pooling};

use super::norm::{apply_norm, normalise};
use super::step::Step;
use super::weights::PagedWeights;
use crate::Cpu;

impl<W: PagedWeights> Step<'_, W> {
    /// The stream has just the output rows by now, so a row's index is also its request's.
    pub fn sample(
        &mut self,
        norm: Option<&Norm>,
        logits: &Projection,
        scaling: LogitScaling,
    ) -> Result<(), BackendError> {
        let tensors = self.tensors;
        for start in (0..self.rows).step_by(Activations::LOGIT_ROWS) {
            let rows = start..self.rows.min(start + Activations::LOGIT_ROWS);
            let types = tensors.types(weights_of(std::slice::from_ref(logits)));
            self.norm(norm, rows.clone(), types);
            self.project(logits, rows.len())?;
            self.sample_logits(rows, scaling);
        }
        Ok(())
    }

    /// Answers the requests with these indexes, each from the next row of logits.
    fn sample_logits(&mut self, requests: Range<usize>, scaling: LogitScaling) {
        let samplers = &self.buffers.samplers;
        let outputs = &mut self.activations.outputs[requests.clone()];
        let rows = self.activations.logits.first_mut(requests.len());
        self.pool.for_each(
            rows.zip(requests).zip(outputs),
            |((logits, index), output), thread| {
                let logits = &mut logits[..self.program.vocab_size];
                if scaling.scale != 1.0 {
                    self.cpu.scale(logits, scaling.scale);
                }
                if let Some(cap) = scaling.cap {
                    self.cpu.soft_cap(logits, cap);
                }
                let mut sampler = samplers[thread]
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                if let Some(token) = sampler.sample(self.cpu, logits, &self.batch.requests[index]) {
                    *output = Output::Token(token);
                }
            },
        );
        self.profile.charge("sample");
    }

    /// A chunk asks for its embedding by a request for its last row. Unless its
    /// `length_matters`, a sum stands for a mean, since the gateway normalises it.
    pub fn pool(&mut self, norm: &Norm, pooling: Pooling, length_matters: bool) {
        self.add_pending();
        let mut end = 0;
        for chunk in &self.batch.chunks {
            let start = end;
            end += chunk.len;
            let Ok(request) = self.batch.output_rows.binary_search(&(end - 1)) else {
                continue;
            };
            let rows = match pooling {
                Pooling::Mean => start..end,
                Pooling::First => start..start + 1,
                Pooling::Last => end - 1..end,
            };
            let scale = if length_matters {
                1.0 / rows.len() as f32
            } else {
                1.0
            };
            self.activations.outputs[request] = self.sum_rows(norm, rows, scale);
        }
    }

    pub fn after_pooling(&mut self, layer: &AfterPooling) -> Result<(), BackendError> {
        let Self { cpu, tensors, .. } = *self;
        let projection = &layer.projection;
        let count = self.activations.outputs.len();
        if count == 0 {
            return Ok(());
        }
        let types = tensors.types(weights_of(std::slice::from_ref(projection)));
        let outputs = self.activations.outputs.iter();
        let copy = |output: &Output, out: &mut [f32]| match output {
            Output::Embedding(values) => out.copy_from_slice(values),
            _ => out.fill(f32::NAN),
        };
        self.buffers
            .input
            .fill((cpu, self.pool), projection.cols, types, outputs, copy);
        self.project(projection, count)?;
        for (row, output) in self.activations.outputs.iter_mut().enumerate() {
            let results = self.buffers.hidden.row(row);
            let mut values = results[..projection.matrices[0].rows].to_vec();
            match layer.activation {
                PooledActivation::Identity => {}
                PooledActivation::Tanh => cpu.soft_cap(&mut values, 1.0),
                PooledActivation::Gelu => {
                    cpu.activate(Activation::Gelu, results, None, &mut values)
                }
            }
            if let Some(norm) = &layer.norm {
                normalise(cpu, tensors, norm, &mut values);
            }
            if matches!(output, Output::Embedding(_)) {
                *output = embedding_if_finite(cpu, values);
            }
        }
        Ok(())
    }

    fn sum_rows(&mut self, norm: &Norm, rows: Range<usize>, scale: f32) -> Output {
        let width = self.program.width;
        let mut sum = vec![0.0; width];
        let mut state = vec![0.0; width];
        for row in rows {
            let x = &mut self.activations.stream.row_mut(row)[..width];
            apply_norm(self.cpu, self.tensors, norm, x, &mut state);
            self.cpu.add_scaled(&mut sum, &state, scale);
        }
        embedding_if_finite(self.cpu, sum)
    }
}

fn embedding_if_finite(cpu: Cpu, values: Vec<f32>) -> Output {
    if cpu.max_finite(&values).is_finite() {
        Output::Embedding(values)
    } else {
        Output::NotFinite
    }
}
