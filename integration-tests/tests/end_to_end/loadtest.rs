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
