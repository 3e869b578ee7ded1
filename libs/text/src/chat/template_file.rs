//! Reads the file that a user gives as a chat template: Jinja, or a JSON file that holds some.

use serde_json::Value;

use crate::error::Error;

#[derive(Debug, PartialEq)]
pub struct TemplateFile {
    pub default: String,
    /// For chats with tools, if the file has another template for those.
    pub tool_use: Option<String>,
}

impl TemplateFile {
    /// The JSON may be a `tokenizer_config.json` or a `chat_template.json`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let start = text.trim_start_matches('\u{feff}').trim_start();
        let is_object = start
            .strip_prefix('{')
            .is_some_and(|rest| rest.trim_start().starts_with('"'));
        match serde_json::from_str::<Value>(start) {
            Ok(file @ Value::Object(_)) => Self::of_json(&file["chat_template"]),
            // A template may write JSON too, but not that key.
            Err(error) if is_object && start.contains("\"chat_template\"") => {
                Err(Error::TemplateFile(format!("is not valid JSON ({error})")))
            }
            _ => Ok(Self {
                default: text.into(),
                tool_use: None,
            }),
        }
    }

    fn of_json(templates: &Value) -> Result<Self, Error> {
        let named = |name: &str| {
            let listed = templates
                .as_array()
                .into_iter()
                .flatten()
                .find(|entry| entry["name"] == name);
            let template = listed.map_or(&templates[name], |entry| &entry["template"]);
            template.as_str().map(str::to_owned)
        };
        let default = templates
            .as_str()
            .map(str::to_owned)
            .or_else(|| named("default"));
        let Some(default) = default else {
            let cause = match templates {
                Value::Null => "is JSON without a `chat_template`",
                _ => "has a `chat_template` that is neither text nor a list with a `default`",
            };
            return Err(Error::TemplateFile(cause.into()));
        };
        Ok(Self {
            default,
            tool_use: named("tool_use"),
        })
    }
}
