//! Tests what agents and their frameworks send, beyond what the SDKs' own examples do.

use std::io::Write;
use std::process::Stdio;

use crate::harness::*;
use crate::tools::{HERMES, serve};

fn with_tools(flags: &str) -> Server {
    serve(&Sandbox::with(&tiny()), HERMES, "", flags)
}

fn prompt_of(server: &Server, body: &Value) -> String {
    std::fs::write(server.sandbox.path("body.json"), body.to_string()).unwrap();
    let render = "jitllm template render -chat-template template.jinja models/tiny.jlm body.json";
    server.sandbox.run(render).ok()
}

fn warnings(reply: &Value) -> String {
    reply["jitllm"]["warnings"].to_string()
}

#[test]
fn a_namespace_offers_its_functions_and_a_call_names_it() {
    let server = with_tools("");
    let read = json!({"type": "function", "name": "read", "parameters": {"properties": {}}});
    let space = |name| json!({"type": "namespace", "name": name, "description": "Of disks.", "tools": [read]});
    let mut body = json!({
        "model": "tiny",
        "input": "Hello",
        "tools": [space("files"), space("web")],
        "tool_choice": {"type": "function", "name": "read", "namespace": "web"},
    });
    let call = server.post_to("/v1/responses", &body).ok()["output"][0].take();
    assert!(
        call["name"] == "read" && call["namespace"] == "web",
        "{call}"
    );
    body["input"] = json!([call, {"type": "function_call_output", "call_id": "c", "output": "x"}]);
    let prompt = prompt_of(&server, &body);
    assert_contains(
        &prompt,
        &["files__read", "Of disks.", r#"web__read", "arguments""#],
    );
}

#[test]
fn a_responses_stream_has_an_event_for_an_overflow_and_for_a_silence() {
    let server = Server::tiny("-max-seq 64 -keep-alive 20ms");
    let asking = |text: &str| json!({"model": "tiny", "input": text, "stream": true, "max_output_tokens": 2});
    let long = asking(&"word ".repeat(100));
    let events = server.post_to("/v1/responses", &long).events();
    assert_eq!(events[0]["type"], "response.created");
    assert_eq!(events[1]["type"], "response.failed");
    assert_eq!(
        events[1]["response"]["error"]["code"],
        "context_length_exceeded"
    );
    let as_sdk = ["Accept: application/json"];
    server
        .call("POST /v1/responses", &as_sdk, long.to_string().as_bytes())
        .error(400, &["maximum context length"]);

    let frozen = Frozen::new(server.worker_pid());
    let short = asking("Hi").to_string();
    let mut reply = server.call("POST /v1/responses", &["Via: a"], short.as_bytes());
    let kinds = [(); 3].map(|()| reply.event().unwrap()["type"].take());
    assert_eq!(
        kinds,
        [
            "response.created",
            "response.in_progress",
            "response.in_progress"
        ]
    );
    drop(frozen);
    let rest = reply.events();
    assert!(rest.iter().all(|event| event["type"] != "response.created"));
    assert_eq!(rest.last().unwrap()["type"], "response.incomplete");
}

#[test]
fn every_part_of_a_tool_result_reaches_the_model_as_text() {
    let server = with_tools("");
    let result = json!([
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}},
        {"type": "document", "title": "Tides", "source": {"type": "text", "data": "high at noon"}},
        {"type": "search_result", "source": "s", "title": "t", "content": [{"type": "text", "text": "low at six"}]},
        {"type": "tool_reference", "tool_name": "late"},
    ]);
    let body = json!({
        "model": "tiny",
        "max_tokens": 1,
        "tools": [{"name": "search"}, {"name": "late", "description": "Comes late.", "defer_loading": true}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "search"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
        ],
    });
    let prompt = prompt_of(&server, &body);
    let (listed, turns) = prompt.split_once("Call like").unwrap();
    assert!(!listed.contains("late"), "{listed}");
    assert_contains(
        turns,
        &[
            "[image left out",
            "Tides\nhigh at noon",
            "low at six",
            "Comes late.",
        ],
    );
    let reply = server.post_to("/v1/messages", &body).ok();
    assert_contains(
        &warnings(&reply),
        &["image in `messages[1].content[0].content[0]`"],
    );

    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let reply = server.generate(&chat(json!([{"role": "tool", "content": image}])));
    assert_contains(&warnings(&reply), &["became a note"]);
    let output = json!({"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]});
    let body = json!({"model": "tiny", "input": [output], "max_output_tokens": 1});
    assert_contains(
        &warnings(&server.post_to("/v1/responses", &body).ok()),
        &["became a note"],
    );
}

#[test]
fn a_thinking_part_in_a_chat_is_that_turns_reasoning() {
    let sandbox = Sandbox::with(&tiny());
    let template = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}";
    std::fs::write(sandbox.path("template.jinja"), template).unwrap();
    let server = sandbox.serve("-chat-template template.jinja");
    let prompt = |turn: Value| {
        let turn = with(&turn, json!({"role": "assistant"}));
        server.generate(&chat(json!([turn])))["choices"][0]["prompt_token_ids"].take()
    };
    let expected = prompt(json!({"reasoning_content": "hm", "content": "Yes"}));
    assert_ne!(expected, prompt(json!({"content": "Yes"})));
    for thinking in [json!("hm"), json!([{"type": "text", "text": "hm"}])] {
        let parts =
            json!([{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Yes"}]);
        assert_eq!(prompt(json!({"content": parts})), expected);
    }
}

#[test]
fn llama_cpps_spellings_mean_what_they_do_there() {
    let server = Server::tiny("-max-seq 64");
    let tokens = |changes: Value| {
        let body = with(
            &with(&seeded("One", 0), json!({"max_tokens": null})),
            changes,
        );
        list(&server.generate(&body)["choices"][0]["token_ids"]).to_vec()
    };
    assert_eq!(tokens(json!({"n_predict": 3})).len(), 3);
    assert!(tokens(json!({"max_tokens": -1})).len() > 50);
    assert_ne!(tokens(json!({"seed": -1})), tokens(json!({"seed": -1})));
    let penalised = tokens(json!({"repeat_penalty": 9, "n_predict": -1}));
    assert_eq!(
        penalised,
        tokens(json!({"repetition_penalty": 9, "n_predict": -1}))
    );
    let unpenalised = tokens(json!({"repeat_penalty": 9, "repeat_last_n": 0, "n_predict": -1}));
    assert_eq!(unpenalised, tokens(json!({"n_predict": -1})));
    assert_ne!(unpenalised, penalised);
}

#[test]
fn anthropics_limits_fill_the_cache_and_name_the_context() {
    let server = Server::tiny("-max-seq 64");
    let ask = |text: &str, most: u32| {
        let body =
            json!({"model": "tiny", "messages": user(text), "max_tokens": most, "temperature": 0});
        server.post_to("/v1/messages", &body)
    };
    let filled = ask("Hello", 0).ok();
    assert!(filled["content"] == json!([]) && filled["usage"]["output_tokens"] == 0);
    assert_eq!(filled["stop_reason"], "max_tokens");
    let long = ask("Hello", 1000).ok();
    assert_eq!(long["usage"]["input_tokens"], 1);
    assert_eq!(long["stop_reason"], "model_context_window_exceeded");
    ask(&"the ".repeat(100), 1).error(400, &["prompt is too long: 1", " tokens > 63 maximum"]);
}

fn gzipped(bytes: Vec<u8>) -> Vec<u8> {
    let mut gzip = std::process::Command::new("gzip");
    let mut gzip = gzip
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = gzip.stdin.take().unwrap();
    std::thread::spawn(move || input.write_all(&bytes));
    gzip.wait_with_output().unwrap().stdout
}

/// A frame of one block that is stored as it is.
fn in_zstd_frame(bytes: &[u8]) -> Vec<u8> {
    let block_header = (bytes.len() as u32 * 8 + 1).to_le_bytes();
    [b"\x28\xb5\x2f\xfd\x00\x38", &block_header[..3], bytes].concat()
}

#[test]
fn a_body_may_be_compressed_or_hold_half_an_emoji() {
    let server = Server::tiny("");
    let send = |encoding: &str, bytes: &[u8]| {
        let header = format!("Content-Encoding: {encoding}");
        server.call("POST /v1/completions", &[&header], bytes)
    };
    let body = greedy("a\u{fffd}", 3).to_string();
    let expected = bits(&send("identity", body.as_bytes()).ok());
    let gzip = gzipped(body.clone().into());
    assert_eq!(bits(&send("gzip", &gzip).ok()), expected);
    assert_eq!(
        bits(&send("zstd", &in_zstd_frame(body.as_bytes())).ok()),
        expected
    );
    let cut = body.replace('\u{fffd}', r"\ud83d");
    assert_eq!(bits(&send("identity", cut.as_bytes()).ok()), expected);
    send("gzip", &gzipped(vec![b' '; 33 << 20])).error(413, &["32 MiB"]);
    send("br", &gzip).error(400, &["Content-Encoding", "br"]);
    send("gzip", body.as_bytes()).error(400, &["gzip"]);
}

#[test]
fn a_keyword_without_a_grammar_is_a_warning_unless_the_tool_is_strict() {
    let server = with_tools("");
    let tags = json!({"type": "array", "uniqueItems": true, "items": {"const": 1}, "minItems": 2, "maxItems": 2});
    let parameters = json!({"properties": {"tags": tags}, "required": ["tags"]});
    let asking = |strict: bool| {
        let function = json!({"name": "label", "parameters": parameters, "strict": strict});
        let choice = json!({"type": "function", "function": {"name": "label"}});
        let changes =
            json!({"tools": [{"function": function}], "tool_choice": choice, "max_tokens": 400});
        server.post(&with(&chat(user("Hello")), changes))
    };
    let named = ["`label`", "`uniqueItems` at #/properties/tags"];
    let reply = asking(false).ok();
    assert_contains(&warnings(&reply), &named);
    let arguments = &reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"];
    assert_eq!(
        string(arguments).parse::<Value>().unwrap(),
        json!({"tags": [1, 1]})
    );
    assert_eq!(asking(true).error(400, &named)["code"], "invalid_schema");
}

#[test]
fn the_list_of_models_reads_a_file_only_when_it_has_changed() {
    let sandbox = Sandbox::with(&tiny());
    let server = sandbox.serve("");
    let context = || server.get("/v1/models").ok()["data"][0]["max_model_len"].take();
    let bytes_read = || {
        let counters = std::fs::read_to_string(format!("/proc/{}/io", server.process.pid()));
        counters
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let before = bytes_read();
    assert_eq!(context(), 1 << 18);
    let after_first = bytes_read();
    assert_eq!(context(), 1 << 18);
    assert!(2 * (bytes_read() - after_first) < after_first - before);
    sandbox.add(
        "tiny",
        &TinyModel {
            context: 99,
            ..tiny()
        },
    );
    assert_eq!(context(), 99);
    assert_eq!(server.get("/v1/models/tiny:latest").ok()["id"], "tiny");
    assert_eq!(server.get("/v1/models/hf.co/acme/tiny").ok()["id"], "tiny");
    assert_eq!(server.get("/").header("location"), Some("ui"));
}

#[test]
fn keep_alive_takes_the_place_of_idle_unload_until_the_next_request() {
    let server = Sandbox::with(&tiny()).serve("-idle-unload 1h");
    let expires_after = |keep_alive: Value| {
        let body = json!({"model": "tiny", "prompt": "Hi", "stream": false, "keep_alive": keep_alive, "options": {"num_predict": 1}});
        server.post_to("/api/generate", &body).ok();
        server.get("/api/ps").ok()["models"][0]["expires_at"].take()
    };
    let never = expires_after(json!(-1));
    let sooner = expires_after(json!("1h30m"));
    let configured = expires_after(Value::Null);
    assert!(string(&never) > "2100" && string(&never) > string(&sooner));
    assert!(string(&sooner) > string(&configured));
    expires_after(json!(0.05));
    wait_for(|| server.stats(), Value::is_null);
}
