//! Tests `jitllm template`, which checks that a chat template's prompts stay the same.

use std::fs;

use crate::harness::*;

#[test]
fn a_changed_prompt_fails_with_its_difference_and_a_date_only_warns() {
    let sandbox = Sandbox::with(&tiny());
    let check = |opening: &str, flags: &str| {
        fs::write(
            sandbox.path("t.jinja"),
            format!("{opening}{{% for m in messages %}}{{{{ m.content }}}}\n{{% endfor %}}"),
        )
        .unwrap();
        let process = sandbox.run(&format!(
            "jitllm template check models/tiny.jlm -chat-template t.jinja -lock lock {flags}"
        ));
        process.wait();
        process
    };
    let dated = "Today is {{ strftime_now('%d %B') }}. Be good. ";
    check(dated, "").fails(1, &["-update"]);
    check(dated, "-update").ok();
    assert_contains(&check(dated, "").ok(), &["warning", "every day", "matches"]);
    let changed = check(&dated.replace("good", "very good"), "");
    changed.fails(1, &["lock", "-update"]);
    assert_contains(
        &changed.stdout(),
        &["FAIL one turn", "- \"", "Be very good"],
    );
    check("{{ strftime_now('%H:%M') }}", "-update").fails(1, &["prefix cache"]);
    check(dated, "").ok();
}

/// Never write this lock again: it stands for those that users have stored.
#[test]
fn a_stored_lock_still_matches() {
    let sandbox = Sandbox::new();
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/stored");
    sandbox
        .run(&format!(
            "jitllm template check {stored}/version-1.jlm -lock {stored}/template-1.lock"
        ))
        .ok();
}

#[test]
fn a_rendered_request_has_the_tokens_that_the_server_gives_it() {
    let server = Server::tiny("");
    let expected = server.generate(&chat(
        json!([{"role": "system", "content": "Be good."}, {"role": "user", "content": "Hi"}]),
    ));
    for body in [
        json!({"system": "Be good.", "messages": user("Hi")}),
        json!({"instructions": "Be good.", "input": "Hi"}),
    ] {
        fs::write(server.sandbox.path("request.json"), body.to_string()).unwrap();
        let rendered = server
            .sandbox
            .run("jitllm template render -json models/tiny.jlm request.json")
            .json();
        assert_eq!(
            rendered["tokens"],
            expected["choices"][0]["prompt_token_ids"]
        );
    }
}
