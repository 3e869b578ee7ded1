//! Tests `jitllm-cli loadtest`.

use crate::harness::*;

const SIZES: &str = "-requests 12 -prompt-tokens 60 -output-tokens 5 -seed 1";

#[test]
fn it_sends_the_lengths_and_the_shared_prefix_that_are_asked() {
    let server = Server::tiny("");
    let report = server
        .cli(&format!(
            "loadtest {SIZES} -concurrency 4 -shared-prefix 40 -json"
        ))
        .json();
    let expected = json!({
        "completed": 12,
        "refused": 0,
        "failed": 0,
        "prompt_tokens": 720,
        "output_tokens": 60,
    });
    assert_eq!(report, with(&report, expected));
    assert!(
        (440.0..480.0).contains(&number(&report["cached_tokens"])),
        "{report}"
    );
    for side in ["client", "server"] {
        for time in ["ttft_ms", "itl_ms", "total_ms"] {
            assert!(
                ["p50", "p95", "p99"]
                    .map(|rank| number(&report[side][time][rank]))
                    .is_sorted()
            );
        }
    }
}

#[test]
fn it_chats_at_a_rate_and_prints_a_table() {
    let server = Server::tiny("");
    let table = server
        .cli(&format!("loadtest {SIZES} -rate 200 -chat"))
        .ok();
    assert_contains(
        &table,
        &[
            "12 completed, 0 refused, 0 failed",
            "client p50",
            "server p50",
            "ttft",
            "itl",
        ],
    );
}

#[test]
fn it_tells_refusals_from_failures() {
    let server = Server::tiny("-max-queue 1 -max-seq 50");
    server
        .cli(&format!("loadtest {SIZES}"))
        .fails(1, &["12 of 12", "context"]);
    server.idle_stats();
    let _frozen = Frozen::new(server.worker_pid());
    let _held = server.send_until("held", &endless(), "queued");
    assert_eq!(
        server.cli(&format!("loadtest {SIZES} -json")).json()["refused"],
        12
    );
}

#[test]
fn a_second_server_gets_the_same_traffic_and_none_of_the_keys() {
    let first = Server::tiny("-api-key own -admin-key operator -state state");
    let second = Server::tiny("-api-key own");
    let line = format!("loadtest {SIZES} -api-key own -compare {}", second.address);
    first.cli(&line).fails(1, &["-compare", "key"]);
    let both = first
        .cli(&format!("{line} -compare-api-key own -json"))
        .json();
    assert_contains(string(&both[1]["addr"]), &[&second.address]);
    for report in list(&both) {
        assert_eq!(report["prompt_tokens"], 720);
    }
}

#[test]
fn a_replay_takes_its_speed() {
    let server = Server::tiny("");
    let line = |second| {
        let time = format!("2026-01-31T14:05:{second:02}Z");
        json!({"model": "tiny", "received_at": time, "prompt_tokens": 5}).to_string() + "\n"
    };
    let log: String = (0..60).step_by(10).map(line).collect();
    std::fs::write(server.sandbox.path("log"), log).unwrap();
    let report = server.cli("loadtest -replay log -speed 50 -json").json();
    assert_eq!(report["completed"], 6);
    assert!((1.0..40.0).contains(&number(&report["seconds"])));
    server.cli("loadtest -speed 2").fails(2, &["-replay"]);
}

#[test]
fn a_sweep_finds_the_rate_at_which_the_queue_overflows() {
    let server = Server::tiny("-max-queue 4");
    let sizes = "-requests 30 -prompt-tokens 60 -output-tokens 5";
    let sweep = server
        .cli(&format!("loadtest {sizes} -sweep -slo ttft=1m -json"))
        .json();
    assert_contains(string(&sweep["limit"]), &["refused", "-max-queue"]);
    let steps = list(&sweep["steps"]);
    let is_found = |step: &&Value| step["rate"] == sweep["rate"];
    assert_eq!(steps.iter().rfind(is_found).unwrap()["meets"], true);

    let hopeless = server.cli(&format!("loadtest {sizes} -sweep -slo ttft=0.001ms"));
    hopeless.fails(1, &["no rate meets"]);
    assert_contains(&hopeless.stdout(), &["one request at a time"]);
    let missed = server.cli(&format!("loadtest {sizes} -slo total=0.001ms"));
    missed.fails(1, &["p95 total"]);
    server.cli("loadtest -sweep").fails(2, &["-slo"]);
    let unknown = server.cli("loadtest -sweep -slo speed=2s");
    unknown.fails(2, &["ttft=2s,itl=100ms"]);
}
