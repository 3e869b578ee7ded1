//! Which experts a step's tokens take, grouped so that each expert's weights are read once.

use std::ops::Range;

use jitllm_container::Experts;
use jitllm_cpu::Rows;

/// One token's use of one expert.
#[derive(Clone, Copy)]
pub struct Route {
    expert: usize,
    pub weight: f32,
    /// Where this pair stands when all are sorted by expert.
    pub row: usize,
}

#[derive(Default)]
pub struct Routing {
    /// For each token, its experts from best to worst.
    routes: Vec<Route>,
    used: usize,
    /// The token of each row.
    tokens: Vec<usize>,
    /// Where each expert's rows end.
    ends: Vec<usize>,
}

impl Routing {
    pub fn choose(
        &mut self,
        Experts { count, used }: Experts,
        over_all: bool,
        scores: &Rows,
        tokens: usize,
    ) {
        self.used = used;
        self.routes.clear();
        self.ends.clear();
        self.ends.resize(count, 0);
        for token in 0..tokens {
            let first = self.routes.len();
            for (expert, &weight) in scores.row(token)[..count].iter().enumerate() {
                let rank = self.routes[first..].partition_point(|route| route.weight >= weight);
                if rank < used {
                    self.routes.insert(
                        first + rank,
                        Route {
                            expert,
                            weight,
                            row: 0,
                        },
                    );
                    self.routes.truncate(first + used);
                }
            }
            let best = self.routes[first].weight;
            let routes = &mut self.routes[first..];
            routes
                .iter_mut()
                .for_each(|route| route.weight = (route.weight - best).exp());
            let total: f32 = match over_all {
                true => scores.row(token)[..count]
                    .iter()
                    .map(|score| (score - best).exp())
                    .sum(),
                false => routes.iter().map(|route| route.weight).sum(),
            };
            for route in routes {
                route.weight /= total;
                self.ends[route.expert] += 1;
            }
        }
        // A counting sort: the counts become starts, which then advance to the ends.
        self.ends
            .iter_mut()
            .fold(0, |start, count| start + std::mem::replace(count, start));
        self.tokens.resize(self.routes.len(), 0);
        for (index, route) in self.routes.iter_mut().enumerate() {
            route.row = self.ends[route.expert];
            self.ends[route.expert] += 1;
            self.tokens[route.row] = index / used;
        }
    }

    pub fn of_token(&self, token: usize) -> &[Route] {
        &self.routes[token * self.used..][..self.used]
    }

    pub fn row_tokens(&self) -> &[usize] {
        &self.tokens
    }

    pub fn rows_of(&self, expert: usize) -> Range<usize> {
        expert
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous])..self.ends[expert]
    }
}
