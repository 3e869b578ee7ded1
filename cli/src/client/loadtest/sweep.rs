//! Finds how much traffic a server takes within its targets, and what gives out first.

use serde::Serialize;

use super::Loadtest;
use super::slo::{Metric, Slo};
use super::summary::Summary;
use super::target::Target;
use crate::output;

/// Enough streams for most servers' throughput to level off.
const SATURATING_STREAMS: usize = 32;
/// The search ends when a rate that passes and one that misses are this close.
const PRECISION: f64 = 1.1;
/// Near the edge, whether a run passes is luck. The answer lies this far below it.
const MARGIN: f64 = 1.13;
const MOST_STEPS: usize = 14;
const MOST_WIDENINGS: i32 = 7;
/// A queue takes a while to build, so a short run passes at rates that a long one would not.
const LEAST_SECONDS: f64 = 20.0;
const LEAST_REQUESTS: usize = 100;
const MOST_REQUESTS: usize = 5000;
/// The characters of a bar that just meets its target.
const BAR: usize = 12;

#[derive(Serialize)]
struct Step {
    rate: f64,
    requests: usize,
    meets: bool,
    run: Summary,
}

#[derive(Serialize)]
pub struct Sweep {
    /// Requests a second. `None` if even very low rates miss.
    pub rate: Option<f64>,
    /// What gives out first above that.
    limit: String,
    /// By rising rate.
    steps: Vec<Step>,
}

struct Search<'a> {
    test: &'a Loadtest,
    target: &'a Target,
    slo: &'a Slo,
    /// Each run gets new prompts, which no cache holds.
    seeds: fastrand::Rng,
    steps: Vec<Step>,
}

/// To three digits, so that what is printed is what was tried.
fn rounded(rate: f64) -> f64 {
    format!("{rate:.2e}").parse().unwrap_or(rate)
}

impl Search<'_> {
    async fn run(
        &mut self,
        rate: Option<f64>,
        in_flight: Option<usize>,
        count: usize,
    ) -> anyhow::Result<Summary> {
        let format = self.target.format;
        let plan = self
            .test
            .random_plan(format, rate, count, self.seeds.u64(..));
        let title = rate.map_or("probing".into(), |rate| format!("{rate} requests/s"));
        let summary = self.target.run(plan, in_flight, &title).await;
        summary.check_failures().map(|()| summary)
    }

    async fn meets(&mut self, rate: f64) -> anyhow::Result<bool> {
        let usual = ((rate * LEAST_SECONDS) as usize).clamp(LEAST_REQUESTS, MOST_REQUESTS);
        let requests = self.test.requests.unwrap_or(usual);
        let run = self.run(Some(rate), None, requests).await?;
        let meets = self.slo.misses(&run).is_empty();
        self.steps.push(Step {
            rate,
            requests,
            meets,
            run,
        });
        Ok(meets)
    }

    /// Halves the range between a rate that passes and one that misses.
    async fn find_rate(&mut self, alone: f64, saturated: f64) -> anyhow::Result<Option<f64>> {
        let mut passing: Option<f64> = None;
        let mut missing: Option<f64> = None;
        let mut rate = rounded(0.7 * saturated.max(alone));
        // Below this, requests hardly ever meet each other.
        while self.steps.len() < MOST_STEPS && rate >= alone / 32.0 {
            match self.meets(rate).await? {
                true => passing = Some(rate),
                false => missing = Some(rate),
            }
            rate = rounded(match (passing, missing) {
                (Some(low), Some(high)) if high <= low * PRECISION => break,
                (Some(low), Some(high)) => (low * high).sqrt(),
                (Some(low), None) => 1.5 * low,
                (None, _) => rate / 2.0,
            });
        }
        let (Some(low), Some(high)) = (passing, missing) else {
            return Ok(passing);
        };
        rate = (low * high).sqrt();
        // Where the answer misses after all, the machine is erratic, and the margin must be wider.
        for widening in 1..=MOST_WIDENINGS {
            rate = rounded(rate / MARGIN.powi(widening));
            if self.meets(rate).await? {
                return Ok(Some(rate));
            }
        }
        Ok(None)
    }
}

impl Sweep {
    pub async fn run(
        test: &Loadtest,
        target: &Target,
        slo: &Slo,
        seed: u64,
    ) -> anyhow::Result<Self> {
        let mut search = Search {
            test,
            target,
            slo,
            seeds: fastrand::Rng::with_seed(seed),
            steps: Vec::new(),
        };
        // The first requests to a server are slower than the rest.
        search.run(None, Some(1), 2).await?;
        let alone = search.run(None, Some(1), 20).await?;
        if let Some(missed) = slo.misses(&alone).first() {
            return Ok(Self {
                rate: None,
                limit: format!("Even with one request at a time, {missed}."),
                steps: Vec::new(),
            });
        }
        let streams = SATURATING_STREAMS;
        let saturated = search.run(None, Some(streams), 2 * streams).await?;
        let rates = [alone, saturated].map(|run| run.requests_per_second);
        let rate = search.find_rate(rates[0], rates[1]).await?;
        let mut steps = search.steps;
        steps.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        let is_beyond = |step: &&Step| !step.meets && Some(step.rate) > rate;
        Ok(Self {
            limit: match steps.iter().find(is_beyond) {
                Some(step) => explain(step, slo),
                None => "No rate that was tried missed a target.".into(),
            },
            rate,
            steps,
        })
    }

    pub fn print(&self, slo: &Slo) {
        let found = self.steps.iter().rfind(|one| Some(one.rate) == self.rate);
        output::line(match found {
            Some(Step { rate, requests, .. }) => {
                format!("capacity  {rate} requests/s, tried with -rate {rate} -requests {requests}")
            }
            None => "capacity  none".into(),
        });
        output::line(format_args!("limit     {}", self.limit));
        for &(metric, limit) in slo.0.iter().filter(|_| !self.steps.is_empty()) {
            output::line(format_args!("\np95 {metric}, with | at {limit} ms"));
            let rows = self.steps.iter().map(|step| {
                let found = step.run.p95_ms(metric).unwrap_or(0.0);
                let refused = match step.run.refused {
                    0 => String::new(),
                    count => format!("{count} refused"),
                };
                let rate = format!("{}/s", step.rate);
                [rate, format!("{found:.1} ms"), bar(found / limit), refused]
            });
            output::table("  ", rows);
        }
    }
}

/// `share` is of the target. The bar ends at three times that.
fn bar(share: f64) -> String {
    let len = (share * BAR as f64).ceil().min(3.0 * BAR as f64) as usize;
    let within = "#".repeat(len.min(BAR));
    format!("{within:BAR$}|{}", "#".repeat(len.saturating_sub(BAR)))
}

fn explain(step: &Step, slo: &Slo) -> String {
    let Step { rate, run, .. } = step;
    let missed = slo.misses(run).join(", and ");
    let why = match (slo.worst_miss(run), &run.stages) {
        (None, _) => "The queue is full. Raise -max-queue, or a key's max-requests.",
        (_, None) => "This server does not say where its time went.",
        (Some(metric), Some(stages)) => {
            let work_ms = stages.prefill_ms + stages.decode_ms;
            match metric {
                _ if stages.paging_ms > 0.3 * work_ms => {
                    "Steps wait for weights from the disk. Raise -maxmem or -host-mem."
                }
                _ if stages.preemptions > 0 => "The KV pool is full. Raise -kv-mem.",
                Metric::Ttft | Metric::Total if stages.queued_ms > work_ms => {
                    "Requests wait to start. Raise -max-batch or -kv-mem if they are low, or add a \
                     server."
                }
                Metric::Ttft => {
                    "Prompts arrive faster than they are computed. Share or shorten them, raise \
                     -itl-target, or add a server."
                }
                Metric::Itl | Metric::Total => {
                    "Steps grow with the streams and prompts in them. Lower -itl-target or \
                     -max-batch, or add a server."
                }
            }
        }
    };
    format!("At {rate} requests/s, {missed}. {why}")
}
