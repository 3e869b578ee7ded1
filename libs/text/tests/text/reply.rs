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
        assert_eq!(in_pieces(size), whole, "{text:?} in pieces of {size}");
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
        constraints.grammar(&mut Vec::new()).unwrap_err()
    };
    let pattern = json!({"properties": {"s": {"type": "string", "pattern": r"\ba+"}}});
    assert!(error(pattern, json!({})).is_about_tools());
    assert!(error(json!({"minProperties": 1}), json!({})).is_about_tools());
    assert!(!error(json!({}), json!({"anyOf": vec![json!({}); 9000]})).is_about_tools());
}

#[test]
fn calls_outside_of_json_objects_are_read() {
    let cases = [
        (
            Glm { breaks_lines: true },
            "So.\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n1 <b>\n</arg_value>\n\
             <arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>\n\
             <tool_call>g\n</tool_call>Done",
            r#"So.|f({"s": "\n1 <b>\n", "n": 1}|g({}|Done"#,
        ),
        (
            MiniMax,
            "So.\n<minimax:tool_call>\n\
             <invoke name=\"f\">\n<parameter name=\"s\">1</parameter>\n</invoke>\n\
             <invoke name=g>\n<parameter name='x'>[1]</parameter>\n</invoke>\n\
             </minimax:tool_call>\nDone",
            r#"So.|f({"s": "1"}|g({"x": [1]}|Done"#,
        ),
        (
            DeepSeekV3,
            "是<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"s\":\"```\"}\n```\
             <｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>function\n```json\n{}\n```\
             <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            r#"是|f({"s":"```"}|function({}"#,
        ),
        (
            DeepSeekV31,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"n\": 1}<｜tool▁call▁end｜>\
             <｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>Done",
            r#"f({"n": 1}|g({}|Done"#,
        ),
        (
            Gemma,
            concat!(
                r#"So.<|tool_call>call:f{s:<|"|>"a\n},<|<|"|>,"#,
                r#"o:{<|"|>k:<|"|>:[-1.5e3,true,None,{}],e:[]}}"#,
                "<tool_call|><|tool_call>call:g{}<tool_call|>"
            ),
            r#"So.|f({"s": "\"a\\n},<|", "o": {"k:": [-1.5e3, true, null, {}], "e": []}}|g({}"#,
        ),
        (
            Pythonic,
            concat!(
                r#"<|tool_call_start|>[f(s='it's\n\x41\ud83d\ude00\d', "#,
                r#"o={"k": (1, False,)},), a.b()]<|tool_call_end|>Done"#
            ),
            r#"f({"s": "it's\nA😀\\d", "o": {"k": [1, false]}}|a.b({}|Done"#,
        ),
        (
            Phi,
            r#"<|tool_call|>[{"name": "f", "arguments": {"n": 1}}]<|/tool_call|>Done"#,
            r#"f({"n": 1}|Done"#,
        ),
        (Phi, r#"[{"name": "f", "arguments": {}}]"#, "f({}"),
    ];
    for (format, text, expected) in cases {
        assert_eq!(read(&reader(Thinking::Off, Some(format)), text), expected);
    }
    for (format, text) in [
        (
            Glm {
                breaks_lines: false,
            },
            "Write <tool_call> and a name",
        ),
        (Xml, "Write <function= and a name"),
        (DeepSeekV31, "<｜tool▁calls▁begin｜>none <｜tool▁ca"),
        (Gemma, "<|tool_call>calling"),
        (Phi, r#"[{"name": "Ada"}, 2]"#),
    ] {
        assert_eq!(read(&reader(Thinking::Off, Some(format)), text), text);
    }
}

#[test]
fn a_value_without_its_closing_tag_ends_with_its_call_or_at_the_next_parameter() {
    let reader = reader(Thinking::Off, Some(Xml));
    for (parameters, expected) in [
        (
            "<parameter=s>\na\n</function>\n</tool_call>",
            r#"f({"s": "a"}"#,
        ),
        ("<parameter=n>\n1\n</tool_call>", r#"f({"n": 1}"#),
        (
            "<parameter=s>\na\n<parameter=n>\n1\n</function>",
            r#"f({"s": "a", "n": 1}"#,
        ),
        (
            "<parameter=s>\na\n</function>\n</tool_call>\n<tool_call>\n<function=f>\n\
             <parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
            r#"f({"s": "a"}|f({"n": 1}"#,
        ),
        (
            "<parameter=s>\n<parameter=x>\n</function>\n<function=g>\n</parameter>\n</function>",
            r#"f({"s": "<parameter=x>\n</function>\n<function=g>"}"#,
        ),
    ] {
        assert_eq!(
            read(&reader, &format!("<tool_call>\n<function=f>\n{parameters}")),
            expected
        );
    }
}

#[test]
fn a_broken_call_in_literals_is_not_whole() {
    let deep = format!("f(a={}", "[".repeat(500));
    for call in [
        "f('Oslo')]<|tool_call_end|>",
        "f(a=[1<|tool_call_end|>",
        "f(a='b",
        &deep,
    ] {
        let mut reader = reader(Thinking::Off, Some(Pythonic));
        reader.push(&format!("<|tool_call_start|>[{call}"));
        assert_eq!(reader.finish(false), []);
        assert_eq!(reader.calls(), (1, 0), "{call}");
    }
}

#[test]
fn harmonys_channels_become_reasoning_content_and_calls() {
    let channels = reader(Thinking::Channels, Some(Harmony));
    let next = "<|end|><|start|>assistant";
    for (text, expected) in [
        (
            format!("<|channel|>analysis<|message|>Hm <|e{next}<|channel|>final<|message|> Yes\n"),
            "~Hm <|e| Yes\n",
        ),
        (
            format!(
                "<|channel|>commentary<|message|>Wait{next}\
                 <|channel|>commentary to=functions.f <|constrain|>json<|message|>{{\"n\":1}}"
            ),
            r#"Wait|f({"n":1}"#,
        ),
        (
            " to=functions.f<|channel|>commentary json<|message|>{}".into(),
            "f({}",
        ),
        (
            format!(
                "<|channel|>analysis<|message|>a{next}\
                 <|channel|>analysis to=python code<|message|>b"
            ),
            "~a\n\nb",
        ),
        ("No header".into(), "No header"),
        ("to".into(), "to"),
    ] {
        assert_eq!(read(&channels, &text), expected);
    }
    assert_eq!(
        read(&reader(Thinking::FinalChannel, None), " on<|end|>"),
        " on"
    );

    let mut cut = channels.clone();
    assert_eq!(cut.push("<|channel|>commentary to=functions.f"), []);
    assert_eq!((cut.finish(true), cut.calls()), (vec![], (1, 0)));
    let mut thinking = channels;
    thinking.push("<|channel|>analysis<|message|>");
    assert!(thinking.is_thinking());
}

#[test]
fn gemmas_thought_and_granites_response_lose_their_markers() {
    let gemma = reader(
        Thinking::May(["<|channel>thought", "<channel|>"]),
        Some(Gemma),
    );
    assert_eq!(
        read(&gemma, "<|channel>thought\nHm\n<channel|>Yes"),
        "~Hm|Yes"
    );
    assert_eq!(read(&gemma, "<|turn>model\nYes"), "Yes");
    let granite = reader(Thinking::ThenResponse { is_asked: false }, None);
    assert_eq!(
        read(
            &granite,
            "<think>Hm</think><response>\nUse </response> last.\n</response>\n"
        ),
        "~Hm|Use </response> last."
    );
    assert_eq!(read(&granite, "<think>Hm</think><respond"), "~Hm|<respond");
    let xml = "<response>Yes</response>";
    assert_eq!(read(&granite, xml), xml);
    let asked = reader(Thinking::ThenResponse { is_asked: true }, None);
    assert_eq!(read(&asked, xml), "Yes");
}

#[test]
fn any_jumble_of_markers_reads_the_same_however_it_is_cut() {
    let atoms: Vec<_> =
        "<tool_call> </tool_call> <function=f> </function> <parameter=s> <parameter=n> \
        </parameter> <arg_key> </arg_key> <arg_value> </arg_value> <minimax:tool_call> </invoke> \
        <｜tool▁calls▁begin｜> <｜tool▁sep｜> <|tool_call>call:f{ <tool_call|> <|\"|> \
        <|tool_call_start|>[f( <|tool_call_end|> <|channel|> <|message|> <|end|> to=functions.f \
        f s é { } [ ] ) , : = ' \" \\ \\u 1 < \n"
            .split(' ')
            .chain([" ", "<invoke name=\"f\">", "<parameter name=\"s\">"])
            .collect();
    let mut rng = fastrand::Rng::with_seed(5);
    for (format, start) in [
        (Xml, "<function=f>"),
        (Glm { breaks_lines: true }, "<tool_call>f"),
        (MiniMax, "<minimax:tool_call><invoke name=f>"),
        (DeepSeekV31, "<｜tool▁calls▁begin｜>"),
        (Gemma, "<|tool_call>call:f{s:"),
        (Pythonic, "<|tool_call_start|>[f(s="),
        (Harmony, "<|channel|>"),
    ] {
        let thinking = if format == Harmony {
            Thinking::Channels
        } else {
            Thinking::Off
        };
        let reader = reader(thinking, Some(format));
        for _ in 0..400 {
            let rest: String = (0..12).map(|_| atoms[rng.usize(..atoms.len())]).collect();
            read(&reader, &format!("{start}{rest}"));
        }
    }
}
