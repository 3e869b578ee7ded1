//! Tests what happens when a client disconnects or stops reading.

use crate::harness::*;

#[test]
fn a_client_that_leaves_in_any_stage_is_counted_once_and_frees_its_kv() {
    let server = Server::tiny("-max-batch 2");
    let mut left = 0;
    for stream in [false, true] {
        let leave = |body: Value, stage| {
            drop(server.send_until("leaver", &with(&body, json!({"stream": stream})), stage));
            wait_for(|| server.held("leaver"), Value::is_null);
        };
        let rival = server.send_until("rival", &with(&endless(), json!({"n": 2})), "decode");
        wait_for(|| server.stats(), |stats| stats["live"] == 2);
        leave(endless(), "queued");
        drop(rival);
        leave(greedy(ids(left, 200_000), 1), "prefill");
        leave(with(&endless(), json!({"n": 3})), "decode");
        left += 4;
        let stats = server.idle_stats();
        let counts = ["cancelled", "completed", "failed"]
            .map(|how| number(&stats[format!("requests_{how}")]));
        assert_eq!(counts, [left as f64, 0.0, 0.0]);
    }
}

#[test]
fn a_client_that_leaves_during_the_load_costs_no_step() {
    let server = Sandbox::with(&tiny()).serve("");
    let frozen = Frozen::new(server.pager_pid());
    drop(server.send_until("leaver", &endless(), "load"));
    wait_for(|| server.held("leaver"), Value::is_null);
    drop(frozen);
    let stats = server.idle_stats();
    assert_eq!(
        (&stats["requests_cancelled"], &stats["steps"]),
        (&json!(1), &json!(0))
    );
}

#[test]
fn a_client_that_stops_reading_gives_way_and_later_gets_the_same_tokens() {
    let server = Server::tiny("-max-batch 1");
    // Large chunks fill the socket's buffers soon.
    let body = with(
        &chat(user("hello")),
        json!({"max_tokens": null, "ignore_eos": true}),
    );
    let verbose = with(
        &body,
        json!({"logprobs": true, "top_logprobs": 20, "stream": true}),
    );
    let mut stream = server.send("slow", &verbose).reply();
    let around_another = || {
        let before = wait_for(
            || server.held("slow"),
            |request| request["stage"] == "paused",
        );
        // The batch has one place, so this can only finish while the stream is paused.
        server.generate(&greedy("The", 50));
        [before, server.held("slow")].map(|request| number(&request["generated_tokens"]) as usize)
    };
    let [paused_at, _] = wait_for(around_another, |[before, after]| before == after);

    let next = |_| stream.event().unwrap()["choices"][0]["token_ids"][0].clone();
    let tokens: Vec<_> = (0..paused_at + 100).map(next).collect();
    drop(stream);
    let unhindered = server.generate(&with(&body, json!({"max_tokens": tokens.len()})));
    assert_eq!(list(&unhindered["choices"][0]["token_ids"]), tokens);
    assert_eq!(server.idle_stats()["requests_cancelled"], 1);
}

#[test]
fn a_gateway_that_falls_behind_does_not_blame_its_client() {
    let server = Server::tiny("");
    let other = Server::tiny("");
    let body = with(&endless(), json!({"max_tokens": 2000}));
    let worker = Frozen::new(server.worker_pid());
    let call = server.send_until("prompt", &body, "queued");
    let gateway = Frozen::new(server.process.pid());
    drop(worker);
    // Meanwhile the first worker's reports pile up.
    let expected = other.generate(&body);
    drop(gateway);
    let reply = call.reply().ok();
    assert_eq!(
        (text(&reply), number(&reply["jitllm"]["client_stall_ms"])),
        (text(&expected), 0.0)
    );
}
