//! Tests how models are converted and loaded: the hub, weight types, damaged files and the memory
//! budget.

use std::fs;

use jitllm_testkit::MockHub;

use crate::harness::*;

#[test]
fn pull_downloads_once_and_quantises() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("repository")).unwrap();
    tiny().write_checkpoint(&sandbox.path("repository"));
    let hub = MockHub::serve("acme/tiny", &sandbox.path("repository"));
    let sandbox = sandbox.env("HF_ENDPOINT", &hub.endpoint());
    let answer = || {
        let server = Server::of(
            &sandbox,
            sandbox.run("jitllmd serve -addr 127.0.0.1:0 -pull acme/tiny"),
        );
        server
            .post(&streamed(&chat(user("hello"))))
            .chunks()
            .iter()
            .map(text)
            .collect::<String>()
    };
    let first = answer();
    let downloads = hub.requests();
    assert!(!first.is_empty() && !downloads.is_empty());
    assert_eq!((answer(), hub.requests()), (first, downloads));
    assert_contains(
        &sandbox
            .run("jitllm info data/jitllm/models/tiny.jlm")
            .ok()
            .to_lowercase(),
        &["q8_0"],
    );
    sandbox
        .try_serve("-pull acme/other")
        .fails(1, &["acme/other"]);
}

#[test]
fn every_weight_type_gives_the_same_bits_on_every_tier() {
    let sandbox = Sandbox::new();
    for weights in WeightType::ALL {
        let model = TinyModel {
            weights,
            layers: 1,
            width: 256,
            ffn_width: 256,
            context: 64,
            ..tiny()
        };
        sandbox.add(&weights.to_string(), &model);
    }
    let serve = |tier: &String| sandbox.env("JITLLM_CPU_TIER", tier).serve("");
    let servers: Vec<_> = sandbox.cpu_tiers().iter().map(serve).collect();
    for weights in WeightType::ALL {
        let body = with(
            &greedy("Once upon a time", 8),
            json!({"model": weights.to_string()}),
        );
        let replies: Vec<_> = servers
            .iter()
            .map(|server| server.generate(&body))
            .collect();
        assert_eq!(replies[0]["usage"]["completion_tokens"], 8);
        for reply in &replies {
            assert_eq!(bits(reply), bits(&replies[0]), "{weights}");
        }
    }
}

#[test]
fn a_model_on_disk_loads_on_its_first_request() {
    let server = Sandbox::with(&tiny()).serve("-max-seq 100");
    let listed = || server.get("/v1/models").ok()["data"][0].clone();
    assert_eq!(
        (&listed()["loaded"], &listed()["max_model_len"]),
        (&json!(false), &json!(100))
    );
    server.get("/health?model=tiny").ok();
    server.generate(&greedy("The", 1));
    assert_eq!(
        (&listed()["id"], &listed()["loaded"]),
        (&json!("tiny"), &json!(true))
    );
}

#[test]
fn a_damaged_page_is_never_served_and_returns_its_memory() {
    let sandbox = Sandbox::with(&tiny());
    let mut bytes = fs::read(sandbox.path("models/tiny.jlm")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(sandbox.path("models/broken.jlm"), bytes).unwrap();
    sandbox
        .try_serve("-load broken")
        .fails(1, &["broken.jlm", "page"]);
    sandbox
        .run("jitllm doctor models/broken.jlm")
        .fails(1, &["page"]);

    let server = sandbox.serve("");
    server
        .post(&with(&greedy("The", 1), json!({"model": "broken"})))
        .error(500, &["broken.jlm", "page"]);
    server.get("/health?model=broken").error(503, &["page"]);
    let pager = || server.cli("stats -json").json()["pager"].clone();
    wait_for(pager, |pager| {
        pager["resident_bytes"] == 0 && pager["reserved_bytes"] == 0
    });
    server.generate(&greedy("The", 1));
}

#[test]
fn too_small_a_budget_is_refused_with_the_flag_to_raise() {
    let sandbox = Sandbox::with(&tiny());
    sandbox
        .try_serve("-host-mem 100K -load tiny")
        .fails(1, &["-host-mem"]);
    sandbox
        .try_serve("-kv-mem 1K -load tiny")
        .fails(1, &["-kv-mem"]);
    sandbox
        .serve("-host-mem 100K")
        .post(&greedy("The", 1))
        .error(503, &["-host-mem"]);
}
