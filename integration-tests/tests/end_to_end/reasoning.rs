//! Tests the budget for reasoning, and stop strings beside it.

use crate::harness::*;
use crate::tools::{HERMES, serve};

fn thinker(flags: &str) -> Server {
    serve(&Sandbox::with(&tiny()), HERMES, "<think>", flags)
}

fn asking(changes: Value) -> Value {
    with(
        &with(&chat(user("Hello")), json!({"max_tokens": 80})),
        changes,
    )
}

fn reasoning(reply: &Value) -> &str {
    let reasoning = &reply["choices"][0]["message"]["reasoning_content"];
    reasoning.as_str().unwrap_or_default()
}

#[test]
fn a_budget_closes_the_reasoning_and_the_answer_follows() {
    let server = thinker("-speculate off");
    let start = server.generate(&asking(json!({"max_tokens": 20})));
    let body = asking(json!({"thinking_token_budget": 20}));
    let reply = server.generate(&body);
    assert_eq!(reasoning(&reply), reasoning(&start));
    assert!(text(&reply).len() > 40, "{reply}");
    assert_contains(string(&reply["jitllm"]["warnings"][0]), &["budget of 20"]);
    let drafting = thinker("-speculate ngram -draft-tokens 4");
    assert_eq!(drafting.generate(&body)["choices"], reply["choices"]);

    // A quarter of the reply's tokens.
    let by_effort = server.generate(&asking(json!({"reasoning_effort": "low"})));
    assert_eq!(by_effort["choices"], reply["choices"]);
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 20}});
    let message = server.post_to("/v1/messages", &asking(thinking)).ok();
    assert_eq!(message["content"][0]["thinking"], reasoning(&reply));
    assert_eq!(message["content"][1]["text"], text(&reply));
    let constrained = server.generate(&with_schema(&body, json!({"const": [7]})));
    assert_eq!(text(&constrained).parse::<Value>().unwrap(), json!([7]));
}

#[test]
fn an_effort_that_the_template_reads_has_no_budget() {
    let server = serve(
        &Sandbox::with(&tiny()),
        HERMES,
        "{{ reasoning_effort }}<think>",
        "",
    );
    let reply = server.generate(&asking(json!({"reasoning_effort": "low"})));
    assert_eq!(
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
        80
    );
}

#[test]
fn a_stop_string_applies_to_the_answer_and_not_to_the_reasoning() {
    let server = thinker("");
    let body = asking(json!({"thinking_token_budget": 30}));
    let whole = server.generate(&body);
    let stopped = server.generate(&with(&body, json!({"stop": [" ", "\n"]})));
    assert!(reasoning(&whole).contains(' ') && text(&whole).contains(' '));
    assert_eq!(reasoning(&stopped), reasoning(&whole));
    assert_eq!(Some(text(&stopped)), text(&whole).split([' ', '\n']).next());
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
    let at_marker = server.generate(&with(&body, json!({"stop": "</think>"})));
    assert_eq!(
        (reasoning(&at_marker), text(&at_marker)),
        (reasoning(&whole), "")
    );
}
