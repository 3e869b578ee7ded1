//! Tests the bound on the queue, and the order in which it is served.

use crate::harness::*;

#[track_caller]
fn assert_busy(reply: Reply, flag: &str) {
    assert!(reply.header("retry-after").unwrap().parse::<u32>().unwrap() >= 1);
    reply.error(429, &[flag]);
}

#[test]
fn ten_times_the_queue_is_served_or_refused_without_the_worker() {
    let server = Server::tiny("-max-queue 8 -max-batch 3");
    let frozen = Frozen::new(server.worker_pid());
    let calls: Vec<_> = (0..80)
        .map(|seed| server.send("load", &greedy(ids(seed, 20), 8)))
        .collect();
    wait_for(
        || server.stats(),
        |stats| stats["requests_refused"] == 72 && stats["requests_held"] == 8,
    );
    drop(frozen);
    let (served, refused): (Vec<_>, Vec<_>) = calls
        .into_iter()
        .map(Call::reply)
        .partition(|r| r.status == 200);
    for reply in refused {
        assert_busy(reply, "-max-queue");
    }
    let mut depths: Vec<_> = served
        .into_iter()
        .map(|reply| number(&reply.ok()["jitllm"]["queue_depth_on_entry"]) as u32)
        .collect();
    depths.sort_unstable();
    assert_eq!(depths, Vec::from_iter(0..8));
    assert_eq!(server.idle_stats()["requests_completed"], 8);
}

#[test]
fn a_request_that_waits_too_long_gets_429() {
    let server = Server::tiny("-queue-timeout 100ms");
    let frozen = Frozen::new(server.worker_pid());
    assert_busy(server.post(&streamed(&endless())), "-queue-timeout");
    drop(frozen);
    assert_eq!(server.idle_stats()["requests_refused"], 1);
}

#[test]
fn a_lower_priority_number_starts_first() {
    let server = Server::tiny("-max-batch 1");
    let mut running = server.send_until("running", &endless(), "decode");
    let queue = |id, priority| {
        server.send_until(
            id,
            &with(&endless(), json!({"priority": priority})),
            "queued",
        )
    };
    let late = queue("late", 5);
    let plain = queue("plain", 0);
    let urgent = queue("urgent", -5);
    for (id, call) in [("urgent", urgent), ("plain", plain), ("late", late)] {
        assert_eq!(server.held(id)["stage"], "queued");
        // The client before it leaves.
        drop(std::mem::replace(&mut running, call));
        wait_for(|| server.held(id), |request| request["stage"] == "decode");
    }
}

#[test]
fn a_short_prompt_does_not_wait_out_a_long_one() {
    let server = Server::tiny("");
    let _long = server.send_until("long", &greedy(ids(0, 200_000), 1), "prefill");
    server.generate(&greedy(ids(1, 10), 2));
    assert_eq!(server.held("long")["stage"], "prefill");
}
