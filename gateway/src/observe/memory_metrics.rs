//! Writes the metrics of the gateway's own memory, which belong to no model.

use crate::memory::ledger::Usage;

pub fn render(usage: Usage) -> String {
    let metric = |name: &str, kind: &str, help: &str, value: u64| {
        format!("# HELP jitllm_{name} {help}\n# TYPE jitllm_{name} {kind}\njitllm_{name} {value}\n")
    };
    [
        metric(
            "gateway_memory_bytes",
            "gauge",
            "The memory that counts against -gateway-mem.",
            usage.used_bytes as u64,
        ),
        metric(
            "gateway_memory_limit_bytes",
            "gauge",
            "The value of -gateway-mem.",
            usage.limit_bytes as u64,
        ),
        metric(
            "gateway_evictions_total",
            "counter",
            "Connections that were closed to free the gateway's memory.",
            usage.evictions,
        ),
    ]
    .concat()
}
