//! One of a model's workers is slow or overloaded, and `diagnose`, `stats` and the metrics say which.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use crate::harness::*;
use crate::workers::{SPLIT, pid_of, worker_named};

/// A server on a made-up log, in whose second half the prefill worker takes three times as long.
pub fn with_a_slow_prefill_worker() -> Server {
    let sandbox = Sandbox::with(&tiny());
    let flags = format!("-load tiny -state state {SPLIT}");
    let now = jiff::Timestamp::now();
    let line = |number: u64| {
        let prefill_ms = if number < 60 { 102.0 } else { 302.0 };
        let record = json!({
            "model": "tiny",
            "route": "/v1/completions",
            "outcome": "completed",
            "request_id": format!("req-{number}"),
            "received_at": (now - Duration::from_secs(2 * (120 - number))).to_string(),
            "worker": "decode-0",
            "prefill_worker": "prefill-0",
            "prompt_tokens": 500,
            "generated_tokens": 11,
            "choices": 1,
            "batch_size": 1.0,
            "handover_ms": 2.0,
            "prefill_ms": prefill_ms,
            "ttft_ms": prefill_ms,
            "decode_ms": 100.0,
            "total_ms": prefill_ms + 100.0,
        });
        format!("{record}\n")
    };
    fs::create_dir_all(sandbox.path("state")).unwrap();
    let log = String::from_iter((0..120).map(line));
    fs::write(sandbox.path("state/requests.jsonl"), log).unwrap();
    let server = sandbox.serve(&flags);
    server.process.wait_for_log("Cause: slow_worker");
    server
}

#[test]
fn a_slow_worker_shows_in_stats_and_in_the_metrics() {
    let server = with_a_slow_prefill_worker();
    assert_contains(&server.cli("stats").ok(), &["SLOW: prompts take 3.0x"]);
    assert_contains(
        &server.get("/metrics").text(),
        &[
            "jitllm_worker_slow{model=\"tiny\",worker=\"prefill-0\"} 1",
            "jitllm_worker_slow{model=\"tiny\",worker=\"decode-0\"} 0",
            "jitllm_incident{cause=\"slow_worker\"} 1",
        ],
    );
    assert_contains(
        &server.cli("requests req-7").ok(),
        &["prefill-0, then decode-0 after a hand-over of 2.0 ms"],
    );
    let elsewhere = server.cli("diagnose -worker decode-9 -json").json();
    assert_eq!(elsewhere["cause"], "too_few_requests");
}

#[test]
fn a_worker_that_keeps_being_stopped_is_named() {
    let sandbox = Sandbox::with(&deep());
    let server = sandbox.serve("-load tiny -workers 2 -speculate off -state state");
    let pid = pid_of(&server, "worker-1");
    let is_done = AtomicBool::new(false);
    let found = scope(|threads| {
        threads.spawn(|| {
            while !is_done.load(Relaxed) {
                let frozen = Frozen::new(pid);
                sleep(Duration::from_millis(12));
                drop(frozen);
                sleep(Duration::from_millis(3));
            }
        });
        let mut seeds = 0..;
        let diagnose = || {
            for _ in 0..10 {
                let send = |seed| server.send("any", &greedy(ids(seed, 8), 24));
                for call in Vec::from_iter(seeds.by_ref().take(2).map(send)) {
                    call.reply().ok();
                }
            }
            server.cli("diagnose -json").json()
        };
        let _ends = Raise(&is_done);
        wait_for(diagnose, |found| found["scope"]["worker"].is_string())
    });
    assert_eq!(found["scope"]["worker"], "worker-1", "{found:#}");
    assert_eq!(found["slow_workers"][0]["worker"], "worker-1");
}

/// Sets the flag even if the test fails, so that the scope can end.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_prefill_worker_at_which_prompts_pile_up_is_overloaded() {
    let server = Server::tiny(&format!("-load tiny {SPLIT}"));
    let condition = |name| worker_named(&server, name)["condition"].take();
    let frozen = Frozen::new(pid_of(&server, "prefill-0"));
    let send = |seed| server.send("long", &greedy(ids(seed, 300), 2));
    let calls = Vec::from_iter((0..6).map(send));
    wait_for(|| condition("prefill-0"), |one| one["kind"] == "overloaded");
    assert!(condition("decode-0").is_null());
    drop(frozen);
    for call in calls {
        call.reply().ok();
    }
    wait_for(|| condition("prefill-0"), Value::is_null);
}
