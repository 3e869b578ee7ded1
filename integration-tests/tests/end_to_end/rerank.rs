//! Tests the routes that rerank. `families.rs` compares the scores with transformers.

use crate::embeddings::add_embedder;
use crate::harness::*;

const DOCUMENTS: [&str; 4] = [
    "A cat.",
    "The tide came in.",
    "",
    "Five boats rose with it.",
];

/// Serves the reranker `ranks`, the embedder `vectors` and the language model `tiny`.
pub fn serve(family: &str, flags: &str) -> Server {
    let sandbox = Sandbox::with(&tiny());
    add_embedder(&sandbox, "bert");
    jitllm_testkit::copy_family(family, &sandbox.path("reranker"));
    sandbox.run("jitllm convert reranker models/ranks.jlm").ok();
    sandbox.serve(flags)
}

fn rerank(server: &Server, changes: Value) -> Reply {
    let body = json!({"model": "ranks", "query": "When is the tide?", "documents": DOCUMENTS});
    server.post_to("/v1/rerank", &with(&body, changes))
}

#[test]
fn documents_come_best_first_with_the_scores_that_they_have_alone() {
    for family in ["bert-reranker", "qwen3-reranker"] {
        let server = serve(family, "");
        let documents: Vec<_> = (0..300)
            .map(|n| format!("{n} boats ").repeat(n % 7))
            .collect();
        let reply = rerank(
            &server,
            json!({"documents": documents, "return_documents": true}),
        )
        .ok();
        let results = list(&reply["results"]);
        assert_eq!(results.len(), 300);
        assert!(results.is_sorted_by_key(|one| -number(&one["relevance_score"])));
        assert_eq!(reply["jitllm"]["client_stall_ms"], 0.0);
        for result in results.iter().step_by(37) {
            let text = &documents[number(&result["index"]) as usize];
            assert_eq!(result["document"], json!({"text": text}));
            let alone = rerank(&server, json!({"documents": [{"text": text}]})).ok();
            let score = &result["relevance_score"];
            assert!((0.0..1.0).contains(&number(score)));
            assert_eq!(
                alone["results"],
                json!([{"index": 0, "relevance_score": score}])
            );
        }
    }
}

#[test]
fn every_route_gives_the_top_n() {
    let server = serve("bert-reranker", "");
    let all = rerank(&server, json!({})).ok();
    let body =
        json!({"model": "ranks", "query": "When is the tide?", "documents": DOCUMENTS, "top_n": 2});
    for route in ["/v1/rerank", "/v2/rerank", "/rerank"] {
        let reply = server.post_to(route, &body).ok();
        assert_eq!(list(&reply["results"]), &list(&all["results"])[..2]);
    }
}

#[test]
fn qwens_documents_share_the_query_and_take_an_instruction() {
    let server = serve("qwen3-reranker", "");
    let reply = rerank(&server, json!({})).ok();
    let tokens = number(&reply["usage"]["total_tokens"]);
    assert!(
        number(&reply["jitllm"]["restored_tokens"]) > tokens / 2.0,
        "{reply}"
    );
    let instructed = rerank(&server, json!({"instruction": "Find boats"})).ok();
    assert_ne!(instructed["results"], reply["results"]);
}

#[test]
fn an_overlong_document_is_refused_by_its_index_or_cut() {
    let server = serve("bert-reranker", "-max-seq 64");
    let long = "The tide came in. ".repeat(40);
    let body = json!({"documents": ["A cat.", long]});
    let error = rerank(&server, body.clone()).error(400, &["`documents[1]`", "`truncate`"]);
    assert_eq!(error["code"], "context_length_exceeded");
    rerank(&server, json!({"query": long, "truncate": true})).error(400, &["`query`"]);
    let tokens = |changes: Value| {
        let reply = rerank(&server, with(&json!({"documents": [long]}), changes)).ok();
        assert_contains(string(&reply["jitllm"]["warnings"][0]), &["`documents[0]`"]);
        number(&reply["usage"]["total_tokens"])
    };
    let empty = rerank(&server, json!({"documents": [""]})).ok();
    let frame = number(&empty["usage"]["total_tokens"]);
    assert_eq!(tokens(json!({"truncate": true})), 64.0);
    assert_eq!(tokens(json!({"truncate_prompt_tokens": 50})), 50.0);
    assert_eq!(tokens(json!({"max_tokens_per_doc": 4096})), 64.0);
    assert_eq!(tokens(json!({"max_tokens_per_doc": 5})), frame + 5.0);
}

#[test]
fn a_wrong_model_or_field_is_named() {
    let server = serve("bert-reranker", "");
    for (changes, words) in [
        (json!({"model": "vectors"}), ["no scores", "/v1/embeddings"]),
        (json!({"model": "tiny"}), ["no scores", "a reranker"]),
        (json!({"documents": []}), ["`documents`", "at least one"]),
        (
            json!({"documents": ["a", 7]}),
            ["`documents[1]`", "a string"],
        ),
        (
            json!({"instruction": "Find boats"}),
            ["`instruction`", "leave it out"],
        ),
        (
            json!({"max_chunks_per_doc": 3}),
            ["`max_chunks_per_doc`", "not supported"],
        ),
        (
            json!({"truncate_prompt_tokens": 2}),
            ["`truncate_prompt_tokens`", "no room"],
        ),
    ] {
        rerank(&server, changes).error(400, &words);
    }
    let embedded = server.embed(&json!({"model": "ranks", "input": "a"}));
    embedded.error(400, &["no embeddings", "/v1/rerank"]);
    server
        .post(&to("ranks", &greedy("a", 1)))
        .error(400, &["no text", "/v1/rerank"]);
}
