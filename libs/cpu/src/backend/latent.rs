//! The ops that take latent attention's heads into the space of its cache, and out again.

use jitllm_container::WeightType;
use jitllm_model::ops::{HeadColumns, HeadProjections, weights_of};
use jitllm_model::{BackendError, LANES};

use super::buffers::Buffers;
use super::project::{multiply, tasks};
use super::step::Step;
use super::weights::PagedWeights;

impl<W: PagedWeights> Step<'_, W> {
    pub fn select(&mut self, heads: &HeadColumns, types: impl Iterator<Item = WeightType>) {
        let Buffers { input, hidden, .. } = self.buffers;
        let width = heads.count * heads.len;
        input.fill(
            (self.cpu, self.pool),
            width,
            types,
            0..self.rows,
            |row, out| {
                let from = hidden.row(row)[heads.column..].chunks(heads.step);
                for (out, head) in out.chunks_exact_mut(heads.len).zip(from) {
                    out.copy_from_slice(&head[..heads.len]);
                }
            },
        );
        self.profile.charge("latent");
    }

    pub fn project_heads(&mut self, op: &HeadProjections) -> Result<(), BackendError> {
        let Self {
            cpu, tensors, rows, ..
        } = *self;
        let Buffers {
            split_input,
            hidden,
            ..
        } = self.buffers;
        let from = op.from;
        let types = tensors.types(weights_of(&op.heads));
        split_input.fill(
            (cpu, self.pool),
            from.len,
            types,
            0..from.count * rows,
            |index, out| {
                let column = from.column + index / rows * from.step;
                out.copy_from_slice(&hidden.row(index % rows)[column..][..from.len]);
            },
        );
        let products = op.heads.iter().enumerate().flat_map(|(head, projection)| {
            tasks(tensors, projection, head * rows..(head + 1) * rows, 0)
        });
        multiply(cpu, self.pool, self.pages, split_input, products, hidden)?;
        if op.carried > 0 {
            self.pool
                .for_each(hidden.first_mut(rows), |row, _| carry(op, row));
        }
        self.profile.charge("latent");
        Ok(())
    }
}

fn carry(op: &HeadProjections, row: &mut [f32]) {
    for (head, projection) in op.heads.iter().enumerate() {
        let matrix = &projection.matrices[0];
        let source = op.from.column + head * op.from.step + op.from.len;
        let target = matrix.column + matrix.rows.next_multiple_of(LANES);
        row.copy_within(source..source + op.carried, target);
        row[target + op.carried..matrix.column + op.step].fill(0.0);
    }
}
