//! Describes a tool where the conversation first refers to it. The list of tools at the start of
//! the prompt then stays the same, and so does the cached prefix.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::http::common::fields::Fields;

/// The tools with `defer_loading` that have not been described yet, by name.
pub struct DeferredTools {
    undescribed: HashMap<String, Value>,
    /// These are defined in a message, and not in `tools`.
    inline: BTreeMap<String, Value>,
}

fn describe(tool: &Value) -> String {
    let function = json!({
        "name": tool["name"],
        "description": tool["description"].as_str().unwrap_or_default(),
        "parameters": tool["input_schema"],
    });
    format!("You can now call this tool: {function}")
}

impl DeferredTools {
    pub fn of(body: &Fields) -> Self {
        let tools = body.get("tools").and_then(Value::as_array);
        let deferred = tools.into_iter().flatten();
        let deferred = deferred.filter(|tool| tool["defer_loading"] == true);
        let by_name = |tool: &Value| Some((tool["name"].as_str()?.to_owned(), tool.clone()));
        Self {
            undescribed: deferred.filter_map(by_name).collect(),
            inline: BTreeMap::new(),
        }
    }

    /// Adds the tools that messages define to `tools`, so that their calls can be read.
    pub fn add_inline_tools(mut self, body: &mut Fields) {
        let listed = body.get("tools").unwrap_or_default();
        let mut tools = match listed {
            _ if self.inline.is_empty() => return,
            Value::Array(tools) => tools.clone(),
            _ => Vec::new(),
        };
        for tool in &tools {
            self.inline.remove(&tool["name"].to_string());
        }
        tools.extend(self.inline.into_values());
        body.put("tools", tools.into());
    }

    pub fn reference_text(&mut self, name: &str) -> String {
        match self.undescribed.remove(name) {
            Some(tool) => describe(&tool),
            None => format!("You can now call the tool {name}."),
        }
    }

    /// Reads a `tool_addition` or a `tool_removal` block.
    pub fn change_text(&mut self, block: &mut Fields, is_added: bool) -> Result<String, ApiError> {
        let tool = block.object("tool")?;
        let mut tool = tool.ok_or_else(|| block.missing("tool", "a reference to a tool"))?;
        if let Some(definition) = tool.object("definition")? {
            let mut definition = Value::from(definition.rest());
            let text = describe(&definition);
            definition["defer_loading"] = true.into();
            self.inline
                .insert(definition["name"].to_string(), definition);
            return Ok(text);
        }
        let name = tool.required_string("name", "the tool's name")?;
        Ok(match is_added {
            true => self.reference_text(&name),
            false => format!("You can no longer call the tool {name}."),
        })
    }
}
