//! Sums up a run as throughput and latency percentiles.

use std::time::Duration;

use jitllm_api::Timings;
use serde::Serialize;

use super::exchange::{Exchange, Failure};
use super::slo::Metric;
use crate::output;

#[derive(Serialize)]
struct Percentiles {
    p50: f64,
    p95: f64,
    p99: f64,
    max: f64,
}

impl Percentiles {
    /// Percentiles go by nearest rank, so every figure is a value that occurred.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let sample = jitllm_journal::Distribution::of(values);
        let at = |percent| sample.percentile(percent);
        (!sample.is_empty()).then(|| Self {
            p50: at(50),
            p95: at(95),
            p99: at(99),
            max: at(100),
        })
    }

    fn cell(percentiles: &Option<Self>) -> String {
        percentiles.as_ref().map_or(format!("{:>9}", "-"), |s| {
            format!("{:9.1} {:9.1} {:9.1} {:9.1}", s.p50, s.p95, s.p99, s.max)
        })
    }
}

#[derive(Serialize)]
struct Latencies {
    ttft_ms: Option<Percentiles>,
    /// The client counts every gap between chunks, and the server each request's mean gap.
    itl_ms: Option<Percentiles>,
    total_ms: Option<Percentiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queued_ms: Option<Percentiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal_ms: Option<Percentiles>,
}

#[derive(Serialize)]
pub struct Summary {
    model: String,
    seconds: f64,
    completed: usize,
    pub refused: usize,
    failed: usize,
    first_error: Option<String>,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    /// Of those, the ones that speculative decoding had drafted.
    accepted_tokens: usize,
    /// The longest wait for a chunk after the first, however many tokens it brought.
    longest_gap_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    pub requests_per_second: f64,
    prompt_tokens_per_second: f64,
    output_tokens_per_second: f64,
    client: Latencies,
    server: Latencies,
    #[serde(skip)]
    pub stages: Option<Stages>,
}

/// Sums over all requests, of what only jitllm tells.
#[derive(Default)]
pub struct Stages {
    pub queued_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    pub paging_ms: f64,
    pub preemptions: u32,
}

impl Stages {
    fn plus(self, timings: &Timings) -> Self {
        Self {
            queued_ms: self.queued_ms + timings.queued_ms,
            prefill_ms: self.prefill_ms + timings.prompt_ms(),
            decode_ms: self.decode_ms + timings.decode_ms,
            paging_ms: self.paging_ms + timings.paging_ms,
            preemptions: self.preemptions + timings.preemptions,
        }
    }
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Summary {
    pub fn of(model: &str, results: &[Result<Exchange, Failure>], took: Duration) -> Self {
        let mut done = Vec::new();
        let mut refusals = Vec::new();
        let mut errors = Vec::new();
        for result in results {
            match result {
                Ok(exchange) => done.push(exchange),
                Err(Failure::Refused(after)) => refusals.push(ms(*after)),
                Err(Failure::Error(message)) => errors.push(message),
            }
        }
        let reported = |field: fn(&Timings) -> f64| {
            Percentiles::of(
                done.iter()
                    .filter_map(|e| e.timings.as_ref())
                    .map(field)
                    .filter(|value| value.is_finite()),
            )
        };
        let seconds = took.as_secs_f64();
        let prompt_tokens = done.iter().filter_map(|e| e.prompt_tokens).sum();
        let output_tokens = done
            .iter()
            .map(|e| e.output_tokens.unwrap_or(e.arrivals.len() as u64))
            .sum();
        let timings = done.iter().filter_map(|e| e.timings.as_ref());
        let stages = timings.clone().fold(None, |sum: Option<Stages>, timings| {
            Some(sum.unwrap_or_default().plus(timings))
        });
        let accepted_tokens = timings.map(|timings| timings.accepted_tokens).sum();
        let gaps = done
            .iter()
            .flat_map(|e| e.arrivals.array_windows().map(|[a, b]| ms(*b - *a)));
        Self {
            stages,
            accepted_tokens,
            longest_gap_ms: gaps.fold(0.0, f64::max),
            warning: crate::speculation_flags::flattery(accepted_tokens, output_tokens as usize),
            model: model.to_owned(),
            seconds,
            completed: done.len(),
            refused: refusals.len(),
            failed: errors.len(),
            first_error: errors.first().map(ToString::to_string),
            prompt_tokens,
            cached_tokens: done.iter().map(|e| e.cached_tokens).sum(),
            output_tokens,
            requests_per_second: done.len() as f64 / seconds,
            prompt_tokens_per_second: prompt_tokens as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            client: Latencies {
                ttft_ms: Percentiles::of(
                    done.iter()
                        .filter_map(|e| e.arrivals.first().copied().map(ms)),
                ),
                itl_ms: Percentiles::of(done.iter().flat_map(|e| e.gaps()).map(ms)),
                total_ms: Percentiles::of(done.iter().map(|e| ms(e.total))),
                queued_ms: None,
                refusal_ms: Percentiles::of(refusals.into_iter()),
            },
            server: Latencies {
                ttft_ms: reported(|t| t.ttft_ms),
                itl_ms: reported(|t| 1e3 / t.decode_tokens_per_second),
                total_ms: reported(|t| t.total_ms),
                queued_ms: reported(|t| t.queued_ms),
                refusal_ms: None,
            },
        }
    }

    /// As the client saw it.
    pub fn p95_ms(&self, metric: Metric) -> Option<f64> {
        let client = &self.client;
        let percentiles = match metric {
            Metric::Ttft => &client.ttft_ms,
            Metric::Itl => &client.itl_ms,
            Metric::Total => &client.total_ms,
        };
        percentiles.as_ref().map(|all| all.p95)
    }

    pub fn check_failures(&self) -> anyhow::Result<()> {
        let count = self.completed + self.refused + self.failed;
        match &self.first_error {
            Some(error) => anyhow::bail!(
                "{} of {count} requests failed, the first with: {error}",
                self.failed
            ),
            None => Ok(()),
        }
    }

    pub fn print_ratios_to(&self, first: &Self) {
        let rate = self.output_tokens_per_second / first.output_tokens_per_second;
        let mut ratios = vec![format!("output tokens/s {rate:.2}x")];
        for metric in Metric::ALL {
            let both = self.p95_ms(metric).zip(first.p95_ms(metric));
            ratios.extend(both.map(|(own, other)| format!("p95 {metric} {:.2}x", own / other)));
        }
        output::line(format_args!(
            "the second over the first: {}",
            ratios.join(", ")
        ));
    }

    pub fn print(&self) {
        let Self {
            model,
            seconds,
            completed,
            refused,
            failed,
            client,
            server,
            ..
        } = self;
        output::line(format_args!(
            "{model}: {completed} completed, {refused} refused, {failed} failed in {seconds:.2} s"
        ));
        output::line(format_args!(
            "{:.2} requests/s, {:.1} output tokens/s, {:.1} prompt tokens/s ({} of {} cached)\n",
            self.requests_per_second,
            self.output_tokens_per_second,
            self.prompt_tokens_per_second,
            self.cached_tokens,
            self.prompt_tokens,
        ));
        let title = |side: &str| format!("{side} p50 {:>8} {:>9} {:>9}", "p95", "p99", "max");
        let rows = [
            ("ttft", &client.ttft_ms, &server.ttft_ms),
            ("itl", &client.itl_ms, &server.itl_ms),
            ("total", &client.total_ms, &server.total_ms),
            ("queued", &client.queued_ms, &server.queued_ms),
            ("refusal", &client.refusal_ms, &server.refusal_ms),
        ];
        let rows = rows
            .into_iter()
            .filter(|(_, client, server)| client.is_some() || server.is_some());
        let rows = rows.map(|(name, client, server)| {
            [
                name.to_owned(),
                Percentiles::cell(client),
                Percentiles::cell(server),
            ]
        });
        output::table(
            "",
            [["ms".into(), title("client"), title("server")]]
                .into_iter()
                .chain(rows),
        );
    }
}
