//! Tests the table of errors, and that a refusal names the field at fault.

use crate::harness::*;

#[test]
fn a_field_that_will_not_run_gets_400_before_any_stream() {
    let server = Server::tiny("");
    let faults = json!([
        ["temperature", -1],
        ["temperature", "hot"],
        ["top_p", 1.5],
        ["max_tokens", 0],
        ["n", 0],
        ["seed", 0.5],
        ["logprobs", 99],
        ["stop", [1]],
        ["priority", "high"],
        ["model", null],
        ["prompt", null],
        ["prompt", []],
        ["prompt", [512]],
        ["prompt", [-1]],
        ["prompt", ["a", 1]],
        ["logit_bias", {"9999": 1}],
        ["echo", 1],
        ["presence_penalty", 3], ["tools", [{"type": "function"}]], ["response_format", "json"],
    ]);
    for fault in list(&faults) {
        let name = string(&fault[0]);
        let body = with(&greedy("The", 4), json!({name: fault[1], "stream": true}));
        assert_eq!(server.post(&body).error(400, &[name])["param"], name);
    }
    let image = user(json!([{"type": "image_url", "image_url": {"url": "data:,"}}]));
    server
        .post(&chat(image))
        .error(400, &["messages[0].content[0]", "image_url"]);
    server
        .post(&chat(json!([{"role": "narrator", "content": "hi"}])))
        .error(400, &["messages[0].role"]);
    server.post(&chat(json!([]))).error(400, &["messages"]);
    assert_eq!(server.idle_stats()["steps"], 0);
}

#[test]
fn every_other_error_has_the_same_shape() {
    let server = Sandbox::new().serve("");
    assert_eq!(server.get("/healthz").text(), "ok");
    server.get("/health").error(503, &["jitllm convert"]);
    server.sandbox.add("story", &tiny());
    server.get("/health").ok();
    server
        .post(&greedy("The", 1))
        .error(404, &["tiny", "story"]);
    server.get("/v1/models/tiny").error(404, &["tiny"]);
    server.get("/v2/nothing").error(404, &["/v2/nothing"]);
    server.get("/v1/completions").error(405, &["GET"]);
    for body in [&b""[..], b"{", b"[]", b"\xff"] {
        server
            .call("POST /v1/completions", &[], body)
            .error(400, &["JSON"]);
    }
    server
        .call("POST /v1/completions", &[], &vec![b' '; (32 << 20) + 1])
        .error(413, &["32 MiB"]);
}

#[test]
fn a_prompt_that_can_never_fit_gets_400_and_one_that_fits_runs_to_the_limit() {
    let sandbox = Sandbox::with(&tiny());
    for (flag, value) in [("-max-seq", 64), ("-kv-mem", sandbox.kv_bytes(64))] {
        let server = sandbox.serve(&format!("{flag} {value}"));
        let error = server
            .post(&greedy(ids(0, 70), 1))
            .error(400, &["70", "64", flag]);
        assert_eq!(error["code"], "context_length_exceeded");
        let reply = server.generate(&greedy(ids(0, 40), 64000));
        assert_eq!(reply["usage"]["completion_tokens"], 24);
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
        assert_contains(string(&reply["jitllm"]["warnings"][0]), &["max_tokens"]);
    }
}
