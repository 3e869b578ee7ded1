//! Writes the grammar, in llguidance's Lark syntax, that holds a reply to a schema or to calls of tools.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{CallFormat, Thinking, Tool, xml};

/// Between the tokens of JSON: one space, or one line break and its indentation.
const JSON_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,40}";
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

/// Larger schemas would take seconds to compile, or more than a mask may take to follow.
const MOST_OBJECTS: usize = 8000;
const MOST_PROPERTIES: usize = 500;

fn check_size<'a>(schemas: impl Iterator<Item = &'a Value>) -> Result<(), String> {
    let mut unseen: Vec<_> = schemas.collect();
    let mut objects: _ = 0;
    while let Some(value) = unseen.pop() {
        objects += usize::from(value.is_object());
        if objects > MOST_OBJECTS {
            return Err(format!("it has more than {MOST_OBJECTS} parts"));
        } else if value["properties"]
            .as_object()
            .is_some_and(|properties| properties.len() > MOST_PROPERTIES)
        {
            return Err(format!(
                "an object has more than {MOST_PROPERTIES} `properties`"
            ));
        }
        unseen.extend(
            value.as_array().into_iter().flatten().chain(
                value
                    .as_object()
                    .into_iter()
                    .flat_map(|fields| fields.values()),
            ),
        );
    }
    Ok(())
}

/// What a reply must be.
pub struct Demand<'a> {
    pub thinking: Thinking,
    /// For its content.
    pub schema: Option<&'a Value>,
    /// With the tools that may be called.
    pub calls: Option<(CallFormat, &'a [Tool])>,
    pub must_call: bool,
    pub one_call: bool,
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn json_rule(schema: &Value) -> String {
    let mut schema = if schema.is_object() {
        schema.clone()
    } else {
        json!({"allOf": [schema]})
    };
    schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE});
    format!("%json {schema}")
}

fn first_other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a String> {
    schema
        .as_object()?
        .keys()
        .find(|key| !known.contains(&key.as_str()) && !ANNOTATIONS.contains(&key.as_str()))
}

/// A bare value and the end of its element. JSON's grammar would put a string in quotes.
fn xml_value(schema: &Value, root: &Value, rules: &mut String) -> Result<String, String> {
    let end = literal("\n</parameter>\n");
    // A target that leads on might lead back here.
    if let Some(target) = schema["$ref"]
        .as_str()
        .and_then(|path| root.pointer(path.strip_prefix('#')?))
        && first_other_keyword(schema, &["$ref"]).is_none()
        && xml::types(target, root).contains(&"string")
        && ["$ref", "anyOf"]
            .iter()
            .all(|key| target.get(key).is_none())
    {
        return xml_value(target, root, rules);
    } else if !xml::types(schema, root).contains(&"string") {
        // References start at the tool's whole schema, which here is one of the definitions.
        let whole = json!({"allOf": [schema], "$defs": {"root": root}})
            .to_string()
            .replace(r##""$ref":"#"##, r##""$ref":"#/$defs/root"##);
        let whole = serde_json::from_str(&whole).map_err(|error| error.to_string())?;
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
        return Err(format!(
            "`{keyword}` cannot be enforced on a string in this model's XML calls"
        ));
    }
    let choices = if let Some(alternatives) = list("anyOf") {
        alternatives
            .iter()
            .map(|one| xml_value(one, root, rules))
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

fn xml_arguments(root: &Value, is_enforced: bool, rules: &mut String) -> Result<String, String> {
    if !is_enforced {
        return Ok(r#"("<parameter=" /[^<>\n]+/ ">\n" bare "\n")*"#.into());
    } else if let Some(keyword) = first_other_keyword(
        root,
        &["type", "properties", "required", "additionalProperties"],
    ) {
        return Err(format!(
            "`{keyword}` cannot be enforced on the parameters of this model's XML calls"
        ));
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
        let value = xml_value(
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

impl Demand<'_> {
    /// `None` if any reply will do. An error names what cannot be enforced.
    pub fn grammar(&self) -> Result<Option<String>, String> {
        let has_strict_tool = self
            .calls
            .is_some_and(|(_, tools)| tools.iter().any(|tool| tool.strict));
        if self.schema.is_none() && !self.must_call && !has_strict_tool {
            return Ok(None);
        }
        let enforced = self
            .calls
            .into_iter()
            .flat_map(|(_, tools)| tools)
            .filter(|tool| tool.strict || self.must_call);
        check_size(enforced.map(|tool| &tool.parameters).chain(self.schema))?;
        let mut rules = String::from(
            "TEXT: /(?s:.*)/\nGAP: /[ \\n]{1,2}/\nbare[lazy]: TEXT \"</parameter>\"\n",
        );
        let thought = match self.thinking {
            Thinking::Off => String::new(),
            Thinking::May([open, close]) | Thinking::Open([open, close]) => {
                let _ = writeln!(rules, "thought[lazy]: TEXT {}", literal(close));
                if matches!(self.thinking, Thinking::May(_)) {
                    format!("({} thought GAP?)?", literal(open))
                } else {
                    "thought GAP?".into()
                }
            }
        };
        let mut bodies = Vec::new();
        if let Some(schema) = self.schema.filter(|_| !self.must_call) {
            let _ = writeln!(rules, "content: {}", json_rule(schema));
            bodies.push("content".to_owned());
        }
        let mut start = None;
        if let Some((format, tools)) = self.calls {
            let opener = literal(format.openers()[0]);
            let again = self.call_rules(format, tools, &mut rules)?;
            bodies.push(match format {
                CallFormat::Llama => format!("{opener}? calls"),
                _ if self.one_call => format!("{opener} calls"),
                _ => format!("{opener} calls {again}"),
            });
            // The reply is free until a call begins.
            if self.schema.is_none() && !self.must_call && format == CallFormat::Llama {
                bodies.push(r"/[^{<\s](?s:.*)/".into());
            } else if self.schema.is_none() && !self.must_call {
                let (openers, calls) = match format {
                    CallFormat::Xml => (&format.openers()[1..], r#"call "</function>""#),
                    _ => (format.openers(), "calls"),
                };
                let openers: Vec<_> = openers.iter().map(|opener| literal(opener)).collect();
                let _ = writeln!(rules, "lead[lazy]: TEXT ({})", openers.join(" | "));
                start = Some(format!("(lead {calls})* TEXT"));
            }
        }
        let start = start.unwrap_or_else(|| format!("{thought} ({})", bodies.join(" | ")));
        Ok(Some(format!("start: {start}\n{rules}")))
    }

    /// Defines `calls`, which is what follows an opener. Returns the rule for further ones.
    fn call_rules(
        &self,
        format: CallFormat,
        tools: &[Tool],
        rules: &mut String,
    ) -> Result<String, String> {
        let mut choices = Vec::new();
        for (
            index,
            Tool {
                name,
                parameters,
                strict,
            },
        ) in tools.iter().enumerate()
        {
            let is_enforced = *strict || self.must_call;
            let any = json!({"type": "object"});
            let arguments = match format {
                CallFormat::Xml => xml_arguments(parameters, is_enforced, rules)?,
                _ => {
                    let _ = writeln!(
                        rules,
                        "arguments_{index}: {}",
                        json_rule(if is_enforced { parameters } else { &any })
                    );
                    format!("arguments_{index}")
                }
            };
            let object = |key: &str| {
                format!(
                    r#"{} {arguments} "}}""#,
                    literal(&format!(r#"{{"name": {}, "{key}": "#, literal(name)))
                )
            };
            choices.push(match format {
                CallFormat::Xml => format!("{} {arguments}", literal(&format!("{name}>\n"))),
                CallFormat::Mistral => {
                    format!(
                        r#"{} ("[CALL_ID]" /[a-zA-Z0-9]{{9}}/)? "[ARGS]" {arguments}"#,
                        literal(name)
                    )
                }
                CallFormat::Llama => object("parameters"),
                _ => object("arguments"),
            });
        }
        let more = if self.one_call { "" } else { r#"(", " call)*"# };
        let (calls, again) = match format {
            CallFormat::Hermes => (
                r#""\n" call "\n</tool_call>""#.into(),
                r#"("\n<tool_call>" calls)*"#,
            ),
            CallFormat::Xml => (
                r#""\n<function=" call "</function>\n</tool_call>""#.into(),
                r#"("\n<tool_call>" calls)*"#,
            ),
            CallFormat::Llama => ("call".into(), ""),
            CallFormat::Mistral => ("call".into(), r#"("[TOOL_CALLS]" calls)*"#),
            CallFormat::MistralList | CallFormat::Granite => {
                (format!(r#"" "? "[" call {more} "]""#), "")
            }
        };
        let _ = writeln!(rules, "calls: {calls}\ncall: {}", choices.join(" | "));
        Ok(again.into())
    }
}
