//! Renders the metrics of each worker. The recorder never forgets a series, and a removed worker
//! would look down for ever, so these are written here.

use std::collections::BTreeMap;
use std::fmt::Write;

use jitllm_api::WorkerStats;
use metrics_exporter_prometheus::formatting::sanitize_label_value;

use super::worker_condition::{OVERLOADED, SLOW};

type Value = fn(&WorkerStats) -> f64;

const GAUGES: [(&str, &str, Value); 6] = [
    ("up", "1 while it has a process that is ready.", |worker| {
        f64::from(["ready", "draining"].contains(&worker.state.as_str()))
    }),
    ("requests", "The requests that it holds.", |worker| {
        worker.requests as f64
    }),
    (
        "decode_step_seconds",
        "What its recent decode steps took.",
        |worker| worker.decode_step_ms / 1e3,
    ),
    (
        "prefill_token_seconds",
        "What a token of its recent prompts took.",
        |worker| worker.prefill_token_ms / 1e3,
    ),
    (SLOW, "1 while the diagnosis finds it slow.", |worker| {
        has_condition(worker, SLOW)
    }),
    (
        OVERLOADED,
        "1 while far more requests wait for it than for others.",
        |worker| has_condition(worker, OVERLOADED),
    ),
];

fn has_condition(worker: &WorkerStats, kind: &str) -> f64 {
    let condition = worker.condition.as_ref();
    f64::from(condition.is_some_and(|one| one.kind == kind))
}

pub fn render(by_model: &BTreeMap<String, Vec<WorkerStats>>) -> String {
    let mut text = String::new();
    for (name, help, value) in GAUGES {
        let name = format!("jitllm_worker_{name}");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} gauge");
        for (model, workers) in by_model {
            let model = sanitize_label_value(model);
            // While a worker drains, its replacement may have the same name, and comes later.
            let by_name = BTreeMap::from_iter(workers.iter().map(|worker| (&worker.name, worker)));
            for worker in by_name.into_values() {
                let labels = format!("model=\"{model}\",worker=\"{}\"", worker.name);
                let _ = writeln!(text, "{name}{{{labels}}} {}", value(worker));
            }
        }
    }
    text
}
