//! The ops on the residual stream: adding to it, and normalising it.

use std::ops::Range;

use jitllm_container::WeightType;
use jitllm_model::Rows;
use jitllm_model::ops::{ExpertSum, Norm, Residual};

use super::buffers::Buffers;
use super::project::normalise_results;
use super::routing::Routes;
use super::step::Step;
use super::weights::Tensors;
use crate::Cpu;

impl<W> Step<'_, W> {
    /// Adds the pending output to some rows of the stream, and makes their norms the input.
    pub fn norm(
        &mut self,
        norm: Option<&Norm>,
        rows: Range<usize>,
        types: impl Iterator<Item = WeightType>,
    ) {
        let Self {
            cpu,
            pending,
            tensors,
            ..
        } = *self;
        let width = self.program.width;
        let Buffers {
            input,
            output,
            routes,
            ..
        } = self.buffers;
        let items = self
            .activations
            .stream
            .first_mut(rows.end)
            .enumerate()
            .skip(rows.start);
        input.fill((cpu, self.pool), width, types, items, |(row, x), out| {
            let x = &mut x[..width];
            if let Some(residual) = pending {
                add_residual(cpu, residual, output, routes, row, x);
            }
            match norm {
                Some(norm) => apply_norm(cpu, tensors, norm, x, out),
                None => out.copy_from_slice(x),
            }
        });
        // The head takes its rows a few at a time.
        if rows.end == self.rows {
            self.pending = None;
        }
        self.profile.charge("norm");
    }

    pub fn add_experts(&mut self, op: &ExpertSum) {
        let Self { cpu, tensors, .. } = *self;
        let width = self.program.width;
        let Buffers {
            output,
            routes,
            side,
            ..
        } = &*self.buffers;
        let rows = self.activations.stream.first_mut(self.rows);
        self.pool.for_each(rows.enumerate(), |(row, x), _| {
            let mut sum = vec![0.0; width];
            routes.add_results(cpu, output, row, 1.0, &mut sum);
            if let Some(norm) = &op.experts_norm {
                normalise_results(cpu, tensors, norm, &mut sum);
            }
            if op.has_side {
                cpu.add_scaled(&mut sum, side.row(row), 1.0);
            }
            if let Some(norm) = &op.norm {
                normalise_results(cpu, tensors, norm, &mut sum);
            }
            cpu.add_scaled(x, &sum, op.residual.scale);
            cpu.scale(&mut x[..width], op.residual.stream_scale);
        });
        self.profile.charge("norm");
    }

    /// Adds the pending output where no norm follows.
    pub fn add_pending(&mut self) {
        let Some(residual) = self.pending.take() else {
            return;
        };
        let Buffers { output, routes, .. } = &*self.buffers;
        let rows = self.activations.stream.first_mut(self.rows).enumerate();
        self.pool.for_each(rows, |(row, x), _| {
            add_residual(
                self.cpu,
                residual,
                output,
                routes,
                row,
                &mut x[..self.program.width],
            );
        });
        self.profile.charge("norm");
    }
}

fn add_residual(
    cpu: Cpu,
    residual: Residual,
    output: &Rows,
    routes: &Routes,
    row: usize,
    x: &mut [f32],
) {
    if residual.experts_used.is_none() {
        cpu.add_scaled(x, output.row(row), residual.scale);
    } else {
        routes.add_results(cpu, output, row, residual.scale, x);
    }
    if residual.stream_scale != 1.0 {
        cpu.scale(x, residual.stream_scale);
    }
}

/// `x` and `out` have the same length.
pub fn apply_norm(cpu: Cpu, tensors: &Tensors, norm: &Norm, x: &mut [f32], out: &mut [f32]) {
    let weights = tensors.vector(norm.weights);
    match norm.bias {
        None => cpu.rms_norm(x, weights, norm.epsilon, out),
        Some(_) => {
            out.copy_from_slice(x);
            normalise(cpu, tensors, norm, out);
        }
    }
    if norm.replaces_stream {
        x.copy_from_slice(out);
    }
}

/// The same in place.
pub fn normalise(cpu: Cpu, tensors: &Tensors, norm: &Norm, x: &mut [f32]) {
    if norm.bias.is_some() {
        cpu.centre(x);
    }
    cpu.rms_norm_each(x, tensors.vector(norm.weights), norm.epsilon);
    if let Some(bias) = norm.bias {
        cpu.add_scaled(x, tensors.vector(bias), 1.0);
    }
}
