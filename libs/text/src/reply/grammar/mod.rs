//! Writes the grammar, in llguidance's Lark syntax, that holds a reply to a schema or to calls of
//! tools.

mod bare_string;
mod calls;
mod complement;
mod error;
mod fit;
mod formats;
mod gaps;
mod gemma;
mod lark;
mod members;
mod pattern;
mod pythonic;
mod schema;
mod xml;

use serde_json::Value;

pub use self::error::GrammarError;
use self::lark::{any_of, json_rule, literal};
use super::format::{CallFormat, Tool};
use super::markers::harmony::{CHANNEL, CONSTRAIN, END, MESSAGE, START};
use super::markers::{THINKING_MARKERS, granite};
use super::thinking::Thinking;

const SHARED_RULES: &str = "TEXT: /(?s:.*)/\nGAP: /[ \\n]{1,3}/\n";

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
    /// Returns `None` if any reply will do. What it leaves unenforced is added to `warnings`.
    pub fn grammar(&self, warnings: &mut Vec<String>) -> Result<Option<String>, GrammarError> {
        let has_strict_tool = self
            .calls
            .is_some_and(|(_, tools)| tools.iter().any(|tool| tool.strict));
        // No call can follow Harmony's final message.
        let may_call = has_strict_tool && self.thinking != Thinking::FinalChannel;
        if self.is_free() && !may_call {
            return Ok(None);
        }
        let enforced = self
            .calls
            .into_iter()
            .flat_map(|(_, tools)| tools)
            .filter(|tool| tool.strict || self.must_call);
        check_size(enforced.map(|tool| &tool.parameters).chain(self.schema))?;
        let mut rules = String::from(SHARED_RULES);
        if let Some(schema) = self.content_schema() {
            let fitted = fit::fit(schema, true);
            if let Some(gap) = fitted.gaps.into_iter().next() {
                return Err(GrammarError::InContent { gap });
            }
            let warning = |note| format!("in the reply's schema, {note}; the rest is enforced");
            warnings.extend(fitted.notes.into_iter().map(warning));
            rules += &format!("content: {}\n", json_rule(&fitted.schema));
        }
        if let Some((format, tools)) = self.calls {
            calls::add_call_rule(format, tools, self.must_call, &mut rules, warnings)?;
            rules += &format!("calls: {}\n", calls::after_opener(format, self.one_call));
        }
        let start = match self.calls {
            _ if self.thinking == Thinking::Channels => self.channels(&mut rules),
            Some((format, _)) if self.is_free() && format != CallFormat::Llama => {
                free_until_call(format, &mut rules)
            }
            _ => format!("{} {}", self.thought(&mut rules), self.answer()),
        };
        Ok(Some(format!("start: {start}\n{rules}")))
    }

    /// Whether the model may answer with any text.
    fn is_free(&self) -> bool {
        self.schema.is_none() && !self.must_call
    }

    fn content_schema(&self) -> Option<&Value> {
        self.schema.filter(|_| !self.must_call)
    }

    fn thought(&self, rules: &mut String) -> String {
        let [open, close] = match self.thinking {
            Thinking::May(markers) | Thinking::Open(markers) => markers,
            Thinking::ThenResponse { .. } => THINKING_MARKERS[0],
            Thinking::Off | Thinking::Channels | Thinking::FinalChannel => return String::new(),
        };
        *rules += &format!("thought[lazy]: TEXT {}\n", literal(close));
        if matches!(self.thinking, Thinking::Open(_)) {
            "thought GAP?".into()
        } else {
            // GLM-4.5 breaks the line before it thinks.
            let open_line = literal(&format!("\n{open}"));
            format!("(({} | {open_line}) thought GAP?)?", literal(open))
        }
    }

    /// Matches what follows the reasoning.
    fn answer(&self) -> String {
        let mut answers = Vec::new();
        if self.content_schema().is_some() {
            answers.push("content".to_owned());
            if let Thinking::ThenResponse { is_asked: true } = self.thinking {
                let [open, close] = [granite::RESPONSE, granite::RESPONSE_END].map(literal);
                answers.push(format!("{open} content {close}"));
            }
        }
        if let Some((format, _)) = self.calls {
            let opener = format.openers()[0];
            let mut calls = format!("{} calls", literal(opener));
            if format == CallFormat::Llama {
                calls += " | calls";
            }
            if let Some(gap) = calls::before_next_opener(format).filter(|_| !self.one_call) {
                calls += &format!(" ({} calls)*", literal(&[gap, opener].concat()));
            }
            answers.push(calls);
        }
        if self.is_free() {
            // Llama calls only at the start, so any other start leaves the reply free.
            answers.push(r"/[^{<\s](?s:.*)/".into());
        }
        any_of(&answers)
    }

    /// Matches Harmony's messages: any reasoning, and then the answer or a call.
    fn channels(&self, rules: &mut String) -> String {
        let header = |channel: &str| literal(&[CHANNEL, channel, MESSAGE].concat());
        *rules += &format!("message[lazy]: TEXT {}\n", literal(END));
        let next_message = format!(r#"message "{START}assistant""#);
        let mut start = format!("({} {next_message})?", header("analysis"));
        let mut answers = Vec::from_iter(self.calls.map(|_| "call".to_owned()));
        if self.content_schema().is_some() {
            let constrained = header(&format!("final {CONSTRAIN}json"));
            answers.push(format!("({} | {constrained}) content", header("final")));
        } else if self.is_free() {
            start += &format!(" ({} {next_message})?", header("commentary"));
            answers.push(format!("{} TEXT", header("final")));
        }
        format!("{start} {}", any_of(&answers))
    }
}

/// Matches any text, in which each call follows its schema.
fn free_until_call(format: CallFormat, rules: &mut String) -> String {
    let (openers, calls) = match format {
        // Models often leave out `<tool_call>`, so the constraint begins at `<function=`.
        CallFormat::Xml => (&format.openers()[1..], r#"call "</function>""#),
        _ => (format.openers(), "calls"),
    };
    let openers: Vec<_> = openers.iter().map(|opener| literal(opener)).collect();
    *rules += &format!("lead[lazy]: TEXT {}\n", any_of(&openers));
    format!("(lead {calls})* TEXT")
}
