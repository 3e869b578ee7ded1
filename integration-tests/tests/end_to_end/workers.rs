//! A model's several workers: equal ones, prefill apart from decode, and changes while it serves.

use std::collections::BTreeSet;

use crate::harness::family::*;
use crate::harness::*;

pub const SPLIT: &str = "-workers prefill=cpu;decode=cpu";

fn workers(server: &Server) -> Vec<Value> {
    list(&server.stats()["workers"]).to_vec()
}

pub fn worker_named(server: &Server, name: &str) -> Value {
    let found = workers(server).into_iter().find(|one| one["name"] == name);
    found.unwrap_or_default()
}

pub fn pid_of(server: &Server, name: &str) -> i32 {
    let is_ready = |worker: &Value| worker["state"] == "ready";
    number(&wait_for(|| worker_named(server, name), is_ready)["pid"]) as i32
}

fn choices(call: Call) -> Vec<Value> {
    let chunks = call.reply().chunks().into_iter();
    chunks.map(|mut chunk| chunk["choices"].take()).collect()
}

fn reserved_bytes(server: &Server) -> f64 {
    number(&server.get("/jitllm/v1/stats").ok()["pager"]["reserved_bytes"])
}

#[test]
fn equal_workers_share_the_weights_and_the_work_and_keep_the_bits() {
    let sandbox = Sandbox::with(&deep());
    let one = sandbox.serve("-load tiny");
    let two = sandbox.serve("-load tiny -workers 2");
    assert_eq!(two.frame_bytes(), one.frame_bytes());
    let bodies = Vec::from_iter((0..8).map(|seed| seeded(ids(seed, 150), 10)));
    let calls = Vec::from_iter(bodies.iter().map(|body| two.send("any", body)));
    let mut names = BTreeSet::new();
    for (call, body) in calls.into_iter().zip(&bodies) {
        let reply = call.reply().ok();
        assert_eq!(bits(&reply), bits(&one.generate(body)));
        names.insert(string(&reply["jitllm"]["worker"]).to_owned());
    }
    assert_eq!(Vec::from_iter(names), ["worker-0", "worker-1"]);
    assert_eq!(two.idle_stats()["tokens_generated"], 80);
    let total = "jitllm_generation_tokens_total{model=\"tiny\"} 80\n";
    assert_contains(&two.get("/metrics").text(), &[total]);
    assert_contains(&two.cli("stats").ok(), &["worker-0", "worker-1"]);
}

#[test]
fn later_turns_find_their_cache_unless_its_worker_is_busy() {
    let server = Server::tiny("-workers 2");
    let mut prompts = Vec::from_iter((0..10).map(|seed| ids(seed, 200)));
    let mut found = 0;
    for turn in 0..4 {
        // Another order in each turn, so that taking turns cannot pass for routing.
        prompts.rotate_left(turn);
        let calls = Vec::from_iter(
            prompts
                .iter()
                .map(|prompt| server.send("turn", &greedy(&prompt[..], 10))),
        );
        for (prompt, call) in prompts.iter_mut().zip(calls) {
            let reply = call.reply().ok();
            found += usize::from(restored(&reply) + 25 >= prompt.len());
            *prompt = next_turn(&reply, &ids(turn, 20));
        }
    }
    assert!(found >= 27, "{found} of 30");

    let body = greedy(&prompts[0][..], 1);
    let holder = server.generate(&body)["jitllm"]["worker"].take();
    let _frozen = Frozen::new(pid_of(&server, string(&holder)));
    let long = [&prompts[0][..], &ids(50, 3000)].concat();
    let _backlog = server.send_until("long", &greedy(long, 1), "queued");
    assert_ne!(server.generate(&body)["jitllm"]["worker"], holder);
}

#[test]
fn every_kind_of_state_is_handed_over_with_the_same_bits() {
    let cases = [
        (Sandbox::with(&tiny()), ""),
        (Sandbox::with(&tiny()), "-no-prefix-cache -kv-type q8_0"),
        (sandbox_of("gemma3", json!({"sliding_window": 64})), ""),
        (sandbox_of("qwen35", json!({})), ""),
    ];
    for (sandbox, flags) in cases {
        let one = sandbox.serve(flags);
        let split = sandbox.serve(&format!("-load tiny -speculate off {SPLIT} {flags}"));
        let ask = |body: &Value| generate(&split, &one, body);
        let first = ask(&seeded(tokens(1, 700), 20));
        let timings = &first["jitllm"];
        assert_eq!(
            [&timings["prefill_worker"], &timings["worker"]],
            ["prefill-0", "decode-0"]
        );
        assert!(number(&timings["handover_ms"]) > 0.0);
        assert_eq!(
            worker_named(&split, "decode-0")["tokens_prefilled"],
            1,
            "{flags}"
        );
        let stats = split.idle_stats();
        assert_eq!(
            [&stats["tokens_prefilled"], &stats["tokens_generated"]],
            [700, 20]
        );

        let is_direct = |reply: &Value| reply["jitllm"]["prefill_worker"].is_null();
        assert!(is_direct(&ask(&seeded(tokens(2, 30), 5))));
        let next = ask(&seeded(next_turn(&first, &tokens(3, 10)), 5));
        assert_eq!(is_direct(&next) && restored(&next) >= 700, flags.is_empty());
        let longer = [tokens(1, 700), tokens(4, 600)].concat();
        assert!(!is_direct(&ask(&with(&seeded(longer, 5), json!({"n": 3})))));
        let decoder = worker_named(&split, "decode-0");
        assert!(number(&decoder["tokens_prefilled"]) < 150.0, "{decoder}");
    }
}

#[test]
fn a_worker_may_die_in_the_middle_of_a_hand_over() {
    let sandbox = Sandbox::with(&deep());
    let one = sandbox.serve("");
    let split = sandbox.serve(&format!("-load tiny {SPLIT}"));
    for (seed, victim) in [(1, "prefill-0"), (2, "decode-0")] {
        let body = seeded(ids(seed, 3000), 10);
        let pid = pid_of(&split, victim);
        // The decode worker cannot finish it, however late the kill comes.
        let frozen = Frozen::new(pid_of(&split, "decode-0"));
        let call = split.send("struck", &body);
        wait_for(
            || split.held("struck")["prefilled_tokens"].as_u64(),
            |tokens| *tokens > Some(0),
        );
        signal(pid, Signal::SIGKILL);
        wait_for(
            || worker_named(&split, victim),
            |worker| worker["pid"] != pid,
        );
        drop(frozen);
        let reply = call.reply().ok();
        assert_eq!(bits(&reply), bits(&one.generate(&body)));
        assert_eq!(reply["jitllm"]["worker_restarts"], 1);
    }
}

#[test]
fn a_second_prefill_worker_takes_the_prompts_of_a_dead_one() {
    let server = Server::tiny("-load tiny -workers prefill=cpu;prefill=cpu;decode=cpu");
    let pid = pid_of(&server, "prefill-0");
    let _frozen = Frozen::new(pid);
    let call = server.send_until("struck", &greedy(ids(1, 500), 2), "queued");
    signal(pid, Signal::SIGKILL);
    assert_eq!(call.reply().ok()["jitllm"]["prefill_worker"], "prefill-1");
    assert_eq!(worker_named(&server, "decode-0")["tokens_prefilled"], 1);
}

#[test]
fn a_prefill_worker_keeps_only_a_little_ahead_of_the_decode_worker() {
    let server = Server::tiny(&format!("-load tiny {SPLIT} -queue-timeout 4s"));
    let frozen = Frozen::new(pid_of(&server, "decode-0"));
    let send = |seed: usize| server.send(&seed.to_string(), &greedy(ids(seed, 2100), 2));
    let calls = Vec::from_iter((0..6).map(send));
    wait_for(|| server.stats(), |stats| stats["requests_refused"] == 4);
    drop(frozen);
    let mut statuses = Vec::from_iter(calls.into_iter().map(|call| call.reply().status));
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 200, 429, 429, 429, 429]);
}

#[test]
fn a_bad_schema_is_refused_before_a_stream_begins_on_a_prefill_worker() {
    let server = Server::tiny(&format!("-load tiny {SPLIT}"));
    let with_prompt = |schema| with_schema(&greedy(ids(1, 300), 8), schema);
    let frozen = Frozen::new(pid_of(&server, "decode-0"));
    let endless = streamed(&with_prompt(json!({"$ref": "#"})));
    server.post(&endless).error(400, &["no value"]);
    drop(frozen);
    let reply = server.generate(&with_prompt(json!({"type": "object"})));
    assert!(text(&reply).starts_with('{'));
    assert_eq!(reply["jitllm"]["prefill_worker"], "prefill-0");
}

#[test]
fn parcels_count_against_the_budget_only_until_they_are_read() {
    let server = Server::tiny(&format!("-kv-mem 4M {SPLIT}"));
    let ask = |seed| server.generate(&greedy(ids(seed, 3000), 2));
    // The pools have reached their limit by then.
    (0..8).for_each(|seed| _ = ask(seed));
    let idle = || (server.idle_stats(), reserved_bytes(&server)).1;
    let before = idle();
    ask(9);
    wait_for(idle, |now| *now <= before);
}

#[test]
fn the_others_take_the_streams_of_a_dead_worker() {
    let sandbox = Sandbox::with(&tiny());
    let body = |seed| streamed(&seeded(ids(seed, 20), 2000));
    let one = sandbox.serve("");
    let two = sandbox.serve("-load tiny -workers 2");
    let frozen = Frozen::new(pid_of(&two, "worker-0"));
    let calls = [1, 2].map(|seed| two.send(&seed.to_string(), &body(seed)));
    wait_for(
        || workers(&two),
        |all| all.iter().all(|one| one["requests"] == 1),
    );
    signal(pid_of(&two, "worker-1"), Signal::SIGKILL);
    drop(frozen);
    for (seed, call) in (1..).zip(calls) {
        assert!(choices(call) == choices(one.send("calm", &body(seed))));
    }
}

#[test]
fn workers_are_added_and_drained_without_ending_a_stream() {
    let server = Server::tiny("");
    let first = server.worker_pid();
    let place = |value: &str| server.cli(&format!("place -model tiny -workers {value}"));
    let names = || {
        Vec::from_iter(
            workers(&server)
                .iter()
                .map(|one| string(&one["name"]).to_owned()),
        )
    };
    let mut stream = server.send("stream", &streamed(&endless())).reply();
    assert_contains(&place("2").ok(), &["worker-1"]);
    assert_eq!(pid_of(&server, "worker-0"), first);

    place("prefill=cpu;decode=cpu").ok();
    wait_for(names, |names| {
        *names == ["worker-0", "prefill-0", "decode-0"]
    });
    assert_eq!(worker_named(&server, "worker-0")["state"], "draining");
    assert_eq!(
        server.generate(&greedy(ids(1, 5), 2))["jitllm"]["worker"],
        "decode-0"
    );
    for _ in 0..1000 {
        assert!(stream.event().unwrap()["choices"][0]["finish_reason"].is_null());
    }
    drop(stream);
    wait_for(names, |names| *names == ["prefill-0", "decode-0"]);

    place("prefill=vulkan:7;decode=cpu").fails(1, &["vulkan:7"]);
    let sandbox = server.sandbox.clone();
    server.stop();
    let again = sandbox.serve("-load tiny");
    assert_eq!(workers(&again)[0]["role"], "prefill");
}

#[test]
fn workers_that_shorten_the_context_say_so() {
    let server = Server::tiny("-load tiny -host-mem 100M");
    let placed = server.cli("place -model tiny -workers 3");
    placed.ok();
    assert_contains(&placed.stderr(), &["the context fell from", "-workers"]);
    let refused = server.post(&greedy(ids(1, 100_000), 1));
    refused.error(400, &["3 workers", "lower -workers"]);
}

#[test]
fn a_draining_worker_and_its_namesake_are_one_series() {
    let server = Server::tiny("-load tiny -workers 2");
    let _streams = [(); 2].map(|()| server.send("stream", &streamed(&endless())).reply());
    server.cli("place -model tiny -workers 1").ok();
    let metrics = server.get("/metrics").text();
    let series = "jitllm_worker_up{model=\"tiny\",worker=\"worker-0\"}";
    assert_eq!(metrics.matches(series).count(), 1);
}

#[test]
fn an_arrangement_that_cannot_work_is_refused_with_its_cause() {
    let sandbox = Sandbox::with(&deep());
    let serve = |flags: &str| sandbox.try_serve(&format!("-load tiny {flags}"));
    serve("-workers prefill=cpu").fails(2, &["no decode worker", "quotes"]);
    serve(&format!("{SPLIT} -devices all")).fails(2, &["-workers", "-devices"]);
    serve("-workers 64 -host-mem 40M").fails(1, &["64 workers", "-host-mem"]);
}

#[test]
fn two_gpus_are_equal_workers_or_a_prefill_and_decode_pair() {
    let sandbox = Sandbox::with(&tiny()).with_adapters(2);
    let body = greedy(ids(1, 300), 8);
    let expected = sandbox.serve("-devices cpu").generate(&body);
    for (flags, prefill_worker) in [
        (
            "-devices vulkan:0,vulkan:1 -workers per-device",
            Value::Null,
        ),
        (
            "-workers prefill=vulkan:0;decode=vulkan:1",
            json!("prefill-0"),
        ),
    ] {
        let server = sandbox.serve(&format!("-load tiny {flags}"));
        let devices = Vec::from_iter(
            workers(&server)
                .into_iter()
                .map(|mut one| one["devices"].take()),
        );
        assert_eq!(devices, [json!(["vulkan:0"]), json!(["vulkan:1"])]);
        let reply = server.generate(&body);
        assert_eq!(reply["jitllm"]["prefill_worker"], prefill_worker);
        assert_eq!(
            reply["choices"][0]["token_ids"],
            expected["choices"][0]["token_ids"]
        );
    }
}
