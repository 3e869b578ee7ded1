//! Tests the prefix cache in memory.

use crate::harness::*;

#[test]
fn reuse_is_exact_to_the_token() {
    let server = Server::tiny("");
    let plain = Server::tiny("-no-prefix-cache");
    let first = ids(0, 100);
    server.generate(&greedy(first.clone(), 1));
    for shared in [1, 31, 32, 33, 64, 77, 100] {
        let body = greedy([&first[..shared], &[5, 6, 7]].concat(), 6);
        let reused = server.generate(&body);
        let computed = plain.generate(&body);
        assert_eq!((restored(&reused), restored(&computed)), (shared, 0));
        assert_eq!(bits(&reused), bits(&computed));
    }
}

#[test]
fn the_next_turn_reuses_the_last_reply() {
    let server = Server::tiny("");
    let choice = &server.generate(&greedy(ids(0, 40), 30))["choices"][0];
    let next = [
        list(&choice["prompt_token_ids"]),
        list(&choice["token_ids"]),
        &[json!(300)],
    ]
    .concat();
    assert_eq!(restored(&server.generate(&greedy(next, 1))), 69);
}

#[test]
fn choices_prefill_once() {
    let server = Server::tiny("");
    server.generate(&with(&seeded(ids(0, 700), 4), json!({"n": 4})));
    // Each choice computes the last token again, for its logits.
    assert_eq!(server.stats()["tokens_prefilled"], 699 + 4);
}

#[test]
fn a_burst_computes_its_common_prefix_once() {
    let server = Server::tiny("");
    let bodies: Vec<_> = (1..=8)
        .map(|seed| greedy([ids(0, 700), ids(seed, 20)].concat(), 4))
        .collect();
    assert_eq!(
        server.burst(&bodies).iter().map(restored).sum::<usize>(),
        7 * 700
    );
    assert_eq!(server.stats()["tokens_prefilled"], 700 + 8 * 20);
}

#[test]
fn the_least_recently_used_prompt_is_evicted() {
    let sandbox = Sandbox::with(&tiny());
    let server = sandbox.serve(&format!("-kv-mem {}", sandbox.kv_bytes(7 * 32)));
    let ask = |seed| restored(&server.generate(&greedy(ids(seed, 96), 1)));
    assert_eq!([1, 2, 1, 3, 1].map(ask), [0, 0, 95, 0, 95]);
    assert!(ask(2) < 64);
}
