//! Tests API keys, the refusal of foreign hosts and origins, and what must stay private.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

fn ask(server: &Server, key: &str, body: &Value) -> Call {
    let headers = [
        format!("Authorization: Bearer {key}"),
        format!("X-Request-Id: {}", key.len()),
    ];
    Call::send(
        &server.address,
        "POST /v1/completions",
        &[&headers[0], &headers[1]],
        body.to_string().as_bytes(),
    )
}

#[test]
fn each_route_needs_its_own_key_and_no_key_is_ever_shown() {
    let sandbox =
        Sandbox::with(&tiny()).env("JITLLM_API_KEY", "first-secret,second-secret label=two");
    fs::write(
        sandbox.path("admin"),
        "\u{feff}# The operators'\r\n  third-secret\r\n",
    )
    .unwrap();
    let server = sandbox.serve("-admin-key-file admin -state state");
    let body = greedy("The", 2);
    for open in ["/healthz", "/health", "/metrics", "/ui"] {
        assert_eq!(server.get(open).status, 200);
    }
    for closed in [
        "/v1/models",
        "/openapi.json",
        "/jitllm/v1/stats",
        "/jitllm/v1/history",
    ] {
        assert_eq!(
            server.get(closed).header("www-authenticate"),
            Some("Bearer")
        );
    }
    server.post(&body).error(401, &["Bearer"]);
    server
        .call("POST /tokenize", &[], &vec![b' '; 8 << 20])
        .error(401, &["API key"]);
    for wrong in ["first-secre", "first-secret2", "two", ""] {
        assert!(
            !ask(&server, wrong, &body)
                .reply()
                .error(401, &["key"])
                .to_string()
                .contains("secre")
        );
    }
    for key in ["first-secret", "second-secret", "third-secret"] {
        ask(&server, key, &body).reply().ok();
    }
    server
        .call("GET /v1/models", &["x-api-key: first-secret"], b"")
        .ok();
    assert_eq!(
        server.call("POST /v1/messages", &[], b"{}").error(401, &[])["type"],
        "authentication_error"
    );
    server.cli("stats").fails(1, &["-admin-key"]);
    let record = server.cli("requests 13 -json -admin-key-file admin").json()["ended"].take();
    assert!(
        list(&record)
            .iter()
            .any(|one| one["key"] == "two" && one["outcome"] == "completed"),
        "{record}"
    );
    server
        .cli("loadtest -requests 1 -prompt-tokens 4 -output-tokens 2")
        .ok();
    let files = fs::read_dir(sandbox.path("state"))
        .unwrap()
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    assert!(
        !files
            .chain([server.process.stderr(), server.get("/metrics").text()])
            .any(|text| text.contains("secre"))
    );

    sandbox
        .serve("")
        .cli("stats")
        .fails(1, &["has none", "-admin-key"]);
    let admin_only = sandbox.env("JITLLM_API_KEY", "").serve("-admin-key k");
    admin_only.generate(&body);
    admin_only
        .get("/jitllm/v1/stats")
        .error(401, &["admin key"]);
}

#[test]
fn a_server_does_not_start_open_by_accident() {
    let sandbox = Sandbox::new();
    for flags in ["-addr 0.0.0.0:0", "-addr 0.0.0.0:0 -admin-key k"] {
        sandbox.try_serve(flags).fails(2, &["-api-key", "-no-auth"]);
    }
    sandbox.try_serve("-api-key=").fails(2, &["empty"]);
    sandbox
        .try_serve("-api-key label=web")
        .fails(2, &["key is missing"]);
    assert_contains(
        &Sandbox::new()
            .env("JITLLM_API_KEY", "")
            .serve("")
            .process
            .stderr(),
        &["sets no key"],
    );
    sandbox
        .try_serve("-api-key-file keys")
        .fails(1, &["keys", "check the path"]);
    for (text, reason) in [
        ("# none\n", "no key"),
        ("good\nvery secret\n", "line 2"),
        ("secret max-requests=0", "max-requests"),
    ] {
        fs::write(sandbox.path("keys"), text).unwrap();
        let server = sandbox.try_serve("-api-key-file keys");
        server.fails(1, &[reason]);
        assert!(!server.stderr().contains("secret"));
    }
}

#[test]
fn reload_replaces_keys_and_their_caps_hold() {
    let sandbox = Sandbox::with(&tiny());
    let body = greedy("The", 2);
    let write = |text: &str| fs::write(sandbox.path("keys"), text).unwrap();
    write("old\ncapped label=batch max-requests=1 min-priority=5\n");
    let server = sandbox.serve("-api-key-file keys -admin-key k");
    let running = ask(&server, "capped", &streamed(&endless())).reply();
    let held = server.cli("requests -json -admin-key k").json()["requests"][0].take();
    assert!(held["priority"] == 5 && held["key"] == "batch");
    write("");
    server
        .cli("reload -admin-key k")
        .fails(1, &["nothing was changed", "no key"]);
    ask(&server, "old", &body).reply().ok();
    write("new\ncapped label=batch max-requests=1 min-priority=5\n");
    assert_contains(&server.cli("reload -admin-key k").ok(), &["keys changed"]);
    assert_eq!(
        ["old", "new"].map(|key| ask(&server, key, &body).reply().status),
        [401, 200]
    );
    ask(&server, "capped", &body)
        .reply()
        .error(429, &["batch", "max-requests"]);
    drop(running);
    let eager = with(&body, json!({"priority": -3}));
    let reply = wait_for(
        || serde_json::from_str::<Value>(&ask(&server, "capped", &eager).reply().text()).unwrap(),
        |reply| reply["error"].is_null(),
    );
    assert_contains(string(&reply["jitllm"]["warnings"][0]), &["priority", "5"]);
}

#[test]
fn each_key_has_its_own_prefix_cache_in_memory_and_on_disk() {
    let sandbox = Sandbox::with(&tiny());
    let body = greedy(ids(1, 100), 4);
    let flags = "-api-key a,b,c -kv-cache kv";
    let reuse = |server: &Server, key| {
        let reply = ask(server, key, &body).reply().ok();
        (
            restored(&reply),
            string(&reply["jitllm"]["prefix_cache"]["ended"]).to_owned(),
        )
    };
    let server = sandbox.serve(flags);
    let cold = (0, "cold".to_owned());
    let warm = (99, "extended".to_owned());
    assert_eq!(
        ["a", "b", "a"].map(|key| reuse(&server, key)),
        [cold.clone(), cold.clone(), warm.clone()]
    );
    server.stop();
    let server = sandbox.serve(flags);
    assert_eq!(["c", "b"].map(|key| reuse(&server, key)), [cold, warm]);
}

#[test]
fn foreign_hosts_and_origins_are_refused_until_they_are_allowed() {
    let server = Sandbox::new().serve("-allow-host LLM.example -allow-origin https://app.example/");
    let call = |headers: &[&str]| server.call("GET /v1/models", headers, b"");
    for host in [
        "evil.example",
        "localhost.evil.example",
        "127.0.0.1.evil.example:80",
        "llm.example.evil",
    ] {
        call(&[&format!("Host: {host}")]).error(403, &[host, "-allow-host"]);
    }
    for origin in [
        "https://evil.example",
        "null",
        "http://localhost:3000",
        "http://app.example",
    ] {
        call(&[&format!("Origin: {origin}")]).error(403, &[origin, "-allow-origin"]);
    }
    for host in [
        "localhost",
        "LOCALHOST:1",
        "[::1]:4242",
        "[::1]",
        "llm.example:443",
    ] {
        assert_eq!(
            call(&[&format!("Host: {host}"), &format!("Origin: http://{host}")]).status,
            200
        );
    }
    let page = "Origin: https://app.example";
    assert_eq!(
        call(&[page]).header("access-control-allow-origin"),
        Some("https://app.example")
    );
    let preflight = server.call(
        "OPTIONS /v1/completions",
        &[page, "Access-Control-Request-Headers: authorization"],
        b"",
    );
    assert_eq!(
        (
            preflight.status,
            preflight.header("access-control-allow-headers")
        ),
        (204, Some("authorization"))
    );
    server
        .call("POST /jitllm/v1/reload", &[page], b"")
        .error(403, &["web page"]);
}

#[test]
fn a_model_name_stays_in_its_folder_and_a_label_stays_text() {
    let server = Sandbox::with(&tiny()).serve("");
    let outside = server.sandbox.path("outside.jlm");
    fs::copy(server.sandbox.path("models/tiny.jlm"), &outside).unwrap();
    for name in [
        "../outside",
        "../outside.jlm",
        "./tiny",
        outside.to_str().unwrap(),
        "tiny\0",
    ] {
        server
            .post(&to(name, &greedy("The", 1)))
            .error(404, &["tiny"]);
    }
    server.get("/v1/models/..%2Foutside").error(404, &["tiny"]);
    fs::rename(outside, server.sandbox.path("models/a\"} 1\nb.jlm")).unwrap();
    server.generate(&to("a\"} 1\nb", &greedy("The", 1)));
    let metrics = server.get("/metrics").text();
    assert!(metrics.contains(r#"model="a\"} 1\nb""#) && !metrics.contains("outside"));
}

#[test]
fn sockets_state_and_the_disk_cache_are_private() {
    let sandbox = Sandbox::with(&tiny());
    let _pager = sandbox.pager("");
    let run = || {
        let server = sandbox.serve("-pager pager.sock -state state -kv-cache kv");
        server.generate(&greedy(ids(1, 40), 1));
        server.cli("models -disable tiny").ok();
        server.cli("models -enable tiny").ok();
        server.stop();
        assert_eq!(
            sandbox
                .run("find state kv pager.sock pager.sock.frames -perm /077")
                .ok(),
            ""
        );
    };
    run();
    fs::set_permissions(
        sandbox.path("state/requests.jsonl"),
        fs::Permissions::from_mode(0o644),
    )
    .unwrap();
    run();
}

#[test]
fn a_stray_comma_makes_no_key_without_a_word() {
    let sandbox = Sandbox::new();
    for setting in ["tokens-per-minute=60,000", "weight=1,5 label=web"] {
        let config = format!("api-key = \"secret {setting}\"");
        std::fs::write(sandbox.path("jitllm.toml"), config).unwrap();
        let refused = sandbox.try_serve("-config jitllm.toml");
        refused.fails(2, &["comma", "60000"]);
    }
    let keys = "one,weight=2\ntwo;max-requests=2\nthree, label=web\nfo,ur";
    std::fs::write(sandbox.path("keys"), keys).unwrap();
    let log = sandbox.serve("-api-key-file keys").process.stderr();
    assert_eq!(log.matches("goes on past a comma").count(), 3);
}

#[test]
fn a_short_key_after_a_released_setting_starts_with_a_warning() {
    let sandbox = Sandbox::new();
    for setting in ["max-requests=4", "min-priority=1", "label=7"] {
        let config = format!("api-key = \"secret {setting},123\"");
        std::fs::write(sandbox.path("jitllm.toml"), config).unwrap();
        let log = sandbox.serve("-config jitllm.toml").process.stderr();
        assert!(log.contains("a comma begins another key"), "{log}");
    }
}

#[test]
fn a_key_in_quotes_is_named_as_the_cause() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-api-key \"quoted\" -api-key plain -admin-key 'boss'");
    assert_contains(&server.process.stderr(), &["is in quotes"]);
    let ask = |key: &str| server.call("GET /v1/models", &[&format!("x-api-key: {key}")], b"");
    ask("\"quoted\"").ok();
    ask("quoted").error(401, &["server was given this key in quotes"]);
    ask("'plain'").error(401, &["was sent in quotes"]);
    ask("'other'").error(401, &["not known"]);
    server.cli("stats -admin-key boss").fails(1, &["in quotes"]);

    for line in ["\"secret label=web\"", "“secret”"] {
        std::fs::write(sandbox.path("keys"), line).unwrap();
        sandbox
            .try_serve("-api-key-file keys")
            .fails(1, &["line 1", "in quotes"]);
    }
}
