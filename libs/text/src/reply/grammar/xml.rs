//! Writes the grammar for the arguments of a call that puts each parameter in XML tags.

use serde_json::Value;

use super::bare_string::{STRING_KEYWORDS, bare_string};
use super::gaps::FormatGaps;
use super::lark::{any_of, json_part, literal, python_constants};
use super::schema::{self, OBJECT_KEYWORDS, has_only};
use crate::reply::xml::{self, Tags};

/// The rule `bare`, which matches any value and its closing tag.
pub fn shared_rules(tags: &Tags) -> String {
    format!("bare[lazy]: TEXT {}\n", literal(tags.value_end))
}

/// Matches one value and the end of its element. Strings need rules of their own, because JSON's
/// grammar would put them in quotes.
fn value_rule(
    tags: &Tags,
    schema: &Value,
    root: &Value,
    rules: &mut String,
    gaps: &mut FormatGaps,
) -> String {
    if !xml::types(schema, root).contains(&"string") {
        // Qwen's templates print constants as Python does, so its models write them so too.
        let mut spellings = python_constants(schema);
        spellings.push(json_part(schema, root, rules));
        return format!("{} {}", any_of(&spellings), literal(&tags.closing()));
    }
    // A reference is not followed to branches that refer further, which might lead back here.
    let target = schema::resolved(schema, root);
    let mut branches = schema::branches(target).into_iter().flatten();
    let is_flat = branches.all(|branch| branch.get("$ref").or(branch.get("anyOf")).is_none());
    if schema.get("$ref").is_some() && target.get("$ref").is_none() && is_flat {
        gaps.add_others(schema, &["$ref", "type"]);
        return value_rule(tags, target, root, rules, gaps);
    }
    let choices = if let Some(branches) = schema::branches(schema) {
        gaps.add_others(schema, &["anyOf"]);
        let rule = |branch| value_rule(tags, branch, root, rules, gaps);
        branches.into_iter().map(rule).collect()
    } else if let Some(values) = schema::listed_values(schema) {
        gaps.add_others(schema, &["type", "enum", "const", "minLength", "maxLength"]);
        values
            .iter()
            .map(|value| literal(&(xml::text(value) + &tags.closing())))
            .collect()
    } else {
        gaps.add_others(schema, &[&STRING_KEYWORDS[..], &["type"]].concat());
        let string = bare_string(schema, [tags.padding, tags.value_end], rules, gaps);
        let string = string.unwrap_or_else(|| "bare".into());
        vec![format!("{string} {}", literal(tags.line_break))]
    };
    any_of(&choices)
}

/// Matches all parameters of one call, or any parameters without a `root` schema. The rules that it
/// refers to are added to `rules`.
pub fn arguments_rule(
    tags: &Tags,
    root: Option<&Value>,
    rules: &mut String,
    gaps: &mut FormatGaps,
) -> String {
    let Some(root) = root.filter(|root| lists_parameters(root, gaps)) else {
        let before = literal(&[tags.key_start, tags.key_quote].concat());
        let after = literal(&tags.after_key());
        let line_break = literal(tags.line_break);
        return format!(r#"({before} /[^<>"\n]+/ {after} bare {line_break})*"#);
    };
    let mut parts = Vec::new();
    for property in schema::properties(root) {
        let opening = literal(&tags.opening(property.key));
        let value = value_rule(tags, property.schema, root, rules, gaps);
        let repeat = if property.is_required { "" } else { "?" };
        parts.push(format!("({opening} {value}){repeat}"));
    }
    parts.join(" ")
}

/// False for a schema that has its parameters elsewhere, such as in the branches of an `anyOf`.
pub fn lists_parameters(root: &Value, gaps: &mut FormatGaps) -> bool {
    gaps.add_others(root, &OBJECT_KEYWORDS);
    root.get("properties").is_some() || has_only(root, &OBJECT_KEYWORDS)
}
