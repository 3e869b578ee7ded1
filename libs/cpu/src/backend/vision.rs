//! The ops that only a vision tower has: patches in, and embeddings out.

use jitllm_container::WeightType;
use jitllm_model::ops::{Merge, PatchFormat};
use jitllm_model::{BackendError, Joining, Output, PatchPositions, TensorId};

use super::embed::look_up;
use super::norm::normalise;
use super::step::Step;
use super::weights::PagedWeights;

/// A row of the table of positions, and its weight.
type Share = (usize, f32);

/// The two of a table's `len` places between which a place of `count` falls.
fn stretched(place: usize, count: usize, len: usize) -> [Share; 2] {
    let steps = (count - 1).max(1);
    let below = place * (len - 1) / steps;
    let beyond = (place * (len - 1) % steps) as f32 / steps as f32;
    [(below, 1.0 - beyond), ((below + 1).min(len - 1), beyond)]
}

fn shares(positions: PatchPositions, [row, column]: [usize; 2], grid: [usize; 2]) -> [Share; 4] {
    match positions {
        PatchPositions::Grid { side } => {
            let rows = stretched(row, grid[0], side);
            let columns = stretched(column, grid[1], side);
            std::array::from_fn(|corner| {
                let (row, column) = (rows[corner / 2], columns[corner % 2]);
                (row.0 * side + column.0, row.1 * column.1)
            })
        }
        PatchPositions::Axes { len } => {
            let [row, column] = [row, column].map(|place| place.min(len - 1));
            [(column, 1.0), (len + row, 1.0), (0, 0.0), (0, 0.0)]
        }
    }
}

impl<W: PagedWeights> Step<'_, W> {
    pub fn read_patches(&mut self, format: &PatchFormat, types: impl Iterator<Item = WeightType>) {
        let tile = self.batch.tile.expect("a tower's batch has a tile");
        let size = format.size;
        let places = self.batch.all_places().into_iter();
        let read = |[_, row, column]: [usize; 3], out: &mut [f32]| {
            for (index, out) in out.chunks_exact_mut(size).enumerate() {
                let (channel, y) = (index / size, row * size + index % size);
                let pixels = tile.pixels[3 * (y * tile.width + column * size)..]
                    .as_chunks::<3>()
                    .0;
                for (value, pixel) in out.iter_mut().zip(pixels) {
                    let level = f32::from(pixel[channel]) / 255.0;
                    *value = (level - format.mean[channel]) / format.deviation[channel];
                }
            }
        };
        let input = &mut self.buffers.input;
        input.fill((self.cpu, self.pool), 3 * size * size, types, places, read);
        self.profile.charge("embed");
    }

    pub fn place_patches(
        &mut self,
        table: TensorId,
        positions: PatchPositions,
        patch_size: usize,
    ) -> Result<(), BackendError> {
        let tile = self.batch.tile.expect("a tower's batch has a tile");
        let width = self.program.width;
        let grid = tile.grid(patch_size);
        let places = self.batch.all_places().into_iter();
        let all: Vec<_> = places
            .map(|[_, row, column]| shares(positions, [row, column], grid))
            .collect();
        let vectors = &mut self.buffers.output;
        for (row, x) in self.activations.stream.first_mut(self.rows).enumerate() {
            x[..width].copy_from_slice(&vectors.row(row)[..width]);
        }
        for corner in (0..4).filter(|corner| all.iter().any(|own| own[*corner].1 != 0.0)) {
            let rows: Vec<_> = all.iter().map(|own| own[corner].0).collect();
            let table = self.tensors.matrix(table);
            look_up(self.pool, self.pages, table, &rows, 1.0, (vectors, 0))?;
            for (row, x) in self.activations.stream.first_mut(self.rows).enumerate() {
                self.cpu
                    .add_scaled(&mut x[..width], vectors.row(row), all[row][corner].1);
            }
        }
        self.profile.charge("embed");
        Ok(())
    }

    pub fn merge(&mut self, op: &Merge, types: impl Iterator<Item = WeightType>) {
        let Self { cpu, tensors, .. } = *self;
        let width = self.program.width;
        let stream = &self.activations.stream;
        self.rows /= op.patches;
        let merge = |token: usize, out: &mut [f32]| {
            out.fill(0.0);
            for index in 0..op.patches {
                let mut patch = stream.row(token * op.patches + index)[..width].to_vec();
                if let Some(norm) = &op.patch_norm {
                    normalise(cpu, tensors, norm, &mut patch);
                }
                match op.joining {
                    Joining::Concatenated => out[index * width..][..width].copy_from_slice(&patch),
                    Joining::Averaged { factor } => {
                        cpu.add_scaled(out, &patch, factor / op.patches as f32)
                    }
                }
            }
            if let Some([bias, scale]) = op
                .standardisation
                .map(|ids| ids.map(|id| tensors.vector(id)))
            {
                for (index, value) in out.iter_mut().enumerate() {
                    *value = (*value - bias[index]) * scale[index];
                }
            }
            if let Some(norm) = &op.norm {
                normalise(cpu, tensors, norm, out);
            }
        };
        let input = &mut self.buffers.input;
        input.fill((cpu, self.pool), op.width, types, 0..self.rows, merge);
        self.profile.charge("norm");
    }

    pub fn emit(&mut self, size: usize) {
        let rows = (0..self.rows).map(|row| &self.buffers.hidden.row(row)[..size]);
        self.activations.outputs = vec![Output::Embedding(rows.flatten().copied().collect())];
    }
}
