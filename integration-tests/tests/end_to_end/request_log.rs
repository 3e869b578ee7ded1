//! Tests the request log and its replay, what replies say of the prefix cache, and exported spans.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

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
        chat(json!([
            {"role": "system", "content": "Be good."},
            {"role": "user", "content": format!("{name} said {story}")},
        ]))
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
    let reply = sandbox.serve("-no-prefix-cache").generate(&asking("mom"));
    assert_eq!(reply["jitllm"]["prefix_cache"]["ended"], "off");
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

/// One OTLP export, which the collector has read and not yet answered.
struct Export {
    socket: TcpStream,
    head: Vec<String>,
    body: Value,
}

impl Export {
    fn receive(collector: &TcpListener) -> Self {
        collector.set_nonblocking(true).unwrap();
        let (socket, _) = wait_for(|| collector.accept(), Result::is_ok).unwrap();
        let mut reader = BufReader::new(&socket);
        let head: Vec<_> = (&mut reader)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        let body = serde_json::from_slice(&body).unwrap();
        Self { socket, head, body }
    }

    fn spans(&self) -> &[Value] {
        list(&self.body["resourceSpans"][0]["scopeSpans"][0]["spans"])
    }

    fn answer(mut self, status: &str) {
        let reply = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        self.socket.write_all(reply.as_bytes()).unwrap();
    }
}

/// Answers exports until one request's last span has come, since a batch may end anywhere.
fn receive_trace(collector: &TcpListener, status: &str) -> Vec<Value> {
    let mut spans = Vec::<Value>::new();
    while spans.last().is_none_or(|span| span["name"] != "decode") {
        let export = Export::receive(collector);
        assert!(export.head[0].starts_with("POST /v1/traces"));
        assert_contains(
            &export.head.join("\n"),
            &["content-type: application/json", "x-team: a b"],
        );
        let sent = &export.body["resourceSpans"][0];
        assert_eq!(
            sent["resource"]["attributes"],
            json!([{"key": "service.name", "value": {"stringValue": "jitllm"}}])
        );
        assert_eq!(sent["scopeSpans"][0]["scope"]["name"], "jitllm");
        spans.extend_from_slice(export.spans());
        export.answer(status);
    }
    spans
}

fn traced_server() -> (Server, TcpListener) {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = collector.local_addr().unwrap();
    let server = Sandbox::with(&tiny())
        .env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b")
        .serve(&format!("-load tiny -otlp http://{address}"));
    (server, collector)
}

#[test]
fn spans_join_the_callers_trace() {
    let (server, collector) = traced_server();
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let parent = "00f067aa0ba902b7";
    let mut reply = Value::Null;
    for flags in ["00", "01"] {
        let header = format!("traceparent: 00-{trace}-{parent}-{flags}");
        let body = greedy("The", 3).to_string();
        reply = server
            .call("POST /v1/completions", &[&header], body.as_bytes())
            .ok();
    }
    let spans = receive_trace(&collector, "200 OK");
    let (whole, stages) = spans.split_first().unwrap();
    assert_eq!(whole["traceId"], trace);
    assert_eq!(whole["parentSpanId"], parent);
    assert_eq!(whole["name"], "POST /v1/completions");
    assert_eq!(whole["kind"], 2);
    let text = |key: &str, text: &str| json!({"key": key, "value": {"stringValue": text}});
    let count =
        |key: &str, count: &Value| json!({"key": key, "value": {"intValue": count.to_string()}});
    let timings = &reply["jitllm"];
    let attributes = [
        text("gen_ai.request.model", "tiny"),
        text("jitllm.request_id", string(&timings["request_id"])),
        text("jitllm.outcome", "completed"),
        count(
            "gen_ai.usage.input_tokens",
            &reply["usage"]["prompt_tokens"],
        ),
        count("gen_ai.usage.output_tokens", &json!(3)),
        count("jitllm.restored_tokens", &timings["restored_tokens"]),
    ];
    assert_eq!(
        list(&whole["attributes"]),
        attributes,
        "only the sampled request is sent"
    );

    let names: Vec<_> = stages.iter().map(|stage| string(&stage["name"])).collect();
    assert_eq!(names, ["load", "tokenize", "queued", "prefill", "decode"]);
    let nanoseconds = |time: &Value| string(time).parse::<u64>().unwrap();
    let mut start = nanoseconds(&whole["startTimeUnixNano"]);
    for (stage, name) in stages.iter().zip(names) {
        assert_eq!(stage["traceId"], trace);
        assert_eq!(stage["parentSpanId"], whole["spanId"]);
        assert_eq!(stage["kind"], 1);
        assert_eq!(nanoseconds(&stage["startTimeUnixNano"]), start);
        let end = nanoseconds(&stage["endTimeUnixNano"]);
        let ms = (end - start) as f64 / 1e6;
        assert!(
            (ms - number(&timings[format!("{name}_ms")])).abs() < 0.01,
            "{name}"
        );
        start = end;
    }
}

#[test]
fn a_silent_collector_holds_up_no_request_and_gets_the_queued_spans_at_exit() {
    let (server, collector) = traced_server();
    server.generate(&greedy("The", 3));
    // Until this export is answered, all later spans stay in the server's queue.
    let unanswered = Export::receive(&collector);
    server.send("last", &greedy("The", 3)).reply().ok();

    let worker = server.worker_pid();
    signal(server.process.pid(), Signal::SIGTERM);
    wait_for(|| is_running(worker), |running| !running);
    wait_for(|| TcpStream::connect(&server.address), Result::is_err).unwrap_err();
    unanswered.answer("200 OK");
    let is_last = |span: &Value| span["attributes"][1]["value"]["stringValue"] == "last";
    while !receive_trace(&collector, "200 OK").iter().any(is_last) {}
    server.process.ok();
}

#[test]
fn a_failing_collector_is_warned_of_once() {
    let (server, collector) = traced_server();
    for _ in 0..3 {
        server.generate(&greedy("The", 3));
        let spans = receive_trace(&collector, "503 Service Unavailable");
        assert_eq!(spans.len(), 6, "a batch that failed is not sent again");
        assert_eq!(spans[0]["parentSpanId"], "");
    }
    assert_contains(&server.process.wait_for_log("cannot send spans"), &["503"]);
    assert_eq!(
        server.process.stderr().matches("cannot send spans").count(),
        1
    );
}
