//! Reads `tools` and `tool_choice`, in any API's spelling.

use jitllm_text::Tool;
use serde_json::{Value, json};

use super::fields::{Fields, expected};
use crate::error::{ApiError, excerpt};
use crate::request::ToolSettings;

const MAX_NAME_BYTES: usize = 128;
const MAX_TOOLS: usize = 1024;

/// Each function is kept as a template takes it, and as a grammar does.
type Functions = Vec<(Value, Tool)>;

fn remove_nulls(object: &mut Value) {
    if let Value::Object(fields) = object {
        fields.retain(|_, value| !value.is_null());
    }
}

/// Returns the schema that a call's arguments must follow. A grammar would otherwise allow any
/// value, and keys that nobody declared.
fn arguments_schema(parameters: Option<&Value>) -> Value {
    let mut schema = parameters
        .cloned()
        .unwrap_or_else(|| json!({"properties": {}}));
    remove_nulls(&mut schema);
    schema["type"] = "object".into();
    let is_declared = |key: &Value| {
        key.as_str()
            .is_some_and(|key| schema["properties"].get(key).is_some())
    };
    let is_plain = [
        "additionalProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
        "minProperties",
    ]
    .iter()
    .all(|key| schema.get(key).is_none());
    if is_plain
        && schema["properties"].is_object()
        && schema["required"]
            .as_array()
            .into_iter()
            .flatten()
            .all(is_declared)
    {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn function(mut tool: Fields) -> Result<(Value, Tool), ApiError> {
    // Chat's nested form goes to the template as it came, as it would in transformers.
    let nested = tool.take("function");
    let path = tool.path("function");
    let mut fields = nested
        .clone()
        .map_or(Ok(tool), |inner| Fields::of(&path, inner))?;
    let name = fields.required_string("name", "the tool's name")?;
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || name.contains(|c: char| c.is_control() || c.is_whitespace() || "<>[]{}\"\\".contains(c))
    {
        let wanted = format!("1 to {MAX_NAME_BYTES} characters without spaces, quotes or brackets");
        return Err(expected(&fields.path("name"), &wanted, &name.into()));
    }
    let schema = fields
        .object("parameters")?
        .or(fields.object("input_schema")?)
        .map(|schema| Value::from(schema.rest()));
    let description = fields.string("description")?;
    let strict = fields.flag("strict")?.unwrap_or(false);
    let mut shown = nested
        .unwrap_or_else(|| json!({"name": name, "description": description, "parameters": schema}));
    remove_nulls(&mut shown);
    Ok((
        json!({"type": "function", "function": shown}),
        Tool {
            name,
            parameters: arguments_schema(schema.as_ref()),
            strict,
        },
    ))
}

fn functions(body: &mut Fields, warnings: &mut Vec<String>) -> Result<Functions, ApiError> {
    let tools = body.objects("tools")?;
    let mut functions = Functions::new();
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::invalid(
            "tools",
            format!("holds {} tools; send at most {MAX_TOOLS}", tools.len()),
        ));
    }
    for mut tool in tools {
        let kind = tool.string("type")?;
        let schema = tool.get("input_schema").is_some();
        // `custom` is a function to Anthropic, and free text to OpenAI.
        if let Some(kind) = kind.filter(|kind| kind != "function" && !(kind == "custom" && schema))
        {
            let name = tool
                .take("name")
                .map(|name| format!(" {}", excerpt(&name.to_string())))
                .unwrap_or_default();
            warnings.push(format!(
                "the `{}` tool{name} was left out, since only functions are supported",
                excerpt(&kind)
            ));
            continue;
        }
        let (shown, tool) = function(tool)?;
        if functions.iter().any(|(_, other)| other.name == tool.name) {
            return Err(ApiError::invalid(
                "tools",
                format!("holds `{}` twice; give each tool its own name", tool.name),
            ));
        }
        functions.push((shown, tool));
    }
    Ok(functions)
}

fn chosen_name(mut choice: Fields) -> Result<String, ApiError> {
    choice
        .object("function")?
        .unwrap_or(choice)
        .required_string("name", "the name of one of `tools`")
}

pub fn read_tools(body: &mut Fields, warnings: &mut Vec<String>) -> Result<ToolSettings, ApiError> {
    let mut functions = functions(body, warnings)?;
    let mut one_call = body.flag("parallel_tool_calls")? == Some(false);
    let mut names = None;
    let mode = match body.take("tool_choice") {
        None => "auto".into(),
        Some(Value::String(mode)) => mode,
        Some(other) => {
            let mut choice = Fields::of("tool_choice", other)?;
            one_call |= choice.flag("disable_parallel_tool_use")? == Some(true);
            match choice
                .required_string("type", "the kind of choice")?
                .as_str()
            {
                "function" | "tool" => {
                    one_call = true;
                    names = Some(vec![chosen_name(choice)?]);
                    "required".into()
                }
                "allowed_tools" => {
                    let mut allowed = choice.object("allowed_tools")?.unwrap_or(choice);
                    let listed: Vec<_> = allowed
                        .objects("tools")?
                        .into_iter()
                        .map(chosen_name)
                        .collect::<Result<_, _>>()?;
                    // A model that is free to write may call whatever it is shown.
                    functions.retain(|(_, tool)| listed.contains(&tool.name));
                    names = Some(listed);
                    allowed.required_string("mode", "auto or required")?
                }
                mode => mode.to_owned(),
            }
        }
    };
    let must_call = match mode.as_str() {
        "none" => return Ok(ToolSettings::default()),
        "auto" => false,
        "required" | "any" => true,
        _ => {
            return Err(expected(
                "tool_choice",
                "auto, none, required, or a function",
                &mode.into(),
            ));
        }
    };
    let (shown, mut callable): (Vec<_>, Vec<_>) = functions.into_iter().unzip();
    if let Some(unknown) = names
        .iter()
        .flatten()
        .find(|name| callable.iter().all(|tool| tool.name != **name))
    {
        return Err(ApiError::invalid(
            "tool_choice",
            format!(
                "names `{}`, which is no function in `tools`; add it there",
                excerpt(unknown)
            ),
        ));
    } else if must_call && callable.is_empty() {
        return Err(ApiError::invalid(
            "tool_choice",
            "asks for a call, but `tools` holds no function; add one",
        ));
    }
    callable.retain(|tool| {
        names
            .as_ref()
            .is_none_or(|names| names.contains(&tool.name))
    });
    Ok(ToolSettings {
        shown,
        callable: callable.into(),
        must_call,
        one_call,
    })
}
