//! Guesses the next layers' experts, so that the disk can read them while this layer computes.
//!
//! A layer changes the residual stream only a little, so the next router mostly chooses the same
//! before it as after it. A wrong guess costs a read, and changes no result.

use jitllm_model::Op;
use jitllm_model::ops::{ExpertBank, Norm, Projection, Router, weights_of};

use super::buffers::Buffers;
use super::norm::apply_norm;
use super::project::{apply_epilogues, tasks};
use super::step::Step;
use super::weights::{PageLease, PagedWeights};

/// For the next layer and the one after it: how many eighths of a token's experts are guessed. The
/// last ranks are wrong too often to be worth a read.
const EIGHTHS: [usize; 2] = [7, 5];
/// This many tokens already ask for most of a layer's experts.
const MOST_ROWS: usize = 16;

/// The ops of a layer that lead to its experts.
struct Mixture<'a> {
    norm: &'a Norm,
    scores: &'a Projection,
    router: &'a Router,
    bank: &'a ExpertBank,
}

impl<'a> Mixture<'a> {
    fn of(ops: &'a [Op]) -> Option<Self> {
        let bank = ops.iter().find_map(|op| match op {
            Op::Experts(bank) => Some(bank),
            _ => None,
        })?;
        ops.array_windows().find_map(|ops| match ops {
            [Op::Norm(Some(norm)), Op::Project(scores), Op::Route(router)] => Some(Self {
                norm,
                scores,
                router,
                bank,
            }),
            _ => None,
        })
    }
}

impl<W: PagedWeights> Step<'_, W> {
    /// Tells the pager. It overwrites `split_input` and `hidden`.
    pub fn guess_next_experts(&mut self) {
        let part = self.batch.part;
        let later = self.later_segments.iter();
        let mixtures = later.filter_map(|segment| Mixture::of(segment.ops_of(part)));
        let mut pages = Vec::new();
        for (mixture, eighths) in mixtures.zip(EIGHTHS) {
            if self.score_experts(&mixture) {
                let mut router = *mixture.router;
                router.experts.used = (router.experts.used * eighths / 8).max(1);
                let routes = &mut self.buffers.guessed_routes;
                let rows = self.rows.min(MOST_ROWS);
                routes.choose(&router, self.tensors, &self.buffers.hidden, rows);
                let page_of = |expert| self.tensors.first_page(mixture.bank, expert);
                pages.extend(routes.chosen().map(page_of));
            }
        }
        self.pages.expect_experts(&pages);
        self.profile.charge("route");
    }

    /// Returns false if the router is not in memory. The step holds leases, and so must not wait.
    fn score_experts(&mut self, mixture: &Mixture) -> bool {
        let Self { cpu, tensors, .. } = *self;
        let rows = self.rows.min(MOST_ROWS);
        let leased: Vec<_> = tasks(tensors, mixture.scores, 0..rows, 0)
            .map(|task| (self.pages.request(task.page()), task))
            .collect();
        if !leased.iter().all(|(lease, _)| lease.is_ready()) {
            return false;
        }
        let Buffers {
            split_input,
            hidden,
            ..
        } = self.buffers;
        let width = self.program.width;
        let norm = Norm {
            replaces_stream: false,
            ..*mixture.norm
        };
        split_input.fill(
            (cpu, self.pool),
            width,
            tensors.types(weights_of(std::slice::from_ref(mixture.scores))),
            self.activations.stream.first_mut(rows),
            |x, out| apply_norm(cpu, tensors, &norm, &mut x[..width], out),
        );
        hidden.set_width(mixture.scores.stride);
        let products: Vec<_> = leased
            .iter()
            .map(|(lease, task)| task.product(lease))
            .collect();
        cpu.multiply(self.pool, split_input, &products, hidden);
        for row in hidden.first_mut(rows) {
            apply_epilogues(cpu, tensors, mixture.scores, 0, row);
        }
        true
    }
}
