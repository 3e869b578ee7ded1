//! Reads the keywords of JSON schemas.

use serde_json::Value;

/// The keywords of a fitted schema that say nothing of what a value may be.
const ANNOTATIONS: [&str; 4] = ["$defs", "definitions", "$id", "$anchor"];
/// References may form a cycle.
const MAX_REFERENCES_IN_A_ROW: usize = 16;

/// The keywords that limit values and are not among the `known` ones.
pub fn other_keywords<'a>(schema: &'a Value, known: &[&str]) -> impl Iterator<Item = &'a str> {
    let keywords = schema.as_object().into_iter().flatten();
    keywords
        .map(|(keyword, _)| keyword.as_str())
        .filter(|keyword| !known.contains(keyword) && !ANNOTATIONS.contains(keyword))
}

pub fn has_only(schema: &Value, known: &[&str]) -> bool {
    other_keywords(schema, known).next().is_none()
}

pub fn child_path(path: &str, key: &str) -> String {
    format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The part of `root` at a path such as `#/$defs/point`.
pub fn referred<'a>(path: &str, root: &'a Value) -> Option<&'a Value> {
    root.pointer(path.strip_prefix('#')?)
}

/// What `schema` refers to, or itself if it is no reference.
pub fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let target = |schema: &&'a Value| referred(schema["$ref"].as_str()?, root);
    let chain = std::iter::successors(Some(schema), target);
    chain.take(MAX_REFERENCES_IN_A_ROW).last().unwrap_or(schema)
}

/// The branches of an `anyOf` that some value may fit.
pub fn branches(schema: &Value) -> Option<Vec<&Value>> {
    let all = schema["anyOf"].as_array()?.iter();
    Some(all.filter(|branch| **branch != false).collect())
}

pub const OBJECT_KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];

pub fn has_length_limit(schema: &Value) -> bool {
    schema["minLength"].is_u64() || schema["maxLength"].is_u64()
}

/// The values of `enum` or `const`, if the schema has either.
pub fn listed_values(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The types of which the schema allows every value, here or in one of its alternatives.
pub fn unlimited_types(schema: &Value) -> Vec<&str> {
    if has_only(schema, &["anyOf"]) {
        let alternatives = schema["anyOf"].as_array().into_iter().flatten();
        alternatives.flat_map(unlimited_types).collect()
    } else if has_only(schema, &["type"]) {
        let single = std::slice::from_ref(&schema["type"]);
        let names = schema["type"].as_array().map_or(single, Vec::as_slice);
        names.iter().filter_map(Value::as_str).collect()
    } else {
        Vec::new()
    }
}

pub struct Property<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

/// The properties that an object declares, and then those that it only requires.
pub fn properties(object: &Value) -> Vec<Property<'_>> {
    let required = object["required"].as_array().into_iter().flatten();
    let required: Vec<_> = required.filter_map(Value::as_str).collect();
    let declared = object["properties"].as_object().into_iter().flatten();
    let declared = declared.map(|(key, schema)| (key.as_str(), schema));
    let is_undeclared = |key: &&&str| object["properties"].get(key).is_none();
    let undeclared = required
        .iter()
        .filter(is_undeclared)
        .map(|key| (*key, &Value::Bool(true)));
    declared
        .chain(undeclared)
        .filter(|(_, schema)| **schema != false)
        .map(|(key, schema)| Property {
            key,
            schema,
            is_required: required.contains(&key),
        })
        .collect()
}
