//! Which experts a step's tokens go to, grouped so that each expert's weights are read once.

use std::ops::Range;

use jitllm_model::ops::Router;
use jitllm_model::{Experts, Routing, Rows, SigmoidRouting};

use super::weights::Tensors;
use crate::Cpu;
use crate::vector::sigmoid;

/// One token's use of one expert.
#[derive(Clone, Copy)]
pub struct Route {
    expert: usize,
    pub weight: f32,
    /// Where this pair stands when all are sorted by expert.
    pub row: usize,
}

#[derive(Default)]
pub struct Routes {
    /// For each token, its experts from best to worst.
    routes: Vec<Route>,
    used: usize,
    /// The token of each row.
    tokens: Vec<usize>,
    /// Where each expert's rows end.
    ends: Vec<usize>,
    /// What one token's experts are ranked by, where that is not their scores.
    ranks: Vec<f32>,
}

impl Routes {
    pub fn choose(&mut self, router: &Router, tensors: &Tensors, scores: &Rows, tokens: usize) {
        self.used = router.experts.used;
        self.routes.clear();
        let correction = router.correction.map(|id| tensors.vector(id));
        for token in 0..tokens {
            let scores = &scores.row(token)[..router.experts.count];
            match router.routing {
                Routing::SoftmaxOverUsed => self.add_by_softmax(scores, false),
                Routing::SoftmaxOverAll => self.add_by_softmax(scores, true),
                Routing::Sigmoid(routing) => self.add_by_sigmoid(scores, routing, correction),
            }
        }
        if let Some(scales) = router.expert_scales {
            for route in &mut self.routes {
                route.weight *= tensors.vector(scales)[route.expert];
            }
        }
        self.sort_by_expert(router.experts.count);
    }

    /// Takes over routes that were chosen elsewhere.
    pub fn set(&mut self, experts: Experts, routes: &[(usize, f32)]) {
        let route = |&(expert, weight): &(usize, f32)| Route {
            expert,
            weight,
            row: 0,
        };
        self.used = experts.used;
        self.routes.clear();
        self.routes.extend(routes.iter().map(route));
        self.sort_by_expert(experts.count);
    }

    fn add_by_softmax(&mut self, scores: &[f32], is_over_all: bool) {
        let routes = add_best(&mut self.routes, scores, self.used);
        let best = routes[0].weight;
        for route in routes.iter_mut() {
            route.weight = (route.weight - best).exp();
        }
        let total: f32 = match is_over_all {
            true => scores.iter().map(|score| (score - best).exp()).sum(),
            false => routes.iter().map(|route| route.weight).sum(),
        };
        for route in routes {
            route.weight /= total;
        }
    }

    fn add_by_sigmoid(
        &mut self,
        scores: &[f32],
        routing: SigmoidRouting,
        correction: Option<&[f32]>,
    ) {
        self.ranks.clear();
        self.ranks
            .extend(scores.iter().map(|score| sigmoid(*score)));
        for (rank, bias) in self.ranks.iter_mut().zip(correction.unwrap_or_default()) {
            *rank += bias;
        }
        if routing.groups.used < routing.groups.count {
            keep_best_groups(&mut self.ranks, routing.groups);
        }
        let routes = add_best(&mut self.routes, &self.ranks, self.used);
        for route in routes.iter_mut() {
            route.weight = sigmoid(scores[route.expert]);
        }
        let mut scale = routing.scale;
        if routing.is_normalised {
            scale /= routes.iter().map(|route| route.weight).sum::<f32>() + 1e-20;
        }
        for route in routes {
            route.weight *= scale;
        }
    }

    /// A counting sort: the counts become starts, which then advance to the ends.
    fn sort_by_expert(&mut self, experts: usize) {
        self.ends.clear();
        self.ends.resize(experts, 0);
        for route in &self.routes {
            self.ends[route.expert] += 1;
        }
        let mut start = 0;
        for entry in &mut self.ends {
            let count = *entry;
            *entry = start;
            start += count;
        }
        self.tokens.resize(self.routes.len(), 0);
        for (index, route) in self.routes.iter_mut().enumerate() {
            route.row = self.ends[route.expert];
            self.ends[route.expert] += 1;
            self.tokens[route.row] = index / self.used;
        }
    }

    /// Adds a token's results to `sum` in its own order of experts, so that the sum does not depend
    /// on the batch.
    pub fn add_results(&self, cpu: Cpu, results: &Rows, token: usize, scale: f32, sum: &mut [f32]) {
        for route in self.of_token(token) {
            cpu.add_scaled(sum, results.row(route.row), route.weight * scale);
        }
    }

    fn of_token(&self, token: usize) -> &[Route] {
        &self.routes[token * self.used..][..self.used]
    }

    /// The experts that some token goes to.
    pub fn chosen(&self) -> impl Iterator<Item = usize> {
        (0..self.ends.len()).filter(|expert| !self.rows_of(*expert).is_empty())
    }

    pub fn expert_of(&self, row: usize) -> usize {
        self.ends.partition_point(|end| *end <= row)
    }

    pub fn tokens_of(&self, expert: usize) -> &[usize] {
        &self.tokens[self.rows_of(expert)]
    }

    pub fn rows_of(&self, expert: usize) -> Range<usize> {
        let start = expert
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous]);
        start..self.ends[expert]
    }
}

/// Appends the `count` best, in order, with their scores as weights. Of equals, the first wins.
fn add_best<'a>(routes: &'a mut Vec<Route>, scores: &[f32], count: usize) -> &'a mut [Route] {
    let first = routes.len();
    for (expert, &weight) in scores.iter().enumerate() {
        if routes
            .get(first + count - 1)
            .is_some_and(|last| last.weight >= weight)
        {
            continue;
        }
        let rank = routes[first..].partition_point(|route| route.weight >= weight);
        routes.insert(
            first + rank,
            Route {
                expert,
                weight,
                row: 0,
            },
        );
        routes.truncate(first + count);
    }
    &mut routes[first..]
}

/// Rules out the experts of all groups but those whose two best add up to the most.
fn keep_best_groups(ranks: &mut [f32], groups: Experts) {
    let size = ranks.len() / groups.count;
    let mut best = Vec::new();
    let mut sums = Vec::new();
    for group in ranks.chunks(size) {
        sums.push(
            add_best(&mut best, group, 2)
                .iter()
                .map(|route| route.weight)
                .sum(),
        );
    }
    let kept = add_best(&mut best, &sums, groups.used);
    for (index, group) in ranks.chunks_mut(size).enumerate() {
        if kept.iter().all(|route| route.expert != index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}
