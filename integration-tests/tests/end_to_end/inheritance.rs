//! A worker's committed state outlives it, so that its successor does not compute it again.

use crate::harness::family::*;
use crate::harness::*;

const PROMPT_TOKENS: usize = 1500;

fn ids_of(call: Call) -> Vec<Value> {
    let chunks = call.reply().chunks().into_iter();
    chunks.map(|mut chunk| chunk["choices"].take()).collect()
}

/// Returns once another worker is ready.
fn kill_worker(server: &Server) {
    let worker = server.worker_pid();
    signal(worker, Signal::SIGKILL);
    wait_for(
        || server.stats()["worker_pid"].as_i64(),
        |pid| pid.is_some_and(|pid| pid != i64::from(worker)),
    );
}

/// Kills the worker during a reply. Returns how many tokens its successor computed again.
fn prefilled_after_a_kill(sandbox: &Sandbox, flags: &str) -> usize {
    let flags = format!("-load tiny -speculate off {flags}");
    let body = streamed(&seeded(tokens(1, PROMPT_TOKENS), 2500));
    let expected = ids_of(sandbox.serve(&flags).send("calm", &body));
    let server = sandbox.serve(&flags);
    let call = server.send("struck", &body);
    wait_for(
        || server.held("struck")["generated_tokens"].as_u64(),
        |tokens| *tokens > Some(40),
    );
    kill_worker(&server);
    assert!(ids_of(call) == expected);
    let successor = server.idle_stats();
    assert!(number(&successor["tokens_generated"]) > 0.0);
    number(&successor["tokens_prefilled"]) as usize
}

#[test]
fn every_kind_of_state_outlives_its_worker() {
    // A token that never reached the gateway may send the last two back to the prompt's end.
    let cases = [
        (Sandbox::with(&tiny()), "", 64),
        (Sandbox::with(&tiny()), "-no-prefix-cache -kv-type q8_0", 64),
        (
            sandbox_of("gemma3", json!({"sliding_window": 64})),
            "",
            PROMPT_TOKENS,
        ),
        (sandbox_of("qwen35", json!({})), "", PROMPT_TOKENS),
    ];
    for (sandbox, flags, most) in cases {
        let prefilled = prefilled_after_a_kill(&sandbox, flags);
        assert!(prefilled < most, "{prefilled} with `{flags}`");
    }
}

#[test]
fn the_prefix_cache_survives_one_death_and_is_doubted_after_a_second() {
    let server = Server::tiny("");
    let body = seeded(ids(1, 500), 5);
    let first = server.generate(&body);
    for (kills, expected) in [(1, 499), (1, 499), (2, 0)] {
        server.idle_stats();
        for _ in 0..kills {
            kill_worker(&server);
        }
        let reply = server.generate(&body);
        assert_eq!((restored(&reply), bits(&reply)), (expected, bits(&first)));
    }
}

#[test]
fn the_pager_frees_the_state_of_a_worker_that_has_no_successor() {
    let sandbox = Sandbox::with(&tiny());
    let _pager = sandbox.pager("");
    let [dying, watching] = [(); 2].map(|()| sandbox.serve("-pager pager.sock"));
    let reserved = || number(&watching.get("/jitllm/v1/stats").ok()["pager"]["reserved_bytes"]);
    dying.generate(&greedy(ids(1, 500), 5));
    assert!(reserved() > 0.0);
    signal(dying.process.pid(), Signal::SIGKILL);
    wait_for(reserved, |bytes| *bytes == 0.0);
}
