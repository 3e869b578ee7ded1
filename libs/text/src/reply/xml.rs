//! Describes the calls that put each parameter in XML tags, and converts their values to JSON. The
//! values are bare text whatever their type, so only the tool's schema says what they mean.

use serde_json::Value;

use super::format::CallFormat;
use super::markers::{hermes, minimax};

/// A parameter is `key_start`, its key, `key_end`, `value_start`, its value and `value_end`.
#[derive(Clone, Copy)]
pub struct Tags {
    pub key_start: &'static str,
    pub key_quote: &'static str,
    pub key_end: &'static str,
    /// Empty if the value follows `key_end` at once.
    pub value_start: &'static str,
    pub value_end: &'static str,
    /// It stands on each side of a value, and is no part of it.
    pub padding: &'static str,
    /// It follows an element.
    pub line_break: &'static str,
    /// The usual end of a call, and the marker that ends it if the model forgets that.
    pub call_ends: [&'static str; 2],
}

impl Tags {
    pub fn of(format: CallFormat) -> Self {
        let qwen = Self {
            key_start: "<parameter=",
            key_quote: "",
            key_end: ">",
            value_start: "",
            value_end: "</parameter>",
            padding: "\n",
            line_break: "\n",
            call_ends: ["</function>", hermes::CALL_END],
        };
        match format {
            CallFormat::MiniMax => Self {
                key_start: "<parameter name=",
                key_quote: "\"",
                padding: "",
                call_ends: ["</invoke>", minimax::CALLS_END],
                ..qwen
            },
            CallFormat::Glm { breaks_lines } => Self {
                key_start: "<arg_key>",
                key_quote: "",
                key_end: "</arg_key>",
                value_start: "<arg_value>",
                value_end: "</arg_value>",
                padding: "",
                line_break: if breaks_lines { "\n" } else { "" },
                call_ends: [hermes::CALL_END; 2],
            },
            _ => qwen,
        }
    }

    /// All that comes before the value of `key`.
    pub fn opening(&self, key: &str) -> String {
        let quote = self.key_quote;
        [self.key_start, quote, key, &self.after_key()].concat()
    }

    pub fn after_key(&self) -> String {
        let between = if self.value_start.is_empty() {
            ""
        } else {
            self.line_break
        };
        [
            self.key_quote,
            self.key_end,
            between,
            self.value_start,
            self.padding,
        ]
        .concat()
    }

    /// All that comes after a value.
    pub fn closing(&self) -> String {
        [self.padding, self.value_end, self.line_break].concat()
    }
}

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
