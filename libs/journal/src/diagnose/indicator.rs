//! The causes that show in each request by itself, whatever the load.
//!
//! Latency swings with the queue, which hides a rise of a quarter. The length of prompts does not,
//! so these causes are looked for in their own values, and latency only has to agree.

use std::collections::BTreeMap;

use super::causes::Cause;
use super::series::Shift;
use super::signals::{Window, is_served, recomputed_tokens, waited_ms, work_ms};
use super::symptom::Latency;
use crate::record::{Outcome, Record};

/// The logarithm of 1.12. Lengths that grow by less are not worth a page.
const LEAST_GROWTH: f64 = 0.113;
const LEAST_SHARE: f64 = 0.15;

pub struct Indicator {
    pub cause: Cause,
    /// What it makes worse first.
    pub latency: Latency,
    value: fn(&Record) -> Option<f64>,
    /// The least rise of the values' mean that counts, however significant.
    pub least: f64,
    /// The milliseconds that it has added to a request, on average.
    pub cost: fn(Window, Window) -> f64,
}

pub static INDICATORS: [Indicator; 11] = [
    Indicator {
        cause: Cause::ColdLoad,
        latency: Latency::Ttft,
        value: |record| share(record.timings.load_ms, unqueued_ttft_ms(record)),
        least: LEAST_SHARE,
        cost: |before, after| rise(before, after, |record| record.timings.load_ms),
    },
    Indicator {
        cause: Cause::SlowUpload,
        latency: Latency::Ttft,
        value: |record| share(record.timings.upload_ms, unqueued_ttft_ms(record)),
        least: LEAST_SHARE,
        cost: |before, after| rise(before, after, |record| record.timings.upload_ms),
    },
    Indicator {
        cause: Cause::SlowClient,
        latency: Latency::E2e,
        value: |record| share(record.client_ms(), record.end_ms()),
        least: LEAST_SHARE,
        cost: |before, after| rise(before, after, Record::client_ms),
    },
    Indicator {
        cause: Cause::HostPlacement,
        latency: Latency::Itl,
        value: |record| {
            let timings = &record.timings;
            let on_host = timings.host_layers + timings.host_expert_layers;
            let all = timings.host_layers + timings.device_layers;
            share(on_host as f64, all as f64)
        },
        least: 0.02,
        cost: |before, after| {
            let slowdown = after.itl().percentile(50) / before.itl().percentile(50).max(1e-9);
            after.mean(work_ms) * (1.0 - 1.0 / slowdown.max(1.0))
        },
    },
    Indicator {
        cause: Cause::Paging,
        latency: Latency::Itl,
        value: |record| share(record.timings.paging_ms, work_ms(record)),
        least: LEAST_SHARE,
        cost: |before, after| wait_cost(before, after, |record| record.timings.paging_ms),
    },
    Indicator {
        cause: Cause::OtherModel,
        latency: Latency::Itl,
        value: |record| share(record.other_model_ms, work_ms(record)),
        least: LEAST_SHARE,
        cost: |before, after| wait_cost(before, after, |record| record.other_model_ms),
    },
    Indicator {
        cause: Cause::CpuStarved,
        latency: Latency::Itl,
        value: |record| share(record.cpu_wait_ms, work_ms(record)),
        least: 0.2,
        cost: |before, after| wait_cost(before, after, |record| record.cpu_wait_ms),
    },
    Indicator {
        cause: Cause::PrefixCacheBroken,
        latency: Latency::Ttft,
        value: |record| share(recomputed_tokens(record), record.prompt_tokens as f64),
        least: LEAST_SHARE,
        cost: |before, after| rise(before, after, recomputed_tokens) * prompt_token_ms(after),
    },
    Indicator {
        cause: Cause::LongerPrompts,
        latency: Latency::Ttft,
        value: |record| logarithm(record.prompt_tokens),
        least: LEAST_GROWTH,
        cost: |before, after| {
            // Growth that the cache would have absorbed, had it worked, belongs to the cache.
            let new_tokens = |record: &Record| {
                (record.computed_tokens() as f64 - record.repeated_tokens() as f64).max(0.0)
            };
            rise(before, after, new_tokens) * prompt_token_ms(after)
        },
    },
    Indicator {
        cause: Cause::LongerOutputs,
        latency: Latency::E2e,
        value: |record| {
            logarithm(record.generated_tokens).filter(|_| record.outcome == Outcome::Completed)
        },
        least: LEAST_GROWTH,
        cost: |before, after| {
            let tokens = rise(before, after, |record| record.generated_tokens as f64);
            tokens * before.itl().percentile(50)
        },
    },
    Indicator {
        cause: Cause::DraftsRejected,
        latency: Latency::Itl,
        value: |record| Some(-drafted_share(record)?),
        least: LEAST_SHARE,
        cost: |before, after| {
            let steps = |side: Window| 1.0 - side.mean(|one| drafted_share(one).unwrap_or(0.0));
            after.mean(|record| record.timings.decode_ms) * (1.0 - steps(before) / steps(after))
        },
    },
];

fn share(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| (part / whole).clamp(0.0, 1.0))
}

/// Queueing is left out, because it swings so widely.
pub fn unqueued_ttft_ms(record: &Record) -> f64 {
    waited_ms(record) - record.timings.queued_ms
}

fn logarithm(tokens: usize) -> Option<f64> {
    (tokens > 0).then(|| (tokens as f64).ln())
}

fn drafted_share(record: &Record) -> Option<f64> {
    let accepted = record.timings.accepted_tokens;
    share(accepted as f64, record.generated_tokens as f64)
}

fn rise(before: Window, after: Window, value: fn(&Record) -> f64) -> f64 {
    after.mean(value) - before.mean(value)
}

/// Larger requests wait longer by themselves, so only the rise in the wait's share counts.
fn wait_cost(before: Window, after: Window, wait: fn(&Record) -> f64) -> f64 {
    let rest = |side: Window| (side.mean(work_ms) - side.mean(wait)).max(1e-9);
    after.mean(wait) - before.mean(wait) * rest(after) / rest(before)
}

/// A computed token of a prompt also holds up the streams that share its step.
fn prompt_token_ms(window: Window) -> f64 {
    let time = window.mean(|record| record.timings.prefill_ms + record.interference_ms);
    time / window
        .mean(|record| record.computed_tokens() as f64)
        .max(1.0)
}

impl Indicator {
    /// Each request's value, less the mean of its key and route. Otherwise a client with long
    /// prompts that works by day would make prompts grow every morning.
    pub fn values(&self, records: &[&Record]) -> Vec<Option<f64>> {
        let mut clients = BTreeMap::new();
        let mut totals: Vec<(f64, f64)> = Vec::new();
        let mut values = Vec::with_capacity(records.len());
        for record in records {
            let value = (self.value)(record).filter(|_| is_served(record));
            values.push(value.map(|value| {
                let client = clients.entry((&record.key, &record.route));
                let client = *client.or_insert_with(|| {
                    totals.push((0.0, 0.0));
                    totals.len() - 1
                });
                totals[client].0 += value;
                totals[client].1 += 1.0;
                (client, value)
            }));
        }
        let centred = |(client, value): (usize, f64)| value - totals[client].0 / totals[client].1;
        values.into_iter().map(|one| one.map(centred)).collect()
    }

    pub fn shift(&self, before: Window, after: Window) -> Option<Shift> {
        let values = self.values(&[before.0, after.0].concat());
        let (early, late) = values.split_at(before.0.len());
        let [early, late] =
            [early, late].map(|side| Vec::from_iter(side.iter().flatten().copied()));
        Shift::between(&early, &late)
    }
}
