//! Owns the Prometheus recorder, and renders `/metrics`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use jitllm_journal::{Outcome, Record};
use metrics::{Counter, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};

use super::fault::{FaultKind, Faults};
use super::key_metrics::{self, KeyMetrics};
use super::lock;
use super::model_metrics::{GaugeValues, METADATA, ModelMetrics, series, set_faults};
use crate::error::ErrorCode;

/// The buckets reach from a GPU's step to a paged model's prompt, in steps of about 2.5.
const SECONDS_BUCKETS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 45.0, 150.0,
    600.0,
];
const TOKENS_BUCKETS: [f64; 12] = [
    1.0, 8.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 8192.0, 32768.0, 131072.0,
];
/// The exporter keeps every sample until it is asked to sum them up.
const SAMPLES_KEPT: usize = 16_384;

const HELP: &[(&str, &str)] = &[
    (
        "time_to_first_token_seconds",
        "From a request's arrival to its first token.",
    ),
    (
        "inter_token_latency_seconds",
        "Each gap between a request's tokens. Tokens that come together share theirs.",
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
        "request_image_time_seconds",
        "The time that a request with images waited for them to be encoded.",
    ),
    (
        "request_prefill_time_seconds",
        "From a request's first step to its first token, less the encoding of its images.",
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
    (
        "fault",
        "1 while a fault of this kind lasts. /health says more.",
    ),
    (
        "log_lines_dropped_total",
        "Lines that the request log and the change log have lost.",
    ),
    ("requests_total", "Requests that have ended."),
    (
        "prompt_tokens_total",
        "Prompt tokens of requests that have started, reused ones included.",
    ),
    ("generation_tokens_total", "Tokens generated."),
    (
        "spec_decode_num_draft_tokens_total",
        "Drafted tokens that steps have verified.",
    ),
    (
        "spec_decode_num_accepted_tokens_total",
        "Drafted tokens that were accepted.",
    ),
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

pub struct Metrics {
    recorder: Arc<PrometheusRecorder>,
    models: Mutex<BTreeMap<String, Arc<ModelMetrics>>>,
    keys: KeyMetrics,
    samples: AtomicUsize,
}

impl Metrics {
    pub fn new() -> Self {
        let builder = PrometheusBuilder::new()
            .set_buckets(&SECONDS_BUCKETS)
            .and_then(|builder| {
                builder.set_buckets_for_metric(Matcher::Suffix("_tokens".into()), &TOKENS_BUCKETS)
            });
        let recorder = builder.expect("the buckets are not empty").build_recorder();
        for (name, help) in HELP.iter().copied().chain(key_metrics::HELP) {
            // The exporter keeps descriptions by name alone.
            recorder.describe_gauge(format!("jitllm_{name}").into(), None, help.into());
        }
        let recorder = Arc::new(recorder);
        Self {
            keys: KeyMetrics::new(recorder.clone()),
            recorder,
            models: Mutex::default(),
            samples: AtomicUsize::new(0),
        }
    }

    pub fn for_model(&self, model: &str) -> Arc<ModelMetrics> {
        lock(&self.models)
            .entry(model.into())
            .or_insert_with(|| Arc::new(ModelMetrics::new(&self.recorder, model)))
            .clone()
    }

    pub(super) fn dropped_log_lines(&self) -> Counter {
        let key = series("log_lines_dropped_total", "", &[]);
        self.recorder.register_counter(&key, &METADATA)
    }

    pub(super) fn count(&self, record: &Record) {
        let labels = [
            ("route", &record.route[..]),
            ("outcome", record.outcome.name()),
        ];
        self.recorder
            .register_counter(&series("requests_total", &record.model, &labels), &METADATA)
            .increment(1);
        self.keys.count(record);
        if record.model.is_empty() {
            return;
        }
        let metrics = self.for_model(&record.model);
        if record.code.as_deref() == Some(ErrorCode::NoMemory.name()) {
            metrics.add("allocation_failures_total", &[], 1);
        } else if record.outcome == Outcome::Completed {
            metrics.record_completed(record);
        }
        if self.samples.fetch_add(record.generated_tokens + 8, Relaxed) > SAMPLES_KEPT {
            self.samples.store(0, Relaxed);
            self.recorder.handle().run_upkeep();
        }
    }

    /// `read` returns the present state of the model with an id.
    pub fn render(&self, faults: &Faults, mut read: impl FnMut(&str) -> GaugeValues) -> String {
        set_faults(&self.recorder, "", &FaultKind::OF_SERVER, faults);
        for (id, model) in lock(&self.models).iter() {
            model.set_gauges(read(id));
        }
        self.recorder
            .handle()
            .render()
            .replace("_seconds_total gauge\n", "_seconds_total counter\n")
    }
}
