//! Reads JSON schemas for the formats whose arguments are not JSON.

use serde_json::Value;

/// Keywords that say nothing of what a value may be.
const ANNOTATIONS: [&str; 11] = [
    "description",
    "title",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$schema",
    "$comment",
    "$defs",
    "definitions",
];

/// The first keyword that limits values and is not among the `known` ones.
pub fn first_other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a String> {
    schema
        .as_object()?
        .keys()
        .find(|key| !known.contains(&key.as_str()) && !ANNOTATIONS.contains(&key.as_str()))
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
    if first_other_keyword(schema, &["anyOf"]).is_none() {
        let alternatives = schema["anyOf"].as_array().into_iter().flatten();
        alternatives.flat_map(unlimited_types).collect()
    } else if first_other_keyword(schema, &["type"]).is_none() {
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
        .map(|(key, schema)| Property {
            key,
            schema,
            is_required: required.contains(&key),
        })
        .collect()
}
