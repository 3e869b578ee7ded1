//! The ops that end a step: they turn the residual stream into tokens or embeddings.

use std::ops::Range;
use std::sync::PoisonError;

use jitllm_model::ops::{LogitScaling, Norm, Projection, weights_of};
use jitllm_model::{Activations, BackendError, Output, Pooling};

use super::norm::apply_norm;
use super::step::Step;
use super::weights::PagedWeights;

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

    /// A chunk asks for its embedding by a request for its last row.
    pub fn pool(&mut self, norm: &Norm, pooling: Pooling) {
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
            self.activations.outputs[request] = self.sum_rows(norm, rows);
        }
    }

    /// The sum has the direction of the mean, and the gateway normalises it anyway.
    fn sum_rows(&mut self, norm: &Norm, rows: Range<usize>) -> Output {
        let width = self.program.width;
        let mut sum = vec![0.0; width];
        let mut state = vec![0.0; width];
        for row in rows {
            let x = &mut self.activations.stream.row_mut(row)[..width];
            apply_norm(self.cpu, self.tensors, norm, x, &mut state);
            self.cpu.add_scaled(&mut sum, &state, 1.0);
        }
        if self.cpu.max_finite(&sum).is_finite() {
            Output::Embedding(sum)
        } else {
            Output::NotFinite
        }
    }
}
