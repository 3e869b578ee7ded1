//! Holds one model's metrics. Every series exists from the start, so that a rate sees its first
//! rise.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jitllm_journal::{Outcome, Record};
use jitllm_proto::pager;
use jitllm_proto::worker::{Busy, Counters, DeviceLayers};
use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::PrometheusRecorder;

use super::fault::{FaultKind, Faults};
use super::lock;

/// Requests to these routes are counted and logged.
pub const GENERATION_ROUTES: [&str; 13] = [
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/infill",
    "/api/chat",
    "/api/generate",
    "/api/embed",
    "/api/embeddings",
];
pub const METADATA: Metadata = Metadata::new("jitllm", Level::INFO, None);
const PAGER_COUNTERS: [&str; 3] = [
    "pager_page_ins_total",
    "pager_evictions_total",
    "pager_read_bytes_total",
];

/// This says why a worker ended without being asked to.
#[derive(Clone, Copy, PartialEq)]
pub enum CrashReason {
    Died,
    Stalled,
    OutOfMemory,
    Pager,
}

impl CrashReason {
    const ALL: [Self; 4] = [Self::Died, Self::Stalled, Self::OutOfMemory, Self::Pager];

    fn label(self) -> &'static str {
        match self {
            Self::Died => "died",
            Self::Stalled => "stalled",
            Self::OutOfMemory => "oom",
            Self::Pager => "pager",
        }
    }
}

/// A model's state at the time of a scrape. The default is that of an unloaded model.
#[derive(Default)]
pub struct GaugeValues {
    pub running: usize,
    pub waiting: usize,
    pub kv_usage: f64,
    pub paging: Option<pager::ModelStats>,
    pub devices: Vec<DeviceLayers>,
    pub version: Option<ModelVersion>,
    pub faults: Faults,
}

pub struct ModelVersion {
    pub revision: String,
    pub template_hash: String,
}

#[derive(Default)]
struct LastScrape {
    /// The labels of these gauges may stop applying, so each scrape first sets them to zero.
    labelled: Vec<Gauge>,
    /// In the order of [`PAGER_COUNTERS`].
    pager_counts: [u64; 3],
}

pub struct ModelMetrics {
    recorder: Arc<PrometheusRecorder>,
    id: String,
    pub ttft: Histogram,
    pub itl: Histogram,
    time_per_output_token: Histogram,
    total_time: Histogram,
    queue_time: Histogram,
    image_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    prompt_length: Histogram,
    reply_length: Histogram,
    pub prompt_tokens: Counter,
    pub prefix_queries: Counter,
    pub prefix_hits: Counter,
    generated: Counter,
    preemptions: Counter,
    drafted: Counter,
    accepted: Counter,
    fallbacks: Counter,
    /// The library's counters are whole numbers, so those of seconds are gauges that only rise.
    stall: Gauge,
    /// Each device has a total for prefill and one for decode.
    busy: Mutex<HashMap<Option<u32>, [Gauge; 2]>>,
    last_scrape: Mutex<LastScrape>,
}

pub fn series(name: &str, model: &str, labels: &[(&'static str, &str)]) -> Key {
    let mut all = vec![Label::new("model", model.to_owned())];
    for &(name, value) in labels {
        all.push(Label::new(name, value.to_owned()));
    }
    Key::from_parts(format!("jitllm_{name}"), all)
}

pub fn set_faults(recorder: &impl Recorder, model: &str, kinds: &[FaultKind], faults: &Faults) {
    for kind in kinds {
        let key = series("fault", model, &[("kind", kind.label())]);
        let value = u8::from(faults.contains_key(kind));
        recorder.register_gauge(&key, &METADATA).set(value);
    }
}

impl ModelMetrics {
    pub(super) fn new(recorder: &Arc<PrometheusRecorder>, id: &str) -> Self {
        let histogram = |name| recorder.register_histogram(&series(name, id, &[]), &METADATA);
        let counter = |name| recorder.register_counter(&series(name, id, &[]), &METADATA);
        let gauge = |name| recorder.register_gauge(&series(name, id, &[]), &METADATA);
        let model = Self {
            ttft: histogram("time_to_first_token_seconds"),
            itl: histogram("inter_token_latency_seconds"),
            time_per_output_token: histogram("request_time_per_output_token_seconds"),
            total_time: histogram("e2e_request_latency_seconds"),
            queue_time: histogram("request_queue_time_seconds"),
            image_time: histogram("request_image_time_seconds"),
            prefill_time: histogram("request_prefill_time_seconds"),
            decode_time: histogram("request_decode_time_seconds"),
            prompt_length: histogram("request_prompt_tokens"),
            reply_length: histogram("request_generation_tokens"),
            prompt_tokens: counter("prompt_tokens_total"),
            prefix_queries: counter("prefix_cache_queries_total"),
            prefix_hits: counter("prefix_cache_hits_total"),
            generated: counter("generation_tokens_total"),
            preemptions: counter("num_preemptions_total"),
            drafted: counter("spec_decode_num_draft_tokens_total"),
            accepted: counter("spec_decode_num_accepted_tokens_total"),
            fallbacks: counter("device_fallbacks_total"),
            stall: gauge("pager_stall_seconds_total"),
            busy: Mutex::default(),
            last_scrape: Mutex::default(),
            recorder: recorder.clone(),
            id: id.into(),
        };
        for route in GENERATION_ROUTES {
            for outcome in Outcome::ALL {
                let labels = [("route", route), ("outcome", outcome.name())];
                model.add("requests_total", &labels, 0);
            }
        }
        for reason in CrashReason::ALL {
            model.add_crashes(reason, 0);
        }
        model.add("allocation_failures_total", &[], 0);
        model.add_busy_time(&Busy::default());
        model
    }

    pub(super) fn add(&self, name: &str, labels: &[(&'static str, &str)], count: u64) {
        let key = series(name, &self.id, labels);
        self.recorder
            .register_counter(&key, &METADATA)
            .increment(count);
    }

    pub fn add_crashes(&self, reason: CrashReason, count: u64) {
        let labels = [("reason", reason.label())];
        self.add("worker_restarts_total", &labels, count);
    }

    fn set(&self, name: &str, value: f64) {
        let _ = self.labelled_gauge(name, &[], value);
    }

    fn labelled_gauge(&self, name: &str, labels: &[(&'static str, &str)], value: f64) -> Gauge {
        let key = series(name, &self.id, labels);
        let gauge = self.recorder.register_gauge(&key, &METADATA);
        gauge.set(value);
        gauge
    }

    /// Adds what a worker's counters have grown by since its last report.
    pub fn add_counters(&self, before: &Counters, now: &Counters) {
        let growth = |count: fn(&Counters) -> u64| count(now).saturating_sub(count(before));
        self.generated.increment(growth(|all| all.tokens_generated));
        self.preemptions.increment(growth(|all| all.preemptions));
        self.drafted.increment(growth(|all| all.tokens_drafted));
        self.accepted.increment(growth(|all| all.tokens_accepted));
        self.fallbacks.increment(growth(|all| all.device_fallbacks));
        let stalled = now.paging_seconds - before.paging_seconds;
        self.stall.increment(stalled.max(0.0));
    }

    pub fn add_busy_time(&self, busy: &Busy) {
        let register = || {
            let device = busy
                .adapter
                .map_or("cpu".into(), |index| format!("vulkan:{index}"));
            ["prefill", "decode"].map(|phase| {
                let labels = [("device", device.as_str()), ("phase", phase)];
                self.labelled_gauge("device_busy_seconds_total", &labels, 0.0)
            })
        };
        let mut devices = lock(&self.busy);
        let [prefill, decode] = devices.entry(busy.adapter).or_insert_with(register);
        prefill.increment(busy.prefill_seconds.max(0.0));
        decode.increment(busy.decode_seconds.max(0.0));
    }

    pub(super) fn record_completed(&self, record: &Record) {
        let timings = &record.timings;
        if let Some(itl_ms) = record.itl_ms() {
            self.time_per_output_token.record(itl_ms / 1e3);
        }
        self.total_time.record(timings.total_ms / 1e3);
        self.queue_time.record(timings.queued_ms / 1e3);
        if timings.image_tokens > 0 {
            self.image_time.record(timings.image_ms / 1e3);
        }
        self.prefill_time.record(timings.prefill_ms / 1e3);
        self.decode_time.record(timings.decode_ms / 1e3);
        self.prompt_length.record(record.prompt_tokens as f64);
        self.reply_length.record(record.generated_tokens as f64);
    }

    pub(super) fn set_gauges(&self, values: GaugeValues) {
        let mut last = lock(&self.last_scrape);
        self.set("num_requests_running", values.running as f64);
        self.set("num_requests_waiting", values.waiting as f64);
        self.set("kv_cache_usage_ratio", values.kv_usage);
        set_faults(
            &*self.recorder,
            &self.id,
            &FaultKind::OF_MODELS,
            &values.faults,
        );

        let paging = values.paging.as_ref();
        let resident = paging.map_or(0, |paging| paging.resident_bytes);
        let budget = paging.map_or(0, |paging| paging.budget_bytes);
        self.set("pager_resident_bytes", resident as f64);
        self.set("pager_budget_bytes", budget as f64);
        let counts = match paging {
            Some(paging) => [paging.page_ins, paging.evictions, paging.read_bytes],
            None => last.pager_counts,
        };
        for (index, name) in PAGER_COUNTERS.into_iter().enumerate() {
            // The pager counts afresh after an unload.
            let growth = counts[index].checked_sub(last.pager_counts[index]);
            self.add(name, &[], growth.unwrap_or(counts[index]));
        }
        last.pager_counts = counts;

        for gauge in last.labelled.drain(..) {
            gauge.set(0);
        }
        let _ = self.labelled_gauge("device_memory_bytes", &[("device", "none")], 0.0);
        if let Some(version) = &values.version {
            let labels = [
                ("revision", version.revision.as_str()),
                ("template_hash", version.template_hash.as_str()),
            ];
            last.labelled
                .push(self.labelled_gauge("model_info", &labels, 1.0));
        }
        for device in &values.devices {
            let labels = [("device", device.id.as_str())];
            // Several workers may share a device.
            let sharing = values.devices.iter().filter(|other| other.id == device.id);
            let bytes: u64 = sharing.map(|other| other.bytes).sum();
            let gauge = self.labelled_gauge("device_memory_bytes", &labels, bytes as f64);
            last.labelled.push(gauge);
        }
    }
}
