//! Tests a key's `tokens-per-minute`, and the metrics of each key.

use std::fs;

use crate::harness::*;

fn serve(keys: &str) -> Server {
    let sandbox = Sandbox::with(&tiny());
    sandbox.add("other", &tiny());
    fs::write(sandbox.path("keys"), keys).unwrap();
    sandbox.serve("-load tiny -api-key-file keys -admin-key admin")
}

fn ask(server: &Server, key: &str, path: &str, body: &Value) -> Reply {
    let (route, header) = (format!("POST {path}"), format!("x-api-key: {key}"));
    server.call(&route, &[&header], body.to_string().as_bytes())
}

fn header_number(reply: &Reply, name: &str) -> u64 {
    reply.header(name).unwrap().parse().unwrap()
}

#[test]
fn a_key_in_debt_is_refused_on_every_route_and_model_and_after_a_reload() {
    let server = serve("slow tokens-per-minute=20\nfree");
    let complete = |key, body: &Value| ask(&server, key, "/v1/completions", body);
    let too_long = complete("slow", &greedy(ids(1, 21), 1));
    assert_eq!(too_long.header("x-should-retry"), Some("false"));
    too_long.error(429, &["21 prompt tokens", "tokens-per-minute"]);

    // The reply is not cut, and leaves a debt of ten minutes.
    let stream = complete("slow", &streamed(&greedy(ids(1, 20), 200)));
    assert_eq!(header_number(&stream, "x-ratelimit-limit-tokens"), 20);
    assert!(header_number(&stream, "x-ratelimit-remaining-tokens") < 20);
    assert_eq!(stream.chunks().len(), 200);

    fs::write(
        server.sandbox.path("keys"),
        "slow tokens-per-minute=21\nfree",
    )
    .unwrap();
    server.cli("reload -admin-key admin").ok();
    let body = json!({
        "model": "other", "messages": user("a"), "max_tokens": 1, "prompt": "a", "input": "a",
        "input_prefix": "a", "input_suffix": "a", "query": "a", "documents": ["a"],
    });
    let without = |names: &[&str]| {
        let nulls = names.iter().map(|name| (*name, Value::Null));
        with(&body, nulls.collect())
    };
    for (path, body) in [
        ("/v1/completions", without(&["documents"])),
        ("/v1/chat/completions", without(&["documents"])),
        ("/v1/messages", without(&["documents"])),
        (
            "/v1/responses",
            without(&["documents", "prompt", "max_tokens"]),
        ),
        ("/infill", without(&["documents"])),
        ("/v1/embeddings", body.clone()),
        ("/v1/rerank", body.clone()),
        ("/api/chat", body.clone()),
        ("/api/embed", body.clone()),
    ] {
        let reply = ask(&server, "slow", path, &body);
        assert_eq!(reply.status, 429, "{path}");
        assert!((300..=600).contains(&header_number(&reply, "retry-after")));
        assert_eq!(
            header_number(&reply, "anthropic-ratelimit-tokens-limit"),
            21
        );
        assert_eq!(
            header_number(&reply, "anthropic-ratelimit-tokens-remaining"),
            0
        );
        assert_contains(
            reply.header("x-ratelimit-reset-tokens").unwrap(),
            &["m", "s"],
        );
        assert_contains(
            reply.header("anthropic-ratelimit-tokens-reset").unwrap(),
            &["T", "Z"],
        );
        assert_contains(&reply.text(), &["tokens-per-minute"]);
    }
    let free = complete("free", &greedy("The", 1));
    assert_eq!(
        (free.status, free.header("x-ratelimit-limit-tokens")),
        (200, None)
    );
}

#[test]
fn each_key_has_series_of_its_own_and_the_others_have_no_key() {
    let server = serve("first label=web\nsecond label=batch");
    for (key, prompt, reply) in [("first", 10, 3), ("first", 20, 4), ("second", 5, 1)] {
        let body = greedy(ids(1, prompt), reply);
        ask(&server, key, "/v1/completions", &body).ok();
    }
    ask(&server, "second", "/v1/completions", &greedy([1 << 20], 1)).error(400, &[]);
    let expected = [
        r#"key_requests_total{model="tiny",key="web",outcome="completed"} 2"#,
        r#"key_requests_total{model="tiny",key="batch",outcome="refused"} 1"#,
        r#"key_tokens_total{model="tiny",key="web",kind="prompt"} 30"#,
        r#"key_tokens_total{model="tiny",key="web",kind="generated"} 7"#,
        r#"key_tokens_total{model="tiny",key="batch",kind="prompt"} 5"#,
        r#"key_time_to_first_token_seconds_count{model="tiny",key="web"} 2"#,
    ];
    let has_all = |text: &String| {
        expected
            .iter()
            .all(|line| text.contains(&format!("{line}\n")))
    };
    let text = wait_for(|| server.get("/metrics").text(), has_all);
    let mut with_key = text.lines().filter(|line| line.contains("key=\""));
    assert!(with_key.all(|line| line.starts_with("jitllm_key_")));
}
