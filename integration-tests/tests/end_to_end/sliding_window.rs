//! Layers with a sliding window free their old KV blocks, and that changes no bit.

use crate::harness::family::*;
use crate::harness::*;

/// A Gemma 3 of seven layers, six of them with a window of 64.
fn gemma() -> Sandbox {
    sandbox_of("gemma3", json!({"sliding_window": 64}))
}

#[test]
fn a_long_sequence_holds_under_a_third_of_its_kv() {
    let sandbox = gemma();
    let third = sandbox.kv_bytes(4096) / 3;
    // With all its KV, the request would be refused.
    let server = sandbox.serve(&format!("-kv-mem {third}"));
    let reply = generate(
        &server,
        &sandbox.serve("-no-prefix-cache"),
        &greedy(tokens(1, 4000), 96),
    );
    assert_eq!(reply["jitllm"]["preemptions"], 0);

    // With room to spare, the windows' old blocks are not cached either.
    let server = sandbox.serve("");
    server.generate(&greedy(tokens(1, 4000), 96));
    let cached = number(&server.idle_stats()["kv_cached_bytes"]) as u64;
    assert!((third / 3..third).contains(&cached), "{cached} of {third}");
}

#[test]
fn later_turns_go_on_from_checkpoints_and_a_miss_is_explained() {
    let sandbox = gemma();
    let server = sandbox.serve("");
    let uncached = sandbox.serve("-no-prefix-cache");
    let ask = |prompt: Vec<usize>| generate(&server, &uncached, &seeded(prompt, 300));
    let prompt = tokens(1, 3800);

    let first = ask(prompt.clone());
    assert_eq!(
        restored(&ask(next_turn(&first, &tokens(2, 50)))),
        3800 + 299
    );
    assert_eq!(restored(&ask(prompt.clone())), 3799);
    // A template has rewritten the end of the first prompt.
    assert_eq!(
        restored(&ask([&prompt[..3790], &tokens(3, 50)].concat())),
        3790
    );

    let miss = ask([&prompt[..1000], &tokens(4, 500)].concat());
    assert_eq!(restored(&miss), 0);
    assert_eq!(miss["jitllm"]["prefix_cache"]["ended"], "no_checkpoint");
    assert_eq!(
        restored(&ask([&prompt[..1000], &tokens(5, 500)].concat())),
        1000
    );
}

#[test]
fn the_disk_cache_restores_any_prefix() {
    let sandbox = gemma();
    let prompt = tokens(1, 1000);
    let server = sandbox.serve("-kv-cache cache");
    server.generate(&greedy(prompt.clone(), 5));
    server.stop();
    let body = greedy([&prompt[..700], &tokens(2, 100)].concat(), 40);
    let reply = generate(
        &sandbox.serve("-kv-cache cache"),
        &sandbox.serve("-no-prefix-cache"),
        &body,
    );
    assert_eq!(restored(&reply), 700);
}

#[test]
fn sequences_that_share_a_small_pool_keep_their_bits() {
    let sandbox = gemma();
    let server = sandbox.serve(&format!(
        "-load tiny -kv-mem {} -max-batch-tokens 50",
        sandbox.kv_bytes(400)
    ));
    let uncached = sandbox.serve("-no-prefix-cache");
    let shared = tokens(1, 200);
    let bodies: Vec<_> = (2..7)
        .map(|seed| seeded([&shared[..], &tokens(seed, 30)].concat(), 700))
        .collect();
    for (reply, body) in server.burst(&bodies).iter().zip(&bodies) {
        assert_eq!(bits(reply), bits(&uncached.generate(body)));
    }
    assert!(number(&server.idle_stats()["preemptions"]) > 0.0);
}

#[test]
fn a_gpu_frees_and_reuses_its_windows_too() {
    let sandbox = gemma();
    let cpu = sandbox.serve("");
    let first = greedy(tokens(1, 700), 4);
    let first_reply = cpu.generate(&first);
    let second = greedy(next_turn(&first_reply, &tokens(2, 40)), 4);
    let on_gpu = sandbox.with_adapters(1).env("JITLLM_GPU_FEATURES", "-f16");
    for layers in [3, 7] {
        // This is less than the sequences would need without windows.
        let pool = sandbox.kv_bytes(600);
        let gpu = on_gpu.serve(&format!(
            "-devices vulkan:0 -gpu-layers {layers} -require-gpu -kv-mem {pool}"
        ));
        assert!(gpu.difference_from(&first, &first_reply) < 0.01);
        assert!(gpu.difference_from(&second, &cpu.generate(&second)) < 0.01);
        assert!(number(&gpu.idle_stats()["tokens_restored"]) >= 700.0);
    }
}
