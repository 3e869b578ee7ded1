//! The ops that start a step: they look up tokens and positions.

use jitllm_container::Tensor;
use jitllm_container::layout::{PANEL_ROWS, panel_bytes, unpack_row};
use jitllm_model::ops::LayerInputs;
use jitllm_model::{BackendError, Batch, RopeTables, Rows, TensorId};
use jitllm_sys::pool::Pool;

use super::step::Step;
use super::weights::{PageLease, PagedWeights};

impl<W: PagedWeights> Step<'_, W> {
    pub fn embed(&mut self, table: TensorId, scale: f32) -> Result<(), BackendError> {
        let ids = self.token_ids();
        let table = self.tensors.matrix(table);
        let stream = &mut self.activations.stream;
        look_up(self.pool, self.pages, table, &ids, scale, (stream, 0))?;
        let width = self.program.width;
        for (row, embedding) in self
            .batch
            .images
            .iter()
            .flat_map(|image| image.each(0, width))
        {
            stream.row_mut(row)[..width].copy_from_slice(embedding);
        }
        self.profile.charge("embed");
        Ok(())
    }

    pub fn embed_layers(&mut self, op: &LayerInputs) -> Result<(), BackendError> {
        let ids = self.token_ids();
        let table = self.tensors.matrix(op.table);
        let inputs = &mut self.activations.token_inputs;
        let scale = op.table_scale * op.scale;
        look_up(
            self.pool,
            self.pages,
            table,
            &ids,
            scale,
            (inputs, op.column),
        )?;
        let hidden = &self.buffers.hidden;
        self.pool.for_each(
            inputs.first_mut(self.rows).enumerate(),
            |(row, inputs), _| {
                let inputs = &mut inputs[op.column..][..op.width];
                self.cpu.add_scaled(inputs, hidden.row(row), op.scale);
            },
        );
        self.profile.charge("embed");
        Ok(())
    }

    fn token_ids(&self) -> Vec<usize> {
        let id = |token: &u32| Batch::vocabulary_id(*token) as usize;
        self.batch.tokens.iter().map(id).collect()
    }

    pub fn add_token_types(&mut self, vectors: [TensorId; 2]) {
        let rows = self.activations.stream.first_mut(self.rows).enumerate();
        self.pool.for_each(rows, |(row, x), _| {
            let is_second = self
                .batch
                .second_texts
                .iter()
                .any(|rows| rows.contains(&row));
            let vector = self.tensors.vector(vectors[usize::from(is_second)]);
            self.cpu
                .add_scaled(&mut x[..self.program.width], vector, 1.0);
        });
    }

    pub fn add_positions(&mut self, table: TensorId) -> Result<(), BackendError> {
        let positions: Vec<_> = self.batch.positions().collect();
        let vectors = &mut self.buffers.output;
        look_up(
            self.pool,
            self.pages,
            self.tensors.matrix(table),
            &positions,
            1.0,
            (vectors, 0),
        )?;
        let rows = self.activations.stream.first_mut(self.rows).enumerate();
        self.pool.for_each(rows, |(row, x), _| {
            let x = &mut x[..self.program.width];
            self.cpu.add_scaled(x, vectors.row(row), 1.0);
        });
        self.profile.charge("embed");
        Ok(())
    }

    pub fn rope_angles(&mut self, tables: &RopeTables) {
        let rows = self
            .batch
            .all_places()
            .into_iter()
            .zip(self.activations.token_inputs.first_mut(self.rows));
        self.pool
            .for_each(rows, |(place, row), _| tables.fill(place, row));
        self.profile.charge("embed");
    }
}

/// Decodes these rows of a table, times `scale`, into the first rows of `out` from `column` on.
pub fn look_up(
    pool: &mut Pool,
    pages: &impl PagedWeights,
    table: &Tensor,
    rows: &[usize],
    scale: f32,
    (out, column): (&mut Rows, usize),
) -> Result<(), BackendError> {
    let ty = table.plan.ty;
    let cols = table.plan.cols;
    for (extent, first_row) in table.extents_with_rows() {
        let all = rows.iter().zip(out.first_mut(rows.len()));
        let wanted: Vec<_> = all
            .filter(|(row, _)| (first_row..first_row + extent.rows).contains(row))
            .collect();
        if wanted.is_empty() {
            continue;
        }
        let lease = pages.lease(extent.page)?;
        let panels = lease.bytes(extent, table.plan.stored_bytes(extent.rows));
        pool.for_each(wanted.into_iter(), |(row, out), _| {
            let row = row - first_row;
            let panel = &panels[row / PANEL_ROWS * panel_bytes(ty, cols)..];
            let mut encoded = vec![0; ty.row_bytes(cols)];
            unpack_row(ty, panel, row % PANEL_ROWS, &mut encoded);
            let out = &mut out[column..][..cols];
            ty.dequantise(&encoded, out);
            for value in out {
                *value *= scale;
            }
        });
    }
    Ok(())
}
