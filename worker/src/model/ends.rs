//! The ends of a forward pass: from tokens to the residual stream, and from that to tokens or embeddings.

use std::iter::once;
use std::ops::Range;
use std::sync::PoisonError;

use jitllm_container::Pooling;
use jitllm_cpu::Rows;
use jitllm_proto::worker::Token;
use jitllm_sys::pool::Pool;

use super::profile::Op;
use super::scratch::{LOGIT_ROWS, Scratch};
use super::weights::{Matrix, Weights};
use super::{Batch, Pass, Pending, multiply};
use crate::Error;
use crate::pager::Frames;
use crate::sampler::Pick;

/// Decodes these rows of a matrix into the first rows of `out`.
fn look_up(
    pool: &mut Pool,
    frames: &Frames,
    matrix: &Matrix,
    rows: &[usize],
    out: &mut Rows,
) -> Result<(), Error> {
    for piece in matrix.pieces() {
        let wanted: Vec<_> = rows
            .iter()
            .zip(out.first_mut(rows.len()))
            .filter(|(row, _)| piece.has_row(**row))
            .collect();
        if !wanted.is_empty() {
            let lease = frames.lease(piece.page())?;
            let bytes = piece.bytes(&lease);
            pool.for_each(wanted.into_iter(), |(row, out), _| {
                piece.read_row(bytes, *row, out)
            });
        }
    }
    Ok(())
}

impl Pass {
    pub(super) fn embed(&mut self, weights: &Weights, batch: &Batch) -> Result<(), Error> {
        self.profile.resume();
        self.tokens = batch.tokens.len();
        self.pending = Pending::Nothing;
        let Scratch {
            x,
            rope,
            delta,
            attention,
            ..
        } = &mut self.scratch;
        let ids: Vec<_> = batch.tokens.iter().map(|token| *token as usize).collect();
        let positions: Vec<_> = batch
            .chunks
            .iter()
            .flat_map(|chunk| chunk.position..chunk.position + chunk.len)
            .collect();
        look_up(&mut self.pool, &weights.frames, &weights.embedding, &ids, x)?;
        if let Some((learned, _)) = &weights.positions {
            look_up(&mut self.pool, &weights.frames, learned, &positions, delta)?;
            self.pending = Pending::RowPerToken;
        }
        let learned = &weights.positions;
        let rows = x.first_mut(self.tokens).zip(rope.first_mut(self.tokens));
        self.pool
            .for_each(positions.iter().zip(rows), |(position, (x, tables)), _| {
                x[..self.spec.width]
                    .iter_mut()
                    .for_each(|value| *value *= self.spec.scales.embedding);
                match learned {
                    Some((_, token_type)) => self.cpu.add_scaled(x, token_type, 1.0),
                    None => self.rotation.fill(*position, tables),
                }
            });
        attention.set_layers(self.host_layers);
        if self.host_layers > 0 {
            attention.plan(&batch.chunks);
        }
        self.profile.charge(Op::Embed);
        Ok(())
    }

    /// The stream holds just the rows that have picks.
    pub(super) fn pick_tokens(
        &mut self,
        weights: &Weights,
        output: &Matrix,
        batch: &Batch,
    ) -> Result<Vec<Option<Token>>, Error> {
        let mut tokens = vec![None; batch.picks.len()];
        for start in (0..self.tokens).step_by(LOGIT_ROWS) {
            let rows = start..self.tokens.min(start + LOGIT_ROWS);
            self.normalise(rows.clone(), &weights.output_norm, once(output.ty()));
            let Scratch { input, logits, .. } = &mut self.scratch;
            multiply(
                (self.cpu, &mut self.pool),
                &weights.frames,
                input,
                output.times(0..rows.len(), 0, 0),
                logits,
            )?;
            self.profile.charge(Op::Logits);
            self.sample(batch.picks[rows.clone()].iter().zip(&mut tokens[rows]));
        }
        Ok(tokens)
    }

    /// Takes a row of `logits` for each pick.
    pub(super) fn sample<'a>(
        &mut self,
        picks: impl ExactSizeIterator<Item = (&'a Pick<'a>, &'a mut Option<Token>)> + Send,
    ) {
        let Scratch {
            logits, samplers, ..
        } = &mut self.scratch;
        let scale = self.spec.scales.logits;
        self.pool.for_each(
            logits.first_mut(picks.len()).zip(picks),
            |(logits, (pick, token)), thread| {
                let logits = &mut logits[..self.spec.vocab_size];
                if scale != 1.0 {
                    logits.iter_mut().for_each(|logit| *logit *= scale);
                }
                *token = samplers[thread]
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .sample(self.cpu, logits, pick);
            },
        );
        self.profile.charge(Op::Sample);
    }

    /// An embedding for each chunk that has a pick. The stream holds all of the batch's tokens, with nothing pending.
    pub(super) fn pool_chunks(&mut self, weights: &Weights, batch: &Batch) -> Vec<Option<Token>> {
        let chunks = batch.chunks.iter().scan(0, |end, chunk| {
            Some(std::mem::replace(end, *end + chunk.len)..*end)
        });
        let picked = chunks.filter(|rows| batch.outputs.binary_search(&(rows.end - 1)).is_ok());
        picked.map(|rows| self.pool_rows(weights, rows)).collect()
    }

    /// Their sum, which has the direction of their mean.
    fn pool_rows(&mut self, weights: &Weights, chunk: Range<usize>) -> Option<Token> {
        let x = &mut self.scratch.x;
        let spec = &self.spec;
        let mut embedding = vec![0.0; spec.width];
        let mut state = vec![0.0; spec.width];
        let rows = match spec.traits.pooling? {
            Pooling::Mean => chunk,
            Pooling::First => chunk.start..chunk.start + 1,
            Pooling::Last => chunk.end - 1..chunk.end,
        };
        for token in rows {
            let x = &mut x.row_mut(token)[..spec.width];
            weights
                .output_norm
                .apply(self.cpu, spec.norm_epsilon, x, &mut state);
            self.cpu.add_scaled(&mut embedding, &state, 1.0);
        }
        self.cpu.max_finite(&embedding).is_finite().then(|| Token {
            embedding,
            ..Token::default()
        })
    }
}
