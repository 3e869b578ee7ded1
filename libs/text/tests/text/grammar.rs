//! Tests that each format's grammar allows what its models write, and that the reader makes valid
//! calls of whatever it allows.

use jitllm_text::CallFormat::{self, *};
use jitllm_text::{Fragment, ReplyConstraints, ReplyReader, Thinking, Tool};
use llguidance::Matcher;
use serde_json::{Value, json};

use crate::matcher::{accepts, compile};

const THINK: [&str; 2] = ["<think>", "</think>"];

/// How each model calls `f` with the city Oslo and two days.
pub const CALLS: [(CallFormat, &str); 15] = [
    (
        Hermes,
        "<tool_call>\n\
         {\"name\": \"f\", \"arguments\": {\"city\": \"Oslo\", \"days\": 2}}\n</tool_call>",
    ),
    (
        Xml,
        "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n\
           <parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        Llama,
        r#"{"name": "f", "parameters": {"city": "Oslo", "days": 2}}"#,
    ),
    (
        MistralList,
        r#"[TOOL_CALLS][{"name": "f", "arguments": {"city": "Oslo", "days": 2}}]"#,
    ),
    (Mistral, r#"[TOOL_CALLS]f[ARGS]{"city": "Oslo", "days": 2}"#),
    (
        Granite,
        r#"<|tool_call|>[{"name": "f", "arguments": {"city": "Oslo", "days": 2}}]"#,
    ),
    (
        Phi,
        r#"<|tool_call|>[{"name": "f", "arguments": {"city": "Oslo", "days": 2}}]<|/tool_call|>"#,
    ),
    (
        Glm { breaks_lines: true },
        "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n\
           <arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ),
    (
        Glm {
            breaks_lines: false,
        },
        "<tool_call>f<arg_key>city</arg_key><arg_value>Oslo</arg_value>\
           <arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    (
        MiniMax,
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"city\">Oslo</parameter>\n\
           <parameter name=\"days\">2</parameter>\n</invoke>\n</minimax:tool_call>",
    ),
    (
        DeepSeekV3,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n\
           ```json\n{\"city\": \"Oslo\", \"days\": 2}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        DeepSeekV31,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>\
           {\"city\": \"Oslo\", \"days\": 2}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        Gemma,
        r#"<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>"#,
    ),
    (
        Pythonic,
        "<|tool_call_start|>[f(city='Oslo', days=2)]<|tool_call_end|>",
    ),
    (
        Harmony,
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>\
           {\"city\": \"Oslo\", \"days\": 2}",
    ),
];

fn tools(strict: bool) -> Vec<Tool> {
    let tree = json!({
        "type": "object",
        "properties": {
            "leaf": {"type": "boolean"},
            "next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]},
        },
        "required": ["leaf"],
        "additionalProperties": false,
    });
    let parameters = json!({
        "type": "object",
        "properties": {
            "a b": {"enum": ["x", 7, null]},
            "city": {"type": "string", "minLength": 2, "maxLength": 5},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "list": {"type": "array", "items": {"enum": ["p", "q"]}, "minItems": 1, "maxItems": 3},
            "note": {"type": "string"},
            "tree": {"$ref": "#/$defs/tree"},
        },
        "required": ["city", "days"],
        "additionalProperties": false,
        "$defs": {"tree": tree},
    });
    let empty = json!({"type": "object", "properties": {}, "additionalProperties": false});
    [("f", parameters), ("f.g-2", empty)]
        .map(|(name, parameters)| Tool {
            name: name.into(),
            parameters,
            strict,
        })
        .into()
}

fn is_tree(tree: &Value) -> bool {
    tree["leaf"].is_boolean() && (tree["next"].is_null() || is_tree(&tree["next"]))
}

fn follows_schema(arguments: &Value) -> bool {
    let is_valid = |(key, value): (&String, &Value)| match key.as_str() {
        "a b" => [json!("x"), json!(7), Value::Null].contains(value),
        "city" => value
            .as_str()
            .is_some_and(|city| (2..=5).contains(&city.chars().count())),
        "days" => value.as_u64().is_some_and(|days| (1..=9).contains(&days)),
        "list" => value.as_array().is_some_and(|items| {
            (1..=3).contains(&items.len()) && items.iter().all(|item| item == "p" || item == "q")
        }),
        "note" => value.is_string(),
        "tree" => is_tree(value),
        _ => false,
    };
    let fields = arguments.as_object().unwrap();
    fields.contains_key("city") && fields.contains_key("days") && fields.iter().all(is_valid)
}

fn thinking_of(format: CallFormat) -> Thinking {
    if format == Harmony {
        Thinking::Channels
    } else {
        Thinking::Off
    }
}

pub fn forced(format: CallFormat, tools: &[Tool]) -> ReplyConstraints<'_> {
    ReplyConstraints {
        thinking: thinking_of(format),
        schema: None,
        calls: Some((format, tools)),
        must_call: true,
        one_call: false,
    }
}

pub fn matcher(constraints: &ReplyConstraints) -> Matcher {
    compile(&constraints.grammar(&mut Vec::new()).unwrap().unwrap())
}

/// Writes ASCII where it may, and now and then a whole marker, so that free text comes to an end.
fn random_reply(grammar: &Matcher, rng: &mut fastrand::Rng) -> String {
    const ENDINGS: [&str; 6] = [
        "\n</parameter>",
        "</parameter>",
        "</arg_value>",
        "<|\"|>",
        "<|end|>",
        "\"",
    ];
    let mut matcher = grammar.deep_clone();
    let mut reply = Vec::new();
    while !(matcher.is_accepting().unwrap() && (matcher.is_stopped() || rng.bool())) {
        let ending = ENDINGS[rng.usize(..ENDINGS.len())];
        let mut bytes: Vec<u32> = ending.bytes().map(u32::from).collect();
        if rng.bool() || matcher.validate_tokens(&bytes).unwrap() < bytes.len() {
            let mask = matcher.compute_mask().unwrap();
            let allowed = |limit| {
                (0..limit)
                    .filter(|id| mask.is_allowed(*id))
                    .collect::<Vec<_>>()
            };
            let is_free_text = allowed(128).len() > 64;
            bytes = vec![
                rng.choice(allowed(if is_free_text { 128 } else { 255 }))
                    .unwrap(),
            ];
        }
        matcher.consume_tokens(&bytes).unwrap();
        reply.extend(bytes.into_iter().map(|byte| byte as u8));
    }
    String::from_utf8(reply).unwrap()
}

/// Reads a character at a time. The reply must have no content.
fn read_calls(format: CallFormat, reply: &str) -> Vec<(String, Value)> {
    let mut reader = ReplyReader::new(thinking_of(format), Some(format), tools(true).into(), false);
    let mut fragments: Vec<_> = reply
        .split_inclusive(|_| true)
        .flat_map(|piece| reader.push(piece))
        .collect();
    fragments.extend(reader.finish(false));
    let mut calls = Vec::<(String, String)>::new();
    for fragment in fragments {
        match fragment {
            Fragment::Call(name) => calls.push((name, String::new())),
            Fragment::Arguments(json) => calls.last_mut().unwrap().1 += &json,
            Fragment::Reasoning(_) => {}
            Fragment::Content(text) => panic!("{reply:?} has the content {text:?}"),
        }
    }
    assert_eq!(reader.calls(), (calls.len(), calls.len()), "{reply:?}");
    let parse = |(name, json): (String, String)| (name, json.parse().expect(reply));
    calls.into_iter().map(parse).collect()
}

#[test]
fn a_forced_call_may_be_written_as_the_model_would_but_not_against_its_schema() {
    for (format, call) in CALLS {
        let grammar = matcher(&forced(format, &tools(false)));
        assert!(accepts(&grammar, call), "{call}");
        let expected = [("f".to_owned(), json!({"city": "Oslo", "days": 2}))];
        assert_eq!(read_calls(format, call), expected);
        for (right, wrong) in [
            ("2", "12"),
            ("Oslo", "Bergen"),
            ("Oslo", "O"),
            ("days", "hours"),
        ] {
            assert!(
                !accepts(&grammar, &call.replace(right, wrong)),
                "{call} with {wrong}"
            );
        }
        assert!(!accepts(&grammar, "No."));
    }
}

#[test]
fn whatever_a_grammar_allows_is_read_as_valid_calls() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (format, _) in CALLS {
        for one_call in [false, true] {
            let tools = tools(false);
            let grammar = matcher(&ReplyConstraints {
                one_call,
                ..forced(format, &tools)
            });
            let mut most_calls = 0;
            for _ in 0..12 {
                let reply = random_reply(&grammar, &mut rng);
                let calls = read_calls(format, &reply);
                assert!(!calls.is_empty(), "{reply:?}");
                most_calls = most_calls.max(calls.len());
                for (name, arguments) in calls {
                    let is_valid = match name.as_str() {
                        "f" => follows_schema(&arguments),
                        other => other == "f.g-2" && arguments == json!({}),
                    };
                    assert!(is_valid, "{reply:?} gives {name} {arguments}");
                }
            }
            let has_one = one_call || matches!(format, Llama | Harmony);
            assert_eq!(most_calls == 1, has_one, "{format:?}");
        }
    }
}

#[test]
fn only_a_strict_tool_is_held_to_its_schema_in_a_free_reply() {
    for (format, call) in CALLS {
        let grammar = |strict_index: usize| {
            let mut tools = tools(false);
            tools[strict_index].strict = true;
            matcher(&ReplyConstraints {
                must_call: false,
                ..forced(format, &tools)
            })
        };
        let (answer, lead) = match format {
            Harmony => (
                "<|channel|>final<|message|>Yes <",
                "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant\
                 <|channel|>commentary<|message|>Wait<|end|><|start|>assistant",
            ),
            Llama => ("Yes <", ""),
            _ => ("Yes <", "Wait.\n"),
        };
        let strict = grammar(0);
        let wrong = call.replace('2', "12");
        assert!(
            accepts(&strict, answer) && accepts(&strict, &format!("{lead}{call}")),
            "{call}"
        );
        assert!(!accepts(&strict, &format!("{lead}{wrong}")), "{wrong}");
        assert!(accepts(&grammar(1), &format!("{lead}{wrong}")), "{wrong}");
    }
}

#[test]
fn a_schema_applies_after_each_kind_of_reasoning() {
    let schema = json!({"type": "array", "items": {"type": "integer"}});
    let gemma = ["<|channel>thought", "<channel|>"];
    for (thinking, reply) in [
        (Thinking::May(THINK), "\n<think>a</think>\n[1]"),
        (Thinking::Open(THINK), "a\n</think>\n\n[1]"),
        (Thinking::May(gemma), "<|channel>thought\na\n<channel|>[1]"),
        (
            Thinking::ThenResponse { is_asked: true },
            "<think>a</think><response>[1]</response>",
        ),
        (
            Thinking::Channels,
            "<|channel|>final <|constrain|>json<|message|>[1]",
        ),
        (
            Thinking::Channels,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant\
             <|channel|>final<|message|>[1]",
        ),
    ] {
        let grammar = matcher(&ReplyConstraints {
            thinking,
            schema: Some(&schema),
            calls: None,
            must_call: false,
            one_call: false,
        });
        assert!(accepts(&grammar, reply), "{reply}");
        assert!(
            !accepts(&grammar, &reply.replace("[1]", "[true]")),
            "{reply}"
        );
    }
}

#[test]
fn a_keyword_that_a_format_cannot_enforce_is_named() {
    let tool = Tool {
        name: "f".into(),
        parameters: json!({"properties": {"s": {"type": "string", "pattern": "a\\b"}}}),
        strict: true,
    };
    for format in [Gemma, MiniMax, Glm { breaks_lines: true }] {
        let error = forced(format, std::slice::from_ref(&tool))
            .grammar(&mut Vec::new())
            .unwrap_err();
        assert!(
            error.is_about_tools()
                && error
                    .to_string()
                    .contains("`f`, `pattern` at #/properties/s")
        );
    }
}

#[test]
fn a_tool_may_have_hundreds_of_optional_parameters() {
    let mut properties = json!({"city": {"type": "string"}});
    for index in 0..498 {
        properties[format!("cx{index}")] = json!({"type": "boolean"});
    }
    properties["days"] = json!({"type": "integer"});
    let tools = [Tool {
        name: "f".into(),
        parameters: json!({"type": "object", "properties": properties}),
        strict: true,
    }];
    for (format, call) in CALLS {
        assert!(accepts(&matcher(&forced(format, &tools)), call), "{call}");
    }
}
