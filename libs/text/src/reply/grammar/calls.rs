//! Writes the grammar for the calls of each format.

use serde_json::{Value, json};

use super::error::GrammarError;
use super::fit::fit;
use super::gaps::FormatGaps;
use super::lark::{define, json_rule, literal};
use super::{gemma, pythonic, xml};
use crate::reply::format::{CallFormat, Tool};
use crate::reply::markers::harmony::{CHANNEL, CONSTRAIN, MESSAGE};
use crate::reply::markers::{self, deepseek, hermes, lfm, minimax, phi};
use crate::reply::xml::Tags;

/// Adds the rule `call`, which matches one tool's name and its arguments. With `enforces_all`, also
/// the tools that are not strict are held to their schemas.
pub fn add_call_rule(
    format: CallFormat,
    tools: &[Tool],
    enforces_all: bool,
    rules: &mut String,
    warnings: &mut Vec<String>,
) -> Result<(), GrammarError> {
    match format {
        CallFormat::Xml | CallFormat::MiniMax | CallFormat::Glm { .. } => {
            *rules += &xml::shared_rules(&Tags::of(format));
        }
        CallFormat::Gemma => *rules += gemma::SHARED_RULES,
        CallFormat::Pythonic => *rules += &pythonic::shared_rules(),
        _ => {}
    }
    let mut choices = Vec::new();
    for tool in tools {
        let arguments = if tool.strict || enforces_all {
            enforced_arguments(format, tool, rules, warnings)?
        } else {
            arguments_rule(format, None, rules, &mut FormatGaps::default())
        };
        choices.push(named_call(format, &tool.name, &arguments));
    }
    *rules += &format!("call: {}\n", choices.join(" | "));
    Ok(())
}

/// A keyword that cannot be enforced is an error in a strict tool, and a warning in any other.
fn enforced_arguments(
    format: CallFormat,
    tool: &Tool,
    rules: &mut String,
    warnings: &mut Vec<String>,
) -> Result<String, GrammarError> {
    let fitted = fit(&tool.parameters, tool.strict);
    let mut format_gaps = FormatGaps::default();
    let rule = arguments_rule(format, Some(&fitted.schema), rules, &mut format_gaps);
    let mut gaps = fitted.gaps;
    gaps.extend(format_gaps.with_paths(&fitted.schema));
    if tool.strict && !gaps.is_empty() {
        return Err(GrammarError::InTool {
            tool: tool.name.clone(),
            gap: gaps.swap_remove(0),
        });
    }
    for gap in gaps.iter().chain(&fitted.notes) {
        let name = &tool.name;
        warnings.push(format!("in the tool `{name}`, {gap}; the rest is enforced"));
    }
    Ok(rule)
}

fn arguments_rule(
    format: CallFormat,
    schema: Option<&Value>,
    rules: &mut String,
    gaps: &mut FormatGaps,
) -> String {
    match format {
        CallFormat::Xml | CallFormat::MiniMax | CallFormat::Glm { .. } => {
            xml::arguments_rule(&Tags::of(format), schema, rules, gaps)
        }
        CallFormat::Gemma => gemma::arguments_rule(schema, rules, gaps),
        CallFormat::Pythonic => pythonic::arguments_rule(schema, rules, gaps),
        _ => define(
            &json_rule(schema.unwrap_or(&json!({"type": "object"}))),
            rules,
        ),
    }
}

fn named_call(format: CallFormat, name: &str, arguments: &str) -> String {
    let name_then = |text: &str| format!("{} {arguments}", literal(&[name, text].concat()));
    let object = |key: &str| {
        let start = format!(r#"{{"name": {}, "{key}": "#, literal(name));
        format!(r#"{} {arguments} "}}""#, literal(&start))
    };
    match format {
        CallFormat::Hermes | CallFormat::MistralList | CallFormat::Granite | CallFormat::Phi => {
            object("arguments")
        }
        CallFormat::Llama => object("parameters"),
        CallFormat::Mistral => format!(
            r#"{} ("[CALL_ID]" /[a-zA-Z0-9]{{9}}/)? "[ARGS]" {arguments}"#,
            literal(name)
        ),
        CallFormat::Xml => name_then(">\n"),
        CallFormat::MiniMax => name_then("\">\n"),
        CallFormat::Glm { .. } => name_then(Tags::of(format).line_break),
        CallFormat::DeepSeekV3 => name_then("\n```json\n"),
        CallFormat::DeepSeekV31 => name_then(deepseek::SEPARATOR),
        CallFormat::Gemma | CallFormat::Pythonic => name_then(""),
        CallFormat::Harmony => {
            // The model names its channel first, and the template the recipient.
            let channel_first = literal(&format!("{CHANNEL}commentary to=functions.{name}"));
            let recipient_first = literal(&format!(" to=functions.{name}{CHANNEL}commentary"));
            let json = format!(r#"" json" | " {CONSTRAIN}json" | "{CONSTRAIN}json""#);
            format!(r#"({channel_first} | {recipient_first}) ({json})? "{MESSAGE}" {arguments}"#)
        }
    }
}

/// Matches what follows one opening marker, up to and with its closing marker.
pub fn after_opener(format: CallFormat, one_call: bool) -> String {
    let around = |before: &str, after: &str| format!("{} call {}", literal(before), literal(after));
    let list = |item: &str, separator: &str| match one_call {
        true => item.to_owned(),
        false => format!("{item} ({} {item})*", literal(separator)),
    };
    let array = || format!(r#""[" {} "]""#, list("call", ", "));
    match format {
        CallFormat::Llama | CallFormat::Mistral | CallFormat::Harmony => "call".into(),
        CallFormat::Hermes => around("\n", "\n</tool_call>"),
        CallFormat::Xml => around("\n<function=", "</function>\n</tool_call>"),
        CallFormat::Glm { .. } => around("", hermes::CALL_END),
        CallFormat::Gemma => around("call:", markers::gemma::CALL_END),
        CallFormat::MistralList | CallFormat::Granite => format!(r#"" "? {}"#, array()),
        CallFormat::Phi => format!("{} {}", array(), literal(phi::CALLS_END)),
        CallFormat::Pythonic => format!("{} {}", array(), literal(lfm::CALLS_END)),
        CallFormat::MiniMax => {
            let calls = list(&around("<invoke name=\"", "</invoke>\n"), "");
            format!(r#""\n" {calls} {}"#, literal(minimax::CALLS_END))
        }
        CallFormat::DeepSeekV3 => {
            let before = [deepseek::CALL, "function", deepseek::SEPARATOR].concat();
            let calls = list(
                &around(&before, &["\n```", deepseek::CALL_END].concat()),
                "\n",
            );
            format!("{calls} {}", literal(deepseek::CALLS_END))
        }
        CallFormat::DeepSeekV31 => {
            let calls = list(&around(deepseek::CALL, deepseek::CALL_END), "");
            format!("{calls} {}", literal(deepseek::CALLS_END))
        }
    }
}

/// What stands before the opener of a further call, in formats that open each call by itself.
pub fn before_next_opener(format: CallFormat) -> Option<&'static str> {
    match format {
        CallFormat::Hermes | CallFormat::Xml => Some("\n"),
        CallFormat::Glm { .. } => Some(Tags::of(format).line_break),
        CallFormat::Mistral | CallFormat::Gemma => Some(""),
        _ => None,
    }
}
