//! The attention block.

use std::iter::once;
use std::ops::Range;

use jitllm_cpu::attention::{KvShape, PAGE_TOKENS};

use super::profile::Op;
use super::scratch::{Columns, Scratch, kv_shape};
use super::weights::{Layer, Matrix};
use super::{Batch, Pass, Pending, adjust, multiply};
use crate::Error;
use crate::pager::Frames;

/// Consecutive tokens of a batch that go into one page.
struct PageRun {
    page: usize,
    first_slot: usize,
    tokens: Range<usize>,
}

/// In rising order of pages. No page appears twice, since only full pages are shared.
fn page_runs(batch: &Batch) -> Vec<PageRun> {
    let mut runs = Vec::new();
    let mut token = 0;
    for chunk in &batch.chunks {
        let mut position = chunk.position;
        let end = chunk.position + chunk.len;
        while position < end {
            let page = chunk.pages[position / PAGE_TOKENS] as usize;
            let first_slot = position % PAGE_TOKENS;
            let len = (PAGE_TOKENS - first_slot).min(end - position);
            runs.push(PageRun {
                page,
                first_slot,
                tokens: token..token + len,
            });
            position = position + len;
            token = token + len;
        }
    }
    runs.sort_unstable_by_key(|run| run.page);
    runs
}

impl Pass {
    /// Leaves rotated queries in `wide`, and keys and values in the cache.
    pub(super) fn project_and_store(
        &mut self,
        frames: &Frames,
        layer: &Layer,
        index: usize,
        batch: &Batch,
        kv: &mut [u8],
    ) -> Result<(), Error> {
        self.normalise(
            0..self.tokens,
            &layer.attention_norm,
            layer.qkv.iter().map(Matrix::ty),
        );
        let cpu = self.cpu;
        let columns = Columns::of(&self.spec);
        let shape = KvShape {
            layers: self.host_layers,
            ..kv_shape(&self.spec)
        };
        let Scratch {
            input, wide, rope, ..
        } = &mut self.scratch;
        wide.set_width(columns.qkv_end);
        let matrices = || layer.qkv.iter().zip([0, columns.keys, columns.values]);
        let tasks = matrices().flat_map(|(matrix, column)| matrix.times(0..self.tokens, 0, column));
        multiply((cpu, &mut self.pool), frames, input, tasks, wide)?;
        self.profile.charge(Op::Qkv);

        let queries = self.spec.heads * shape.head_size;
        let keys = shape.kv_heads * shape.head_size;
        let table = self.spec.rope_table(index);
        self.pool.for_each(
            wide.first_mut(self.tokens).enumerate(),
            |(token, row), _| {
                matrices().for_each(|(matrix, column)| {
                    matrix.adjust(cpu, self.spec.norm_epsilon, &mut row[column..])
                });
                if let Some(table) = table.map(|start| &rope.row(token)[start..]) {
                    self.rotation.apply(cpu, table, &mut row[..queries]);
                    self.rotation
                        .apply(cpu, table, &mut row[columns.keys..][..keys]);
                }
            },
        );
        let mut pages = kv.chunks_exact_mut(shape.page_bytes());
        let mut next_page = 0;
        let runs = page_runs(batch).into_iter().map(|run| {
            let page = pages.nth(run.page - next_page).unwrap_or_default();
            next_page = run.page + 1;
            (
                run,
                &mut page[index * shape.layer_bytes()..][..shape.layer_bytes()],
            )
        });
        self.pool.for_each(runs, |(run, page), _| {
            cpu.prefetch_keys(shape, page);
            for (slot, row) in (run.first_slot..).zip(run.tokens.map(|token| wide.row(token))) {
                cpu.store_kv(
                    shape,
                    page,
                    slot,
                    &row[columns.keys..][..keys],
                    &row[columns.values..][..keys],
                );
            }
        });
        self.profile.charge(Op::RopeAndStore);
        Ok(())
    }

    /// With `only`, the pass goes on with just those tokens, moved to the front.
    pub(super) fn attend(
        &mut self,
        frames: &Frames,
        layer: &Layer,
        index: usize,
        batch: &Batch,
        kv: &[u8],
        only: Option<&[usize]>,
    ) -> Result<(), Error> {
        let Scratch {
            x,
            input,
            wide,
            delta,
            attention,
            ..
        } = &mut self.scratch;
        attention.run(
            &mut self.pool,
            &batch.chunks,
            kv,
            (index, self.spec.window(index)),
            wide,
        );
        if let Some(only) = only {
            only.iter()
                .enumerate()
                .for_each(|(row, &token)| x.copy_row(token, row));
            self.tokens = only.len();
        }
        let cols = self.spec.heads * self.spec.head_size;
        let tokens = 0..self.tokens;
        input.fill(
            (self.cpu, &mut self.pool),
            cols,
            once(layer.output.ty()),
            tokens.clone(),
            |row, out| {
                attention.read(only.map_or(row, |only| only[row]), out);
            },
        );
        self.profile.charge(Op::Attention);
        multiply(
            (self.cpu, &mut self.pool),
            frames,
            input,
            layer.output.times(tokens, 0, 0),
            delta,
        )?;
        adjust(
            (self.cpu, &mut self.pool),
            &self.spec,
            once((&layer.output, 0)),
            (delta, self.tokens),
        );
        self.pending = Pending::RowPerToken;
        self.profile.charge(Op::AttentionOut);
        Ok(())
    }
}
