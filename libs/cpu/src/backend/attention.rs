//! The ops of attention: rotating, storing keys and values, and attending.

use std::ops::Range;

use jitllm_container::WeightType;
use jitllm_model::ops::Rotation;
use jitllm_model::{AttentionSpec, BLOCK_TOKENS, Chunk, RopePairing, TensorId};

use super::buffers::Buffers;
use super::step::Step;

/// Consecutive rows of a batch that go into one KV block.
struct BlockWrite {
    block: u32,
    /// Within the block.
    first_token: usize,
    rows: Range<usize>,
}

impl<W> Step<'_, W> {
    pub fn rope(&mut self, attention: &AttentionSpec, rotation: &Rotation) {
        let adjacent = rotation.pairing == RopePairing::Adjacent;
        let keys = attention.columns().keys;
        let head_size = attention.kv_shape().head_size;
        let inputs = &self.activations.token_inputs;
        let rows = self.buffers.hidden.first_mut(self.rows).enumerate();
        self.pool.for_each(rows, |(index, row), _| {
            let (cos, rest) = inputs.row(index)[rotation.table_offset..].split_at(rotation.dims);
            let (sin, rest) = rest.split_at(rotation.dims);
            let rotate = |heads: &mut [f32]| {
                self.cpu
                    .rotate(heads, head_size, rotation.start, cos, sin, adjacent);
            };
            rotate(&mut row[..attention.query_width()]);
            if attention.kv_from.is_none() {
                rotate(&mut row[keys..][..attention.key_width()]);
            }
            if rotation.scales_queries {
                self.cpu.scale(&mut row[..attention.query_width()], rest[0]);
            }
        });
        self.profile.charge("rope_store");
    }

    pub fn store_kv(&mut self, layer: usize, attention: &AttentionSpec) {
        let shape = attention.kv_shape();
        let columns = attention.columns();
        let hidden = &self.buffers.hidden;
        let writes = block_writes(&self.chunks, self.program.kv.group_of(layer));
        let blocks = self
            .kv
            .layers_mut(writes.iter().map(|write| write.block), layer, shape);
        self.pool
            .for_each(writes.iter().zip(blocks), |(write, block), _| {
                self.cpu.prefetch_keys(shape, block);
                for (token, row) in (write.first_token..).zip(write.rows.clone()) {
                    let keys = &hidden.row(row)[columns.keys..][..attention.key_width()];
                    let values = &hidden.row(row)[columns.values..][..attention.key_width()];
                    self.cpu.store_kv(shape, block, token, keys, values);
                }
            });
        self.profile.charge("rope_store");
    }

    /// Moves the output rows to the front of the buffers, and makes them the step's only tokens.
    pub fn keep_outputs(&mut self) {
        let rows = &self.batch.output_rows;
        if rows.len() == self.rows {
            return;
        }
        self.add_pending();
        for (index, row) in rows.iter().enumerate() {
            self.activations.stream.copy_row(*row, index);
            self.activations.token_inputs.copy_row(*row, index);
            self.buffers.hidden.copy_row(*row, index);
        }
        self.rows = rows.len();
        self.chunks = self.batch.output_chunks().into();
        self.buffers.attention.begin_step();
    }

    pub fn attend(
        &mut self,
        layer: usize,
        spec: &AttentionSpec,
        sinks: Option<TensorId>,
        types: impl Iterator<Item = WeightType>,
    ) {
        let Self { cpu, tensors, .. } = *self;
        let Buffers {
            input,
            hidden,
            attention,
            ..
        } = self.buffers;
        let cache = self.kv.layer_cache(&self.program.kv, layer);
        attention.run(self.pool, &self.chunks, spec, cache, hidden);
        let sinks = sinks.map(|id| tensors.vector(id));
        let width = spec.result_width();
        if spec.latent.is_some() {
            let rows = hidden.first_mut(self.rows).enumerate();
            self.pool.for_each(rows, |(row, out), _| {
                attention.read(row, sinks, &mut out[..width]);
            });
        } else {
            input.fill((cpu, self.pool), width, types, 0..self.rows, |row, out| {
                attention.read(row, sinks, out);
                if spec.is_gated {
                    cpu.gate(out, &hidden.row(row)[spec.columns().rest..], false);
                }
            });
        }
        self.profile.charge("attention");
    }
}

/// In rising order of blocks. No block appears twice, since only full blocks are shared.
fn block_writes(chunks: &[Chunk], group: usize) -> Vec<BlockWrite> {
    let mut writes = Vec::new();
    let mut row = 0;
    for chunk in chunks {
        let Range {
            start: mut position,
            end,
        } = chunk.positions();
        while position < end {
            let first_token = position % BLOCK_TOKENS;
            let len = (BLOCK_TOKENS - first_token).min(end - position);
            let block = chunk.tables[group][position / BLOCK_TOKENS];
            writes.push(BlockWrite {
                block,
                first_token,
                rows: row..row + len,
            });
            position += len;
            row += len;
        }
    }
    writes.sort_unstable_by_key(|write| write.block);
    writes
}
