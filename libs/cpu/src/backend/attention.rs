//! The ops of attention: rotating, storing keys and values, and attending.

use std::ops::Range;

use jitllm_container::WeightType;
use jitllm_model::ops::Rotation;
use jitllm_model::{AttentionSpec, BLOCK_TOKENS, Batch, RopePairing};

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
        let rope = &self.activations.rope;
        let rows = self.buffers.hidden.first_mut(self.rows).enumerate();
        self.pool.for_each(rows, |(index, row), _| {
            let table = &rope.row(index)[rotation.table_offset..][..2 * rotation.dims];
            let (cos, sin) = table.split_at(rotation.dims);
            for columns in [
                0..attention.query_width(),
                keys..keys + attention.key_width(),
            ] {
                self.cpu
                    .rotate(&mut row[columns], attention.head_size, cos, sin, adjacent);
            }
        });
        self.profile.charge("rope_store");
    }

    pub fn store_kv(&mut self, layer: usize, attention: &AttentionSpec) {
        let shape = attention.kv_shape();
        let columns = attention.columns();
        let hidden = &self.buffers.hidden;
        let writes = block_writes(self.batch, self.program.kv.group_of(layer));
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

    /// Moves the output rows of the stream to its front. The queries stay where they are.
    pub fn keep_outputs(&mut self) {
        for (index, row) in self.batch.output_rows.iter().enumerate() {
            self.activations.stream.copy_row(*row, index);
        }
        self.rows = self.batch.output_rows.len();
        self.has_only_outputs = true;
    }

    pub fn attend(
        &mut self,
        layer: usize,
        spec: &AttentionSpec,
        types: impl Iterator<Item = WeightType>,
    ) {
        let Self {
            batch,
            has_only_outputs,
            ..
        } = *self;
        let Buffers {
            input,
            hidden,
            attention,
            ..
        } = self.buffers;
        let cache = self.kv.layer_cache(&self.program.kv, layer);
        attention.run(self.pool, &batch.chunks, spec, cache, hidden);
        input.fill(
            (self.cpu, self.pool),
            spec.query_width(),
            types,
            0..self.rows,
            |row, out| {
                let token = if has_only_outputs {
                    batch.output_rows[row]
                } else {
                    row
                };
                attention.read(token, out);
            },
        );
        self.profile.charge("attention");
    }
}

/// In rising order of blocks. No block appears twice, since only full blocks are shared.
fn block_writes(batch: &Batch, group: usize) -> Vec<BlockWrite> {
    let mut writes = Vec::new();
    let mut row = 0;
    for chunk in &batch.chunks {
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
