//! Writes literals and JSON schemas in llguidance's Lark syntax.

use serde_json::{Value, json};

/// The white space that is allowed between the tokens of JSON: one space, or one line break and its
/// indentation.
const JSON_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,40}";

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn json_rule(schema: &Value) -> String {
    let mut schema = if schema.is_object() {
        schema.clone()
    } else {
        json!({"allOf": [schema]})
    };
    schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE});
    format!("%json {schema}")
}
