//! `/metrics`.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use jitllm_journal::{Outcome, Record};
use jitllm_proto::pager::StatsReply;
use jitllm_proto::worker::{Busy, Counters};
use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};

use super::lock;
use crate::model::{Model, Reason, Snapshot};

pub const ROUTES: [&str; 5] = [
    "/v1/embeddings",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
];
const METADATA: Metadata = Metadata::new("jitllm", Level::INFO, None);
/// From a GPU's step to a paged model's prompt, in steps of about 2.5.
const SECONDS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 45.0, 150.0,
    600.0,
];
const TOKENS: [f64; 12] = [
    1.0, 8.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 8192.0, 32768.0, 131072.0,
];
/// The exporter keeps every sample until it is asked to sum them up.
const SAMPLES_KEPT: usize = 16_384;

/// The histograms come first, in the order of [`ModelMeters`].
const HELP: [(&str, &str); 30] = [
    (
        "time_to_first_token_seconds",
        "From a request's arrival to its first token.",
    ),
    (
        "inter_token_latency_seconds",
        "Each gap between a request's tokens.",
    ),
    (
        "request_time_per_output_token_seconds",
        "Each request's mean gap between tokens.",
    ),
    (
        "e2e_request_latency_seconds",
        "From a request's arrival to its last token.",
    ),
    (
        "request_queue_time_seconds",
        "From a request being tokenized to its first step.",
    ),
    (
        "request_prefill_time_seconds",
        "From a request's first step to its first token.",
    ),
    (
        "request_decode_time_seconds",
        "From a request's first token to its last.",
    ),
    ("request_prompt_tokens", "Each request's prompt tokens."),
    (
        "request_generation_tokens",
        "Each request's generated tokens.",
    ),
    ("num_requests_running", "Requests that have started."),
    (
        "num_requests_waiting",
        "Requests that are held and have not started, or have been preempted or are resuming.",
    ),
    (
        "kv_cache_usage_ratio",
        "The share of the KV pool that sequences hold.",
    ),
    ("pager_resident_bytes", "Weights in the host's memory."),
    ("pager_budget_bytes", "The host's budget for those."),
    ("device_memory_bytes", "Weights, KV and scratch on a GPU."),
    (
        "model_info",
        "1 for a loaded model's revision and chat template.",
    ),
    ("requests_total", "Requests that have ended."),
    (
        "prompt_tokens_total",
        "Prompt tokens of requests that have started, reused ones included.",
    ),
    ("generation_tokens_total", "Tokens generated."),
    (
        "prefix_cache_queries_total",
        "Prompt tokens looked for in the prefix cache.",
    ),
    ("prefix_cache_hits_total", "Prompt tokens found there."),
    (
        "num_preemptions_total",
        "Times that a sequence gave up its KV.",
    ),
    (
        "pager_page_ins_total",
        "Pages of weights read from the disk.",
    ),
    (
        "pager_evictions_total",
        "Pages of weights dropped from memory.",
    ),
    (
        "pager_read_bytes_total",
        "Bytes of weights read from the disk.",
    ),
    (
        "pager_stall_seconds_total",
        "Time that steps waited for the disk.",
    ),
    (
        "device_busy_seconds_total",
        "Time in steps, by device and phase.",
    ),
    ("worker_restarts_total", "Workers that ended unasked."),
    (
        "allocation_failures_total",
        "Requests that failed for want of memory.",
    ),
    (
        "device_fallbacks_total",
        "Times that a GPU failed and gave up blocks.",
    ),
];

pub struct Meters {
    recorder: Arc<PrometheusRecorder>,
    models: Mutex<BTreeMap<String, Arc<ModelMeters>>>,
    samples: AtomicUsize,
}

/// All of a model's series exist from the start, so that a rate sees their first rise.
pub struct ModelMeters {
    recorder: Arc<PrometheusRecorder>,
    id: String,
    pub ttft: Histogram,
    pub gap: Histogram,
    /// In the order of [`per_request`].
    requests: [Histogram; 7],
    pub prompt_tokens: Counter,
    pub queries: Counter,
    pub hits: Counter,
    generated: Counter,
    preemptions: Counter,
    fallbacks: Counter,
    /// The library's counters are whole numbers, so those of seconds are gauges that only rise.
    stall: Gauge,
    busy: Mutex<HashMap<Option<u32>, [Gauge; 2]>>,
    /// Gauges whose labels may stop applying, and the pager's counts when they were last seen.
    last: Mutex<(Vec<Gauge>, [u64; 3])>,
}

fn key(name: &str, model: &str, labels: &[(&'static str, &str)]) -> Key {
    let labels = [("model", model)]
        .into_iter()
        .chain(labels.iter().copied())
        .map(|(name, value)| Label::new(name, value.to_owned()));
    Key::from_parts(format!("jitllm_{name}"), labels.collect::<Vec<_>>())
}

fn per_request(record @ Record { timings, .. }: &Record) -> [Option<f64>; 7] {
    let [total, queued, prefill, decode] = [
        timings.total_ms,
        timings.queued_ms,
        timings.prefill_ms,
        timings.decode_ms,
    ]
    .map(|ms| Some(ms / 1e3));
    [
        record.itl_ms().map(|ms| ms / 1e3),
        total,
        queued,
        prefill,
        decode,
        Some(record.prompt_tokens as f64),
        Some(record.generated_tokens as f64),
    ]
}

impl ModelMeters {
    fn new(recorder: &Arc<PrometheusRecorder>, id: &str) -> Self {
        let histogram =
            |index: usize| recorder.register_histogram(&key(HELP[index].0, id, &[]), &METADATA);
        let counter = |name| recorder.register_counter(&key(name, id, &[]), &METADATA);
        let meters = Self {
            ttft: histogram(0),
            gap: histogram(1),
            requests: std::array::from_fn(|index| histogram(index + 2)),
            prompt_tokens: counter("prompt_tokens_total"),
            queries: counter("prefix_cache_queries_total"),
            hits: counter("prefix_cache_hits_total"),
            generated: counter("generation_tokens_total"),
            preemptions: counter("num_preemptions_total"),
            fallbacks: counter("device_fallbacks_total"),
            stall: recorder.register_gauge(&key("pager_stall_seconds_total", id, &[]), &METADATA),
            busy: Mutex::default(),
            last: Mutex::default(),
            recorder: recorder.clone(),
            id: id.into(),
        };
        for (route, outcome) in ROUTES
            .into_iter()
            .flat_map(|route| Outcome::ALL.map(|outcome| (route, outcome)))
        {
            meters.add(
                "requests_total",
                &[("route", route), ("outcome", outcome.name())],
                0,
            );
        }
        Reason::LABELS
            .into_iter()
            .for_each(|reason| meters.add("worker_restarts_total", &[("reason", reason)], 0));
        meters.add("allocation_failures_total", &[], 0);
        meters.step(
            &Counters::default(),
            &Counters::default(),
            &[Busy::default()],
        );
        meters
    }

    pub fn add(&self, name: &str, labels: &[(&'static str, &str)], count: u64) {
        self.recorder
            .register_counter(&key(name, &self.id, labels), &METADATA)
            .increment(count);
    }

    fn set(&self, name: &str, value: f64) {
        _ = self.gauge(name, &[], value);
    }

    fn gauge(&self, name: &str, labels: &[(&'static str, &str)], value: f64) -> Gauge {
        let gauge = self
            .recorder
            .register_gauge(&key(name, &self.id, labels), &METADATA);
        gauge.set(value);
        gauge
    }

    /// Takes in a worker's report.
    pub fn step(&self, before: &Counters, now: &Counters, busy: &[Busy]) {
        self.generated
            .increment(now.tokens_generated.saturating_sub(before.tokens_generated));
        self.preemptions
            .increment(now.preemptions.saturating_sub(before.preemptions));
        self.fallbacks
            .increment(now.device_fallbacks.saturating_sub(before.device_fallbacks));
        self.stall
            .increment((now.paging_seconds - before.paging_seconds).max(0.0));
        for Busy {
            adapter,
            prefill_seconds,
            decode_seconds,
        } in busy
        {
            let new = || {
                let device = adapter.map_or("cpu".into(), |index| format!("vulkan:{index}"));
                ["prefill", "decode"].map(|phase| {
                    self.gauge(
                        "device_busy_seconds_total",
                        &[("device", &device), ("phase", phase)],
                        0.0,
                    )
                })
            };
            lock(&self.busy)
                .entry(*adapter)
                .or_insert_with(new)
                .iter()
                .zip([prefill_seconds, decode_seconds])
                .for_each(|(total, seconds)| total.increment(seconds.max(0.0)));
        }
    }

    /// `actors` has the model's present one first, if there is one.
    fn look(&self, actors: &[&Snapshot], pager: Option<&StatsReply>) {
        let requests = actors.iter().flat_map(|now| &now.requests);
        let last = &mut *lock(&self.last);
        let running = requests
            .clone()
            .filter(|held| {
                ["prefill", "decode", "paused", "sending"].contains(&held.stage.as_str())
            })
            .count();
        self.set("num_requests_running", running as f64);
        self.set("num_requests_waiting", (requests.count() - running) as f64);
        let serving = actors
            .iter()
            .find_map(|now| Some((*now, now.loaded.as_ref()?)));
        self.set(
            "kv_cache_usage_ratio",
            serving.map_or(0.0, |(now, loaded)| {
                now.counters.kv_used_bytes as f64 / loaded.ready.kv_bytes as f64
            }),
        );
        let frames = serving.zip(pager).and_then(|((_, loaded), pager)| {
            pager
                .models
                .iter()
                .find(|frames| frames.digest == loaded.model.digest)
        });
        self.set(
            "pager_resident_bytes",
            frames.map_or(0, |frames| frames.resident_bytes) as f64,
        );
        self.set(
            "pager_budget_bytes",
            frames.map_or(0, |frames| frames.budget_bytes) as f64,
        );
        let counts = frames.map_or(last.1, |frames| {
            [frames.page_ins, frames.evictions, frames.read_bytes]
        });
        for ((name, now), before) in [
            "pager_page_ins_total",
            "pager_evictions_total",
            "pager_read_bytes_total",
        ]
        .into_iter()
        .zip(counts)
        .zip(last.1)
        {
            // The pager counts afresh after an unload.
            self.add(name, &[], now.checked_sub(before).unwrap_or(now));
        }
        last.1 = counts;
        last.0.drain(..).for_each(|gauge| gauge.set(0));
        _ = self.gauge("device_memory_bytes", &[("device", "none")], 0.0);
        if let Some((now, loaded)) = serving {
            let [revision, hash] = [&loaded.model.revision, &loaded.model.template_hash]
                .map(|label| label.as_deref().unwrap_or_default());
            last.0.push(self.gauge(
                "model_info",
                &[("revision", revision), ("template_hash", hash)],
                1.0,
            ));
            last.0.extend(now.blocks.devices.iter().map(|device| {
                self.gauge(
                    "device_memory_bytes",
                    &[("device", &device.id)],
                    device.bytes as f64,
                )
            }));
        }
    }
}

impl Meters {
    pub fn new() -> Self {
        let builder = PrometheusBuilder::new()
            .set_buckets(&SECONDS)
            .and_then(|builder| {
                builder.set_buckets_for_metric(Matcher::Suffix("_tokens".into()), &TOKENS)
            });
        let recorder = builder.expect("the buckets are not empty").build_recorder();
        for (name, help) in HELP {
            // The exporter keeps descriptions by name alone.
            recorder.describe_gauge(format!("jitllm_{name}").into(), None, help.into());
        }
        Self {
            recorder: Arc::new(recorder),
            models: Mutex::default(),
            samples: AtomicUsize::new(0),
        }
    }

    pub fn of(&self, model: &str) -> Arc<ModelMeters> {
        lock(&self.models)
            .entry(model.into())
            .or_insert_with(|| Arc::new(ModelMeters::new(&self.recorder, model)))
            .clone()
    }

    pub(super) fn count(&self, record: &Record) {
        let labels = [
            ("route", &record.route[..]),
            ("outcome", record.outcome.name()),
        ];
        self.recorder
            .register_counter(&key("requests_total", &record.model, &labels), &METADATA)
            .increment(1);
        if record.model.is_empty() {
            return;
        }
        let meters = self.of(&record.model);
        if record.code.as_deref() == Some("no_memory") {
            meters.add("allocation_failures_total", &[], 1);
        } else if record.outcome == Outcome::Completed {
            meters
                .requests
                .iter()
                .zip(per_request(record))
                .for_each(|(histogram, value)| {
                    value.into_iter().for_each(|value| histogram.record(value))
                });
        }
        if self.samples.fetch_add(record.generated_tokens + 8, Relaxed) > SAMPLES_KEPT {
            self.samples.store(0, Relaxed);
            self.recorder.handle().run_upkeep();
        }
    }

    pub fn render(&self, snapshots: &[(Model, Snapshot)], pager: Option<&StatsReply>) -> String {
        for (id, meters) in lock(&self.models).iter() {
            meters.look(
                &snapshots
                    .iter()
                    .filter(|(model, _)| model.source.id == *id)
                    .map(|(_, now)| now)
                    .collect::<Vec<_>>(),
                pager,
            );
        }
        self.recorder
            .handle()
            .render()
            .replace("_seconds_total gauge\n", "_seconds_total counter\n")
    }
}
