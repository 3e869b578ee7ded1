//! Tests `diagnose` on a real incident, and on the logs that `scripts/drill` recorded.

use std::fs;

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
