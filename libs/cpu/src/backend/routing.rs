//! Which experts a step's tokens go to, grouped so that each expert's weights are read once.

use std::ops::Range;

use jitllm_model::{Experts, Routing, Rows};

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
}

impl Routes {
    pub fn choose(&mut self, experts: Experts, routing: Routing, scores: &Rows, tokens: usize) {
        self.used = experts.used;
        self.routes.clear();
        for token in 0..tokens {
            self.add_token(&scores.row(token)[..experts.count], routing);
        }
        self.sort_by_expert(experts.count);
    }

    fn add_token(&mut self, scores: &[f32], routing: Routing) {
        let first = self.routes.len();
        for (expert, &weight) in scores.iter().enumerate() {
            let rank = self.routes[first..].partition_point(|route| route.weight >= weight);
            if rank < self.used {
                self.routes.insert(
                    first + rank,
                    Route {
                        expert,
                        weight,
                        row: 0,
                    },
                );
                self.routes.truncate(first + self.used);
            }
        }
        let routes = &mut self.routes[first..];
        let best = routes[0].weight;
        for route in routes.iter_mut() {
            route.weight = (route.weight - best).exp();
        }
        let total: f32 = match routing {
            Routing::SoftmaxOverAll => scores.iter().map(|score| (score - best).exp()).sum(),
            Routing::SoftmaxOverUsed => routes.iter().map(|route| route.weight).sum(),
        };
        for route in routes {
            route.weight /= total;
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

    pub fn of_token(&self, token: usize) -> &[Route] {
        &self.routes[token * self.used..][..self.used]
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
