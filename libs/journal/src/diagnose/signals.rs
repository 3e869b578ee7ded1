//! Measures the signals that may explain a slowdown, such as queueing time, over a window of
//! requests.

use super::statistics::Distribution;
use super::symptom::Latency;
use crate::record::{Outcome, Record};

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    Failures,
    Restarts,
    RefusedAsBusy,
    RefusedAsInvalid,
    Abandoned,
    Arrivals,
    PromptTokens,
    OutputTokens,
    HitRate,
    Recomputed,
    Evicted,
    Load,
    Queued,
    Prefill,
    KvUsage,
    KvWait,
    Preemptions,
    BatchSize,
    Interference,
    Paging,
    HostLayers,
    OtherModel,
    CpuWait,
    SlowClient,
    FromDrafts,
    Rejected,
    Upload,
}

/// A signal has become worse if it rose by at least the first number, and is at least the second
/// number times what it was.
type Threshold = (f64, f64);

/// Each signal with its name in reports, in the order of the enum.
pub const SIGNALS: [(Signal, &str, Threshold); 27] = [
    (Signal::Failures, "failed share", (0.03, 2.0)),
    (
        Signal::Restarts,
        "share resumed on a new worker",
        (0.1, 2.0),
    ),
    (Signal::RefusedAsBusy, "share refused as busy", (0.03, 2.0)),
    (
        Signal::RefusedAsInvalid,
        "share refused as invalid",
        (0.15, 2.0),
    ),
    (
        Signal::Abandoned,
        "share left before a first token",
        (0.15, 2.0),
    ),
    (Signal::Arrivals, "arrivals per second", (0.0, 1.4)),
    (Signal::PromptTokens, "prompt tokens, median", (8.0, 1.4)),
    (Signal::OutputTokens, "output tokens, mean", (2.0, 1.4)),
    (Signal::HitRate, "prefix hit rate", (0.15, 1.0)),
    (
        Signal::Recomputed,
        "share of prompts repeated but not reusable",
        (0.2, 1.0),
    ),
    (
        Signal::Evicted,
        "share of prompts evicted from the KV cache",
        (0.15, 1.0),
    ),
    (Signal::Load, "load ms, mean", (5.0, 2.0)),
    (Signal::Queued, "queue ms, mean", (1.0, 1.5)),
    (Signal::Prefill, "prefill ms, mean", (1.0, 1.4)),
    (Signal::KvUsage, "KV usage", (0.1, 1.3)),
    (Signal::KvWait, "share of time waiting for KV", (0.1, 1.0)),
    (Signal::Preemptions, "preemptions per request", (0.1, 1.5)),
    (Signal::BatchSize, "sequences per step", (0.5, 1.4)),
    (
        Signal::Interference,
        "share of decode spent on other prompts",
        (0.15, 1.0),
    ),
    (Signal::Paging, "share of time paging", (0.15, 1.0)),
    (
        Signal::HostLayers,
        "share of blocks on the host",
        (0.02, 1.0),
    ),
    (
        Signal::OtherModel,
        "share of time waiting for another model",
        (0.15, 1.0),
    ),
    (
        Signal::CpuWait,
        "share of time waiting for a CPU",
        (0.2, 1.0),
    ),
    (Signal::SlowClient, "slow client ms, mean", (5.0, 2.0)),
    (
        Signal::FromDrafts,
        "share of tokens from drafts",
        (0.15, 1.0),
    ),
    (Signal::Rejected, "share of drafts rejected", (0.15, 1.0)),
    (Signal::Upload, "upload ms, mean", (5.0, 2.0)),
];

/// Some requests, in order of arrival.
#[derive(Clone, Copy)]
pub struct Window<'a>(pub &'a [&'a Record]);

impl<'a> Window<'a> {
    pub fn records(self) -> impl Iterator<Item = &'a Record> + Clone {
        self.0.iter().copied()
    }

    pub fn served(self) -> impl Iterator<Item = &'a Record> + Clone {
        self.records().filter(|record| is_served(record))
    }

    pub fn select(self, is_wanted: impl Fn(&Record) -> bool) -> Vec<&'a Record> {
        self.records().filter(|record| is_wanted(record)).collect()
    }

    pub fn series(self, value: impl Fn(&Record) -> Option<f64>) -> Vec<f64> {
        self.records().filter_map(value).collect()
    }

    pub fn itl(self) -> Distribution {
        Latency::Itl.distribution(self)
    }

    pub fn count(self, counts: impl Fn(&Record) -> bool) -> usize {
        self.records().filter(|record| counts(record)).count()
    }

    fn ratio(self, part: impl Fn(&Record) -> f64, whole: impl Fn(&Record) -> f64) -> f64 {
        self.served().map(part).sum::<f64>() / self.served().map(whole).sum::<f64>().max(1e-9)
    }

    pub fn mean(self, value: impl Fn(&Record) -> f64) -> f64 {
        self.ratio(value, |_| 1.0)
    }

    pub fn measure(self, signal: Signal) -> f64 {
        let share_of_work = |part: fn(&Record) -> f64| self.ratio(part, work_ms);
        let share_of_prompts =
            |part: fn(&Record) -> f64| self.ratio(part, |r| r.prompt_tokens as f64);
        match signal {
            Signal::Failures => {
                self.count(|r| r.outcome == Outcome::Failed) as f64 / self.0.len().max(1) as f64
            }
            Signal::Restarts => self.mean(|r| f64::from(r.timings.worker_restarts > 0)),
            Signal::RefusedAsBusy => self.count(is_busy) as f64 / self.0.len().max(1) as f64,
            Signal::RefusedAsInvalid => self.count(is_invalid) as f64 / self.0.len().max(1) as f64,
            Signal::Abandoned => self.mean(|r| f64::from(is_abandoned(r))),
            Signal::Arrivals => self.arrival_rate(),
            Signal::PromptTokens => {
                Distribution::of(self.served().map(|r| r.prompt_tokens as f64)).percentile(50)
            }
            Signal::OutputTokens => self.mean(|r| r.generated_tokens as f64),
            Signal::HitRate => share_of_prompts(|r| r.timings.restored_tokens as f64),
            Signal::Recomputed => share_of_prompts(recomputed_tokens),
            Signal::Evicted => {
                share_of_prompts(|r| r.repeated_tokens() as f64 - recomputed_tokens(r))
            }
            Signal::Upload => self.mean(|r| r.timings.upload_ms),
            Signal::Load => self.mean(|r| r.timings.load_ms),
            Signal::Queued => self.mean(|r| r.timings.queued_ms),
            Signal::Prefill => self.mean(|r| r.timings.prompt_ms()),
            Signal::KvUsage => self.mean(|r| r.kv_usage),
            Signal::KvWait => self.ratio(|r| r.kv_wait_ms, |r| r.timings.total_ms),
            Signal::Preemptions => self.mean(|r| r.timings.preemptions.into()),
            Signal::BatchSize => self.ratio(|r| r.batch_size, |r| f64::from(r.batch_size > 0.0)),
            Signal::Interference => self.ratio(|r| r.interference_ms, |r| r.timings.decode_ms),
            Signal::Paging => share_of_work(|r| r.timings.paging_ms),
            Signal::HostLayers => self.ratio(
                |r| (r.timings.host_layers + r.timings.host_expert_layers) as f64,
                |r| (r.timings.host_layers + r.timings.device_layers) as f64,
            ),
            Signal::OtherModel => share_of_work(|r| r.other_model_ms),
            Signal::CpuWait => share_of_work(|r| r.cpu_wait_ms),
            Signal::FromDrafts => self.ratio(
                |r| r.timings.accepted_tokens as f64,
                |r| r.generated_tokens as f64,
            ),
            Signal::Rejected => self.ratio(
                |r| r.timings.drafted_tokens as f64 - r.timings.accepted_tokens as f64,
                |r| r.timings.drafted_tokens as f64,
            ),
            Signal::SlowClient => self.mean(Record::client_ms),
        }
    }

    /// Requests a second. The longest pause is left out, because that may be a deploy or the night.
    pub fn arrival_rate(self) -> f64 {
        let gaps = self.0.windows(2).map(|pair| {
            pair[1]
                .timings
                .received_at
                .duration_since(pair[0].timings.received_at)
                .as_secs_f64()
        });
        let seconds = gaps.clone().sum::<f64>() - gaps.fold(0.0, f64::max);
        let arrivals: usize = self.0.iter().skip(2).map(|record| 1 + record.skipped).sum();
        arrivals as f64 / seconds.max(1e-3)
    }

    /// That of a part of it, which has so many of its requests.
    pub fn arrival_rate_of(self, requests: usize) -> f64 {
        self.arrival_rate() * requests as f64 / self.0.len() as f64
    }

    pub fn is_worse_than(self, before: Self, signal: Signal) -> bool {
        let (.., (min_rise, min_factor)) = SIGNALS[signal as usize];
        let old = before.measure(signal);
        let new = self.measure(signal);
        // One or two bad requests can double a small share, and are no evidence.
        let is_rare = matches!(
            signal,
            Signal::Failures | Signal::Restarts | Signal::RefusedAsBusy
        ) && new * (self.0.len() as f64) < 2.5;
        if matches!(signal, Signal::HitRate | Signal::FromDrafts) {
            old - new >= min_rise
        } else {
            new - old >= min_rise && new >= min_factor * old && !is_rare
        }
    }
}

/// Completed requests, and those whose client left, because that is what happens to the slowest.
pub fn is_served(record: &Record) -> bool {
    matches!(record.outcome, Outcome::Completed | Outcome::Cancelled)
}

pub fn is_error(record: &Record) -> bool {
    !is_served(record)
}

pub fn work_ms(record: &Record) -> f64 {
    record.timings.prompt_ms() + record.timings.decode_ms
}

/// The repeated tokens that a larger cache would not have saved.
pub fn recomputed_tokens(record: &Record) -> f64 {
    let cache = record.timings.prefix_cache.as_ref();
    match cache.is_some_and(|cache| cache.ended == crate::code::EVICTED) {
        true => 0.0,
        false => record.repeated_tokens() as f64,
    }
}

fn is_abandoned(record: &Record) -> bool {
    record.outcome == Outcome::Cancelled && record.generated_tokens == 0
}

/// How long the client waited for the first token, or until it gave up.
pub fn waited_ms(record: &Record) -> f64 {
    if is_abandoned(record) {
        record.timings.total_ms
    } else {
        record.timings.ttft_ms
    }
}

pub fn is_invalid(record: &Record) -> bool {
    record.outcome == Outcome::Refused
        && !is_busy(record)
        && record.code.as_deref() != Some(crate::code::DRAINING)
}

pub fn is_busy(record: &Record) -> bool {
    matches!(
        record.code.as_deref(),
        Some(crate::code::QUEUE_FULL | crate::code::QUEUE_TIMEOUT)
    )
}
