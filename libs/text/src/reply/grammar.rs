//! Writes the grammar, in llguidance's Lark syntax, that holds a reply to a schema or to calls of
//! tools.

use std::fmt::Write;

use serde_json::{Value, json};

use super::format::{CallFormat, Thinking, Tool};
use super::grammar_error::GrammarError;
use super::lark::{json_rule, literal};
use super::xml_grammar;

/// Larger schemas would take seconds to compile, or too long to compute a token mask for.
const MAX_OBJECTS: usize = 8000;
const MAX_PROPERTIES: usize = 500;

fn check_size<'a>(schemas: impl Iterator<Item = &'a Value>) -> Result<(), GrammarError> {
    let mut unseen: Vec<_> = schemas.collect();
    let mut objects = 0;
    while let Some(value) = unseen.pop() {
        match value {
            Value::Array(items) => unseen.extend(items),
            Value::Object(fields) => {
                objects += 1;
                unseen.extend(fields.values());
            }
            _ => {}
        }
        if objects > MAX_OBJECTS {
            return Err(GrammarError::TooManyObjects { limit: MAX_OBJECTS });
        }
        if let Some(properties) = value["properties"].as_object()
            && properties.len() > MAX_PROPERTIES
        {
            return Err(GrammarError::TooManyProperties {
                limit: MAX_PROPERTIES,
            });
        }
    }
    Ok(())
}

/// What a request demands of its reply.
pub struct ReplyConstraints<'a> {
    pub thinking: Thinking,
    /// The JSON schema of the reply's content.
    pub schema: Option<&'a Value>,
    /// The model's format of calls, and the tools that it may call.
    pub calls: Option<(CallFormat, &'a [Tool])>,
    pub must_call: bool,
    pub one_call: bool,
}

impl ReplyConstraints<'_> {
    /// Returns `None` if any reply will do.
    pub fn grammar(&self) -> Result<Option<String>, GrammarError> {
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
                let mut openers = format.openers();
                let mut calls = "calls";
                if format == CallFormat::Xml {
                    // Models often leave out `<tool_call>`, so the constraint begins at
                    // `<function=`.
                    openers = &openers[1..];
                    calls = r#"call "</function>""#;
                }
                let openers: Vec<_> = openers.iter().map(|opener| literal(opener)).collect();
                let _ = writeln!(rules, "lead[lazy]: TEXT ({})", openers.join(" | "));
                start = Some(format!("(lead {calls})* TEXT"));
            }
        }
        let start = start.unwrap_or_else(|| format!("{thought} ({})", bodies.join(" | ")));
        Ok(Some(format!("start: {start}\n{rules}")))
    }

    /// Adds the rule `calls`, which matches what follows an opening marker. Returns the pattern
    /// that matches any further calls.
    fn call_rules(
        &self,
        format: CallFormat,
        tools: &[Tool],
        rules: &mut String,
    ) -> Result<String, GrammarError> {
        let mut choices = Vec::new();
        for (index, tool) in tools.iter().enumerate() {
            let Tool {
                name,
                parameters,
                strict,
            } = tool;
            let is_enforced = *strict || self.must_call;
            let any = json!({"type": "object"});
            let arguments = match format {
                CallFormat::Xml => xml_grammar::arguments_rule(parameters, is_enforced, rules)?,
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
        let calls = match format {
            CallFormat::Hermes => r#""\n" call "\n</tool_call>""#.into(),
            CallFormat::Xml => r#""\n<function=" call "</function>\n</tool_call>""#.into(),
            CallFormat::Llama | CallFormat::Mistral => "call".into(),
            CallFormat::MistralList | CallFormat::Granite => format!(r#"" "? "[" call {more} "]""#),
        };
        let again = match format {
            CallFormat::Hermes | CallFormat::Xml => r#"("\n<tool_call>" calls)*"#,
            CallFormat::Mistral => r#"("[TOOL_CALLS]" calls)*"#,
            CallFormat::Llama | CallFormat::MistralList | CallFormat::Granite => "",
        };
        let _ = writeln!(rules, "calls: {calls}\ncall: {}", choices.join(" | "));
        Ok(again.into())
    }
}
