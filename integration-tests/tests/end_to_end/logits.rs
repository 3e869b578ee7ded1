//! Tests penalties, logit biases, schemas, `echo` and lists of prompts.

use crate::harness::*;

fn tokens(reply: &Value) -> Vec<usize> {
    list(&reply["choices"][0]["token_ids"])
        .iter()
        .map(|id| number(id) as usize)
        .collect()
}

fn pair() -> Value {
    let properties = json!({
        "word": {"type": "string", "maxLength": 6},
        "count": {"type": "integer", "minimum": 3, "maximum": 90},
    });
    json!({
        "type": "object",
        "properties": properties,
        "required": ["word", "count"],
        "additionalProperties": false,
    })
}

fn bodies_with_processors() -> Vec<Value> {
    let one = |seed: usize| match seed % 4 {
        0 => with_schema(&seeded(ids(seed, 30), 280), pair()),
        1 => with(
            &seeded(ids(seed, 9), 120),
            json!({"repetition_penalty": 1.5, "frequency_penalty": 1}),
        ),
        2 => with(
            &greedy(ids(seed, 9), 20),
            json!({"logit_bias": {"300": 3, "301": -100}}),
        ),
        _ => greedy(ids(seed, 9), 20),
    };
    (0..28).map(one).collect()
}

#[test]
fn biases_and_penalties_steer_the_choice_but_not_the_log_probabilities() {
    let server = Server::tiny("");
    let body = greedy("One day", 60);
    let plain = server.generate(&body);
    let first = tokens(&plain)[0];
    assert!(
        !tokens(&server.generate(&with(
            &body,
            json!({"logit_bias": {first.to_string(): -100}})
        )))
        .contains(&first)
    );
    let forced = server.generate(&with(&body, json!({"logit_bias": {"300": 100}})));
    assert_eq!(tokens(&forced), [300; 60]);
    let top = |reply: &Value| {
        reply["choices"][0]["logprobs"]["top_logprobs"][0]
            .as_object()
            .unwrap()
            .values()
            .next()
            .cloned()
    };
    assert_eq!(top(&forced), top(&plain));

    let variety = |changes: Value| {
        let reply = server.generate(&with(
            &with(&body, json!({"logit_bias": {"300": 9}})),
            changes,
        ));
        tokens(&reply)
            .into_iter()
            .collect::<std::collections::BTreeSet<_>>()
            .len()
    };
    for changes in [
        json!({"presence_penalty": 2}),
        json!({"frequency_penalty": 2}),
        json!({"repetition_penalty": 50}),
    ] {
        assert!(variety(changes.clone()) > variety(json!({})), "{changes}");
    }
}

#[test]
fn processed_requests_give_the_same_bits_alone_batched_and_preempted() {
    let sandbox = Sandbox::with(&tiny());
    let bodies = bodies_with_processors();
    let alone = sandbox.serve("");
    let crowded = sandbox.serve(&format!("-load tiny -kv-mem {}", sandbox.kv_bytes(224)));
    for (reply, body) in crowded.burst(&bodies).iter().zip(&bodies) {
        assert_eq!(bits(reply), bits(&alone.generate(body)));
        if body.get("response_format").is_some() {
            let value: Value = serde_json::from_str(text(reply)).unwrap();
            assert!(
                string(&value["word"]).chars().count() <= 6
                    && (3.0..=90.0).contains(&number(&value["count"]))
            );
        }
    }
    assert!(number(&crowded.stats()["preemptions"]) > 0.0);
}

#[test]
fn a_device_samples_with_penalties_biases_and_grammars() {
    let sandbox = Sandbox::with(&tiny()).with_adapters(1);
    let bodies = bodies_with_processors();
    let on_cpu = sandbox.serve("");
    let server = sandbox.serve("-load tiny -devices vulkan:0");
    let replies = server.burst(&bodies);
    let agreeing = replies
        .iter()
        .zip(&bodies)
        .filter(|(reply, body)| tokens(reply) == tokens(&on_cpu.generate(body)));
    // A draw may fall within the devices' difference.
    assert!(agreeing.count() >= bodies.len() - 3);
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_its_keyword() {
    let server = Server::tiny("");
    let body = streamed(&greedy("The", 4));
    for (schema, word) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (
            json!({
                "properties": {"a": {"not": {"type": "null"}}},
                "x-guidance": {"lenient": true},
            }),
            "not",
        ),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"type": "string", "pattern": "a\\b"}), "pattern"),
    ] {
        assert_eq!(
            server.post(&with_schema(&body, schema)).error(400, &[word])["param"],
            "response_format"
        );
    }
    server
        .post(&with(
            &with_schema(&body, pair()),
            json!({"ignore_eos": true}),
        ))
        .error(400, &["ignore_eos"]);
    assert_eq!(server.idle_stats()["steps"], 0);
}

#[test]
fn a_deep_schema_is_followed_and_a_huge_one_is_refused() {
    let server = Server::tiny("");
    let chain = |len: usize| {
        let link = |index: usize| {
            (
                format!("d{index}"),
                json!({
                    "type": "object",
                    "properties": {"a": {"$ref": format!("#/$defs/d{}", (index + 1) % len)}},
                }),
            )
        };
        with_schema(
            &greedy("The", 4),
            json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter((0..len).map(link))}),
        )
    };
    assert!(text(&server.generate(&chain(300))).starts_with('{'));
    server
        .post(&chain(3000))
        .error(400, &["response_format", "more than"]);
}

#[test]
fn white_space_in_json_is_bounded() {
    let space = json!({"logit_bias": {"35": 100, "13": 100, "259": 100}});
    let reply = Server::tiny("").generate(&with(&with_schema(&greedy("The", 400), pair()), space));
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    assert!(text(&reply).contains("\n"));
}

#[test]
fn echo_scores_the_prompt_as_generation_did_however_it_is_cut_or_cached() {
    let server = Server::tiny("-max-batch-tokens 24");
    let first = server.generate(&greedy(ids(1, 5), 70));
    let whole = [ids(1, 5), tokens(&first)].concat();
    let echoed = server.generate(&with(&greedy(whole, 0), json!({"echo": true})));
    let scores = |reply: &Value| list(&reply["choices"][0]["logprobs"]["token_logprobs"]).to_vec();
    assert_eq!(
        (&scores(&echoed)[0], &scores(&echoed)[5..]),
        (&Value::Null, &scores(&first)[..])
    );
    assert!(echoed["usage"]["completion_tokens"] == 0 && text(&echoed).ends_with(text(&first)));

    let body = with(&greedy("Once upon a time", 3), json!({"echo": true}));
    let reply = server.generate(&body);
    assert_eq!(
        text(&reply),
        format!(
            "Once upon a time{}",
            text(&server.generate(&greedy("Once upon a time", 3)))
        )
    );
    assert_eq!(
        list(&reply["choices"][0]["logprobs"]["text_offset"])[..4],
        [0, 0, 4, 9]
    );
    assert_eq!(
        server
            .post(&streamed(&body))
            .chunks()
            .iter()
            .map(text)
            .collect::<String>(),
        text(&reply)
    );
}

#[test]
fn a_list_of_prompts_gives_each_one_its_own_choices() {
    let server = Server::tiny("");
    let ask = |prompt: Value| server.generate(&with(&seeded(prompt, 6), json!({"n": 2})));
    let both = ask(json!(["One day", ids(1, 40)]));
    assert_eq!(
        bits(&both),
        [bits(&ask(json!("One day"))), bits(&ask(json!(ids(1, 40))))].concat()
    );
    assert_eq!(
        (
            &both["usage"]["prompt_tokens"],
            &both["choices"][3]["index"]
        ),
        (&json!(43), &json!(3))
    );
}

#[test]
fn a_token_that_the_checkpoint_suppresses_comes_only_if_it_is_asked_for() {
    let sandbox = family::sandbox_of("qwen3", json!({}));
    let body = greedy("Once", 1);
    let first =
        |body: &Value| sandbox.serve("").generate(body)["choices"][0]["token_ids"][0].take();
    let usual = first(&body);
    let config = json!({"suppress_tokens": [usual]}).to_string();
    std::fs::write(sandbox.path("checkpoint/generation_config.json"), config).unwrap();
    sandbox
        .run("jitllm convert checkpoint models/tiny.jlm")
        .ok();
    assert_ne!(first(&body), usual);
    assert_eq!(
        first(&with(&body, json!({"logit_bias": {usual.to_string(): 0}}))),
        usual
    );
}
