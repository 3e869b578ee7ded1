//! Writes the grammar for the arguments of Gemma's calls. They are JSON without white space, with
//! bare keys, and with `<|"|>` around strings that have no escapes.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::bare_string::{STRING_KEYWORDS, bare_string};
use super::gaps::FormatGaps;
use super::lark::{any_of, define, json_part, literal};
use super::members::{Member, separated};
use super::schema::{self, OBJECT_KEYWORDS, has_only};
use crate::reply::markers::gemma::QUOTE;

pub const SHARED_RULES: &str = r#"string: "<|\"|>" string_end
string_end[lazy]: TEXT "<|\"|>"
KEY: /[^\s:,<(){}\[\]"'][^\n:,<(){}]*:/
any_scalar: %json {"type": ["number", "boolean", "null"]}
any_value: string | any_scalar | any_object | "[" (any_value ("," any_value)*)? "]"
any_object: "{" (KEY any_value ("," KEY any_value)*)? "}"
"#;

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const ARRAY_KEYWORDS: [&str; 5] = [
    "items",
    "prefixItems",
    "additionalItems",
    "minItems",
    "maxItems",
];
const NUMBER_KEYWORDS: [&str; 5] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// Matches the arguments and their braces, or any arguments without a `root` schema.
pub fn arguments_rule(root: Option<&Value>, rules: &mut String, gaps: &mut FormatGaps) -> String {
    let Some(root) = root else {
        return "any_object".into();
    };
    let mut writer = Writer {
        root,
        prefix: rules.len(),
        rules,
        gaps,
        names: HashMap::new(),
        unwritten: Vec::new(),
    };
    let arguments = writer.value(root);
    // A list and no recursion, since a chain of references may be thousands long.
    while let Some((name, target)) = writer.unwritten.pop() {
        let body = writer.value(target);
        *writer.rules += &format!("{name}: {body}\n");
    }
    arguments
}

struct Writer<'a> {
    root: &'a Value,
    /// Keeps the names of one tool's rules apart from another's.
    prefix: usize,
    rules: &'a mut String,
    gaps: &'a mut FormatGaps,
    /// The rule of each reference.
    names: HashMap<&'a str, String>,
    unwritten: Vec<(String, &'a Value)>,
}

fn spell_key(key: &str) -> String {
    let is_plain = |c: char| !c.is_whitespace() && !":,<(){}[]\"'".contains(c);
    if !key.is_empty() && key.chars().all(is_plain) {
        format!("{key}:")
    } else {
        format!("{QUOTE}{key}{QUOTE}:")
    }
}

fn spell(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{QUOTE}{text}{QUOTE}"),
        Value::Array(items) => format!(
            "[{}]",
            items.iter().map(spell).collect::<Vec<_>>().join(",")
        ),
        Value::Object(fields) => {
            let field = |(key, value): (&String, _)| spell_key(key) + &spell(value);
            format!(
                "{{{}}}",
                fields.iter().map(field).collect::<Vec<_>>().join(",")
            )
        }
        scalar => scalar.to_string(),
    }
}

impl<'a> Writer<'a> {
    fn value(&mut self, schema: &'a Value) -> String {
        let is_string = schema["type"] == "string";
        if *schema == false {
            self.gaps.add(schema, "false");
            return "any_value".into();
        } else if has_only(schema, &[]) {
            return "any_value".into();
        } else if schema["$ref"].is_string() {
            self.gaps.add_others(schema, &["$ref", "type"]);
            return self.reference(schema);
        } else if let Some([only]) = schema["allOf"].as_array().map(Vec::as_slice)
            && has_only(schema, &["allOf"])
        {
            return self.value(only);
        }
        // Beside `properties`, branches mostly say which of them are required.
        let branches = schema::branches(schema).filter(|_| schema.get("properties").is_none());
        let choices: Vec<_> = if let Some(branches) = branches {
            self.gaps.add_others(schema, &["anyOf"]);
            branches.into_iter().map(|one| self.value(one)).collect()
        } else if let Some(values) = schema::listed_values(schema) {
            self.gaps.add_others(schema, &["type", "enum", "const"]);
            values.iter().map(|value| literal(&spell(value))).collect()
        } else {
            let known = [
                &OBJECT_KEYWORDS[..],
                &STRING_KEYWORDS,
                &ARRAY_KEYWORDS,
                &NUMBER_KEYWORDS,
            ];
            self.gaps.add_others(schema, &known.concat());
            if !is_string && schema.get("allOf").is_some() {
                self.gaps.add(schema, "allOf");
            }
            let mut types = match &schema["type"] {
                Value::String(name) => vec![name.as_str()],
                Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
                _ => TYPES.to_vec(),
            };
            // A type that is listed twice would double the work at each level.
            types.sort_unstable();
            types.dedup();
            types
                .into_iter()
                .map(|name| self.of_type(name, schema))
                .collect()
        };
        define(&any_of(&choices), self.rules)
    }

    fn reference(&mut self, schema: &'a Value) -> String {
        let path = schema["$ref"].as_str().unwrap_or_default();
        if let Some(name) = self.names.get(path) {
            return name.clone();
        }
        let Some(target) = schema::referred(path, self.root) else {
            self.gaps.add(schema, "$ref");
            return "any_value".into();
        };
        let name = format!("reference_{}_{}", self.prefix, self.names.len());
        self.names.insert(path, name.clone());
        self.unwritten.push((name.clone(), target));
        name
    }

    fn of_type(&mut self, name: &str, schema: &'a Value) -> String {
        match name {
            "string" => match bare_string(schema, ["", QUOTE], self.rules, self.gaps) {
                Some(rest) => format!("{} {rest}", literal(QUOTE)),
                None => "string".into(),
            },
            "array" => self.array(schema),
            "object" => self.object(schema),
            scalar => {
                let limit = |key: &&str| Some((key.to_string(), schema.get(key)?.clone()));
                let mut narrowed: Map<_, _> = NUMBER_KEYWORDS.iter().filter_map(limit).collect();
                narrowed.insert("type".into(), scalar.into());
                json_part(&narrowed.into(), self.root, self.rules)
            }
        }
    }

    fn array(&mut self, schema: &'a Value) -> String {
        // Older drafts write a tuple as a list of `items`.
        let (tuple, rest) = match schema["items"].as_array() {
            Some(tuple) => (Some(tuple), &schema["additionalItems"]),
            None => (schema["prefixItems"].as_array(), &schema["items"]),
        };
        if let Some(tuple) = tuple.filter(|tuple| !tuple.is_empty()) {
            return self.tuple(schema, tuple, rest);
        }
        let item = self.value(rest);
        let min = schema["minItems"].as_u64().unwrap_or(0);
        let more = match schema["maxItems"].as_u64() {
            Some(0) => return r#""[" "]""#.into(),
            Some(1) => String::new(),
            max => {
                let most = max.map(|max| (max - 1).to_string()).unwrap_or_default();
                format!(r#"("," {item}){{{},{most}}}"#, min.saturating_sub(1))
            }
        };
        let repeat = if min == 0 { "?" } else { "" };
        format!(r#""[" ({item} {more}){repeat} "]""#)
    }

    /// All of the tuple's own items are written.
    fn tuple(&mut self, schema: &'a Value, tuple: &'a [Value], rest: &'a Value) -> String {
        let items: Vec<_> = tuple.iter().map(|item| self.value(item)).collect();
        let len = items.len() as u64;
        let least = schema["minItems"].as_u64().unwrap_or(0).saturating_sub(len);
        let most = schema["maxItems"].as_u64();
        if most.is_some_and(|most| most < len) {
            self.gaps.add(schema, "maxItems");
        }
        let more = if *rest == false || most.is_some_and(|most| most <= len) {
            String::new()
        } else {
            let most = most
                .map(|most| (most - len).to_string())
                .unwrap_or_default();
            format!(r#"("," {}){{{least},{most}}}"#, self.value(rest))
        };
        format!(r#""[" {} {more} "]""#, items.join(r#" "," "#))
    }

    fn object(&mut self, schema: &'a Value) -> String {
        let mut properties = schema::properties(schema);
        let is_open =
            schema["additionalProperties"] != false || schema["patternProperties"].is_object();
        if properties.is_empty() && is_open {
            let values = Some(&schema["additionalProperties"]).filter(|values| **values != false);
            let value = self.value(values.unwrap_or_default());
            return format!(r#""{{" (KEY {value} ("," KEY {value})*)? "}}""#);
        }
        // The template sorts keys, so the model has only ever seen them in this order.
        properties.sort_by_key(|property| property.key.to_lowercase());
        let mut members = Vec::new();
        for property in properties {
            let value = self.value(property.schema);
            members.push(Member {
                rule: format!("{} {value}", literal(&spell_key(property.key))),
                is_required: property.is_required,
            });
        }
        format!(r#""{{" {} "}}""#, separated(&members, ",", self.rules))
    }
}
