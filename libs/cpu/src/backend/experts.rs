//! The ops of a mixture of experts, whose weights may still be on the disk when they are chosen.

use jitllm_model::ops::{ExpertBank, Router, weights_of};
use jitllm_model::{BackendError, RoutedRows};

use super::buffers::Buffers;
use super::project::{activate_row, apply_epilogues, has_epilogues, multiply, tasks};
use super::step::Step;
use super::weights::{PageLease, PagedWeights};

impl<W: PagedWeights> Step<'_, W> {
    pub fn route(&mut self, router: &Router) {
        let Buffers { hidden, routes, .. } = self.buffers;
        routes.choose(router, self.tensors, hidden, self.rows);
    }

    /// Asks for all chosen experts at once, and computes each as soon as it is there.
    pub fn experts(&mut self, bank: &ExpertBank) -> Result<(), BackendError> {
        let pages = self.pages;
        let request = |expert| {
            let page = self.tensors.first_page(bank, expert);
            (expert, pages.request_expert(page))
        };
        let mut awaited: Vec<_> = self.buffers.routes.chosen().map(request).collect();
        if pages.is_paging_experts() {
            pages.wake_pager();
            self.guess_next_experts();
        }
        while !awaited.is_empty() {
            pages.wait_until(|| awaited.iter().any(|(_, lease)| lease.is_ready()))?;
            let ready = awaited.extract_if(.., |(_, lease)| lease.is_ready());
            let (experts, _leases): (Vec<_>, Vec<_>) = ready.unzip();
            if !awaited.is_empty() {
                pages.wake_pager();
            }
            self.run_experts(bank, &experts)?;
        }
        if has_epilogues(&bank.down[0]) {
            self.add_down_biases(bank);
        }
        Ok(())
    }

    pub fn experts_for_gpu(
        &mut self,
        bank: &ExpertBank,
        routed: RoutedRows,
    ) -> Result<(), BackendError> {
        let cpu = self.cpu;
        let width = self.program.width;
        self.buffers.routes.set(bank.experts, routed.routes);
        self.buffers.input.fill(
            (cpu, self.pool),
            width,
            self.tensors.types(weights_of(&bank.gate_up)),
            routed.rows.chunks_exact(routed.stride),
            |row, out| out.copy_from_slice(&row[..width]),
        );
        self.experts(bank)?;
        let Buffers { output, routes, .. } = &*self.buffers;
        let rows = routed.rows.chunks_exact_mut(routed.stride).enumerate();
        self.pool.for_each(rows, |(token, sum), _| {
            sum.fill(0.0);
            routes.add_results(cpu, output, token, 1.0, &mut sum[..width]);
        });
        self.profile.charge("down");
        Ok(())
    }

    fn add_down_biases(&mut self, bank: &ExpertBank) {
        let Buffers { output, routes, .. } = self.buffers;
        let rows = output.first_mut(self.rows * bank.experts.used).enumerate();
        self.pool.for_each(rows, |(index, row), _| {
            let expert = routes.expert_of(index);
            apply_epilogues(self.cpu, self.tensors, &bank.down[expert], expert, row);
        });
        self.profile.charge("down");
    }

    fn run_experts(&mut self, bank: &ExpertBank, experts: &[usize]) -> Result<(), BackendError> {
        let Self {
            cpu,
            pages,
            tensors,
            ..
        } = *self;
        let Buffers {
            input,
            split_input,
            hidden,
            output,
            routes,
            ..
        } = self.buffers;
        let mut tokens = Vec::new();
        let mut rows_by_expert = Vec::new();
        for &expert in experts {
            let first = tokens.len();
            tokens.extend(routes.tokens_of(expert));
            rows_by_expert.push((expert, first..tokens.len()));
        }
        split_input.select(
            self.pool,
            input,
            tensors.types(weights_of(&bank.gate_up)),
            &tokens,
        );
        self.profile.charge("route");

        hidden.set_width(bank.activate.stride);
        let gate_up = rows_by_expert.iter().flat_map(|(expert, rows)| {
            tasks(tensors, &bank.gate_up[*expert], rows.clone(), rows.start)
        });
        multiply(cpu, self.pool, pages, split_input, gate_up, hidden)?;
        self.profile.charge("gate_up");

        let types = tensors.types(weights_of(&bank.down));
        let row_experts = rows_by_expert
            .iter()
            .flat_map(|(expert, rows)| rows.clone().map(|_| *expert));
        let rows = row_experts
            .zip(hidden.first_mut(tokens.len()))
            .collect::<Vec<_>>();
        let width = bank.activate.width;
        split_input.fill(
            (cpu, self.pool),
            width,
            types,
            rows.into_iter(),
            |(expert, row), out| {
                apply_epilogues(cpu, tensors, &bank.gate_up[expert], expert, row);
                activate_row(cpu, &bank.activate, row, None, out);
            },
        );
        self.profile.charge("activate");

        let down = rows_by_expert.iter().flat_map(|(expert, rows)| {
            tasks(
                tensors,
                &bank.down[*expert],
                rows.clone(),
                routes.rows_of(*expert).start,
            )
        });
        multiply(cpu, self.pool, pages, split_input, down, output)?;
        self.profile.charge("down");
        Ok(())
    }
}
