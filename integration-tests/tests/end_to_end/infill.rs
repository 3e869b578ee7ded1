//! Tests filling in the middle, on each route that offers it.

use jitllm_testkit::TokenKind;

use crate::harness::*;

/// Its tokens from 500 on are these control tokens.
fn coder(markers: &[&str]) -> Server {
    let mut gguf = tiny().gguf();
    for (id, marker) in (500..).zip(markers) {
        gguf.replace_token(id, marker, TokenKind::Control);
    }
    let sandbox = Sandbox::new();
    gguf.write(&sandbox.path("tiny.gguf"));
    sandbox.run("jitllm convert tiny.gguf models/tiny.jlm").ok();
    sandbox.serve("")
}

fn with_suffix(prefix: &str, suffix: &str) -> Value {
    with(&greedy(prefix, 6), json!({"suffix": suffix}))
}

fn controls(reply: &Value) -> Vec<u64> {
    let ids = list(&reply["choices"][0]["prompt_token_ids"]).iter();
    let ids = ids.filter_map(Value::as_u64);
    ids.filter(|id| *id == 1 || *id >= 500).collect()
}

#[test]
fn all_routes_give_the_same_middle() {
    let server = coder(&[
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|file_sep|>",
    ]);
    let reply = server.generate(&with_suffix("the cat", "<|fim_middle|> a dog"));
    assert_eq!(controls(&reply), [1, 500, 501, 502]);
    let body = json!({
        "input_prefix": "the", "prompt": " cat", "input_suffix": "<|fim_middle|> a dog",
        "n_predict": 6, "temperature": 0,
    });
    let filled = server.post_to("/infill", &body).ok();
    assert!(filled["content"] == text(&reply) && filled["stop_type"] == "limit");
    let events = server.post_to("/infill", &streamed(&body)).events();
    let pieces: String = events
        .iter()
        .map(|event| string(&event["content"]))
        .collect();
    assert!(pieces == text(&reply) && events.last().unwrap()["stop"] == true);
    let generate = json!({
        "model": "tiny", "prompt": "the cat", "suffix": "<|fim_middle|> a dog", "stream": false,
        "options": {"num_predict": 6, "temperature": 0},
    });
    assert_eq!(
        server.post_to("/api/generate", &generate).ok()["response"],
        text(&reply)
    );
    let shown = server.post_to("/api/show", &json!({"model": "tiny"})).ok();
    assert_eq!(shown["capabilities"], json!(["completion", "insert"]));

    // An editor sends other files ahead, to have them cached.
    let changes = json!({
        "input_extra": [{"filename": "a.rs", "text": "the garden"}],
        "n_predict": 0,
        "response_fields": ["content", "timings/prompt_n"],
    });
    let warmed = server.post_to("/infill", &with(&body, changes)).ok();
    assert!(warmed["content"] == "" && warmed.as_object().unwrap().len() == 2);
    assert!(number(&warmed["timings/prompt_n"]) > number(&filled["tokens_evaluated"]));
}

#[test]
fn mistral_reads_the_suffix_first_and_a_chat_model_is_refused() {
    let body = with_suffix("the cat", "a dog");
    assert_eq!(
        controls(&coder(&["[PREFIX]", "[SUFFIX]"]).generate(&body)),
        [1, 501, 500]
    );
    coder(&[])
        .post(&body)
        .error(400, &["`suffix`", "fill in the middle"]);
}
