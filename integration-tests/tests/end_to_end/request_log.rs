//! The request log, what replies say of the prefix cache, replays and spans.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use crate::harness::*;

fn logged(server: &Server, count: usize) -> Vec<Value> {
    let look = || list(&server.get("/jitllm/v1/history").ok()["requests"]).to_vec();
    wait_for(look, |records| records.len() == count)
}

#[test]
fn every_ending_is_logged_without_any_text_and_outlasts_a_restart() {
    let server = Server::tiny("-state state -max-queue 1");
    server
        .send("good", &streamed(&greedy("Secret garden", 5)))
        .reply()
        .chunks();
    server
        .send(
            "bad",
            &with(&greedy("The", 5), json!({"temperature": "Secret"})),
        )
        .reply();
    let left = server.send_until("left", &endless(), "decode");
    server.send("busy", &greedy("The", 5)).reply();
    drop(left);
    server.idle_stats();
    let killed = server.send_until("killed", &endless(), "decode");
    // The next worker then has nothing to go on with.
    fs::rename(
        server.sandbox.path("models/tiny.jlm"),
        server.sandbox.path("away"),
    )
    .unwrap();
    signal(server.worker_pid(), Signal::SIGKILL);
    killed.reply();
    fs::rename(
        server.sandbox.path("away"),
        server.sandbox.path("models/tiny.jlm"),
    )
    .unwrap();
    logged(&server, 5);
    let sandbox = server.sandbox.clone();
    server.stop();

    let server = sandbox.serve("-state state -max-queue 2 -load tiny");
    let record = |id: &str| server.cli(&format!("requests {id} -json")).json()["ended"][0].take();
    let outcomes = ["good", "bad", "left", "busy", "killed"].map(|id| record(id)["outcome"].take());
    assert_eq!(
        outcomes,
        ["completed", "refused", "cancelled", "refused", "failed"]
    );
    let good = record("good");
    assert!(
        good["generated_tokens"] == 5
            && number(&good["ttft_ms"]) <= number(&good["first_flush_ms"])
    );
    assert!(
        !fs::read_to_string(sandbox.path("state/requests.jsonl"))
            .unwrap()
            .contains("Secret")
    );
    let history = server.get("/jitllm/v1/history").ok();
    let kinds: Vec<_> = list(&history["changes"])
        .iter()
        .map(|change| string(&change["kind"]))
        .collect();
    assert_eq!(kinds, ["start", "worker_restart", "start", "flags"]);
}

#[test]
fn a_full_disk_does_not_stop_serving() {
    let sandbox = Sandbox::with(&tiny());
    fs::create_dir(sandbox.path("state")).unwrap();
    std::os::unix::fs::symlink("/dev/full", sandbox.path("state/requests.jsonl")).unwrap();
    let server = sandbox.serve("-state state");
    server.generate(&greedy("The", 2));
    server.process.wait_for_log("cannot write the request log");
    server.generate(&greedy("The", 2));
}

#[test]
fn a_reply_says_where_reuse_ended() {
    let sandbox = Sandbox::with(&tiny());
    let server = sandbox.serve(&format!("-kv-mem {}", sandbox.kv_bytes(256)));
    let cache = |body: Value| server.generate(&body)["jitllm"]["prefix_cache"].take();
    let story = "the little dog and the big cat went home. ".repeat(6);
    let asking = |name: &str| {
        chat(
            json!([{"role": "system", "content": "Be good."}, {"role": "user", "content": format!("{name} said {story}")}]),
        )
    };
    assert_eq!(cache(asking("mom"))["ended"], "cold");
    assert_eq!(cache(asking("mom"))["ended"], "extended");
    let diverged = cache(asking("mom and a friend"));
    assert!(
        diverged["ended"] == "diverged"
            && diverged["in"] == "messages[1]"
            && number(&diverged["repeated_tokens"]) > 60.0,
        "{diverged}"
    );
    cache(greedy(ids(1, 250), 1));
    assert_eq!(cache(asking("mom"))["ended"], "evicted");
    assert_eq!(
        sandbox.serve("-no-prefix-cache").generate(&asking("mom"))["jitllm"]["prefix_cache"]["ended"],
        "off"
    );
}

#[test]
fn a_replay_has_the_lengths_and_shared_starts_of_its_log() {
    let first = Server::tiny("-state state");
    for (own, outputs) in [(1, 3), (2, 7), (3, 2)] {
        first.generate(&greedy([ids(9, 40), ids(own, 10 * own)].concat(), outputs));
    }
    let shape = |record: &Value| {
        ["prompt_tokens", "generated_tokens", "restored_tokens"].map(|name| record[name].clone())
    };
    let expected: Vec<_> = logged(&first, 3).iter().map(shape).collect();
    let second = first.sandbox.serve("-state second");
    second
        .cli("loadtest -replay state -concurrency 1 -seed 1")
        .ok();
    // The first is the probe that loads the model.
    assert_eq!(
        logged(&second, 4)[1..]
            .iter()
            .map(shape)
            .collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn spans_join_the_callers_trace() {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server::tiny(&format!("-otlp http://{}", collector.local_addr().unwrap()));
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let parent = "00f067aa0ba902b7";
    for flags in ["00", "01"] {
        let header = format!("traceparent: 00-{trace}-{parent}-{flags}");
        server
            .call(
                "POST /v1/completions",
                &[&header],
                greedy("The", 3).to_string().as_bytes(),
            )
            .ok();
    }
    collector.set_nonblocking(true).unwrap();
    let mut socket = BufReader::new(wait_for(|| collector.accept(), Result::is_ok).unwrap().0);
    let head: Vec<_> = (&mut socket)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let mut body = vec![
        0;
        head.iter()
            .find_map(|line| line.strip_prefix("content-length: "))
            .unwrap()
            .parse()
            .unwrap()
    ];
    socket
        .read_exact(&mut body)
        .and_then(|()| {
            socket
                .get_mut()
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        })
        .unwrap();
    let export: Value = serde_json::from_slice(&body).unwrap();
    let [whole, stages @ ..] = list(&export["resourceSpans"][0]["scopeSpans"][0]["spans"]) else {
        panic!("{export}")
    };
    assert!(
        head[0].starts_with("POST /v1/traces")
            && whole["traceId"] == trace
            && whole["parentSpanId"] == parent
    );
    assert!(
        stages
            .iter()
            .all(|stage| stage["parentSpanId"] == whole["spanId"]),
        "only the sampled request is sent"
    );
    assert_eq!(
        stages
            .iter()
            .map(|stage| string(&stage["name"]))
            .collect::<Vec<_>>(),
        ["load", "tokenize", "queued", "prefill", "decode"]
    );
}
