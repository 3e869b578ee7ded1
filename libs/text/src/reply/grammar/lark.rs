//! Writes literals and JSON schemas in llguidance's Lark syntax.

use serde_json::{Value, json};

use super::schema::unlimited_types;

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

/// Matches any one of `choices`.
pub fn any_of(choices: &[String]) -> String {
    format!("({})", choices.join(" | "))
}

/// Adds a rule under a new name, and returns that name.
pub fn define(body: &str, rules: &mut String) -> String {
    let name = format!("rule_{}", rules.len());
    *rules += &format!("{name}: {body}\n");
    name
}

/// Matches `schema` as JSON, where it is a part of the schema `root`.
pub fn json_part(schema: &Value, root: &Value, rules: &mut String) -> String {
    const REFERENCE: &str = r##""$ref":"#"##;
    if !schema.to_string().contains(REFERENCE) {
        return define(&json_rule(schema), rules);
    }
    // References are relative to the whole schema, so that is included as a definition, and they
    // are redirected to it.
    let whole = json_rule(&json!({"allOf": [schema], "$defs": {"root": root}}));
    define(
        &whole.replace(REFERENCE, r##""$ref":"#/$defs/root"##),
        rules,
    )
}

/// Python's spellings of the constants that `schema` allows.
pub fn python_constants(schema: &Value) -> Vec<String> {
    let types = unlimited_types(schema);
    [("boolean", "True"), ("boolean", "False"), ("null", "None")]
        .into_iter()
        .filter(|(name, _)| types.contains(name))
        .map(|(_, constant)| literal(constant))
        .collect()
}

/// The quantifier for the characters of a string that `schema` allows, such as `{1,8}`.
pub fn length_range(schema: &Value) -> String {
    let min = schema["minLength"].as_u64().unwrap_or(0);
    let max = schema["maxLength"].as_u64().map(|max| max.to_string());
    format!("{{{min},{}}}", max.unwrap_or_default())
}
