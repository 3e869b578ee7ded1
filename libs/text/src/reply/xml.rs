//! Converts the parameters of Qwen3-Coder's XML calls to JSON. They are bare text whatever their
//! type, so only the tool's schema says what they mean.

use serde_json::Value;

/// A schema, and all that it refers to or offers as an alternative.
fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let mut found = vec![schema];
    let mut done = 0;
    while let Some(schema) = found.get(done).filter(|_| done < 64) {
        let target = schema["$ref"]
            .as_str()
            .and_then(|path| root.pointer(path.strip_prefix('#')?));
        let others: Vec<_> = ["anyOf", "oneOf", "allOf"]
            .into_iter()
            .flat_map(|key| list(schema, key))
            .chain(target)
            .collect();
        found.extend(others);
        done += 1;
    }
    found
}

fn list<'a>(schema: &'a Value, key: &str) -> &'a [Value] {
    schema[key].as_array().map_or(&[], Vec::as_slice)
}

/// The values that a schema lists under `enum` or `const`.
pub fn enum_values<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    branches(schema, root)
        .into_iter()
        .flat_map(|schema| list(schema, "enum").iter().chain(schema.get("const")))
        .collect()
}

/// The types that a schema allows. Empty if it does not say.
pub fn types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let stated = branches(schema, root)
        .into_iter()
        .flat_map(|schema| list(schema, "type").iter().chain([&schema["type"]]));
    let of_enum_values = enum_values(schema, root).into_iter().map(|allowed| {
        if allowed.is_string() {
            "string"
        } else {
            "other"
        }
    });
    stated
        .filter_map(Value::as_str)
        .chain(of_enum_values)
        .collect()
}

pub fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

/// Templates print such values as Python does, so models write `True` and `None` too.
pub fn to_json(text: &str, types: &[&str], enum_values: &[&Value]) -> Value {
    if let Some(allowed) = enum_values
        .iter()
        .find(|allowed| self::text(allowed) == text)
    {
        return (*allowed).clone();
    }
    let parsed = match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        other => serde_json::from_str(other).ok(),
    };
    let is_allowed = |value: &Value| {
        let names: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(_) => &["number", "integer"],
            Value::String(_) => &[],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        !types.contains(&"string") || names.iter().any(|name| types.contains(name))
    };
    parsed.filter(is_allowed).unwrap_or_else(|| text.into())
}
