//! Writes the grammar for the keyword arguments of a call in Python's syntax.
//!
//! JSON's values are nearly Python's, so they enforce the schema. Python's own spellings are
//! offered beside them where that is simple, since models prefer those.

use serde_json::Value;

use super::gaps::FormatGaps;
use super::lark::{any_of, json_part, length_range, literal, python_constants};
use super::members::{Member, separated};
use super::schema::{self, has_only};
use super::xml::lists_parameters;

/// One character of a string in single quotes.
const CHARACTER: &str = r#"([^'\\\x00-\x1f]|\\['"\\nrt])"#;

pub fn shared_rules() -> String {
    format!(
        r#"QUOTED: /'{CHARACTER}*'/
any_value: any_json | QUOTED | "True" | "False" | "None"
any_json: %json {{}}
any_keyword: /[A-Za-z_][A-Za-z0-9_-]*=/ any_value
"#
    )
}

/// Matches the arguments and their parentheses, or any arguments without a `root` schema.
pub fn arguments_rule(root: Option<&Value>, rules: &mut String, gaps: &mut FormatGaps) -> String {
    let Some(root) = root.filter(|root| lists_parameters(root, gaps)) else {
        return r#""(" (any_keyword (", " any_keyword)*)? ")""#.into();
    };
    let mut members = Vec::new();
    for property in schema::properties(root) {
        let is_plain = |c: char| c.is_alphanumeric() || "_-.$".contains(c);
        let key = match property.key {
            key if !key.is_empty() && key.chars().all(is_plain) => key.to_owned(),
            key => Value::from(key).to_string(),
        };
        let mut spellings = vec![json_part(property.schema, root, rules)];
        spellings.extend(python_constants(property.schema));
        spellings.extend(single_quoted_strings(property.schema));
        members.push(Member {
            rule: format!("{} {}", literal(&(key + "=")), any_of(&spellings)),
            is_required: property.is_required,
        });
    }
    format!(r#""(" {} ")""#, separated(&members, ", ", rules))
}

fn single_quoted_strings(schema: &Value) -> Vec<String> {
    let is_string_with = |known| schema["type"] == "string" && has_only(schema, known);
    if schema::unlimited_types(schema).contains(&"string") {
        vec!["QUOTED".into()]
    } else if is_string_with(&["type", "minLength", "maxLength"]) {
        vec![format!("/'{CHARACTER}{}'/", length_range(schema))]
    } else if is_string_with(&["type", "enum"]) {
        let values = schema::listed_values(schema).into_iter().flatten();
        let plain = values
            .filter_map(Value::as_str)
            .filter(|text| !text.contains(['\'', '\\']));
        plain.map(|text| literal(&format!("'{text}'"))).collect()
    } else {
        Vec::new()
    }
}
