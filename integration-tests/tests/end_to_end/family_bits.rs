//! Each family with a new kind of layer or state gives the same bits, however a request is run.

use crate::families::families;
use crate::harness::family::*;
use crate::harness::*;

fn check(family: &str) {
    let sandbox = sandbox_of(family, json!({}));
    let shared = tokens(1, 150);
    let bodies: Vec<_> = (2..6)
        .map(|seed| seeded([&shared[..], &tokens(seed, 20 + seed)].concat(), 200))
        .collect();
    let alone = sandbox.serve("-no-prefix-cache -threads 1");
    let expected: Vec<_> = bodies
        .iter()
        .map(|body| bits(&alone.generate(body)))
        .collect();
    let assert_same = |server: &Server, how: &str| {
        let found: Vec<_> = server.burst(&bodies).iter().map(bits).collect();
        assert!(found == expected, "{how}");
        server.idle_stats()
    };

    let server = sandbox.serve("-load tiny -threads 3");
    assert!(number(&assert_same(&server, "batched")["joint_steps"]) > 0.0);
    assert_same(&server, "cached");
    assert_eq!(restored(&server.generate(&bodies[0])), 171);
    assert_same(
        &sandbox.serve("-load tiny -max-batch-tokens 7"),
        "in small chunks",
    );

    // Two sequences can start, and only one can finish.
    let pool = sandbox.kv_bytes(640) + 4 * sandbox.info("tiny", "checkpoint_bytes");
    let crowded = sandbox.serve(&format!("-load tiny -kv-mem {pool} -max-batch-tokens 40"));
    let long = bodies
        .iter()
        .map(|body| with(body, json!({"max_tokens": 420})));
    let long: Vec<_> = long.collect();
    for (reply, body) in crowded.burst(&long).iter().zip(&long) {
        assert!(bits(reply) == bits(&server.generate(body)), "preempted");
    }
    assert!(number(&crowded.idle_stats()["preemptions"]) > 0.0);

    let least = sandbox.info("tiny", "least_bytes");
    let paged = sandbox.serve(&format!("-load tiny -maxmem {least}"));
    assert_eq!(assert_same(&paged, "paged")["fits"], false);

    for tier in sandbox.cpu_tiers() {
        let other = sandbox.env("JITLLM_CPU_TIER", &tier).serve("");
        assert!(bits(&other.generate(&bodies[0])) == expected[0], "{tier}");
    }

    let body = with(&bodies[0], json!({"max_tokens": 1500}));
    let call = server.send_until("killed", &body, "decode");
    signal(server.worker_pid(), Signal::SIGKILL);
    let reply = call.reply().ok();
    assert_eq!(reply["jitllm"]["worker_restarts"], 1);
    assert!(
        bits(&reply) == bits(&server.generate(&body)),
        "after a crash"
    );
}

families!(qwen35 qwen35_moe qwen3_next gemma4_edge gemma4 gemma4_moe gpt_oss glm4_moe glm4_moe_lite);
families!(deepseek_v3 minimax_m2 ministral3 lfm2 lfm2_moe granite4 granite4_moe);
