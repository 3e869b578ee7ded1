//! Writes the grammar for the arguments of a call that puts each parameter in XML tags.

use serde_json::Value;

use super::error::GrammarError;
use super::lark::{any_of, bare_string, json_part, literal, python_constants};
use super::schema::{self, OBJECT_KEYWORDS, first_other_keyword};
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
) -> Result<String, GrammarError> {
    // Only a reference to a plain string is followed. One that refers further might lead back here.
    if let Some(target) = schema["$ref"]
        .as_str()
        .and_then(|path| root.pointer(path.strip_prefix('#')?))
        && first_other_keyword(schema, &["$ref"]).is_none()
        && xml::types(target, root).contains(&"string")
        && ["$ref", "anyOf"]
            .iter()
            .all(|key| target.get(key).is_none())
    {
        return value_rule(tags, target, root, rules);
    } else if !xml::types(schema, root).contains(&"string") {
        // Qwen's templates print constants as Python does, so its models write them so too.
        let mut spellings = python_constants(schema);
        spellings.push(json_part(schema, root, rules)?);
        return Ok(format!(
            "{} {}",
            any_of(&spellings),
            literal(&tags.closing())
        ));
    }
    let known: &[&str] = if schema.get("anyOf").is_some() {
        &["anyOf"]
    } else {
        &["type", "enum", "const", "minLength", "maxLength"]
    };
    if let Some(keyword) = first_other_keyword(schema, known) {
        return Err(GrammarError::XmlStringKeyword(keyword.clone()));
    }
    let line_break = literal(tags.line_break);
    let choices = if let Some(alternatives) = schema["anyOf"].as_array() {
        alternatives
            .iter()
            .map(|one| value_rule(tags, one, root, rules))
            .collect::<Result<Vec<_>, _>>()?
    } else if let Some(values) = schema::listed_values(schema) {
        values
            .iter()
            .map(|value| literal(&(xml::text(value) + &tags.closing())))
            .collect()
    } else if schema::has_length_limit(schema) {
        let string = bare_string(schema, tags.padding, tags.value_end, rules);
        vec![format!("{string} {line_break}")]
    } else {
        vec![format!("bare {line_break}")]
    };
    Ok(any_of(&choices))
}

/// Matches all parameters of one call, or any parameters without a `root` schema. The rules that it
/// refers to are added to `rules`.
pub fn arguments_rule(
    tags: &Tags,
    root: Option<&Value>,
    rules: &mut String,
) -> Result<String, GrammarError> {
    let Some(root) = root else {
        let before = literal(&[tags.key_start, tags.key_quote].concat());
        let after = literal(&tags.after_key());
        let line_break = literal(tags.line_break);
        return Ok(format!(
            r#"({before} /[^<>"\n]+/ {after} bare {line_break})*"#
        ));
    };
    if let Some(keyword) = first_other_keyword(root, &OBJECT_KEYWORDS) {
        return Err(GrammarError::XmlParametersKeyword(keyword.clone()));
    }
    let mut parts = Vec::new();
    for property in schema::properties(root) {
        let opening = literal(&tags.opening(property.key));
        let value = value_rule(tags, property.schema, root, rules)?;
        let repeat = if property.is_required { "" } else { "?" };
        parts.push(format!("({opening} {value}){repeat}"));
    }
    Ok(parts.join(" "))
}
