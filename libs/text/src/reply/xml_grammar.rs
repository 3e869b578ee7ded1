//! Writes the grammar for the arguments of a call in Qwen3-Coder's XML format.

use std::fmt::Write;

use serde_json::{Value, json};

use super::grammar_error::GrammarError;
use super::lark::{json_rule, literal};
use super::xml;

/// Keywords that say nothing of what a value may be.
const ANNOTATIONS: [&str; 8] = [
    "description",
    "title",
    "default",
    "examples",
    "$schema",
    "$comment",
    "$defs",
    "definitions",
];

/// The first keyword that limits values and is not among the `known` ones.
fn first_other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a String> {
    schema
        .as_object()?
        .keys()
        .find(|key| !known.contains(&key.as_str()) && !ANNOTATIONS.contains(&key.as_str()))
}

/// Matches one value and the end of its element. Strings need rules of their own, because JSON's
/// grammar would put them in quotes.
fn value_rule(schema: &Value, root: &Value, rules: &mut String) -> Result<String, GrammarError> {
    let end = literal("\n</parameter>\n");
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
        return value_rule(target, root, rules);
    } else if !xml::types(schema, root).contains(&"string") {
        // References are relative to the tool's whole schema, so that is included as a definition,
        // and they are redirected to it.
        let whole = json!({"allOf": [schema], "$defs": {"root": root}})
            .to_string()
            .replace(r##""$ref":"#"##, r##""$ref":"#/$defs/root"##);
        let whole = serde_json::from_str(&whole)?;
        let name = format!("value_{}", rules.len());
        let _ = writeln!(rules, "{name}: {}", json_rule(&whole));
        return Ok(format!("{name} {end}"));
    }
    let list = |key: &str| schema[key].as_array().cloned();
    let known: &[&str] = if schema.get("anyOf").is_some() {
        &["anyOf"]
    } else {
        &["type", "enum", "const"]
    };
    if let Some(keyword) = first_other_keyword(schema, known) {
        return Err(GrammarError::XmlStringKeyword(keyword.clone()));
    }
    let choices = if let Some(alternatives) = list("anyOf") {
        alternatives
            .iter()
            .map(|one| value_rule(one, root, rules))
            .collect::<Result<Vec<_>, _>>()?
    } else if let Some(values) = list("enum").or_else(|| Some(vec![schema.get("const")?.clone()])) {
        values
            .iter()
            .map(|value| literal(&(xml::text(value) + "\n</parameter>\n")))
            .collect()
    } else {
        vec![r#"bare "\n""#.into()]
    };
    Ok(format!("({})", choices.join(" | ")))
}

/// Matches all parameters of one call. The rules that it refers to are added to `rules`.
pub fn arguments_rule(
    root: &Value,
    is_enforced: bool,
    rules: &mut String,
) -> Result<String, GrammarError> {
    if !is_enforced {
        return Ok(r#"("<parameter=" /[^<>\n]+/ ">\n" bare "\n")*"#.into());
    } else if let Some(keyword) = first_other_keyword(
        root,
        &["type", "properties", "required", "additionalProperties"],
    ) {
        return Err(GrammarError::XmlParametersKeyword(keyword.clone()));
    }
    let required: Vec<_> = root["required"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    let declared = root["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, _)| key.as_str());
    let mut parts = Vec::new();
    for key in declared.chain(
        required
            .iter()
            .copied()
            .filter(|key| root["properties"].get(key).is_none()),
    ) {
        let value = value_rule(
            root["properties"].get(key).unwrap_or(&json!({})),
            root,
            rules,
        )?;
        let repeat = if required.contains(&key) { "" } else { "?" };
        parts.push(format!(
            "({} {value}){repeat}",
            literal(&format!("<parameter={key}>\n"))
        ));
    }
    Ok(parts.join(" "))
}
