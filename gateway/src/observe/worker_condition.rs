//! Judges whether one of a model's workers is slow or overloaded, for `stats`, the page and the
//! metrics alike.

use jitllm_api::{Condition, WorkerStats};
use jitllm_journal::SlowWorker;

pub const SLOW: &str = "slow";
pub const OVERLOADED: &str = "overloaded";
/// Fewer waiting requests are just a burst.
const LEAST_WAITING: usize = 4;
/// It has so many times as many waiting as any other worker of its role.
const WAITING_FACTOR: usize = 4;

/// A worker's last few steps are too noisy to judge by, so `slow` comes from the diagnosis.
pub fn judge(model: &str, workers: &mut [WorkerStats], slow: &[SlowWorker]) {
    if workers.len() < 2 {
        return;
    }
    for index in 0..workers.len() {
        let own = &workers[index];
        let is_own = |one: &&SlowWorker| one.model == model && one.worker == own.name;
        let slowness = slow.iter().find(is_own).map(|one| Condition {
            kind: SLOW.into(),
            finding: one.finding.clone(),
        });
        workers[index].condition = slowness.or_else(|| overload(own, workers));
    }
}

fn overload(own: &WorkerStats, all: &[WorkerStats]) -> Option<Condition> {
    let is_peer =
        |one: &&WorkerStats| one.name != own.name && one.role == own.role && one.state == "ready";
    let most_elsewhere = all.iter().filter(is_peer).map(waiting).max();
    // Without a peer it is the whole model that is overloaded, unless only prompts pile up.
    let stands_out = most_elsewhere.map_or(own.role == "prefill", |most| {
        waiting(own) >= WAITING_FACTOR * most
    });
    (stands_out && waiting(own) >= LEAST_WAITING).then(|| Condition {
        kind: OVERLOADED.into(),
        finding: format!("{} requests wait for it", waiting(own)),
    })
}

fn waiting(worker: &WorkerStats) -> usize {
    match worker.role.as_str() {
        // It also holds the requests whose prompts a prefill worker is computing.
        "decode" => worker.waiting as usize,
        // Its own count stands still while it hangs.
        _ => worker.requests.saturating_sub(worker.live as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each worker's name, and how many requests it holds beside two that run.
    fn kinds(workers: &[(&str, usize)]) -> Vec<String> {
        let stats = |&(name, waiting): &(&str, usize)| WorkerStats {
            name: name.into(),
            role: name[..name.len() - 2].replace("worker", "both"),
            state: "ready".into(),
            requests: 2 + waiting,
            live: 2,
            ..WorkerStats::default()
        };
        let mut workers = Vec::from_iter(workers.iter().map(stats));
        let slow = [("m", "worker-2"), ("other", "worker-0")].map(|(model, worker)| SlowWorker {
            model: model.into(),
            worker: worker.into(),
            finding: String::new(),
        });
        judge("m", &mut workers, &slow);
        let conditions = workers.into_iter().map(|one| one.condition);
        Vec::from_iter(conditions.map(|one| one.map(|one| one.kind).unwrap_or_default()))
    }

    #[test]
    fn only_a_worker_that_stands_out_has_a_condition() {
        assert_eq!(kinds(&[("worker-0", 9), ("worker-1", 1)]), [OVERLOADED, ""]);
        assert_eq!(kinds(&[("worker-0", 9), ("worker-1", 5)]), ["", ""]);
        assert_eq!(kinds(&[("worker-0", 3), ("worker-2", 0)]), ["", SLOW]);
        assert_eq!(
            kinds(&[("prefill-0", 9), ("decode-0", 9)]),
            [OVERLOADED, ""]
        );
    }
}
