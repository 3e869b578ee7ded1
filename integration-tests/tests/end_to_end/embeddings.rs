//! Tests `/v1/embeddings`.

use crate::harness::*;

/// Adds the model `vectors`.
pub fn add_embedder(sandbox: &Sandbox, family: &str) {
    jitllm_testkit::copy_family(family, &sandbox.path("source"));
    sandbox.run("jitllm convert source models/vectors.jlm").ok();
}

fn serve(family: &str, flags: &str) -> Server {
    let sandbox = Sandbox::with(&tiny());
    add_embedder(&sandbox, family);
    sandbox.serve(flags)
}

fn of(input: impl Into<Value>) -> Value {
    json!({"model": "vectors", "input": input.into()})
}

#[test]
fn a_text_has_the_same_bits_alone_in_a_batch_and_under_a_tight_budget() {
    for family in ["bert", "qwen3-embedding"] {
        let server = serve(family, "");
        let texts: Vec<_> = (0..40)
            .map(|n| format!("{n} boats ").repeat(1 + n * 7 % 40))
            .collect();
        let batch = server.embed(&of(texts.clone())).ok();
        assert!(
            number(&server.stats()["joint_steps"]) > 0.0 && server.stats()["tokens_generated"] == 0
        );
        let least = server.sandbox.info("vectors", "least_bytes");
        let tight = server.sandbox.serve(&format!(
            "-threads 2 -maxmem {least} -max-batch-tokens 50 -kv-mem 1M"
        ));
        assert_eq!(tight.embed(&of(texts.clone())).ok()["data"], batch["data"]);
        for (text, item) in texts.iter().zip(list(&batch["data"])).step_by(9) {
            assert_eq!(
                server.embed(&of(&text[..])).ok()["data"][0]["embedding"],
                item["embedding"]
            );
        }
    }
}

#[test]
fn vectors_can_be_cut_and_what_cannot_work_is_refused_by_name() {
    let server = serve("bert", "-max-seq 16 -state state");
    let cut = server
        .embed(&with(&of("the tide"), json!({"dimensions": 5})))
        .ok();
    let values: Vec<_> = list(&cut["data"][0]["embedding"])
        .iter()
        .map(number)
        .collect();
    assert!(
        values.len() == 5
            && (values.iter().map(|value| value * value).sum::<f64>() - 1.0).abs() < 1e-6
    );
    let packed = server
        .embed(&with(
            &of(vec![7; 16]),
            json!({"encoding_format": "base64"}),
        ))
        .ok();
    assert_eq!(
        string(&packed["data"][0]["embedding"]).len(),
        36 * 4 * 4 / 3
    );
    server
        .embed(&of(vec![7; 17]))
        .error(400, &["input", "17", "16"]);
    server.embed(&of(json!([]))).error(400, &["input", "empty"]);
    server
        .embed(&with(&of("a"), json!({"dimensions": 37})))
        .error(400, &["dimensions", "36"]);
    server
        .embed(&to("tiny", &of("a")))
        .error(400, &["no embeddings"]);
    server
        .post(&to("vectors", &greedy("a", 1)))
        .error(400, &["/v1/embeddings"]);
    let logged = server
        .cli(&format!(
            "requests {} -json",
            string(&cut["jitllm"]["request_id"])
        ))
        .json()["ended"][0]
        .take();
    assert!(
        logged["outcome"] == "completed"
            && logged["route"] == "/v1/embeddings"
            && logged["generated_tokens"] == 0
    );
}

#[test]
fn a_long_text_is_named_or_cut_and_foreign_ids_are_doubted() {
    let server = serve("bert", "-max-seq 16");
    let long = "boats ".repeat(40);
    let texts = of(vec!["a", "a", &long]);
    server
        .embed(&texts)
        .error(400, &["`input[2]`", "`truncate`"]);
    let cut = server
        .embed(&with(
            &texts,
            json!({"truncate": true, "model": "vectors:latest"}),
        ))
        .ok();
    assert_eq!(cut["model"], "vectors");
    assert_contains(
        string(&cut["jitllm"]["warnings"][0]),
        &["input[2]", "16 tokens"],
    );

    let whole = server
        .post_to("/tokenize", &json!({"model": "vectors", "prompt": long}))
        .ok();
    let ids = list(&whole["tokens"]);
    let own = server
        .embed(&of([&ids[..15], &ids[ids.len() - 1..]].concat()))
        .ok();
    assert_eq!(own["data"][0]["embedding"], cut["data"][2]["embedding"]);
    assert!(own["jitllm"]["warnings"].is_null());
    let fix = ["check_embedding_ctx_length=False"];
    server.embed(&of(json!([[9906, 1917]]))).error(400, &fix);
    let doubted = server.embed(&of(json!([[40, 41]]))).ok();
    assert_contains(string(&doubted["jitllm"]["warnings"][0]), &fix);
}
