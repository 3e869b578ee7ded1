//! No drafter changes a bit of a reply, whatever else the request or the server does.

use fastrand::Rng;

use crate::harness::family::*;
use crate::harness::*;

const REQUESTS: usize = 14;

/// It mixes sampling, penalties, biases, grammars, stop strings and choices. A bias towards a few
/// tokens makes random weights repeat themselves, so that some drafts are right.
fn random_request(rng: &mut Rng) -> Value {
    let prompt = [
        tokens(1, rng.usize(1..70)),
        tokens(rng.usize(2..5), rng.usize(1..40)),
    ]
    .concat();
    let mut body = greedy(prompt, rng.usize(1..120));
    let favourites = json!({"40": 9, "41": 9, "77": 8.5, "130": 8});
    let schema = json!({"type": "array", "minItems": 2, "items": {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}, "is_visible": {"type": "boolean"}},
        "required": ["colour", "is_visible"],
        "additionalProperties": false,
    }});
    let options = [
        (
            50,
            json!({"temperature": 0.2 + rng.f64(), "seed": rng.u32(..), "top_p": 0.9}),
        ),
        (20, json!({"top_k": 3})),
        (50, json!({"logit_bias": favourites})),
        (
            25,
            json!({"frequency_penalty": 0.1, "presence_penalty": -0.7}),
        ),
        (20, json!({"repetition_penalty": 0.8})),
        (20, json!({"n": 3})),
        (15, json!({"echo": true})),
        (20, json!({"stop": ["HH", "ee", "t "]})),
        (20, json!({"ignore_eos": false})),
        (25, with_schema(&json!({"stop": null}), schema)),
    ];
    for (percent, option) in options {
        if rng.u32(..100) < percent {
            body = with(&body, option);
        }
    }
    body
}

fn check(family: &str, seed: u64) {
    let sandbox = sandbox_of(family, json!({}));
    // The same weights with another norm, so that it is often right and often wrong.
    let draft = sandbox_of(family, json!({"rms_norm_eps": 0.01}));
    std::fs::copy(draft.path("models/tiny.jlm"), sandbox.path("draft.jlm")).unwrap();
    let mut rng = Rng::with_seed(seed);
    let mut bodies: Vec<_> = (0..REQUESTS).map(|_| random_request(&mut rng)).collect();
    // In the small pool they can all start, and only one can finish.
    bodies.extend((5..8).map(|seed| with(&seeded(tokens(seed, 20), 380), json!({"top_k": 2}))));
    let plain = sandbox.serve("-speculate off -no-prefix-cache");
    let expected: Vec<_> = bodies.iter().map(|body| plain.generate(body)).collect();
    assert_eq!(plain.stats()["drafted_tokens"], 0);

    let mut drafters = vec![
        "-speculate ngram -draft-tokens 9",
        "-speculate draft -draft draft.jlm -draft-tokens 4",
        "-draft draft.jlm",
    ];
    if family.ends_with("mtp") {
        drafters.extend(["-speculate mtp -draft-tokens 3", "-speculate auto"]);
    }
    let pool = match family {
        // Six of its seven layers keep only a window, so a sequence needs far less.
        "gemma3" => sandbox.kv_bytes(192),
        _ => sandbox.kv_bytes(448) + 4 * sandbox.info("tiny", "checkpoint_bytes"),
    };
    let least = sandbox.info("tiny", "least_bytes");
    let hardships = [
        "-threads 2".to_owned(),
        format!("-kv-mem {pool} -max-batch-tokens 23"),
        format!("-maxmem {least} -max-batch 3 -kv-cache cache"),
    ];
    let mut preemptions = 0.0;
    for drafter in drafters {
        for hardship in &hardships {
            let how = format!("-load tiny {drafter} {hardship}");
            let server = sandbox.serve(&how);
            let (alone, together) = bodies.split_at(REQUESTS / 3);
            let mut replies: Vec<_> = alone.iter().map(|body| server.generate(body)).collect();
            replies.extend(server.burst(together));
            for ((reply, expected), body) in replies.iter().zip(&expected).zip(&bodies) {
                assert!(reply["choices"] == expected["choices"], "{how}: {body}");
                assert_eq!(
                    reply["usage"]["completion_tokens"],
                    expected["usage"]["completion_tokens"]
                );
            }
            let stats = server.idle_stats();
            let [drafted, accepted] =
                ["drafted_tokens", "accepted_tokens"].map(|name| number(&stats[name]));
            if drafter.contains("-draft-tokens") {
                assert!(0.0 < accepted && accepted < drafted, "{how}: {stats}");
            }
            preemptions += number(&stats["preemptions"]);
            if hardship == &hardships[0] {
                survives_a_crash(&server, &plain);
            }
        }
    }
    assert!(preemptions > 0.0);
}

fn survives_a_crash(server: &Server, plain: &Server) {
    let body = with(
        &seeded(tokens(3, 20), 700),
        json!({"top_k": 2, "frequency_penalty": -0.01}),
    );
    let call = server.send_until("killed", &body, "decode");
    signal(server.worker_pid(), Signal::SIGKILL);
    let reply = call.reply().ok();
    assert_eq!(reply["jitllm"]["worker_restarts"], 1);
    assert!(bits(&reply) == bits(&plain.generate(&body)));
}

#[test]
fn with_sliding_windows() {
    check("gemma3", 1);
}

#[test]
fn with_a_recurrent_state_and_a_prediction_head() {
    check("qwen35-mtp", 2);
}

#[test]
fn with_experts_latent_attention_and_a_prediction_head() {
    check("deepseek-v3-mtp", 3);
}

/// A GPU's arithmetic depends on the batch, so only the tokens are compared.
#[test]
fn a_gpu_verifies_each_drafter() {
    let sandbox = sandbox_of("qwen35-mtp", json!({})).with_adapters(1);
    let body = greedy(tokens(1, 40), 40);
    let biased = with(
        &body,
        json!({"logit_bias": {"40": 9, "41": 9}, "presence_penalty": 0.1}),
    );
    let ids = |server: &Server| {
        [&body, &biased].map(|body| server.generate(body)["choices"][0]["token_ids"].take())
    };
    let expected = ids(&sandbox.serve("-speculate off"));
    for drafter in ["ngram", "mtp", "draft -draft tiny"] {
        let server = sandbox.serve(&format!(
            "-devices vulkan:0 -require-gpu -draft-tokens 3 -speculate {drafter}"
        ));
        assert_eq!(ids(&server), expected, "{drafter}");
        assert!(number(&server.stats()["drafted_tokens"]) > 0.0, "{drafter}");
    }
}
