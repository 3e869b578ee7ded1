//! The values of Qwen3-Coder's parameters, which are bare text whatever their type.

use serde_json::Value;

/// The types that a schema allows, through references and alternatives. Empty if it does not say.
pub fn types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    fn collect<'a>(schema: &'a Value, root: &'a Value, found: &mut Vec<&'a str>, visits_left: &mut usize) {
        let Some(left) = visits_left.checked_sub(1) else { return };
        *visits_left = left;
        let list = |key: &str| schema[key].as_array().into_iter().flatten();
        found.extend(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
        found.extend(list("enum").chain([&schema["const"]]).any(Value::is_string).then_some("string"));
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        for other in list("anyOf").chain(list("oneOf")).chain(list("allOf")).chain(target) {
            collect(other, root, found, visits_left);
        }
    }
    let mut found = Vec::new();
    collect(schema, root, &mut found, &mut 64);
    found
}

/// Templates print such values as Python does, so models write `True` and `None` too.
pub fn to_json(text: &str, types: &[&str]) -> Value {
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
