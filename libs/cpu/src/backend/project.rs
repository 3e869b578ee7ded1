//! Matrix products on leased pages, with their epilogues and the activation between them.

use std::ops::Range;

use jitllm_container::{Extent, Tensor, WeightType};
use jitllm_model::ops::{Activate, Matrix, Projection, Target};
use jitllm_model::{BackendError, Rows};
use jitllm_sys::pool::Pool;

use super::buffers::Buffers;
use super::step::Step;
use super::weights::{PageLease, PagedWeights, Tensors};
use crate::Cpu;
use crate::matmul::{Input, Product};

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
            ..
        } = self.buffers;
        let out = match projection.kind.target() {
            Target::Hidden => {
                hidden.set_width(projection.width());
                hidden
            }
            Target::Output => output,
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
        if projection
            .matrices
            .iter()
            .any(|matrix| !matrix.epilogue.is_empty())
        {
            self.pool.for_each(out.first_mut(rows), |row, _| {
                for matrix in &projection.matrices {
                    apply_epilogue(cpu, tensors, matrix, row);
                }
            });
        }
        self.profile.charge(projection.kind.label());
        Ok(())
    }

    pub fn activate(&mut self, op: &Activate, types: impl Iterator<Item = WeightType>) {
        let Buffers { input, hidden, .. } = self.buffers;
        activate_rows(self.cpu, self.pool, op, hidden, self.rows, types, input);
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
    fn product<'a>(&self, lease: &'a impl PageLease) -> Product<'a> {
        let plan = &self.tensor.plan;
        Product {
            ty: plan.ty,
            panels: lease.bytes(self.extent, plan.stored_bytes(self.extent.rows)),
            tokens: self.input_rows.clone(),
            row: self.out_row,
            column: self.out_column,
        }
    }
}

fn apply_epilogue(cpu: Cpu, tensors: &Tensors, matrix: &Matrix, row: &mut [f32]) {
    let results = &mut row[matrix.column..][..matrix.rows];
    if let Some(bias) = matrix.epilogue.bias {
        cpu.add_scaled(results, tensors.vector(bias), 1.0);
    }
    if let Some(norm) = matrix.epilogue.norm {
        cpu.rms_norm_each(results, tensors.vector(norm.weights), norm.epsilon);
    }
}

/// Makes the activation of the first `rows` of `hidden` the input.
pub fn activate_rows(
    cpu: Cpu,
    pool: &mut Pool,
    op: &Activate,
    hidden: &Rows,
    rows: usize,
    types: impl Iterator<Item = WeightType>,
    input: &mut Input,
) {
    input.fill((cpu, pool), op.width, types, 0..rows, |row, out| {
        let (x, factors) = match op.up_column {
            Some(column) => (&hidden.row(row)[..column], Some(&hidden.row(row)[column..])),
            None => (hidden.row(row), None),
        };
        cpu.activate(op.activation, x, factors, out);
    });
}
