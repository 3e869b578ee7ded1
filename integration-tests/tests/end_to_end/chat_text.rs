//! Tests how a chat becomes a prompt: its BOS, its template's file, and earlier replies.

use std::fs;

use crate::harness::*;

#[test]
fn a_gguf_whose_template_has_no_bos_gets_one() {
    let reply = Server::tiny("").generate(&chat(user("Hello")));
    assert_eq!(
        list(&reply["choices"][0]["prompt_token_ids"])[..2],
        [1, 510]
    );
}

#[test]
fn a_continued_turn_keeps_the_space_before_its_first_new_word() {
    let server = Server::tiny("");
    let body = json!({"model": "tiny", "prompt": "the", "add_special_tokens": false}).to_string();
    let the = server.call("POST /tokenize", &[], body.as_bytes()).ok()["tokens"][0].to_string();
    let turns =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I saw"}]);
    let body = with(
        &chat(turns),
        json!({"max_tokens": 1, "logit_bias": {the: 100}}),
    );
    assert_eq!(text(&server.generate(&body)), "the");
    let continued = with(&body, json!({"continue_final_message": true}));
    assert_eq!(text(&server.generate(&continued)), " the");
}

#[test]
fn a_json_file_gives_the_template_that_it_holds() {
    let sandbox = Sandbox::with(&tiny());
    let source = "Say {{ messages[-1].content }}";
    fs::write(sandbox.path("t.jinja"), source).unwrap();
    fs::write(
        sandbox.path("t.json"),
        json!({"chat_template": source}).to_string(),
    )
    .unwrap();
    let [plain, wrapped] = ["t.jinja", "t.json"].map(|file| {
        let server = sandbox.serve(&format!("-chat-template {file}"));
        server.generate(&chat(user("Hi")))["choices"][0]["prompt_token_ids"].take()
    });
    assert_eq!(plain, wrapped);

    fs::write(sandbox.path("request.json"), chat(user("Hi")).to_string()).unwrap();
    let render = "jitllm template render models/tiny.jlm request.json -chat-template t.json";
    assert_eq!(sandbox.run(render).ok(), "Say Hi");
    fs::write(sandbox.path("t.json"), "{}").unwrap();
    sandbox.run(render).fails(1, &["t.json", "`chat_template`"]);
}

#[test]
fn each_api_gives_a_template_its_effort_and_earlier_reasoning_under_the_templates_key() {
    let sandbox = Sandbox::with(&tiny());
    let source = "{{ reasoning_effort }};{% for m in messages %}{{ m.thinking }}{{ m.content }}\
        {% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %};{% endfor %}";
    fs::write(sandbox.path("t.jinja"), source).unwrap();
    let question = json!({"role": "user", "content": "Q"});
    let chat = json!({"reasoning_effort": "high", "messages": [
        question,
        {"role": "assistant", "reasoning": "R", "tool_calls": [
            {"id": "c", "function": {"name": "f", "arguments": "{}"}},
        ]},
        {"role": "tool", "tool_call_id": "c", "content": "T"},
    ]});
    let responses = json!({"reasoning": {"effort": "high"}, "input": [
        question,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "T"},
    ]});
    let anthropic = json!({"output_config": {"effort": "high"}, "messages": [
        question,
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "R"},
            {"type": "tool_use", "id": "c", "name": "f", "input": {}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "T"}]},
    ]});
    for body in [chat, responses, anthropic] {
        fs::write(sandbox.path("request.json"), body.to_string()).unwrap();
        let render = "jitllm template render models/tiny.jlm request.json -chat-template t.jinja";
        assert_eq!(
            sandbox.run(render).ok(),
            r#"high;Q;R{"name": "f", "arguments": {}};T;"#
        );
    }
}
