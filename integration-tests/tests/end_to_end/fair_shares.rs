//! API keys share a model by their weights, and `-max-queue` counts choices and prompts.

use std::fs;

use crate::harness::*;

fn serve(flags: &str) -> Server {
    let sandbox = Sandbox::with(&tiny());
    fs::write(
        sandbox.path("keys"),
        "sk-light label=light\nsk-heavy label=heavy weight=3\n",
    )
    .unwrap();
    sandbox.serve(&format!(
        "-load tiny -speculate off -api-key-file keys -admin-key admin {flags}"
    ))
}

fn send(server: &Server, key: &str, body: &Value) -> Call {
    let header = format!("Authorization: Bearer sk-{key}");
    Call::send(
        &server.address,
        "POST /v1/completions",
        &[&header],
        body.to_string().as_bytes(),
    )
}

fn held(server: &Server) -> Vec<Value> {
    let admin = ["Authorization: Bearer admin"];
    list(&server.call("GET /jitllm/v1/requests", &admin, b"").ok()["requests"]).to_vec()
}

fn held_by(server: &Server, key: &str) -> Vec<Value> {
    held(server)
        .into_iter()
        .filter(|one| one["key"] == key)
        .collect()
}

/// Returns once the server holds them all.
fn flood(server: &Server, key: &str, count: usize) -> Vec<Call> {
    let body = |index| with(&endless(), json!({"prompt": ids(index, 8)}));
    let calls = (0..count)
        .map(|index| send(server, key, &body(index)))
        .collect();
    wait_for(|| held_by(server, key).len(), |held| *held == count);
    calls
}

#[test]
fn a_full_queue_refuses_the_key_that_is_over_its_share() {
    // In the second, every request of the flood has started, and none can be refused any more.
    for (flags, displaced) in [("-max-batch 2", 1), ("", 0)] {
        let server = serve(&format!("-max-queue 12 {flags}"));
        let _flood = flood(&server, "heavy", 12);
        let started =
            |held: &Vec<Value>| held.iter().filter(|one| one["stage"] == "decode").count();
        wait_for(
            || held_by(&server, "heavy"),
            |held| started(held) == 12 - 10 * displaced,
        );
        send(&server, "heavy", &endless())
            .reply()
            .error(429, &["-max-queue"]);
        send(&server, "light", &greedy(ids(99, 8), 4)).reply().ok();
        assert_eq!(held_by(&server, "heavy").len(), 12 - displaced);
    }
}

#[test]
fn two_keys_that_flood_get_tokens_by_their_weights() {
    for flags in ["", "-max-batch 4"] {
        let server = serve(flags);
        let _floods = ["light", "heavy"].map(|key| flood(&server, key, 60));
        let work = || {
            let held = held(&server);
            ["light", "heavy"].map(|key| {
                let own = held.iter().filter(|one| one["key"] == key);
                own.map(|one| number(&one["generated_tokens"])).sum::<f64>()
            })
        };
        let before = wait_for(work, |now| now[1] > 3000.0);
        let after = wait_for(work, |now| now[0] > before[0] + 3000.0);
        let ratio = (after[1] - before[1]) / (after[0] - before[0]);
        assert!((2.55..3.45).contains(&ratio), "{ratio} with `{flags}`");
    }
}

#[test]
fn the_queue_counts_choices_and_prompts() {
    let server = Server::tiny("-max-queue 6");
    let four = server.send_until("four", &with(&endless(), json!({"n": 4})), "decode");
    let short = |changes| server.post(&with(&greedy(ids(1, 4), 2), changes));
    short(json!({"n": 3})).error(429, &["4 of 6 choices", "room for 3", "-max-queue"]);
    short(json!({"prompt": ["a", "b", "c"]})).error(429, &["-max-queue"]);
    short(json!({"n": 2})).ok();
    drop(four);
    server.idle_stats();
    assert_eq!(list(&short(json!({"n": 20})).ok()["choices"]).len(), 20);
}

#[test]
fn requests_as_large_as_the_queue_get_past_small_ones_and_shut_out_no_key() {
    let sandbox = Sandbox::with(&tiny());
    let keys = ["a", "b", "c"].map(|key| format!("sk-{key} label={key}\n"));
    fs::write(sandbox.path("keys"), keys.concat()).unwrap();
    let server = sandbox.serve("-load tiny -api-key-file keys -admin-key admin -max-queue 8");
    let short = |n: usize| with(&greedy(ids(1, 4), 2), json!({"n": n}));
    let trickle = flood(&server, "c", 1);
    send(&server, "a", &short(20)).reply().ok();
    drop(trickle);
    wait_for(|| held(&server), Vec::is_empty);

    let large = streamed(&with(&endless(), json!({"n": 8})));
    let _running = ["a", "b"].map(|key| send(&server, key, &large).reply());
    assert_eq!(held(&server).len(), 2);
    send(&server, "c", &short(1)).reply().ok();
}
