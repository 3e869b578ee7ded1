//! Writes tools and calls as the text that a model was trained on, where its template does not.

use serde_json::Value;

use super::control_marks::marked;
use super::jinja::python_json;
use crate::reply::{CallFormat, deepseek, lfm, phi};

/// Each of `functions` has a `name` and `arguments`.
pub fn calls(format: Option<CallFormat>, functions: &[&Value]) -> String {
    let each = |write: fn(&Value) -> String| {
        functions
            .iter()
            .map(|function| write(function))
            .collect::<Vec<_>>()
    };
    let list = |open: &str, items: Vec<String>, close: &str| {
        format!("{}[{}]{}", marked(open), items.join(", "), marked(close))
    };
    match format {
        Some(CallFormat::Hermes) => {
            each(|call| format!("<tool_call>\n{call}\n</tool_call>")).join("\n")
        }
        Some(CallFormat::Phi) => list(phi::CALLS, each(python_json), phi::CALLS_END),
        Some(CallFormat::Pythonic) => list(lfm::CALLS, each(python_call), lfm::CALLS_END),
        _ => format!("<tool_call>[{}]", each(Value::to_string).join(", ")),
    }
}

fn python_call(function: &Value) -> String {
    let keyword = |(key, value): (&String, &Value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(true) => format!("{key}=True"),
        Value::Bool(false) => format!("{key}=False"),
        _ => format!("{key}={}", python_json(value)),
    };
    let arguments = function["arguments"].as_object().into_iter().flatten();
    let keywords: Vec<_> = arguments.map(keyword).collect();
    format!(
        "{}({})",
        function["name"].as_str().unwrap_or_default(),
        keywords.join(", ")
    )
}

/// DeepSeek's templates leave it to the system turn to list the tools. `None` for other formats.
pub fn system_section(format: Option<CallFormat>, functions: &[&Value]) -> Option<String> {
    let separator = marked(deepseek::SEPARATOR);
    let call = match format? {
        CallFormat::DeepSeekV3 => format!("function{separator}NAME\n```json\nARGUMENTS\n```"),
        CallFormat::DeepSeekV31 => format!("NAME{separator}ARGUMENTS"),
        _ => return None,
    };
    let mut section = String::from("## Tools\nThese tools are available:\n");
    for function in functions {
        let [name, description] =
            ["name", "description"].map(|key| function[key].as_str().unwrap_or_default());
        let parameters = function.get("parameters").map_or("{}".into(), python_json);
        section +=
            &format!("\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n");
    }
    let [calls, open, close, end] = [
        deepseek::CALLS,
        deepseek::CALL,
        deepseek::CALL_END,
        deepseek::CALLS_END,
    ]
    .map(marked);
    Some(format!(
        "{section}\nCall a tool in exactly this form:\n{calls}{open}{call}{close}{end}\n\n\
         NAME is one of the names above, and ARGUMENTS is a JSON object that follows that tool's \
         parameters. Put any further calls directly after the first."
    ))
}
