//! Tests that a schema, as a library writes it, is enforced exactly or has its gaps named.

use jitllm_text::CallFormat::{self, *};
use jitllm_text::Tool;
use serde_json::{Value, json};

use crate::grammar::{CALLS, forced, matcher};
use crate::matcher::{accepts, compile};

fn tool(parameters: Value, strict: bool) -> [Tool; 1] {
    let name = "f".into();
    [Tool {
        name,
        parameters,
        strict,
    }]
}

fn of_value(schema: &Value) -> Value {
    json!({"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": false})
}

fn call(format: CallFormat, value: &Value) -> String {
    let text = value.as_str().unwrap_or_default();
    match format {
        Xml => format!(
            "<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
        ),
        Gemma => format!(r#"<|tool_call>call:f{{v:<|"|>{text}<|"|>}}<tool_call|>"#),
        _ => format!(
            "<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"v\": {value}}}}}\n</tool_call>"
        ),
    }
}

#[track_caller]
fn check(format: CallFormat, schema: &Value, valid: &Value, invalid: &Value) {
    let grammar = matcher(&forced(format, &tool(of_value(schema), true)));
    for (values, is_valid) in [(valid, true), (invalid, false)] {
        for value in values.as_array().unwrap() {
            let is_accepted = accepts(&grammar, &call(format, value));
            assert_eq!(is_accepted, is_valid, "{format:?}: {value} for {schema}");
        }
    }
}

#[test]
fn patterns_and_formats_hold_in_quotes_and_without() {
    let cases = json!([
        [{"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@x$"}, ["a.b@x"], [".a@x", "a..b@x", "a@y"]],
        [{"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"], ["", "-.", "1e3"]],
        [{"pattern": r"^(?=.*\d)(?!\s*$).{2,3}$"}, ["日1"], ["ab", "1", "1234"]],
        [{"pattern": r"^(?!\s*$).+"}, [" 日本"], ["  "]],
        [{"pattern": "^$|^a/b$|c"}, ["", "a/b", "xcx"], ["a/bb", "x"]],
        [{"format": "date"}, ["2024-02-29", "2023-12-31"], ["2023-02-29", "2023-04-31"]],
        [{"format": "date-time"}, ["2024-01-02T03:04:05Z"], ["2024-01-02T03:04:60Z"]],
        [{"format": "duration"}, ["P1DT2H3M4S", "P2W"], ["P", "PT"]],
        [{"format": "ipv6"}, ["::1", "fe80::a:1", "1:2:3:4:5:6:7:8"], ["1::2::3"]],
        [{"format": "uri", "maxLength": 20}, ["https://a.b/c?d=1#e"], ["a b", "https://a.b/cccccccccccc"]],
        [{"maxLength": 4000}, ["<b>a</b> <</param <|\"|"], []],
        [{"format": "uuid4"}, ["123e4567-e89b-42d3-a456-426614174000"], ["123e4567-e89b-12d3-a456-426614174000"]],
        [{"format": "email"}, ["a.b@c.de"], ["a@"]],
        [{"format": "path", "x-widget": "file"}, ["any thing"], []],
    ]);
    for case in cases.as_array().unwrap() {
        let mut schema = case[0].clone();
        schema["type"] = "string".into();
        for format in [Hermes, Xml, Gemma] {
            check(format, &schema, &case[1], &case[2]);
        }
    }
}

#[test]
fn maps_and_unions_keep_their_meaning() {
    let map = |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}});
    let tagged = |tag: &str| json!({"type": "object", "properties": {"k": {"const": tag}}});
    let closed = |key: &str| json!({"type": "object", "properties": {key: {}}, "required": [key], "additionalProperties": false});
    let union =
        json!({"oneOf": [tagged("a"), tagged("b")], "discriminator": {"propertyName": "k"}});
    let money =
        json!({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^\d(?=0)\d$"}]});
    let cases = json!([
        [map(json!({"type": "string"})), [{"x": null}], [{"x": 1}]],
        [map(json!({"enum": ["a"]})), [{}, {"a": null}], [{"b": null}, {"a": 1}]],
        [map(json!({"maxLength": 1})), [{"a": null}], [{"ab": null}]],
        [union, [{"k": "b"}], [{}, {"k": "c"}]],
        [{"oneOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/properties/v/oneOf/0"}}]}, [[null]], [[1]]],
        [{"anyOf": [{"not": {}}, {"type": "null"}]}, [null], [1]],
        [{"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-1.5], ["a"]],
        [{"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0]],
        [{"type": "number", "minimum": 0.5, "exclusiveMaximum": 1}, [0.5, 0.998], [1]],
        [{"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e30}, [7.5], [0]],
        [{"allOf": [closed("a"), closed("b")]}, [{"a": 1, "b": 2}], [{"a": 1}, {"a": 1, "b": 2, "c": 3}]],
        [map(json!({"type": "number"})), [{"12": null}], [{"a": null}]],
        [money, [1.5], ["11"]],
    ]);
    for case in cases.as_array().unwrap() {
        check(Hermes, &case[0], &case[1], &case[2]);
    }
}

#[test]
fn a_gap_refuses_a_strict_tool_and_is_a_warning_in_another() {
    let cases = json!([
        ["pattern", {"type": "string", "pattern": "^a(?=b)b$"}],
        ["uniqueItems", {"type": "array", "uniqueItems": true}],
        ["oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}],
        ["if", {"if": {"type": "null"}, "then": false}],
        ["type", {"type": "str"}],
        ["minimum", {"type": "integer", "minimum": 1e19}],
        ["required", {"type": "string", "required": true}],
        ["$ref", {"$ref": "#/$defs/absent"}],
        ["minProperties", {"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 2}],
        ["patternProperties", {"type": "object", "patternProperties": {"a": {}, "b": {}}}],
    ]);
    for case in cases.as_array().unwrap() {
        let named = format!("`f`, `{}` at #/properties/v ", case[0].as_str().unwrap());
        for (format, _) in CALLS {
            let mut warnings = Vec::new();
            let mut grammar =
                |strict| forced(format, &tool(of_value(&case[1]), strict)).grammar(&mut warnings);
            let error = grammar(true).unwrap_err().to_string();
            assert!(error.contains(&named), "{error}");
            compile(&grammar(false).unwrap().unwrap());
            assert!(warnings[0].contains(&named), "{warnings:?}");
        }
    }
}

#[test]
fn every_schema_of_zod_can_be_forced_in_every_format() {
    let recorded = include_str!("../../../../integration-tests/clients/schemas/zod.json");
    let schemas: Value = recorded.parse().unwrap();
    for schema in schemas.as_object().unwrap().values() {
        for format in [Hermes, Xml, Gemma, Pythonic] {
            let mut grammar = matcher(&forced(format, &tool(schema.clone(), false)));
            assert!(grammar.compute_mask().is_ok(), "{format:?}: {schema}");
        }
    }
}

#[test]
fn a_bare_string_cannot_hold_its_own_end() {
    let schema = json!({"type": "string", "minLength": 1});
    check(Xml, &schema, &json!(["<<"]), &json!(["a<</parameter>b"]));
    check(Gemma, &schema, &json!(["<<"]), &json!(["a<|<|\"|>b"]));
}

#[test]
fn gemma_keeps_the_properties_beside_an_any_of() {
    let either = json!([{"required": ["v"]}, {"required": ["w"]}]);
    let schema =
        json!({"type": "object", "properties": {"v": {"type": "string"}}, "anyOf": either});
    let grammar = matcher(&forced(Gemma, &tool(schema, false)));
    assert!(accepts(&grammar, &call(Gemma, &json!("a"))));
    assert!(!accepts(&grammar, "<|tool_call>call:f1<tool_call|>"));
}
