//! Prints the workers of a model that has several.

use jitllm_api::WorkerStats;

use crate::output;

pub fn print_workers(workers: &[WorkerStats]) {
    if workers.len() < 2 {
        return;
    }
    let titles = [
        "worker",
        "pid",
        "state",
        "devices",
        "requests",
        "completed",
        "step",
        "prefill",
        "",
    ];
    let rows = workers.iter().map(|worker| {
        let condition = worker.condition.as_ref();
        let condition =
            condition.map(|one| format!("{}: {}", one.kind.to_uppercase(), one.finding));
        [
            worker.name.clone(),
            worker.pid.to_string(),
            worker.state.clone(),
            worker.devices.join(","),
            worker.requests.to_string(),
            worker.requests_completed.to_string(),
            format!("{:.1} ms", worker.decode_step_ms),
            format!("{:.2} ms/tok", worker.prefill_token_ms),
            condition.unwrap_or_default(),
        ]
    });
    output::table("  ", [titles.map(String::from)].into_iter().chain(rows));
}
