//! Tests `diagnose` on a real incident, and on the logs that `scripts/drill` recorded.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::harness::*;

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
                     {{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n";

/// Four bursts of six chats with one system prompt.
fn traffic(server: &Server, seed: usize) -> Value {
    let system = json!({
        "role": "system",
        "content": "the little dog and the big cat went home. ".repeat(24),
    });
    let ask = |number: usize| {
        with(
            &chat(json!([system, {"role": "user", "content": format!("{seed}{number}?")}])),
            json!({"max_tokens": 3}),
        )
    };
    for burst in 0..4 {
        let calls: Vec<_> = (0..6)
            .map(|one| server.send("chat", &ask(6 * burst + one)))
            .collect();
        for call in calls {
            call.reply().ok();
        }
    }
    server.cli("diagnose -json").json()
}

/// A server whose new template has put the time on the first line, and a tool's schema after it.
pub fn in_an_incident() -> (Server, Value) {
    let sandbox = Sandbox::with(&deep());
    let flags = format!(
        "-load tiny -chat-template chat.jinja -state state -kv-mem {}",
        sandbox.kv_bytes(1536)
    );
    fs::write(sandbox.path("chat.jinja"), TURNS).unwrap();
    sandbox
        .run("jitllm template check models/tiny.jlm -chat-template chat.jinja -lock lock -update")
        .ok();
    let before = sandbox.serve(&flags);
    assert_eq!(traffic(&before, 1)["cause"], "too_few_requests");
    before.stop();

    let schema = r#"{"name": "look up", "type": "a tree"} "#.repeat(12);
    fs::write(
        sandbox.path("chat.jinja"),
        format!("The time is {{{{ strftime_now('%H:%M:%S.%f') }}}}\n{schema}\n{TURNS}"),
    )
    .unwrap();
    let server = sandbox.serve(&flags);
    let diagnosis = traffic(&server, 2);
    (server, diagnosis)
}

#[test]
fn a_template_that_breaks_the_prefix_cache_is_named_and_its_rollback_confirmed() {
    let (server, found) = in_an_incident();
    let role = |start: &str| {
        &list(&found["evidence"])
            .iter()
            .find(|one| string(&one["signal"]).starts_with(start))
            .unwrap()["role"]
    };
    assert_eq!(
        [&found["symptom"], &found["cause"]],
        ["ttft", "prefix_cache_broken"],
        "{found:#}"
    );
    let roles = [
        "prefix hit",
        "queue ms",
        "KV usage",
        "prompt tokens",
        "batch settings",
    ]
    .map(role);
    assert_eq!(
        roles,
        ["cause", "symptom", "symptom", "symptom", "ruled_out"],
        "{found:#}"
    );
    assert!(
        list(&found["changes"])
            .iter()
            .any(|change| change["kind"] == "template")
    );
    assert_contains(
        string(&found["next"]),
        &["at token", "in template", "new chat template"],
    );
    assert_eq!(
        server
            .sandbox
            .run("jitllm-cli diagnose -state state -json")
            .json(),
        found
    );
    server.process.wait_for_log("changes every second");
    server
        .sandbox
        .run("jitllm template check models/tiny.jlm -chat-template chat.jinja -lock lock")
        .fails(1, &["prefix cache"]);

    fs::write(server.sandbox.path("chat.jinja"), TURNS).unwrap();
    server.cli("reload").ok();
    let after = traffic(&server, 3);
    assert_eq!(
        after["recovery"]["cause"], "prefix_cache_broken",
        "{after:#}"
    );
    // Whether times are back at their baseline depends on what else this machine is doing.
    let signals = list(&after["recovery"]["signals"]);
    assert!(
        signals
            .iter()
            .filter(|one| ["prefix hit rate", "KV usage"].contains(&string(&one["signal"])))
            .map(|one| &one["recovered"])
            .eq([true, true])
    );
    assert_contains(
        &server.cli("diagnose").ok(),
        &["since prefix_cache_broken", "recovered"],
    );
}

fn serve_keys(sandbox: &Sandbox) -> Server {
    let keys: String = (1..=3)
        .map(|key| format!("secret-{key} label=key-{key}\n"))
        .collect();
    fs::write(sandbox.path("keys"), keys).unwrap();
    let sandbox = sandbox.env("JITLLM_ADMIN_KEY", "operator");
    sandbox.serve("-load tiny -state state -api-key-file keys")
}

/// A server of three keys, of which the second has begun to send long prompts.
pub fn with_a_guilty_key() -> Server {
    let server = serve_keys(&Sandbox::with(&deep()));
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..50 {
        let send = |key| {
            let len = if key == 2 && round >= 25 { 400 } else { 16 };
            let prompt: Vec<_> = (0..len).map(|_| rng.u32(260..380)).collect();
            let body =
                json!({"model": "tiny", "prompt": prompt, "max_tokens": 3, "ignore_eos": true});
            let header = format!("x-api-key: secret-{key}");
            let route = "POST /v1/completions";
            Call::send(
                &server.address,
                route,
                &[&header],
                body.to_string().as_bytes(),
            )
        };
        for call in [1, 2, 3].map(send) {
            call.reply().ok();
        }
    }
    server
}

#[test]
fn a_guilty_key_is_named_by_the_command_and_after_a_restart_by_the_metrics() {
    let server = with_a_guilty_key();
    let found = server.cli("diagnose -json").json();
    let cause = json!({"cause": "longer_prompts", "scope": {"key": "key-2"}});
    assert_eq!(found, with(&found, cause.clone()));
    assert_eq!(found["causes"][0], with(&found["causes"][0], cause));
    assert_eq!(found["onset"], "step");

    let check = server.cli("diagnose -check");
    check.fails(1, &["longer_prompts", "key key-2"]);
    let text = check.stdout();
    let lines = text.lines().take(5);
    let starts: Vec<_> = lines.filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(starts, ["symptom", "since", "for", "cause", "next"]);
    let innocent = server.cli("diagnose -key key-1 -json").json();
    assert_ne!(innocent["cause"], "longer_prompts");
    let elsewhere = server.cli("diagnose -check -route /v1/messages -json");
    assert_eq!(elsewhere.json()["cause"], "too_few_requests");

    let sandbox = server.sandbox.clone();
    server.stop();
    let server = serve_keys(&sandbox);
    server.process.wait_for_log("Cause: longer_prompts");
    assert_contains(
        &server.get("/metrics").text(),
        &[
            "jitllm_incident{cause=\"longer_prompts\"} 1",
            "jitllm_incident{cause=\"paging\"} 0",
            "key=\"key-2\",verdict=\"",
        ],
    );
}

#[test]
fn a_canary_with_a_bad_template_is_named_with_its_reload_and_fails_the_comparison() {
    let sandbox = Sandbox::with(&deep());
    fs::write(sandbox.path("good.jinja"), TURNS).unwrap();
    let clock = "{{ strftime_now('%f') }}";
    fs::write(sandbox.path("bad.jinja"), format!("{clock}{TURNS}")).unwrap();
    let entry = |id: &str, template: &str| {
        format!("[models.{id}]\nfile = \"models/tiny.jlm\"\nchat-template = \"{template}.jinja\"\n")
    };
    fs::write(sandbox.path("config.toml"), entry("stable", "good")).unwrap();
    let server = sandbox.serve("-config config.toml -state state -load stable");
    let system = "the little dog and the big cat went home. ".repeat(24);
    let ask = |model: &str, number: usize| {
        let messages = json!([
            {"role": "system", "content": system},
            {"role": "user", "content": format!("{number}?")},
        ]);
        server.generate(&with(
            &chat(messages),
            json!({"model": model, "max_tokens": 2}),
        ));
    };
    (0..40).for_each(|number| ask("stable", number));
    let both = entry("stable", "good") + &entry("canary", "bad");
    fs::write(sandbox.path("config.toml"), both).unwrap();
    server.cli("reload").ok();
    let too_early = server.cli("compare stable canary");
    too_early.fails(2, &["model canary had 0"]);
    for number in 40..160 {
        ask(if number % 4 == 0 { "canary" } else { "stable" }, number);
    }

    for line in ["diagnose -json", "diagnose -model canary -json"] {
        let found = server.cli(line).json();
        assert_eq!(found["cause"], "prefix_cache_broken", "{found:#}");
        assert_eq!(found["scope"], json!({"model": "canary"}));
        assert_eq!(found["changes"][0]["kind"], "model_added");
        assert_contains(string(&found["next"]), &["reload that added canary"]);
    }
    let comparison = server.cli("compare stable canary");
    comparison.fails(1, &["model canary is worse than model stable"]);
    assert_contains(&comparison.stdout(), &["prefix_cache_broken"]);
    let stored = sandbox.run("jitllm-cli compare stable canary -state state");
    stored.fails(1, &["is worse"]);
}

#[test]
fn a_slow_upload_is_not_counted_as_loading() {
    let server = Server::tiny("-load tiny");
    let body = json!({"model": "tiny", "prompt": "a", "max_tokens": 1}).to_string();
    let mut stream = TcpStream::connect(&server.address).unwrap();
    let head = "POST /v1/completions HTTP/1.0\r\nhost: localhost\r\ncontent-length:";
    write!(stream, "{head} {}\r\n\r\n", body.len()).unwrap();
    std::thread::sleep(Duration::from_secs(2));
    stream.write_all(body.as_bytes()).unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let reply: Value = serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap();
    let ms = |stage: &str| number(&reply["jitllm"][format!("{stage}_ms")]);
    assert!(
        ms("upload") > 1000.0 && ms("load") < ms("upload"),
        "{reply}"
    );
    let stages = ["upload", "load", "tokenize", "queued", "prefill", "decode"];
    assert!((stages.map(ms).iter().sum::<f64>() - ms("total")).abs() < 0.01);
}

/// Never record these again without keeping one: they also stand for the logs that users have
/// stored.
#[test]
fn the_recorded_drills_get_their_verdicts() {
    let sandbox = Sandbox::new();
    fs::write(
        sandbox.path("drills.tar.gz"),
        include_bytes!("../../stored/drills-1.tar.gz"),
    )
    .unwrap();
    sandbox.run("tar -xzf drills.tar.gz -C models").ok();
    let mut causes = 0;
    let mut quiet = 0;
    for name in fs::read_dir(sandbox.path("models"))
        .unwrap()
        .map(|folder| folder.unwrap().file_name().into_string().unwrap())
    {
        let found = sandbox
            .run(&format!("jitllm-cli diagnose -state models/{name} -json"))
            .json();
        match name.split('-').next().unwrap() {
            "none" => quiet += usize::from(found["cause"] == "none"),
            cause => {
                assert_eq!(found["cause"], cause, "{found:#}");
                causes += 1;
            }
        }
    }
    assert!(
        causes == 14 && quiet >= 19,
        "{causes} causes, {quiet} quiet"
    );
}
