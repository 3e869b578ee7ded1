//! Tests the limits on what a client may send and hold, and the keep-alive of a silent stream.

use crate::harness::*;

#[test]
fn a_body_is_refused_for_its_size_or_shape_before_it_is_parsed() {
    let server = Server::tiny("");
    let head = format!(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n",
        1u64 << 40
    );
    Call::raw(&server.address, head.as_bytes())
        .reply()
        .error(413, &["32 MiB"]);
    let post = |body: String| server.call("POST /v1/completions", &[], body.as_bytes());
    post(format!(r#"{{"a": {}"#, "[".repeat(100_000))).error(400, &["nesting", "127"]);
    post(format!(r#"{{"prompt": [{}0]}}"#, "0,".repeat(1 << 22))).error(413, &["values"]);
    server
        .call("POST /jitllm/v1/reload", &[], &vec![b' '; 2 << 20])
        .error(413, &["1 MiB"]);
    server.generate(&greedy(format!(r#"\" {}"#, "[".repeat(200)), 1));
    for (field, value) in [
        ("stop", json!(vec!["a"; 65])),
        ("stop", json!("a".repeat(1025))),
        ("n", json!(129)),
    ] {
        server
            .post(&with(&greedy("The", 1), json!({field: value})))
            .error(400, &[field]);
    }
}

#[test]
fn a_bulky_request_has_low_priority_and_the_worker_that_it_starts_does_not() {
    let server = Sandbox::with(&tiny()).serve("");
    let bulky = with(
        &greedy("The", 4),
        json!({"metadata": {"notes": "a".repeat(2 << 20)}}),
    );
    let chunks = server.post(&streamed(&bulky)).chunks();
    assert_eq!(
        chunks.iter().map(text).collect::<String>(),
        text(&server.generate(&greedy("The", 4)))
    );
    let niceness = |pid: i32| {
        let of = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("stat"))
                .ok()?
                .rsplit_once(") ")?
                .1
                .split(' ')
                .nth(16)?
                .parse::<i32>()
                .ok()
        };
        std::fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .flatten()
            .filter_map(of)
            .max()
    };
    assert!(niceness(server.process.pid()) > niceness(server.worker_pid()));
}

#[test]
fn connections_are_bounded_and_slow_headers_lose_theirs() {
    let server = Server::tiny("-max-connections 3");
    let mut stream = server.post(&streamed(&endless()));
    let slow = [(); 2].map(|()| Call::raw(&server.address, b"GET /healthz HTTP/1.1\r\nHost: loc"));
    let refused = server.get("/healthz");
    assert_eq!(refused.header("retry-after"), Some("1"));
    refused.error(503, &["-max-connections"]);
    for call in slow {
        call.reply().error(408, &["headers", "10s"]);
    }
    wait_for(|| server.get("/healthz").status, |status| *status == 200);
    assert!((0..100).all(|_| stream.event().is_some_and(|chunk| chunk["error"].is_null())));
}

#[test]
fn a_silent_stream_gets_comments_unless_they_are_turned_off() {
    for (flags, has_comments) in [("-keep-alive 10ms", true), ("-keep-alive 0", false)] {
        let server = Server::tiny(&format!("-max-batch-tokens 1 {flags}"));
        let worker = server.worker_pid();
        let mut stream = server.post(&streamed(&greedy(ids(1, 2000), 1)));
        let frozen = Frozen::new(worker);
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(frozen);
        while stream.event().is_some() {}
        assert_eq!(
            (stream.comments > 0, stream.header("x-accel-buffering")),
            (has_comments, Some("no"))
        );
    }
}

#[test]
fn a_stream_that_waits_behind_a_proxy_gets_its_headers_and_a_direct_one_its_status() {
    let server = Server::tiny("-keep-alive 20ms -queue-timeout 3s");
    let body = streamed(&greedy("The", 4));
    let proxied = || {
        let reply = server.call(
            "POST /v1/completions",
            &["Via: 1.1 proxy"],
            body.to_string().as_bytes(),
        );
        assert_eq!(
            (reply.status, reply.header("x-accel-buffering")),
            (200, Some("no"))
        );
        reply
    };
    let frozen = Frozen::new(server.worker_pid());
    let direct = server.send("direct", &body);
    let mut refused = proxied();
    assert_eq!(refused.event().unwrap()["error"]["code"], "queue_timeout");
    assert!(refused.comments > 0 && refused.event().is_none());
    direct.reply().error(429, &["-queue-timeout"]);

    let served = proxied();
    drop(frozen);
    assert_eq!(
        served.chunks().iter().map(text).collect::<String>(),
        text(&server.generate(&greedy("The", 4)))
    );
}

#[test]
fn an_object_may_have_as_many_optional_properties_as_the_limit_says() {
    let server = Server::tiny("");
    let ask = |count: usize| {
        let properties: serde_json::Map<_, _> = (0..count)
            .map(|index| (format!("p{index}"), json!({"type": "string"})))
            .collect();
        server.post(&with_schema(
            &greedy("The", 8),
            json!({"type": "object", "properties": properties}),
        ))
    };
    assert!(text(&ask(500).ok()).starts_with('{'));
    ask(501).error(400, &["500"]);
    server
        .post(&with_schema(&greedy("The", 8), json!({"$ref": "#"})))
        .error(400, &["no value"]);
}
