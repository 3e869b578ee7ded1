//! Builds request bodies, and extracts the parts of replies that tests compare.

use serde_json::{Value, json};

use super::{list, number, string};

/// `body` with the fields of `changes` put in.
pub fn with(body: &Value, changes: Value) -> Value {
    let mut body = body.clone();
    for (name, value) in changes.as_object().unwrap() {
        body[name] = value.clone();
    }
    body
}

/// A greedy completion of exactly `max_tokens`, with token ids and log-probabilities.
pub fn greedy(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({
        "model": "tiny", "prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0,
        "ignore_eos": true, "return_token_ids": true, "logprobs": 3,
    })
}

pub fn seeded(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    with(
        &greedy(prompt, max_tokens),
        json!({"temperature": 1.1, "top_p": 0.95, "top_k": 100, "seed": 7}),
    )
}

pub fn chat(messages: Value) -> Value {
    json!({
        "model": "tiny",
        "messages": messages,
        "max_tokens": 12,
        "temperature": 0,
        "return_token_ids": true,
    })
}

pub fn user(content: impl Into<Value>) -> Value {
    json!([{"role": "user", "content": content.into()}])
}

/// Decodes for minutes on the `tiny` model, so it is running until the test ends it.
pub fn endless() -> Value {
    with(&greedy("One day", 1 << 30), json!({"logprobs": null}))
}

pub fn to(model: &str, body: &Value) -> Value {
    with(body, json!({"model": model}))
}

pub fn streamed(body: &Value) -> Value {
    with(body, json!({"stream": true}))
}

/// Word pieces. Prompts of different seeds below 240 differ from their first token on.
pub fn ids(seed: usize, len: usize) -> Vec<usize> {
    (0..len)
        .map(|i| 260 + (seed + i * i * 7 + i * (seed + 13)) % 241)
        .collect()
}

/// Each choice's tokens and log-probabilities. JSON spells floats exactly, so equal means the same
/// bits.
pub fn bits(reply: &Value) -> Vec<(Value, Value)> {
    let of_choice = |choice: &Value| {
        assert!(!list(&choice["logprobs"]["token_logprobs"]).is_empty());
        (choice["token_ids"].clone(), choice["logprobs"].clone())
    };
    list(&reply["choices"]).iter().map(of_choice).collect()
}

/// Of the first choice of a reply or a chunk, from either route.
pub fn text(reply: &Value) -> &str {
    let choice = &reply["choices"][0];
    let places = [
        &choice["text"],
        &choice["message"]["content"],
        &choice["delta"]["content"],
    ];
    string(
        places
            .into_iter()
            .find(|text| !text.is_null())
            .expect("a choice with text"),
    )
}

pub fn restored(reply: &Value) -> usize {
    let restored = &reply["jitllm"]["restored_tokens"];
    assert_eq!(
        *restored,
        reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    );
    number(restored) as usize
}

pub fn with_schema(body: &Value, schema: Value) -> Value {
    with(
        body,
        json!({
            "ignore_eos": null,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        }),
    )
}
