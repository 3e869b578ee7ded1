//! Matrix products on leased pages, with their epilogues and the activation between them.

use std::ops::Range;

use jitllm_container::{Extent, Tensor, WeightType};
use jitllm_model::ops::{Activate, Matrix, Projection, ResultNorm, Target};
use jitllm_model::{BackendError, Rows};
use jitllm_sys::pool::Pool;

use super::buffers::Buffers;
use super::step::Step;
use super::weights::{PageLease, PagedWeights, Tensors};
use crate::Cpu;
use crate::matmul::{Input, Product};
use crate::vector::{clip, sigmoid};

/// A [`Product`] whose weights are not leased yet: the rows of a matrix that lie in one page.
pub struct PendingProduct<'a> {
    tensor: &'a Tensor,
    extent: Extent,
    input_rows: Range<usize>,
    out_row: usize,
    out_column: usize,
}

impl<W: PagedWeights> Step<'_, W> {
    /// Multiplies the first `rows` of the input.
    pub fn project(&mut self, projection: &Projection, rows: usize) -> Result<(), BackendError> {
        let Self { cpu, tensors, .. } = *self;
        let Buffers {
            input,
            hidden,
            output,
            side,
            ..
        } = self.buffers;
        let out = match projection.kind.target() {
            Target::Hidden => {
                hidden.set_width(projection.stride);
                hidden
            }
            Target::Output => output,
            Target::Side => {
                side.set_width(self.program.width);
                side
            }
            Target::Logits => &mut self.activations.logits,
        };
        multiply(
            cpu,
            self.pool,
            self.pages,
            input,
            tasks(tensors, projection, 0..rows, 0),
            out,
        )?;
        if has_epilogues(projection) {
            self.pool.for_each(out.first_mut(rows), |row, _| {
                apply_epilogues(cpu, tensors, projection, 0, row);
            });
        }
        self.profile.charge(projection.kind.label());
        Ok(())
    }

    pub fn activate(&mut self, op: &Activate, types: impl Iterator<Item = WeightType>) {
        let Buffers { input, hidden, .. } = self.buffers;
        let inputs = &self.activations.token_inputs;
        input.fill(
            (self.cpu, self.pool),
            op.width,
            types,
            0..self.rows,
            |row, out| {
                let factors = op
                    .input_column
                    .map(|column| &inputs.row(row)[column..][..op.width]);
                activate_row(self.cpu, op, hidden.row(row), factors, out);
            },
        );
        self.profile.charge("activate");
    }
}

/// The tasks that multiply some rows of the input, with results from `out_row` on.
pub fn tasks<'a>(
    tensors: &'a Tensors,
    projection: &'a Projection,
    input_rows: Range<usize>,
    out_row: usize,
) -> impl Iterator<Item = PendingProduct<'a>> {
    projection.matrices.iter().flat_map(move |matrix| {
        let tensor = tensors.matrix(matrix.weights);
        let input_rows = input_rows.clone();
        tensor
            .extents_with_rows()
            .map(move |(extent, first_row)| PendingProduct {
                tensor,
                extent,
                input_rows: input_rows.clone(),
                out_row,
                out_column: matrix.column + first_row,
            })
    })
}

/// Carries out the tasks in waves of those whose pages are at hand. If the whole model is in
/// memory, that is one wave.
pub fn multiply<'a>(
    cpu: Cpu,
    pool: &mut Pool,
    pages: &impl PagedWeights,
    input: &Input,
    tasks: impl Iterator<Item = PendingProduct<'a>>,
    out: &mut Rows,
) -> Result<(), BackendError> {
    let mut tasks = tasks.peekable();
    while let Some(first) = tasks.next() {
        pages.advance_to(first.extent.page);
        let mut wave = vec![(pages.lease(first.extent.page)?, first)];
        while let Some(page) = tasks.peek().map(|task| task.extent.page) {
            if wave
                .last()
                .is_some_and(|(lease, _)| lease.should_end_before(page))
            {
                break;
            }
            let lease = pages.request(page);
            if !lease.is_ready() {
                break;
            }
            wave.extend(tasks.next().map(|task| (lease, task)));
        }
        let products: Vec<_> = wave
            .iter()
            .map(|(lease, task)| task.product(lease))
            .collect();
        cpu.multiply(pool, input, &products, out);
    }
    Ok(())
}

impl PendingProduct<'_> {
    pub fn page(&self) -> usize {
        self.extent.page
    }

    pub fn product<'a>(&self, lease: &'a impl PageLease) -> Product<'a> {
        let plan = &self.tensor.plan;
        Product {
            ty: plan.ty,
            panels: lease.bytes(self.extent, plan.stored_bytes(self.extent.rows)),
            offset: lease.offset(self.extent),
            tokens: self.input_rows.clone(),
            row: self.out_row,
            column: self.out_column,
        }
    }
}

pub fn has_epilogues(projection: &Projection) -> bool {
    let mut matrices = projection.matrices.iter();
    matrices.any(|matrix| !matrix.epilogue.is_empty())
}

/// `expert` is zero for a projection that is not an expert's.
pub fn apply_epilogues(
    cpu: Cpu,
    tensors: &Tensors,
    projection: &Projection,
    expert: usize,
    row: &mut [f32],
) {
    for Matrix {
        rows,
        column,
        epilogue,
        ..
    } in &projection.matrices
    {
        let results = &mut row[*column..][..*rows];
        if let Some(bias) = epilogue.bias {
            cpu.add_scaled(results, &tensors.vector(bias)[expert * rows..], 1.0);
        }
        if let Some(limits) = epilogue.limits {
            clip(results, limits);
        }
        if let Some(norm) = &epilogue.norm {
            normalise_results(cpu, tensors, norm, results);
        }
    }
}

pub fn normalise_results(cpu: Cpu, tensors: &Tensors, norm: &ResultNorm, results: &mut [f32]) {
    match norm.weights {
        Some(weights) => cpu.rms_norm_each(results, tensors.vector(weights), norm.epsilon),
        None => cpu.rms_scale_each(results, norm.len, 1.0, norm.epsilon),
    }
}

/// `factors` are for an op that does not find its own in the row.
pub fn activate_row(
    cpu: Cpu,
    op: &Activate,
    row: &[f32],
    factors: Option<&[f32]>,
    out: &mut [f32],
) {
    let factors = op.up_column.map(|column| &row[column..]).or(factors);
    cpu.activate(op.activation, row, factors, out);
    if let Some(column) = op.weight_column {
        cpu.scale(out, sigmoid(row[column]));
    }
}
