//! Counts each API key's requests and tokens, in series of their own.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use jitllm_journal::{Outcome, Record};
use metrics::Recorder;
use metrics_exporter_prometheus::PrometheusRecorder;

use super::lock;
use super::model_metrics::{METADATA, series};

/// The recorder never forgets a series, so only this many pairs of a key and a model get their own.
const MAX_PAIRS: usize = 2000;
/// No key can have this label.
const OTHER_KEYS: &str = "(other)";

pub const HELP: [(&str, &str); 3] = [
    ("key_requests_total", "A key's requests that have ended."),
    (
        "key_tokens_total",
        "The prompt tokens and generated tokens of a key's requests that have ended.",
    ),
    (
        "key_time_to_first_token_seconds",
        "From the arrival of a key's request to its first token.",
    ),
];

pub struct KeyMetrics {
    recorder: Arc<PrometheusRecorder>,
    pairs: Mutex<HashSet<(String, String)>>,
}

impl KeyMetrics {
    pub fn new(recorder: Arc<PrometheusRecorder>) -> Self {
        let pairs = Mutex::default();
        Self { recorder, pairs }
    }

    fn label<'a>(&self, key: &'a str, model: &str) -> &'a str {
        let mut pairs = lock(&self.pairs);
        let pair = (key.to_owned(), model.to_owned());
        if pairs.len() >= MAX_PAIRS && !pairs.contains(&pair) {
            return OTHER_KEYS;
        }
        pairs.insert(pair);
        key
    }

    pub fn count(&self, record: &Record) {
        let Some(key) = &record.key else {
            return;
        };
        let key = ("key", self.label(key, &record.model));
        let add = |name, label, count: usize| {
            let series = series(name, &record.model, &[key, label]);
            let counter = self.recorder.register_counter(&series, &METADATA);
            counter.increment(count as u64);
        };
        // Every outcome gets its series now, so that a rate sees its first rise.
        for outcome in Outcome::ALL {
            let count = usize::from(outcome == record.outcome);
            add("key_requests_total", ("outcome", outcome.name()), count);
        }
        let has_started = record.choices > 0;
        if !has_started {
            return;
        }
        add("key_tokens_total", ("kind", "prompt"), record.prompt_tokens);
        let generated = record.generated_tokens;
        add("key_tokens_total", ("kind", "generated"), generated);
        if record.timings.ttft_ms > 0.0 {
            let series = series("key_time_to_first_token_seconds", &record.model, &[key]);
            let histogram = self.recorder.register_histogram(&series, &METADATA);
            histogram.record(record.timings.ttft_ms / 1e3);
        }
    }
}
