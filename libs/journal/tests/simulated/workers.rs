//! Models with several workers. Most of each key's requests stay on one, as for its cache.

use std::collections::HashMap;

use jitllm_journal::{Diagnosis, Record, Scope, diagnose};

use crate::server::{serve_stretched, time};
use crate::traffic::{Fault, Request};
use crate::{OF_LOAD, Run, check, mostly};

/// What befalls one worker when the incident begins.
#[derive(Clone, Copy)]
enum Trouble {
    Slower(f64),
    /// For three seconds in every five.
    Stops,
}

#[derive(Clone, Copy)]
enum Arrangement {
    Equal,
    Split,
}

struct Fleet {
    arrangement: Arrangement,
    troubled: Option<(&'static str, Trouble)>,
}

impl Fleet {
    fn healthy(arrangement: Arrangement) -> Self {
        Self {
            arrangement,
            troubled: None,
        }
    }

    fn serve(&self, run: &mut Run, worker: &str, requests: &[Request]) -> Vec<Record> {
        let trouble = self.troubled.filter(|(name, _)| *name == worker);
        let began_ms = 1e3 * run.began;
        let stretch = |now_ms: f64| match trouble.filter(|_| now_ms >= began_ms) {
            Some((_, Trouble::Slower(factor))) => (factor, 0.0),
            Some((_, Trouble::Stops)) => (1.0, (3000.0 - now_ms % 5000.0).max(0.0)),
            None => (1.0, 0.0),
        };
        let mut log = serve_stretched(requests, run.traffic.seconds, &mut run.rng, stretch);
        for record in &mut log {
            record.timings.worker = Some(worker.into());
        }
        log
    }

    /// A worker in trouble loses two thirds of its requests to the other.
    fn equal(&self, run: &mut Run, requests: Vec<Request>) -> Vec<Record> {
        let (second, first): (Vec<_>, Vec<_>) = requests.into_iter().partition(|request| {
            let is_shunned = self.troubled.is_some() && request.at > run.began;
            let is_second = (request.key % 2 == 1) == (run.rng.f64() < 0.9);
            is_second && (!is_shunned || run.rng.f64() < 0.33)
        });
        let first = self.serve(run, "worker-0", &first);
        [first, self.serve(run, "worker-1", &second)].concat()
    }

    fn split(&self, run: &mut Run, requests: Vec<Request>) -> Vec<Record> {
        let prompts = requests.iter().map(|one| Request { outputs: 1, ..*one });
        let prompts = self.serve(run, "prefill-0", &Vec::from_iter(prompts));
        let prompts = prompts.into_iter().map(|one| one.timings);
        let prompts: HashMap<_, _> = prompts.map(|one| (one.received_at, one)).collect();
        let handed_over = |request: &Request| {
            Some(Request {
                upload_ms: prompts.get(&time(request.at))?.ttft_ms,
                shared: request.prompt,
                is_reusable: true,
                ..*request
            })
        };
        let streams = Vec::from_iter(requests.iter().filter_map(handed_over));
        let mut log = self.serve(run, "decode-0", &streams);
        for timings in log.iter_mut().map(|record| &mut record.timings) {
            let prompt = &prompts[&timings.received_at];
            timings.handover_ms = timings.queued_ms + timings.prefill_ms;
            timings.prefill_ms = prompt.prefill_ms + timings.handover_ms;
            timings.upload_ms = prompt.upload_ms;
            timings.queued_ms = prompt.queued_ms;
            timings.restored_tokens = prompt.restored_tokens;
            timings.prefix_cache = prompt.prefix_cache.clone();
            timings.prefill_worker = prompt.worker.clone();
        }
        log
    }

    fn log(&self, run: &mut Run) -> Vec<Record> {
        let requests = run.traffic.requests(&mut run.rng);
        match self.arrangement {
            Arrangement::Equal => self.equal(run, requests),
            Arrangement::Split => self.split(run, requests),
        }
    }

    fn diagnose(&self, run: &mut Run) -> Diagnosis {
        diagnose(self.log(run), &run.changes, None)
    }
}

fn is_named(
    run: &mut Run,
    arrangement: Arrangement,
    worker: &'static str,
    trouble: Trouble,
) -> Result<(), String> {
    let fleet = Fleet {
        arrangement,
        troubled: Some((worker, trouble)),
    };
    let found = fleet.diagnose(run);
    let late = found.split.unwrap().duration_since(time(run.began));
    let is_own = |by: &str, value: &str| by == "worker" && value == worker;
    let is_right = found.cause == "slow_worker"
        && found.scope == Scope::of_worker(worker)
        && found.ongoing
        && found.slow_workers.len() == 1
        && found.groups.iter().any(|one| is_own(&one.by, &one.value))
        && late.as_secs_f64().abs() <= 300.0;
    check(is_right, &found)
}

#[test]
fn one_of_two_workers_slows_down_or_keeps_stopping() {
    mostly(|run| {
        let trouble = [Trouble::Slower(2.0), Trouble::Stops][run.rng.usize(..2)];
        is_named(run, Arrangement::Equal, "worker-1", trouble)
    });
}

#[test]
fn one_of_two_workers_has_always_been_slower() {
    mostly(|run| {
        run.began = 0.0;
        is_named(run, Arrangement::Equal, "worker-1", Trouble::Slower(2.0))
    });
}

#[test]
fn the_only_prefill_or_decode_worker_slows_down() {
    mostly(|run| {
        let worker = ["prefill-0", "decode-0"][run.rng.usize(..2)];
        is_named(run, Arrangement::Split, worker, Trouble::Slower(2.0))
    });
}

#[test]
fn all_traffic_surges_onto_one_worker() {
    mostly(|run| {
        run.traffic.seconds = run.began + 600.0;
        run.add(Fault::Flood, None);
        let requests = run.traffic.requests(&mut run.rng).into_iter();
        let (second, first): (Vec<_>, Vec<_>) = requests
            .partition(|request| run.rng.f64() < if request.at < run.began { 0.5 } else { 0.95 });
        let fleet = Fleet::healthy(Arrangement::Equal);
        let mut log = fleet.serve(run, "worker-0", &first);
        log.extend(fleet.serve(run, "worker-1", &second));
        let found = diagnose(log, &[], None);
        let is_right = OF_LOAD.contains(&&found.cause[..])
            && found.scope == Scope::of_worker("worker-1")
            && found.next.contains("worker-1 is overloaded");
        check(is_right, &found)
    });
}

#[test]
fn a_keys_cause_is_not_its_workers() {
    let faults = [
        Fault::LongerPrompts(2.5),
        Fault::LongerOutputs(2.0),
        Fault::BrokenPrefix,
        Fault::Flood,
    ];
    mostly(|run| {
        let fault = faults[run.rng.usize(..faults.len())];
        run.add(fault, Some(run.key));
        let found = Fleet::healthy(Arrangement::Equal).diagnose(run);
        let is_right = found.scope == run.key_scope() && found.slow_workers.is_empty();
        check(is_right, &found)
    });
}

#[test]
fn healthy_workers_raise_no_alarm() {
    mostly(|run| {
        let arrangement = [Arrangement::Equal, Arrangement::Split][run.rng.usize(..2)];
        let found = Fleet::healthy(arrangement).diagnose(run);
        check(!found.is_incident(), &found)
    });
}
