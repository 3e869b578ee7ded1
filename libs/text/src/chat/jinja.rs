//! Compiles and runs a template with minijinja, set up to behave as Jinja does in transformers.

use std::collections::BTreeSet;
use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, StringInput};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde_json::Value as Json;

use super::{control_marks, python, tojson};
use crate::error::Error;
use crate::prompt::Chat;

const NAME: &str = "chat template";

// Fuel counts instructions. It grows with the chat, so that an endless loop fails quickly and a
// long conversation does not.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_VALUE: u64 = 10_000;
const MAX_FUEL: u64 = 100_000_000;

pub struct CompiledTemplate {
    environment: Environment<'static>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl CompiledTemplate {
    pub fn compile(source: &str, globals: &[(&'static str, String)]) -> Result<Self, Error> {
        let syntax_error = |error: minijinja::Error| Error::TemplateSyntax(without_marks(&error));
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()
            .map_err(syntax_error)?;
        let source = python::rewrite_operators(&replace_generation_tags(source), &syntax);
        environment.set_syntax(syntax);
        environment.set_debug(false);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.add_filter("tojson", tojson::filter);
        environment.add_filter("indent", indent);
        environment.add_function("raise_exception", raise_exception);
        python::follow(&mut environment);
        for (name, text) in globals {
            environment.add_global(*name, text.as_str());
        }
        environment
            .add_template_owned(NAME, source)
            .map_err(syntax_error)?;
        Ok(Self { environment })
    }

    /// The chat must have been escaped. The output still holds the marks around control tokens.
    pub fn run(&self, chat: &Chat) -> Result<String, Error> {
        let mut value_count = 0;
        let mut context = vec![("documents", Value::from(()))];
        context.extend(
            chat.variables
                .iter()
                .map(|(name, json)| (name.as_str(), to_template_value(json, &mut value_count))),
        );
        let mut list = |items: &[Json]| {
            items
                .iter()
                .map(|item| to_template_value(item, &mut value_count))
                .collect::<Value>()
        };
        let now = chat.now.clone();
        // These come last, so that no variable of the client's replaces them.
        context.extend([
            ("messages", list(&chat.messages)),
            (
                "tools",
                if chat.tools.is_empty() {
                    Value::from(())
                } else {
                    list(&chat.tools)
                },
            ),
            ("add_generation_prompt", chat.add_generation_prompt.into()),
            (
                "strftime_now",
                Value::from_function(move |format: &str| strftime(&now, format)),
            ),
        ]);
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(MAX_FUEL.min(BASE_FUEL + FUEL_PER_VALUE * value_count)));
        let output = environment
            .get_template(NAME)
            .and_then(|template| template.render(Value::from_pairs(context)));
        output.map_err(|error| classify(&error))
    }
}

/// `{% generation %}` only labels text for training, so a block with no effect stands in for it.
fn replace_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut replaced = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        replaced.push_str("{%");
        replaced.push_str(&match tag {
            Some(tag @ "generation") => piece.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endif", 1),
            _ => piece.to_owned(),
        });
    }
    replaced
}

/// It also counts the values, which sets the template's fuel.
fn to_template_value(json: &Json, value_count: &mut u64) -> Value {
    *value_count += 1;
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => number
            .as_i128()
            .map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items
            .iter()
            .map(|item| to_template_value(item, value_count))
            .collect(),
        Json::Object(fields) => Value::from_pairs(
            fields
                .iter()
                .map(|(key, field)| (key.as_str(), to_template_value(field, value_count))),
        ),
    }
}

/// minijinja's own filter drops a final newline, which Jinja keeps.
fn indent(
    text: StringInput,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, minijinja::Error> {
    let ending = if text.as_str().ends_with('\n') {
        "\n"
    } else {
        ""
    };
    Ok(minijinja::filters::indent(text, width, first, blank, options)?.to_string() + ending)
}

fn raise_exception(message: &Value) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation)
        .with_source(Raised(message.to_string())))
}

fn strftime(now: &jiff::ZonedDateTime, format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, now).map_err(|error| {
        minijinja::Error::new(
            ErrorKind::InvalidOperation,
            format!("strftime_now: {error}"),
        )
    })
}

fn classify(error: &minijinja::Error) -> Error {
    let cause = std::iter::successors(error.source(), |&cause| cause.source())
        .last()
        .unwrap_or(error);
    if cause.is::<Raised>() {
        Error::TemplateRefused(without_marks(cause))
    } else if cause
        .downcast_ref::<minijinja::Error>()
        .is_some_and(|cause| cause.kind() == ErrorKind::OutOfFuel)
    {
        Error::TemplateTooSlow
    } else {
        Error::TemplateFailed(without_marks(cause))
    }
}

fn without_marks(error: &dyn std::error::Error) -> String {
    control_marks::unmark(&error.to_string(), &BTreeSet::new()).0
}

/// Writes JSON as Python's `json.dumps` does, for text that the server puts into a chat.
pub fn python_json(json: &Json) -> String {
    let options = Kwargs::from_iter(Vec::<(&str, Value)>::new());
    tojson::filter(&to_template_value(json, &mut 0), None, None, options)
        .unwrap_or_else(|_| json.to_string())
}
