//! The feed-forward block, dense or with experts.

use std::ops::Range;

use super::profile::Op;
use super::scratch::{Columns, Scratch};
use super::weights::{FeedForward, Layer, Matrix};
use super::{Pass, Pending, adjust, multiply};
use crate::Error;
use crate::pager::{Frames, Lease};

/// A network, its rows of the input, and the first of its rows of the output.
type Assignment<'a> = (&'a FeedForward, Range<usize>, usize);

impl Pass {
    pub(super) fn feed_forward(&mut self, frames: &Frames, layer: &Layer) -> Result<(), Error> {
        let tokens = self.tokens;
        let types = || layer.gate_up_types.iter().copied();
        self.normalise(
            0..tokens,
            &layer.ffn_norm,
            types().chain(layer.router.iter().map(Matrix::ty)),
        );
        let Some((router, experts)) = layer.router.as_ref().zip(self.spec.experts) else {
            return self.run_networks(frames, layer, &[(&layer.experts[0], 0..tokens, 0)]);
        };
        let Scratch {
            input,
            wide,
            routing,
            ..
        } = &mut self.scratch;
        wide.set_width(experts.count);
        multiply(
            (self.cpu, &mut self.pool),
            frames,
            input,
            router.times(0..tokens, 0, 0),
            wide,
        )?;
        routing.choose(
            experts,
            self.spec.traits.softmax_over_all_experts,
            wide,
            tokens,
        );
        self.pending = Pending::RowPerRoute;

        // All are asked for at once, and each is computed as soon as it is there.
        let routed = layer
            .experts
            .iter()
            .enumerate()
            .filter(|(index, _)| !routing.rows_of(*index).is_empty());
        let mut awaited: Vec<(usize, Lease)> = routed
            .map(|(index, expert)| (index, frames.request_expert(expert.inputs[0].first_page())))
            .collect();
        while !awaited.is_empty() {
            frames.wait_until(|| awaited.iter().any(|(_, lease)| lease.is_ready()))?;
            let wave: Vec<_> = awaited
                .extract_if(.., |(_, lease)| lease.is_ready())
                .collect();
            if !awaited.is_empty() {
                frames.hurry();
            }
            let Scratch {
                input,
                routed,
                routing,
                ..
            } = &mut self.scratch;
            let mut row_tokens = Vec::new();
            let mut assignments = Vec::new();
            for (index, _) in &wave {
                let first = row_tokens.len();
                let rows = routing.rows_of(*index);
                row_tokens.extend(&routing.row_tokens()[rows.clone()]);
                assignments.push((&layer.experts[*index], first..row_tokens.len(), rows.start));
            }
            routed.select(&mut self.pool, input, types(), &row_tokens);
            self.profile.charge(Op::Route);
            self.run_networks(frames, layer, &assignments)?;
        }
        Ok(())
    }

    fn run_networks(
        &mut self,
        frames: &Frames,
        layer: &Layer,
        networks: &[Assignment],
    ) -> Result<(), Error> {
        let cpu = self.cpu;
        let up = Columns::of(&self.spec).up;
        let Scratch {
            input,
            routed,
            wide,
            delta,
            ..
        } = &mut self.scratch;
        let input = if layer.router.is_some() {
            routed
        } else {
            input
        };

        wide.set_width(2 * up);
        let tasks = networks.iter().flat_map(|(network, rows, _)| {
            network
                .inputs
                .iter()
                .zip([0, up])
                .flat_map(|(matrix, column)| matrix.times(rows.clone(), rows.start, column))
        });
        multiply((cpu, &mut self.pool), frames, input, tasks, wide)?;
        // Experts have no biases or norms, so any network stands for all.
        let first = &layer.experts[0];
        let rows = networks.last().map_or(0, |(_, rows, _)| rows.end);
        adjust(
            (cpu, &mut self.pool),
            &self.spec,
            first.inputs.iter().zip([0, up]),
            (wide, rows),
        );
        self.profile.charge(Op::GateUp);

        let types = layer.down_types.iter().copied();
        input.fill(
            (cpu, &mut self.pool),
            self.spec.ffn_width,
            types,
            0..rows,
            |row, out| {
                let (x, factors) = wide.row(row).split_at(up);
                cpu.activate(
                    self.spec.traits.activation,
                    x,
                    (first.inputs.len() > 1).then_some(factors),
                    out,
                );
            },
        );
        self.profile.charge(Op::Activate);

        let tasks = networks
            .iter()
            .flat_map(|(network, rows, out_row)| network.down.times(rows.clone(), *out_row, 0));
        multiply((cpu, &mut self.pool), frames, input, tasks, delta)?;
        adjust(
            (cpu, &mut self.pool),
            &self.spec,
            std::iter::once((&first.down, 0)),
            (delta, rows),
        );
        self.profile.charge(Op::Down);
        Ok(())
    }
}
