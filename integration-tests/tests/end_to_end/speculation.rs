//! What speculative decoding reports, refuses and keeps apart. `speculation_bits` has its promise.

use crate::harness::*;

fn counts(reply: &Value) -> [usize; 2] {
    ["drafted_tokens", "accepted_tokens"].map(|name| number(&reply["jitllm"][name]) as usize)
}

/// It samples from so many tokens that it does not repeat itself.
fn varied(seed: usize) -> Value {
    with(
        &greedy(ids(1, 9), 60),
        json!({"temperature": 50, "seed": seed}),
    )
}

#[test]
fn replies_stats_and_metrics_count_drafts_and_every_token_has_a_gap() {
    let server = Server::tiny("-speculate draft -draft tiny -draft-tokens 4");
    // A model is its own perfect draft, if it draws the same random numbers.
    let reply = server.generate(&with(&varied(1), json!({"max_tokens": 41})));
    assert_eq!(counts(&reply), [32, 32]);
    let stats = server.idle_stats();
    assert_eq!([&stats["steps"], &stats["accepted_tokens"]], [9, 32]);
    assert_contains(
        &server.cli("stats").ok(),
        &["32 of 32 tok accepted (100%), 78%", "draft model"],
    );
    assert_contains(
        &server.get("/metrics").text(),
        &[
            "jitllm_spec_decode_num_draft_tokens_total{model=\"tiny\"} 32",
            "jitllm_spec_decode_num_accepted_tokens_total{model=\"tiny\"} 32",
            "jitllm_inter_token_latency_seconds_count{model=\"tiny\"} 40",
        ],
    );
    let summary = server
        .cli("loadtest -requests 2 -prompt-tokens 8 -output-tokens 20 -json")
        .json();
    assert_contains(
        string(&summary["warning"]),
        &["Synthetic prompts", "-speculate off"],
    );
}

#[test]
fn a_reply_is_drafted_from_for_its_own_key_only() {
    let server = Server::tiny("-api-key secret-one,secret-two -speculate ngram -draft-tokens 8");
    let accepted = |key: &str| {
        let header = format!("Authorization: Bearer {key}");
        let body = varied(1).to_string();
        counts(
            &server
                .call("POST /v1/completions", &[&header], body.as_bytes())
                .ok(),
        )[1]
    };
    assert_eq!(accepted("secret-one"), 0);
    assert_eq!(accepted("secret-two"), 0);
    assert!(accepted("secret-one") > 40);
}

#[test]
fn what_a_grammar_forces_is_drafted() {
    let server = Server::tiny("-speculate ngram -draft-tokens 8");
    let schema = json!({"const": "qzxjkvwy0123456789QZXJKVWY"});
    let [_, accepted] = counts(&server.generate(&with_schema(&greedy("A", 60), schema)));
    assert!(accepted >= 8, "{accepted}");
}

#[test]
fn a_drafter_that_cannot_work_is_refused_by_name() {
    let sandbox = Sandbox::with(&tiny());
    let other = family::sandbox_of("qwen3", json!({}));
    std::fs::copy(
        other.path("models/tiny.jlm"),
        sandbox.path("models/other.jlm"),
    )
    .unwrap();
    for (flags, status, parts) in [
        (
            "-draft other",
            1,
            &["other.jlm has another vocabulary", "tiny.jlm"][..],
        ),
        ("-speculate mtp", 1, &["no prediction head"]),
        ("-speculate draft", 2, &["add -draft"]),
        ("-speculate ngram -draft other", 2, &["another drafter"]),
        ("-draft missing", 1, &["-draft", "missing"]),
        ("-draft-tokens 0", 2, &["draft-tokens"]),
    ] {
        sandbox
            .try_serve(&format!("-load tiny {flags}"))
            .fails(status, parts);
    }
}

#[test]
fn a_draft_model_is_paged_within_the_budget() {
    let sandbox = Sandbox::with(&deep());
    sandbox.add(
        "small",
        &TinyModel {
            layers: 11,
            ..deep()
        },
    );
    let budget = sandbox.info("tiny", "weight_bytes") * 3 / 2;
    let body = seeded(ids(1, 30), 20);
    let expected = bits(&sandbox.serve("-speculate off").generate(&body));
    let server = sandbox.serve(&format!(
        "-host-mem {budget} -speculate draft -draft small -draft-tokens 2"
    ));
    let reply = server.generate(&body);
    assert!(bits(&reply) == expected && counts(&reply)[0] > 0);
    let stats = server.get("/jitllm/v1/stats").ok();
    let resident =
        ["resident_bytes", "draft_resident_bytes"].map(|name| number(&stats["models"][0][name]));
    assert!(
        resident[1] > 0.0
            && resident[0] + resident[1] + number(&stats["pager"]["reserved_bytes"])
                <= budget as f64
    );

    let floor = sandbox.info("tiny", "weight_bytes");
    let flags = format!(
        "-load tiny -draft small -maxmem {floor} -host-mem {}",
        floor * 6 / 5
    );
    sandbox
        .try_serve(&flags)
        .fails(1, &["-draft need", "raise -host-mem"]);
}

#[test]
fn run_and_bench_take_the_flags() {
    let sandbox = Sandbox::with(&tiny());
    let flags = "-speculate draft -draft models/tiny.jlm -draft-tokens 3 -json";
    let reply = sandbox
        .run(&format!("jitllm run models/tiny.jlm One -n 9 {flags}"))
        .json();
    assert_eq!(counts(&reply), [6, 6]);
    let bench = |flags: &str| {
        sandbox
            .run(&format!(
                "jitllm bench models/tiny.jlm -p 0 -n 8 -r 1 {flags}"
            ))
            .json()
    };
    assert_eq!(bench(flags)["speculative_decode"]["accepted_tokens"], 6);
    assert!(bench("-json")["speculative_decode"].is_null());
}

#[test]
fn diagnose_names_drafts_that_are_no_longer_accepted() {
    // On a fast CPU, a smaller model's gaps would rise by less than `diagnose` heeds.
    let model = TinyModel {
        layers: 48,
        ..deep()
    };
    let server = Sandbox::with(&model).serve("-state state -speculate ngram -draft-tokens 8");
    let looping = with(
        &varied(0),
        json!({"temperature": 0, "logit_bias": {"300": 100}}),
    );
    for _ in 0..24 {
        server.generate(&looping);
    }
    for seed in 0..24 {
        server.generate(&varied(seed));
    }
    let found = server.cli("diagnose -json").json();
    assert_eq!(
        [&found["symptom"], &found["cause"]],
        ["itl", "drafts_rejected"],
        "{found:#}"
    );
}
