//! Tests tool calls in each model's format, reasoning, and what chat templates are given.

use crate::harness::*;

/// A template that shows tools and calls, and that asks for calls as `example` does.
pub fn serve(sandbox: &Sandbox, example: &str, opening: &str, flags: &str) -> Server {
    let source = format!(
        "{{% if tools %}}{{{{ tools | tojson }}}} Call like {example}\n{{% endif %}}\
         {{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}\
         {{% for c in m.tool_calls %}}{{{{ c.function | tojson }}}}{{% endfor %}}\
         <|im_end|>{{% endfor %}}\
         {{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    );
    std::fs::write(sandbox.path("template.jinja"), source).unwrap();
    sandbox.serve(&format!("-chat-template template.jinja {flags}"))
}

pub const HERMES: &str = r#"<tool_call>{"name": ..., "arguments": ...}</tool_call>"#;
const EXAMPLES: [&str; 6] = [
    HERMES,
    "<tool_call><function=NAME><parameter=KEY>",
    r#"<|start_header_id|> {"name": ..., "parameters": ...}"#,
    "[TOOL_CALLS][...]",
    "[TOOL_CALLS]NAME[ARGS]",
    "<|tool_call|>[...]",
];

fn asking(changes: Value) -> Value {
    let properties = json!({
        "city": {"$ref": "#/$defs/city"},
        "note": {"enum": ["1", null]},
        "hours": {"$ref": "#/properties/days"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    });
    let parameters = json!({
        "type": "object",
        "properties": properties,
        "required": ["city", "days", "note", "hours"],
        "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
    });
    let weather =
        json!({"name": "weather", "description": "a > 1 & b's café", "parameters": parameters});
    let tools = json!([
        {"type": "function", "function": weather},
        {"type": "function", "function": {"name": "time"}},
    ]);
    with(
        &with(
            &chat(user("Hello")),
            json!({"tools": tools, "max_tokens": 600, "temperature": 1, "seed": 1}),
        ),
        changes,
    )
}

fn calls(reply: &Value) -> Vec<(String, String)> {
    let call = |call: &Value| {
        (
            string(&call["function"]["name"]).into(),
            string(&call["function"]["arguments"]).into(),
        )
    };
    list(&reply["choices"][0]["message"]["tool_calls"])
        .iter()
        .map(call)
        .collect()
}

fn streamed_calls(server: &Server, body: &Value) -> Vec<(String, String)> {
    let mut calls = Vec::<(String, String)>::new();
    for chunk in server.post(&streamed(body)).chunks() {
        for call in chunk["choices"][0]["delta"]["tool_calls"]
            .as_array()
            .into_iter()
            .flatten()
        {
            calls.extend(
                call.get("id")
                    .map(|_| (string(&call["function"]["name"]).into(), String::new())),
            );
            calls[number(&call["index"]) as usize].1 += string(&call["function"]["arguments"]);
        }
    }
    calls
}

#[test]
fn a_forced_call_follows_its_schema_in_every_format_streamed_or_not() {
    let sandbox = Sandbox::with(&tiny());
    for example in EXAMPLES {
        let server = serve(&sandbox, example, "", "");
        let named =
            asking(json!({"tool_choice": {"type": "function", "function": {"name": "weather"}}}));
        let reply = server.generate(&named);
        let choice = &reply["choices"][0];
        let found = calls(&reply);
        assert!(
            choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(),
            "{choice}"
        );
        let arguments: Value = serde_json::from_str(&found[0].1).unwrap();
        assert!(
            ["Oslo", "Lima"].contains(&string(&arguments["city"]))
                && (1.0..=9.0).contains(&number(&arguments["days"]))
        );
        assert!(
            [json!("1"), Value::Null].contains(&arguments["note"]) && arguments["hours"].is_u64()
        );
        assert_eq!(
            (found.len(), &found[0].0[..], &found),
            (1, "weather", &streamed_calls(&server, &named))
        );

        // With its end token held back, the model goes on calling until it is cut off.
        let many = asking(
            json!({"tool_choice": "required", "logit_bias": {"2": -100, "511": -100, "96": -50}}),
        );
        let reply = server.generate(&many);
        assert_eq!(calls(&reply), streamed_calls(&server, &many));
        if !example.contains("header") {
            assert!(
                calls(&reply).len() > 1 && reply["choices"][0]["finish_reason"] == "length",
                "{example}: {reply}"
            );
        }
    }
}

#[test]
fn a_named_call_is_forced_in_the_formats_that_are_not_json_objects() {
    let sandbox = Sandbox::with(&tiny());
    for example in [
        "<tool_call>NAME<arg_key>",
        "<minimax:tool_call>",
        "<｜tool▁call▁begin｜>NAME",
        "<｜tool▁call▁begin｜>NAME```json",
        "<|tool_call>call:",
        "<|tool_call_start|>",
    ] {
        let server = serve(&sandbox, example, "", "");
        let named =
            asking(json!({"tool_choice": {"type": "function", "function": {"name": "weather"}}}));
        let found = calls(&server.generate(&named));
        let arguments: Value = found[0].1.parse().unwrap();
        assert!(
            ["Oslo", "Lima"].contains(&string(&arguments["city"])),
            "{example}"
        );
        assert!(
            (1.0..=9.0).contains(&number(&arguments["hours"])),
            "{example}"
        );
        assert_eq!(found, streamed_calls(&server, &named));
    }
}

#[test]
fn strict_tools_leave_a_reply_free_until_it_calls() {
    let sandbox = Sandbox::with(&tiny());
    for example in EXAMPLES {
        let server = serve(&sandbox, example, "", "");
        let mut body = asking(json!({"max_tokens": 9}));
        body["tools"][0]["function"]["strict"] = true.into();
        let reply = server.generate(&body);
        assert!(
            reply["choices"][0]["finish_reason"] == "length" && text(&reply).len() > 9,
            "{reply}"
        );
        body["tools"][0]["function"]["parameters"]["propertyNames"] = json!({"maxLength": 9});
        assert_eq!(
            server.post(&body).error(400, &["propertyNames"])["param"],
            "tools"
        );
    }
}

#[test]
fn tools_and_earlier_calls_are_rendered_or_refused() {
    let sandbox = Sandbox::with(&tiny());
    sandbox
        .serve("")
        .post(&asking(json!({})))
        .error(400, &["`tools`", "does not render tools"]);
    serve(&sandbox, "<own>", "", "")
        .post(&asking(json!({})))
        .error(400, &["`tools`", "format"]);
    let server = serve(&sandbox, HERMES, "", "");
    server
        .post(&asking(
            json!({"tool_choice": {"type": "function", "function": {"name": "x"}}}),
        ))
        .error(400, &["tool_choice"]);
    let prompt = |body: &Value| {
        let tokens = server
            .call("POST /tokenize", &[], body.to_string().as_bytes())
            .ok()["tokens"]
            .take();
        let body = json!({"model": "tiny", "tokens": tokens}).to_string();
        string(&server.call("POST /detokenize", &[], body.as_bytes()).ok()["prompt"]).to_owned()
    };
    let history = |content: Value, arguments: &str| {
        let call = json!({
            "id": "c",
            "type": "function",
            "function": {"name": "time", "arguments": arguments},
        });
        let turns = json!([
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": "noon"},
        ]);
        prompt(&asking(json!({"messages": turns})))
    };
    let plain = history(Value::Null, r#"{"zone":"é"}"#);
    assert_contains(
        &plain,
        &[
            r#""a > 1 & b's café""#,
            r#"{"name": "time", "arguments": {"zone": "é"}}<|im_end|>"#,
            "noon",
        ],
    );
    assert_eq!(plain, history("".into(), r#"{"zone":"é"}"#));
    assert_contains(&history(Value::Null, r#"{"zo"#), &["zo"]);
    assert!(server.stats().is_null() || server.stats()["steps"] == 0);

    let mut hosted = asking(json!({"max_tokens": 1}));
    hosted["tools"][1] = json!({"type": "web_search"});
    let reply = server.generate(&hosted);
    assert_contains(string(&reply["jitllm"]["warnings"][0]), &["web_search"]);
    assert_eq!(
        reply["usage"]["prompt_tokens"],
        server
            .call("POST /tokenize", &[], hosted.to_string().as_bytes())
            .ok()["count"]
    );
}

#[test]
fn a_reply_cut_off_while_thinking_says_so() {
    let server = serve(&Sandbox::with(&tiny()), HERMES, "<think>", "");
    for format in [Value::Null, json!({"type": "json_object"})] {
        let reply = server.generate(&with(
            &chat(user("Hello")),
            json!({"response_format": format}),
        ));
        let message = &reply["choices"][0]["message"];
        assert!(
            message["content"] == "" && string(&message["reasoning_content"]).len() > 12,
            "{message}"
        );
        assert_eq!(
            reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
            12
        );
        assert_contains(string(&reply["jitllm"]["warnings"][0]), &["still thinking"]);
    }
}
