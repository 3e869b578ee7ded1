//! Tests the reading of reasoning and tool calls, and the errors of their grammars.

use jitllm_text::CallFormat::{self, *};
use jitllm_text::{Fragment, ReplyConstraints, ReplyReader, Thinking, Tool};
use serde_json::json;

fn reader(thinking: Thinking, format: Option<CallFormat>) -> ReplyReader {
    let properties = json!({
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    });
    let tool = Tool {
        name: "f".into(),
        parameters: json!({"properties": properties}),
        strict: false,
    };
    ReplyReader::new(thinking, format, [tool].into(), false)
}

/// Like `~reasoning|content|name(arguments`. Every way of cutting the text must give the same.
fn read(reader: &ReplyReader, text: &str) -> String {
    let characters: Vec<_> = text.chars().collect();
    let in_pieces = |size: usize| {
        let mut reader = reader.clone();
        let mut written = String::new();
        let mut last = "";
        let mut fragments: Vec<_> = characters
            .chunks(size)
            .flat_map(|piece| reader.push(&String::from_iter(piece)))
            .collect();
        fragments.extend(reader.finish(false));
        for fragment in fragments {
            let (lead, text) = match fragment {
                Fragment::Reasoning(text) => ("|~", text),
                Fragment::Content(text) => ("|", text),
                Fragment::Call(name) => ("", format!("|{name}(")),
                Fragment::Arguments(text) => ("", text),
            };
            written += &format!(
                "{}{text}",
                if std::mem::replace(&mut last, lead) == lead {
                    ""
                } else {
                    lead
                }
            );
        }
        written.trim_start_matches('|').to_owned()
    };
    let whole = in_pieces(characters.len());
    for size in 1..9 {
        assert_eq!(in_pieces(size), whole, "in pieces of {size}");
    }
    whole
}

#[test]
fn calls_are_read_in_each_format() {
    let cases = [
        (
            Hermes,
            "Wait é.\n<tool_call>\n\
             {\"name\": \"f\", \"arguments\": {\"s\": \"}</tool_call>\\\"\"}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>\nDone.",
            "Wait é.|f({\"s\": \"}</tool_call>\\\"\"}|g({}|Done.",
        ),
        (
            Hermes,
            r#"<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>"#,
            r#"f({"n":1}"#,
        ),
        (
            Hermes,
            r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}"#,
            r#"f({"n": 1}"#,
        ),
        (
            Hermes,
            r#"<tool_call>{"name": "f", "arguments": {"n": [1]}</tool_call>"#,
            r#"f({"n": [1]}"#,
        ),
        (
            Granite,
            r#"<tool_call>[{"name": "f", "arguments": {"n": 1}}, {"name": "f"}]"#,
            r#"f({"n": 1}|f({}"#,
        ),
        (
            Granite,
            r#"<|tool_call|> [{"type": "function", "function": {"name": "f", "arguments": {}}}]"#,
            "f({}",
        ),
        (
            MistralList,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}]"#,
            r#"f({"n": 1}"#,
        ),
        (
            Mistral,
            r#"Ok[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#,
            r#"Ok|f({"n": 1}|g({}"#,
        ),
        (
            Llama,
            r#" {"name": "f", "parameters": {"n": 1}}; {"name": "f", "parameters": {}}"#,
            r#"f({"n": 1}|f({}"#,
        ),
        (
            Llama,
            r#"<|python_tag|>{"type": "function", "name": "g", "parameters": {}}"#,
            "g({}",
        ),
        (
            Xml,
            "So.\n\n<tool_call>\n<function=f>\n<parameter=s>\n 12\n\"a\"\n</parameter>\n\
             <parameter=n>\n12\n</parameter>\n<parameter=o>\nNone\n</parameter>\n\
             </function>\n</tool_call>",
            r#"So.|f({"s": " 12\n\"a\"", "n": 12, "o": null}"#,
        ),
        (
            Xml,
            "<function=f>\n<parameter=o>\n7\n</parameter><parameter=s>\n\n</parameter>\
             </function><function=g></function>",
            r#"f({"o": "7", "s": ""}|g({}"#,
        ),
    ];
    for (format, text, expected) in cases {
        assert_eq!(
            read(&reader(Thinking::Off, Some(format)), text),
            expected,
            "{format:?}"
        );
    }
}

#[test]
fn what_only_looks_like_a_call_stays_content_to_the_byte() {
    let cases = [
        (Hermes, " Use <tool_call> tags, a < b, or <tool_c \n"),
        (Hermes, "<tool_call>\n{\"nom\": 1}\n</tool_call>"),
        (Hermes, "<tool_call>\n{\"na"),
        (Llama, r#"{"name": "Ada", "parameters": {"n": 1}} is JSON"#),
        (Mistral, "[1] and [TOOL"),
    ];
    for (format, text) in cases {
        assert_eq!(read(&reader(Thinking::Off, Some(format)), text), text);
    }
    let quoted = r#"["<tool_call>{\"name\": \"f\"}", "<function=f>"]"#;
    assert_eq!(
        read(&reader(Thinking::Off, Some(Xml)).with_json(true), quoted),
        quoted
    );
}

#[test]
fn arguments_are_passed_on_before_their_call_ends() {
    let mut reader = reader(Thinking::Off, Some(Hermes));
    let fragments = reader.push(r#"<tool_call>{"name": "f", "arguments": {"s": "lo"#);
    assert_eq!(
        fragments.last(),
        Some(&Fragment::Arguments(r#""s": "lo"#.into()))
    );
    assert_eq!(reader.calls(), (1, 0));
}

#[test]
fn a_call_that_is_cut_off_before_its_arguments_is_no_content() {
    let mut reader = reader(Thinking::Off, Some(Hermes));
    assert_eq!(reader.push("<tool_call>\n{\"na"), []);
    assert_eq!(reader.finish(true), []);
    assert_eq!(reader.calls(), (1, 0));
}

#[test]
fn reasoning_is_split_off_whoever_opened_it() {
    let markers = ["<think>", "</think>"];
    let may = reader(Thinking::May(markers), Some(Hermes));
    let open = reader(Thinking::Open(markers), Some(Hermes));
    assert_eq!(
        read(&may, "\n<think>\nhm <tool_call>\n</think>\n\nYes <think>"),
        "~hm <tool_call>|Yes <think>"
    );
    assert_eq!(
        read(&may, "<think>\n\n</think>\n\n<tool_call>{\"name\": \"f\"}"),
        "f({}"
    );
    assert_eq!(read(&may, "<thin ice"), "<thin ice");
    assert_eq!(read(&open, "so\n\nthen </thi"), "~so\n\nthen </thi");
}

#[test]
fn a_grammar_error_says_whether_a_tool_is_at_fault() {
    let error = |parameters, schema| {
        let tools = [Tool {
            name: "f".into(),
            parameters,
            strict: true,
        }];
        let constraints = ReplyConstraints {
            thinking: Thinking::Off,
            schema: Some(&schema),
            calls: Some((Xml, &tools)),
            must_call: false,
            one_call: false,
        };
        constraints.grammar().unwrap_err()
    };
    let pattern = json!({"properties": {"s": {"type": "string", "pattern": "a+"}}});
    assert!(error(pattern, json!({})).is_about_tools());
    assert!(error(json!({"minProperties": 1}), json!({})).is_about_tools());
    assert!(!error(json!({}), json!({"anyOf": vec![json!({}); 9000]})).is_about_tools());
}
