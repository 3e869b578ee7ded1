//! Writes the grammar for the arguments of Gemma's calls. They are JSON without white space, with
//! bare keys, and with `<|"|>` around strings that have no escapes.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::error::GrammarError;
use super::lark::{any_of, bare_string, define, json_part, literal};
use super::members::{Member, separated};
use super::schema::{self, OBJECT_KEYWORDS, first_other_keyword};
use crate::reply::markers::gemma::QUOTE;

pub const SHARED_RULES: &str = r#"string: "<|\"|>" string_end
string_end[lazy]: TEXT "<|\"|>"
KEY: /[^\s:,<(){}\[\]"'][^\n:,<(){}]*:/
any_scalar: %json {"type": ["number", "boolean", "null"]}
any_value: string | any_scalar | any_object | "[" (any_value ("," any_value)*)? "]"
any_object: "{" (KEY any_value ("," KEY any_value)*)? "}"
"#;

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const STRING_KEYWORDS: [&str; 2] = ["minLength", "maxLength"];
const ARRAY_KEYWORDS: [&str; 3] = ["items", "minItems", "maxItems"];
const NUMBER_KEYWORDS: [&str; 5] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// Matches the arguments and their braces, or any arguments without a `root` schema.
pub fn arguments_rule(root: Option<&Value>, rules: &mut String) -> Result<String, GrammarError> {
    let Some(root) = root else {
        return Ok("any_object".into());
    };
    let mut writer = Writer {
        root,
        prefix: rules.len(),
        rules,
        names: HashMap::new(),
        unwritten: Vec::new(),
    };
    let arguments = writer.value(root)?;
    // A list and no recursion, since a chain of references may be thousands long.
    while let Some((name, target)) = writer.unwritten.pop() {
        let body = writer.value(target)?;
        *writer.rules += &format!("{name}: {body}\n");
    }
    Ok(arguments)
}

struct Writer<'a> {
    root: &'a Value,
    /// Keeps the names of one tool's rules apart from another's.
    prefix: usize,
    rules: &'a mut String,
    /// The rule of each reference.
    names: HashMap<&'a str, String>,
    unwritten: Vec<(String, &'a Value)>,
}

fn refuse_others(schema: &Value, known: &[&str]) -> Result<(), GrammarError> {
    match first_other_keyword(schema, known) {
        Some(keyword) => Err(GrammarError::LiteralKeyword(keyword.clone())),
        None => Ok(()),
    }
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
    fn value(&mut self, schema: &'a Value) -> Result<String, GrammarError> {
        if *schema == false {
            return Err(GrammarError::LiteralKeyword("false".into()));
        } else if first_other_keyword(schema, &[]).is_none() {
            return Ok("any_value".into());
        } else if let Some(path) = schema["$ref"].as_str() {
            refuse_others(schema, &["$ref", "type"])?;
            return self.reference(path);
        } else if let Some([only]) = schema["allOf"].as_array().map(Vec::as_slice) {
            refuse_others(schema, &["allOf"])?;
            return self.value(only);
        }
        let choices: Result<Vec<_>, _> = if let Some(alternatives) = schema["anyOf"].as_array() {
            refuse_others(schema, &["anyOf"])?;
            alternatives.iter().map(|one| self.value(one)).collect()
        } else if let Some(values) = schema::listed_values(schema) {
            refuse_others(schema, &["type", "enum", "const"])?;
            values
                .iter()
                .map(|value| Ok(literal(&spell(value))))
                .collect()
        } else {
            let known = [
                &OBJECT_KEYWORDS[..],
                &STRING_KEYWORDS,
                &ARRAY_KEYWORDS,
                &NUMBER_KEYWORDS,
            ];
            refuse_others(schema, &known.concat())?;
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
        Ok(define(&any_of(&choices?), self.rules))
    }

    fn reference(&mut self, path: &'a str) -> Result<String, GrammarError> {
        if let Some(name) = self.names.get(path) {
            return Ok(name.clone());
        }
        let target = path
            .strip_prefix('#')
            .and_then(|path| self.root.pointer(path));
        let target = target.ok_or_else(|| GrammarError::LiteralKeyword("$ref".into()))?;
        let name = format!("reference_{}_{}", self.prefix, self.names.len());
        self.names.insert(path, name.clone());
        self.unwritten.push((name.clone(), target));
        Ok(name)
    }

    fn of_type(&mut self, name: &str, schema: &'a Value) -> Result<String, GrammarError> {
        match name {
            "string" if schema::has_length_limit(schema) => {
                let rest = bare_string(schema, "", QUOTE, self.rules);
                Ok(format!("{} {rest}", literal(QUOTE)))
            }
            "string" => Ok("string".into()),
            "array" => self.array(schema),
            "object" => self.object(schema),
            scalar => {
                let limit = |key: &&str| Some((key.to_string(), schema.get(key)?.clone()));
                let mut narrowed: Map<_, _> = NUMBER_KEYWORDS.iter().filter_map(limit).collect();
                narrowed.insert("type".into(), scalar.into());
                Ok(json_part(&narrowed.into(), self.root, self.rules)?)
            }
        }
    }

    fn array(&mut self, schema: &'a Value) -> Result<String, GrammarError> {
        let item = self.value(&schema["items"])?;
        let min = schema["minItems"].as_u64().unwrap_or(0);
        let more = match schema["maxItems"].as_u64() {
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(1) => String::new(),
            max => {
                let most = max.map(|max| (max - 1).to_string()).unwrap_or_default();
                format!(r#"("," {item}){{{},{most}}}"#, min.saturating_sub(1))
            }
        };
        let repeat = if min == 0 { "?" } else { "" };
        Ok(format!(r#""[" ({item} {more}){repeat} "]""#))
    }

    fn object(&mut self, schema: &'a Value) -> Result<String, GrammarError> {
        let mut properties = schema::properties(schema);
        if properties.is_empty() && schema["additionalProperties"] != false {
            let value = self.value(&schema["additionalProperties"])?;
            return Ok(format!(r#""{{" (KEY {value} ("," KEY {value})*)? "}}""#));
        }
        // The template sorts keys, so the model has only ever seen them in this order.
        properties.sort_by_key(|property| property.key.to_lowercase());
        let mut members = Vec::new();
        for property in properties {
            let value = self.value(property.schema)?;
            members.push(Member {
                rule: format!("{} {value}", literal(&spell_key(property.key))),
                is_required: property.is_required,
            });
        }
        Ok(format!(
            r#""{{" {} "}}""#,
            separated(&members, ",", self.rules)
        ))
    }
}
