//! The ops of recurrent layers: the convolution and the scan.

use jitllm_container::WeightType;
use jitllm_model::ops::{Convolution, Scan, ScanRule};
use jitllm_model::{Activation, LANES};

use super::buffers::Buffers;
use super::step::Step;
use super::weights::Tensors;
use crate::Cpu;
use crate::recurrent::{Convolve, ScanTile, TileColumns};
use crate::simd::OutputTile;
use crate::vector::sigmoid;

impl<W> Step<'_, W> {
    pub fn convolve(&mut self, op: &Convolution) {
        let Self { cpu, tensors, .. } = *self;
        let hidden = &mut self.buffers.hidden;
        if let Some(column) = op.factor_column {
            self.pool.for_each(hidden.first_mut(self.rows), |row, _| {
                let (values, factors) = row.split_at_mut(column);
                for (value, factor) in values.iter_mut().zip(&factors[..op.channels]) {
                    *value *= factor;
                }
            });
        }
        let layout = &self.program.kv;
        let shape = layout.state_shape(op.layer);
        let states = self
            .kv
            .pieces(layout, op.layer, &self.chunks, shape.convolution_pieces());
        let (values, stride) = hidden.flat_mut(self.rows);
        let mut all =
            OutputTile::whole(values, stride).split_off_vectors(op.channels.div_ceil(LANES));
        let mut tasks = Vec::new();
        for (chunk, pieces) in self.chunks.iter().zip(states) {
            let mut rows = all.split_off_rows(chunk.len);
            tasks.extend(
                pieces
                    .into_iter()
                    .enumerate()
                    .map(|(index, piece)| Convolve {
                        piece,
                        tile: rows.split_off_vectors(shape.piece_vectors),
                        first_channel: index * shape.piece_vectors * LANES,
                        weights: tensors.vector(op.weights),
                        bias: op.bias.map(|bias| tensors.vector(bias)),
                        taps: op.taps,
                        activation: match op.is_activated {
                            true => Activation::Silu,
                            false => Activation::Identity,
                        },
                    }),
            );
        }
        self.pool
            .for_each(tasks.into_iter(), |task, _| cpu.run(task));
        self.profile.charge("convolution");
    }

    pub fn scan(&mut self, op: &Scan, types: impl Iterator<Item = WeightType>) {
        let Self { cpu, tensors, .. } = *self;
        let Buffers {
            input,
            hidden,
            side,
            ..
        } = self.buffers;
        self.pool.for_each(hidden.first_mut(self.rows), |row, _| {
            prepare(cpu, tensors, op, row);
        });

        let tiles = op.spec.tiles();
        let states = self
            .kv
            .pieces(&self.program.kv, op.layer, &self.chunks, 0..tiles);
        side.set_width(tiles * LANES);
        let (values, stride) = side.flat_mut(self.rows);
        let mut all = OutputTile::whole(values, stride);
        let mut by_chunk = Vec::new();
        let mut first_row = 0;
        for (chunk, pieces) in self.chunks.iter().zip(states) {
            by_chunk.push((first_row, all.split_off_rows(chunk.len), pieces.into_iter()));
            first_row += chunk.len;
        }
        // By tile, so that a prompt beside some decoding is spread over all threads.
        let mut tasks = Vec::with_capacity(tiles * by_chunk.len());
        for tile in 0..tiles {
            let head = tile / op.spec.tiles_per_head();
            let columns = tile_columns(op, head, tile % op.spec.tiles_per_head());
            let skip = match op.rule {
                ScanRule::GatedDelta => None,
                ScanRule::Mamba2 { skip } => Some(tensors.vector(skip)[head]),
            };
            for (first_row, results, pieces) in &mut by_chunk {
                tasks.extend(pieces.next().map(|piece| ScanTile {
                    piece,
                    inputs: hidden,
                    first_row: *first_row,
                    columns: columns.clone(),
                    skip,
                    results: results.split_off_vectors(1),
                }));
            }
        }
        self.pool
            .for_each(tasks.into_iter(), |task, _| cpu.run(task));

        let width = op.spec.value_width();
        input.fill((cpu, self.pool), width, types, 0..self.rows, |row, out| {
            let gates = &hidden.row(row)[op.columns.gate..][..width];
            finish(cpu, tensors, op, side.row(row), gates, out);
        });
        self.profile.charge("scan");
    }
}

/// `tile` counts within the head.
fn tile_columns(op: &Scan, head: usize, tile: usize) -> TileColumns {
    let Scan { spec, columns, .. } = op;
    let key_offset = spec.key_head_of(head) * spec.key_size;
    let values = columns.values + head * spec.value_size;
    TileColumns {
        query: columns.queries + key_offset,
        key: columns.keys + key_offset,
        key_size: spec.key_size,
        values: values + tile * LANES..values + spec.value_size.min((tile + 1) * LANES),
        decay: columns.steps + head,
        strength: columns.strengths + head,
    }
}

/// Works out for one token what all tiles of a head need.
fn prepare(cpu: Cpu, tensors: &Tensors, op: &Scan, row: &mut [f32]) {
    let Scan { spec, columns, .. } = op;
    for (head, rate) in tensors.vector(op.rates).iter().enumerate() {
        let step = softplus(row[columns.steps + head]);
        row[columns.steps + head] = (rate * step).clamp(Scan::LEAST_EXPONENT, f32::MAX).exp();
        let strength = &mut row[columns.strengths + head];
        *strength = match op.rule {
            ScanRule::GatedDelta => sigmoid(*strength),
            ScanRule::Mamba2 { .. } => step,
        };
    }
    if let ScanRule::GatedDelta = op.rule {
        // A length of one is a root mean square of the inverse root of the size.
        let size = spec.key_size as f32;
        for (column, weight) in [(columns.queries, size), (columns.keys, size.sqrt())] {
            let heads = &mut row[column..][..spec.key_width()];
            cpu.rms_scale_each(
                heads,
                spec.key_size,
                weight.recip(),
                Scan::LENGTH_EPSILON / size,
            );
        }
    }
}

fn softplus(x: f32) -> f32 {
    // The C library's `log1pf` works in f32, where its last bit may differ between x86 and Arm.
    if x > 20.0 {
        x
    } else {
        f64::from(x.exp()).ln_1p() as f32
    }
}

/// From a token's padded `results` to the input of the mixer's last matrix.
fn finish(cpu: Cpu, tensors: &Tensors, op: &Scan, results: &[f32], gates: &[f32], out: &mut [f32]) {
    let spec = &op.spec;
    let heads = results.chunks(spec.tiles_per_head() * LANES);
    for (out, head) in out.chunks_exact_mut(spec.value_size).zip(heads) {
        out.copy_from_slice(&head[..spec.value_size]);
    }
    let weights = tensors.vector(op.norm_weights);
    match op.rule {
        ScanRule::GatedDelta => {
            cpu.rms_norm_each(out, weights, op.epsilon);
            cpu.gate(out, gates, true);
        }
        ScanRule::Mamba2 { .. } => {
            cpu.gate(out, gates, true);
            let len = out.len() / spec.key_heads;
            for (group, weights) in out.chunks_exact_mut(len).zip(weights.chunks(len)) {
                cpu.rms_norm_each(group, weights, op.epsilon);
            }
        }
    }
}
