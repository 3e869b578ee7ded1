//! Serves the tiny checkpoint of a family, and makes prompts for its vocabulary.

use std::fs;

use jitllm_testkit::copy_family;

use super::*;

/// With that family as the model `tiny`. It has a long context, and these changes to its config.
pub fn sandbox_of(family: &str, changes: Value) -> Sandbox {
    let sandbox = Sandbox::new();
    copy_family(family, &sandbox.path("checkpoint"));
    let path = sandbox.path("checkpoint/config.json");
    let config = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let config = with(&config, json!({"max_position_embeddings": 1 << 18}));
    fs::write(path, with(&config, changes).to_string()).unwrap();
    sandbox
        .run("jitllm convert checkpoint models/tiny.jlm")
        .ok();
    sandbox
}

pub fn tokens(seed: usize, len: usize) -> Vec<usize> {
    ids(seed, len).into_iter().map(|id| id - 250).collect()
}

/// The prompt of a reply, then its tokens, then some more.
pub fn next_turn(reply: &Value, more: &[usize]) -> Vec<usize> {
    let choice = &reply["choices"][0];
    let earlier = list(&choice["prompt_token_ids"])
        .iter()
        .chain(list(&choice["token_ids"]));
    earlier
        .map(|id| number(id) as usize)
        .chain(more.iter().copied())
        .collect()
}

/// Checks the reply's bits against a server without a cache, and returns it.
#[track_caller]
pub fn generate(server: &Server, uncached: &Server, body: &Value) -> Value {
    let reply = server.generate(body);
    assert_eq!(bits(&reply), bits(&uncached.generate(body)));
    reply
}
