//! The gated feed-forward block, dense or with experts.

use super::profile::Op;
use super::scratch::{Columns, Scratch};
use super::weights::{Layer, Matrix};
use super::{Pass, Pending, multiply};
use crate::pager::Frames;

impl Pass {
    pub(super) fn feed_forward(&mut self, frames: &Frames, layer: &Layer) {
        let (cpu, tokens, up) = (self.cpu, self.tokens, Columns::of(&self.spec).up);
        let types = || layer.gate_up_types.iter().copied();
        self.normalise(0..tokens, &layer.ffn_norm, types().chain(layer.router.iter().map(Matrix::ty)));

        let Scratch { input, routed, wide, delta, routing, .. } = &mut self.scratch;
        let (input, rows) = match layer.router.as_ref().zip(self.spec.experts) {
            Some((router, experts)) => {
                wide.set_width(experts.count);
                multiply((cpu, &mut self.pool), frames, input, [(router, 0..tokens, 0)], wide);
                routing.choose(experts, wide, tokens);
                routed.select(&mut self.pool, input, types(), routing.row_tokens());
                self.profile.charge(Op::Route);
                self.pending = Pending::RowPerRoute;
                (routed, tokens * experts.used)
            }
            None => (input, tokens),
        };
        let rows_of = |expert| if layer.router.is_some() { routing.rows_of(expert) } else { 0..tokens };
        let experts = || layer.experts.iter().zip((0..).map(rows_of)).filter(|(_, rows)| !rows.is_empty());

        wide.set_width(2 * up);
        let matrices =
            experts().flat_map(|(expert, rows)| [(&expert.gate, rows.clone(), 0), (&expert.up, rows, up)]);
        multiply((cpu, &mut self.pool), frames, input, matrices, wide);
        self.profile.charge(Op::GateUp);

        let types = layer.down_types.iter().copied();
        input.fill((cpu, &mut self.pool), self.spec.ffn_width, types, 0..rows, |row, out| {
            cpu.swiglu(&wide.row(row)[..up], &wide.row(row)[up..], out);
        });
        self.profile.charge(Op::Activate);

        multiply(
            (cpu, &mut self.pool),
            frames,
            input,
            experts().map(|(expert, rows)| (&expert.down, rows, 0)),
            delta,
        );
        self.profile.charge(Op::Down);
    }
}
