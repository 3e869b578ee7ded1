//! Ties each request schema to its parser, so that neither can change alone.

use std::collections::BTreeSet;

use jitllm_journal::{PrefixCache, Timings};
use serde_json::{Value, json};

use super::document;
use crate::error::{ApiError, ErrorCode};
use crate::http::common::fields::{FIELDS_READ, Fields};
use crate::http::common::schema::TimingsSchema;
use crate::http::control::{models, placement, upgrade};
use crate::http::{anthropic, infill, ollama, openai, rerank, responses, tokenize};

/// Clients send these, and no parser asks for them. `tool_call_id` goes to the template unread.
const PASSED_OVER: [&str; 4] = [
    "messages[].tool_call_id",
    "messages[].tool_calls[].type",
    "response_format.json_schema.name",
    "response_format.json_schema.strict",
];

fn parse(route: &str, body: &Value) -> Result<(), ApiError> {
    let body = Fields::of_body(body.as_object().unwrap().clone());
    match route {
        "/v1/chat/completions" => openai::parse::chat(body).map(drop),
        "/v1/completions" => openai::parse::completion(body).map(drop),
        "/v1/embeddings" => openai::embeddings::parse_embedding_request(body).map(drop),
        "/v1/responses" => responses::parse::response_request(body).map(drop),
        "/v1/messages" => anthropic::parse::message_request(body).map(drop),
        "/v1/messages/count_tokens" => anthropic::parse::count_request(body).map(drop),
        "/v1/rerank" | "/v2/rerank" | "/rerank" => rerank::parse_rerank(body).map(drop),
        "/infill" => infill::parse_infill(body).map(drop),
        "/api/chat" => ollama::parse::chat(body).map(drop),
        "/api/generate" => ollama::parse::generate(body).map(drop),
        "/api/embed" => ollama::embed::parse_embed(body).map(drop),
        "/api/embeddings" => ollama::embed::parse_embeddings(body).map(drop),
        "/api/show" => ollama::models::parse_show(body).map(drop),
        "/tokenize" => tokenize::parse_tokenize(body).map(drop),
        "/detokenize" => tokenize::parse_detokenize(body).map(drop),
        "/jitllm/v1/place" => placement::parse_placement_request(body).map(drop),
        "/jitllm/v1/upgrade" => upgrade::parse_upgrade_request(body).map(drop),
        "/jitllm/v1/models/load" => models::parse_load_request(body).map(drop),
        _ => models::parse_model_request(body).map(drop),
    }
}

/// Returns a valid body that has every nested object of the route's schema.
fn example(route: &str) -> Value {
    let text = json!([{"type": "text", "text": "hi"}]);
    let seen = json!([
        text[0],
        {"type": "image_url", "image_url": {"url": "u"}},
        {"type": "image", "source": {"type": "base64", "data": ""}},
        {"type": "image", "source": {"type": "url", "url": "u"}},
    ]);
    let format = json!({"type": "json_schema", "schema": {}});
    let function = json!({"type": "function", "function": {"name": "f"}});
    let flat_function = json!({"type": "function", "name": "f"});
    match route {
        "/v1/chat/completions" | "/tokenize" | "/api/chat" => json!({
            "model": "m",
            "messages": [
                {"role": "user", "content": seen},
                {"role": "assistant", "tool_calls": [function]},
            ],
            "tools": [function],
            "tool_choice": function,
            "reasoning": {},
            "logprobs": true,
            "stream_options": {},
            "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        }),
        "/v1/completions" | "/api/generate" | "/api/embeddings" | "/api/show" => json!({
            "model": "m",
            "prompt": "hi",
            "logprobs": true,
            "stream_options": {},
            "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        }),
        "/v1/embeddings" | "/api/embed" => json!({"model": "m", "input": "hi"}),
        "/v1/rerank" | "/v2/rerank" | "/rerank" => {
            json!({"model": "m", "query": "q", "documents": ["d"]})
        }
        "/infill" => json!({"input_prefix": "", "input_suffix": "", "input_extra": [{"text": ""}]}),
        "/v1/responses" => json!({
            "model": "m",
            "input": [
                {"role": "user", "content": seen},
                {"type": "reasoning", "summary": text},
                {"type": "function_call", "name": "f"},
                {"type": "function_call_output", "call_id": "c", "output": seen},
            ],
            "tools": [flat_function, {"type": "namespace", "name": "n", "tools": [flat_function]}],
            "tool_choice": flat_function,
            "reasoning": {},
            "text": {"format": format},
        }),
        "/v1/messages" | "/v1/messages/count_tokens" => {
            let call = json!([{"type": "thinking"}, {"type": "tool_use", "name": "f"}]);
            let result = json!([text[0], seen[2], seen[3], {"type": "tool_result", "tool_use_id": "c", "content": seen}]);
            json!({
                "model": "m",
                "max_tokens": 1,
                "system": text,
                "messages": [
                    {"role": "assistant", "content": call},
                    {"role": "user", "content": result},
                ],
                "tools": [{"name": "f"}],
                "tool_choice": {"type": "tool", "name": "f"},
                "thinking": {"type": "enabled"},
                "reasoning": {},
                "output_config": {"format": format},
                "output_format": format,
            })
        }
        "/detokenize" => json!({"model": "m", "tokens": [1]}),
        "/jitllm/v1/place" | "/jitllm/v1/upgrade" => json!({}),
        "/jitllm/v1/models/load" => json!({"file": "f"}),
        _ => json!({"id": "m"}),
    }
}

fn with_field(route: &str, name: &str, value: Value) -> Value {
    let mut body = example(route);
    body[name] = value;
    body
}

/// Each field has its path, as in `messages[].role`, and one of the forms that it may take.
type Forms = Vec<(String, Value)>;

fn collect_forms(document: &Value, schema: &Value, path: &str, forms: &mut Forms) {
    if let Some(target) = schema["$ref"].as_str() {
        let target = document.pointer(&target[1..]).expect(target);
        return collect_forms(document, target, path, forms);
    }
    forms.push((path.to_owned(), schema.clone()));
    for key in ["allOf", "anyOf"] {
        for part in schema[key].as_array().into_iter().flatten() {
            collect_forms(document, part, path, forms);
        }
    }
    if schema["items"].is_object() {
        collect_forms(document, &schema["items"], &format!("{path}[]"), forms);
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        collect_forms(document, field, path.trim_start_matches('.'), forms);
    }
}

/// Returns every route that takes a body.
fn routes() -> Vec<(String, Forms)> {
    let document = document();
    let mut routes = Vec::new();
    for (route, methods) in document["paths"].as_object().unwrap() {
        let schema = &methods["post"]["requestBody"]["content"]["application/json"]["schema"];
        if schema.is_object() {
            let mut forms = Forms::new();
            collect_forms(&document, schema, "", &mut forms);
            routes.push((route.clone(), forms));
        }
    }
    assert_eq!(routes.len(), 23);
    routes
}

fn paths(forms: &Forms) -> BTreeSet<&str> {
    let all = forms.iter().map(|(path, _)| path.as_str());
    all.filter(|path| !path.is_empty() && !path.ends_with("[]"))
        .collect()
}

fn fields_read(route: &str) -> BTreeSet<String> {
    FIELDS_READ.take();
    parse(route, &example(route)).expect(route);
    if route == "/v1/messages" {
        // `output_format` is read only where `output_config` is absent.
        parse(route, &with_field(route, "output_config", Value::Null)).unwrap();
    }
    let without_index = |path: String| path.replace(char::is_numeric, "");
    FIELDS_READ.take().into_iter().map(without_index).collect()
}

fn last_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap()
}

fn is_refused(route: &str, path: &str) -> bool {
    let body = match path.strip_prefix("options.") {
        Some(name) => with_field(route, "options", json!({name: "odd"})),
        None => with_field(route, path, json!("odd")),
    };
    parse(route, &body).is_err_and(|error| error.code() == ErrorCode::UnsupportedParameter)
}

#[test]
fn every_described_field_is_read() {
    for (route, forms) in routes() {
        let read = fields_read(&route);
        for path in paths(&forms) {
            let is_read = read.contains(path) || PASSED_OVER.contains(&path);
            assert!(is_read, "{route} does not read `{path}`");
        }
    }
}

#[test]
fn every_field_that_is_read_is_described_or_refused() {
    let routes = routes();
    // Within a message or a tool, each route also takes the other APIs' spellings.
    let mut nested_names = BTreeSet::from(["function_call"]);
    for (_, forms) in &routes {
        nested_names.extend(paths(forms).into_iter().map(last_name));
    }
    for (route, forms) in &routes {
        for path in fields_read(route) {
            if path.contains('.') {
                let is_described =
                    nested_names.contains(last_name(&path)) || is_refused(route, &path);
                assert!(is_described, "{route} reads `{path}`");
            } else if !paths(forms).contains(path.as_str()) {
                assert!(is_refused(route, &path), "{route} reads `{path}`");
            }
        }
    }
}

#[test]
fn the_limits_of_numbers_are_the_parsers() {
    let mut checked = 0;
    for (route, forms) in routes() {
        for (name, form) in forms {
            if name.contains(['.', '[']) || route.starts_with("/jitllm") {
                continue;
            }
            let step = if form["type"].to_string().contains("integer") {
                1.0
            } else {
                0.001
            };
            let refuses = |number: f64| {
                let result = parse(&route, &with_field(&route, &name, number.into()));
                result.is_err_and(|error| error.param() == Some(name.as_str()))
            };
            for (keyword, outward) in [("minimum", -step), ("maximum", step)] {
                if let Some(limit) = form[keyword].as_f64() {
                    assert!(!refuses(limit), "{route} refuses `{name}` at {limit}");
                    assert!(
                        refuses(limit + outward),
                        "{route} takes `{name}` beyond {limit}"
                    );
                    checked += 1;
                }
            }
        }
    }
    assert!(checked > 60, "only {checked} limits were found");
}

#[test]
fn a_field_is_required_if_the_schema_says_so() {
    for (route, forms) in routes() {
        for (_, form) in forms.iter().filter(|(path, _)| path.is_empty()) {
            for name in form["required"].as_array().into_iter().flatten() {
                let name = name.as_str().unwrap();
                // `/tokenize` has two forms, and the example has only one.
                if example(&route).get(name).is_some() || route != "/tokenize" {
                    let result = parse(&route, &with_field(&route, name, Value::Null));
                    assert!(result.is_err(), "{route} does not need `{name}`");
                }
            }
        }
    }
}

#[test]
fn the_timings_schema_has_the_fields_that_are_written() {
    let written = Timings {
        prefix_cache: Some(PrefixCache::default()),
        worker: Some(String::new()),
        prefill_worker: Some(String::new()),
        revision: Some(String::new()),
        template_hash: Some(String::new()),
        warnings: vec![String::new()],
        ..Timings::default()
    };
    let names = |value: Value| Vec::from_iter(value.as_object().unwrap().keys().cloned());
    assert_eq!(
        names(json!(TimingsSchema::default())),
        names(json!(written))
    );
}
