//! Reads `tools` and `tool_choice`, in any API's spelling.

use std::collections::{HashMap, HashSet};

use jitllm_text::Tool;
use serde_json::{Value, json};

use super::fields::{Fields, expected};
use crate::error::{ApiError, excerpt};
use crate::request::ToolSettings;

const MAX_NAME_BYTES: usize = 128;
const MAX_TOOLS: usize = 1024;

/// The APIs differ in the kinds of tool that they have.
#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    /// It groups functions in namespaces.
    Responses,
    /// It may defer a tool until the conversation refers to it.
    Anthropic,
}

struct Function {
    /// As a template takes it.
    shown: Value,
    /// As a grammar takes it.
    tool: Tool,
    /// With its name within that.
    namespace: Option<(String, String)>,
    is_deferred: bool,
}

/// Models know no namespaces, so they get one name for both.
pub fn qualified_name(namespace: Option<&str>, name: String) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name,
    }
}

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
    // Pydantic writes a model that refers to itself as a reference to its definition.
    if let Some(path) = schema["$ref"]
        .as_str()
        .and_then(|path| path.strip_prefix('#'))
        && let Some(Value::Object(target)) = schema.pointer(path).cloned()
        && let Value::Object(keywords) = &mut schema
        && !keywords.contains_key("properties")
    {
        keywords.shift_remove("$ref");
        keywords.extend(target);
    }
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

fn read_name(fields: &mut Fields) -> Result<String, ApiError> {
    let name = fields.required_string("name", "the tool's name")?;
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || name.contains(|c: char| c.is_control() || c.is_whitespace() || "<>[]{}\"\\".contains(c))
    {
        let wanted = format!("1 to {MAX_NAME_BYTES} characters without spaces, quotes or brackets");
        return Err(expected(&fields.path("name"), &wanted, &name.into()));
    }
    Ok(name)
}

fn function(mut tool: Fields, namespace: Option<&str>) -> Result<Function, ApiError> {
    let is_deferred = tool.get("defer_loading") == Some(&Value::Bool(true));
    // Chat's nested form goes to the template as it came, as it would in transformers.
    let nested = tool.take("function");
    let path = tool.path("function");
    let mut fields = nested
        .clone()
        .map_or(Ok(tool), |inner| Fields::of(&path, inner))?;
    let own_name = read_name(&mut fields)?;
    let name = qualified_name(namespace, own_name.clone());
    let schema = fields
        .object("parameters")?
        .or(fields.object("input_schema")?)
        .map(|schema| Value::from(schema.rest()));
    let description = fields.string("description")?;
    let strict = fields.flag("strict")?.unwrap_or(false);
    let mut shown = nested
        .unwrap_or_else(|| json!({"name": name, "description": description, "parameters": schema}));
    remove_nulls(&mut shown);
    shown["name"] = name.as_str().into();
    Ok(Function {
        shown: json!({"type": "function", "function": shown}),
        tool: Tool {
            name,
            parameters: arguments_schema(schema.as_ref()),
            strict,
        },
        namespace: namespace.map(|namespace| (namespace.into(), own_name)),
        is_deferred,
    })
}

fn namespace_functions(
    mut namespace: Fields,
    warnings: &mut Vec<String>,
) -> Result<Vec<Function>, ApiError> {
    let name = read_name(&mut namespace)?;
    let mut functions = Vec::new();
    for tool in namespace.objects("tools")? {
        functions.extend(functions_of(tool, Api::Chat, Some(&name), warnings)?);
    }
    // The namespace has no place of its own in a prompt.
    if let Some(first) = functions.first_mut()
        && let Some(about) = namespace.string("description")?
    {
        let description = &mut first.shown["function"]["description"];
        let own = description.as_str().unwrap_or_default();
        *description = format!("{about}\n{own}").trim().into();
    }
    Ok(functions)
}

fn functions_of(
    mut tool: Fields,
    api: Api,
    namespace: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Function>, ApiError> {
    let has_schema = tool.get("input_schema").is_some();
    match tool.string("type")?.as_deref() {
        None | Some("function") => Ok(vec![function(tool, namespace)?]),
        // `custom` is a function to Anthropic, and free text to OpenAI.
        Some("custom") if has_schema => Ok(vec![function(tool, namespace)?]),
        Some("namespace") if api == Api::Responses => namespace_functions(tool, warnings),
        Some(kind) => {
            let name = tool
                .take("name")
                .map(|name| format!(" {}", excerpt(&name.to_string())))
                .unwrap_or_default();
            warnings.push(format!(
                "the `{}` tool{name} was left out, since only functions are supported",
                excerpt(kind)
            ));
            Ok(Vec::new())
        }
    }
}

fn functions(
    body: &mut Fields,
    api: Api,
    warnings: &mut Vec<String>,
) -> Result<Vec<Function>, ApiError> {
    let tools = body.objects("tools")?;
    let is_search = |tool: &Fields| {
        let kind = tool.get("type").and_then(Value::as_str);
        kind.is_some_and(|kind| kind.starts_with("tool_search"))
    };
    // The search would be ours to run, so nothing would ever refer to a deferred tool.
    let may_defer = api == Api::Anthropic && !tools.iter().any(is_search);
    let mut functions = Vec::new();
    for tool in tools {
        functions.extend(functions_of(tool, api, None, warnings)?);
        if functions.len() > MAX_TOOLS {
            let message = format!("holds too many tools; send at most {MAX_TOOLS}");
            return Err(ApiError::invalid("tools", message));
        }
    }
    let may_defer = may_defer && functions.iter().any(|one| !one.is_deferred);
    let mut names = HashSet::new();
    for function in &mut functions {
        function.is_deferred &= may_defer;
        let name = &function.tool.name;
        if !names.insert(name.clone()) {
            let message = format!("holds `{name}` twice; give each tool its own name");
            return Err(ApiError::invalid("tools", message));
        }
    }
    Ok(functions)
}

/// Returns the name that the model knows. A namespace may be left out where the name is clear.
fn chosen_name(mut choice: Fields, functions: &[Function]) -> Result<String, ApiError> {
    let mut choice = choice.object("function")?.unwrap_or(choice);
    let name = choice.required_string("name", "the name of one of `tools`")?;
    let name = qualified_name(choice.string("namespace")?.as_deref(), name);
    let has_own_name =
        |one: &&Function| one.namespace.as_ref().is_some_and(|(_, own)| *own == name);
    let is_known = functions.iter().any(|one| one.tool.name == name);
    match functions.iter().filter(has_own_name).collect::<Vec<_>>()[..] {
        [only] if !is_known => Ok(only.tool.name.clone()),
        _ => Ok(name),
    }
}

pub fn read_tools(
    body: &mut Fields,
    api: Api,
    warnings: &mut Vec<String>,
) -> Result<ToolSettings, ApiError> {
    let mut functions = functions(body, api, warnings)?;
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
                    names = Some(vec![chosen_name(choice, &functions)?]);
                    "required".into()
                }
                "allowed_tools" => {
                    let mut allowed = choice.object("allowed_tools")?.unwrap_or(choice);
                    let listed: Vec<_> = allowed
                        .objects("tools")?
                        .into_iter()
                        .map(|choice| chosen_name(choice, &functions))
                        .collect::<Result<_, _>>()?;
                    // A model that is free to write may call whatever it is shown.
                    functions.retain(|one| listed.contains(&one.tool.name));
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
    let mut shown = Vec::new();
    let mut callable = Vec::new();
    let mut namespaced = HashMap::new();
    for function in functions {
        // A model that must call a tool has to know it.
        let is_chosen = names
            .iter()
            .flatten()
            .any(|name| *name == function.tool.name);
        shown.extend((!function.is_deferred || is_chosen).then_some(function.shown));
        namespaced.extend(
            function
                .namespace
                .map(|both| (function.tool.name.clone(), both)),
        );
        callable.push(function.tool);
    }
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
        namespaced,
    })
}
