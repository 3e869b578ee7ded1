//! Tests several models under one memory budget, and the verbs that load and unload them.

use std::fs;

use crate::harness::*;

const NAMES: [&str; 3] = ["a", "b", "c"];

/// Three models of one size, and that size.
fn three() -> (Sandbox, u64) {
    let sandbox = Sandbox::new();
    for (seed, name) in (0..).zip(NAMES) {
        sandbox.add(name, &TinyModel { seed, ..deep() });
    }
    let weights = sandbox.info("a", "weight_bytes");
    (sandbox, weights)
}

fn ask(model: &str) -> Value {
    to(model, &greedy(ids(1, 40), 10))
}

fn resident(server: &Server, id: &str) -> u64 {
    number(&server.stats_of(id)["resident_bytes"]) as u64
}

#[test]
fn three_models_take_turns_in_any_room_and_keep_to_it() {
    let (sandbox, weights) = three();
    let roomy = sandbox.serve("");
    let expected = NAMES.map(|name| bits(&roomy.generate(&ask(name))));
    // Room for one and a half, and room for only one worker even when it pages.
    for cap in [weights * 3 / 2, sandbox.info("a", "least_bytes") * 2] {
        let server = sandbox.serve(&format!("-host-mem {cap}"));
        for _ in 0..3 {
            let calls = NAMES.map(|name| server.send(name, &ask(name)));
            for (call, expected) in calls.into_iter().zip(&expected) {
                let pager = server.get("/jitllm/v1/stats").ok()["pager"].take();
                assert!(
                    number(&pager["resident_bytes"]) + number(&pager["reserved_bytes"])
                        <= cap as f64
                );
                assert_eq!(bits(&call.reply().ok()), *expected);
            }
            for (name, expected) in NAMES.iter().zip(&expected) {
                assert_eq!(bits(&server.generate(&ask(name))), *expected);
                assert!(server.frame_bytes() <= cap);
            }
        }
    }
}

#[test]
fn an_idle_model_loses_its_frames_first_and_then_its_worker() {
    let (sandbox, weights) = three();
    let server = sandbox.serve(&format!("-load a -host-mem {}", weights * 9 / 5));
    let worker = server.stats_of("a")["worker_pid"].take();
    let running = server.send_until("b", &to("b", &endless()), "decode");
    wait_for(|| server.stats_of("b"), |b| b["fits"] == true);
    assert!(resident(&server, "a") < weights && server.stats_of("a")["worker_pid"] == worker);
    drop(running);

    let server = sandbox.serve(&format!("-load a -host-mem {}", weights * 5 / 4));
    let _running = server.send_until("b", &to("b", &endless()), "decode");
    wait_for(|| server.stats_of("a"), Value::is_null);
    server.generate(&ask("a"));
}

#[test]
fn a_pin_and_a_set_budget_are_kept() {
    let (sandbox, weights) = three();
    for (flags, kept) in [
        ("-pin".to_owned(), weights),
        (format!("-maxmem {}", weights / 2), weights / 3),
    ] {
        let server = sandbox.serve(&format!(
            "-max-batch-tokens 32 -host-mem {}",
            weights * 3 / 2
        ));
        server.cli(&format!("models -load a {flags}")).ok();
        let before = server.stats_of("a");
        for name in ["b", "c", "b"] {
            server.generate(&ask(name));
        }
        assert!(resident(&server, "a") >= kept);
        assert_eq!(
            server.stats_of("a"),
            with(
                &server.stats_of("a"),
                json!({"worker_pid": before["worker_pid"], "evictions": before["evictions"]})
            )
        );
        server
            .cli(&format!("place -model b -maxmem {weights} -dry-run"))
            .fails(1, &["-host-mem", "other models"]);
    }
}

#[test]
fn a_pinned_model_gives_up_its_idle_prefix_cache() {
    let (sandbox, weights) = three();
    let cap = weights * 2;
    let server = sandbox.serve(&format!("-max-batch-tokens 32 -host-mem {cap}"));
    server.cli("models -load a -pin").ok();
    let cached = |seed| {
        server
            .generate(&to("a", &greedy(ids(seed, 500), 1)))
            .is_object()
    };
    assert!(
        (0..16).all(cached)
            && number(&server.idle_stats()["kv_cached_bytes"]) > 0.8 * weights as f64
    );
    server.generate(&ask("b"));
    let a = server.stats_of("a");
    assert!(a["evictions"] == 0 && number(&a["kv_cached_bytes"]) < (cap / 7) as f64);
}

#[test]
fn rebalancing_follows_recent_demand() {
    let (sandbox, weights) = three();
    let server = sandbox.serve(&format!(
        "-load a -load b -max-batch-tokens 32 -kv-mem 2M -host-mem {}",
        weights * 9 / 5
    ));
    let demand = |index: usize| {
        number(&server.get("/jitllm/v1/place").ok()["models"][index]["recent_demand_seconds"])
    };
    // One request would end with the KV pool, which on a fast CPU is too soon.
    wait_for(
        || server.generate(&to("a", &with(&greedy("The", 20), json!({"n": 8})))),
        |_| demand(0) > 5.0,
    );
    wait_for(
        || server.generate(&to("b", &greedy("The", 1))),
        |_| server.stats_of("b")["fits"] == true,
    );
    assert!(demand(0) > demand(1) && resident(&server, "a") < weights);
    wait_for(|| server.stats_of("b"), |b| b["live"] == 0);
    let budgets = |flags: &str| {
        let table = server.cli(&format!("place {flags} -json")).json();
        [0, 1].map(|index| number(&table["models"][index]["budget_bytes"]) as u64)
    };
    let foreseen = budgets("-rebalance -dry-run");
    assert!(foreseen[0] >= weights && budgets("")[0] < weights);
    assert_eq!([budgets("-rebalance"), budgets("")], [foreseen; 2]);
    assert_contains(
        &server.cli("place").ok(),
        &["host", "FITS", "PAGES", "not loaded"],
    );
}

#[test]
fn unloading_waits_for_running_requests_and_returns_the_memory() {
    let server = Server::tiny("");
    let worker = server.worker_pid();
    let frozen = Frozen::new(server.worker_pid());
    let running = server.send_until("running", &greedy("The", 30), "queued");
    let unload = server.cli("models -unload tiny");
    // Once the unload has arrived, a new request waits for the next worker.
    let probe = || {
        let call = server.send("probe", &greedy("The", 1));
        let stage = wait_for(
            || server.held("probe")["stage"].take(),
            |stage| *stage == "load" || *stage == "queued",
        );
        drop(call);
        wait_for(|| server.held("probe"), Value::is_null);
        stage
    };
    wait_for(probe, |stage| *stage == "load");
    drop(frozen);
    assert_eq!(running.reply().ok()["usage"]["completion_tokens"], 30);
    assert_eq!(unload.ok(), "unloaded tiny\n");
    assert!(!is_running(worker));
    wait_for(|| server.frame_bytes(), |bytes| *bytes == 0);
    server.generate(&greedy("The", 1));
}

#[test]
fn an_idle_model_is_unloaded_unless_it_is_pinned() {
    let server = Sandbox::with(&tiny()).serve("-idle-unload 50ms");
    server
        .cli("models -load models/tiny.jlm -id kept -pin -max-seq 64")
        .ok();
    server.generate(&greedy("The", 1));
    wait_for(|| server.stats_of("tiny"), Value::is_null);
    assert_eq!(server.get("/v1/models/kept").ok()["max_model_len"], 64);
    assert_eq!(
        server.stats_of("kept")["resident_bytes"],
        server.frame_bytes()
    );
    server.cli("models -load absent").fails(1, &["absent"]);
    server
        .cli("models -load tiny -id odd -kv-mem 1K")
        .fails(1, &["-kv-mem"]);
    server.get("/v1/models/odd").error(404, &["odd"]);
    server.cli("models -maxmem 1G").fails(2, &["-load"]);
}

#[test]
fn disabled_marks_and_set_budgets_survive_a_restart() {
    let (sandbox, weights) = three();
    let first = sandbox.serve("-load a -state state");
    first.cli("models -disable a").ok();
    first
        .cli(&format!("place -model b -maxmem {}", weights / 2))
        .ok();
    first.stop();

    let server = sandbox.serve("-load a -load b -state state");
    server
        .post(&ask("a"))
        .error(400, &["disabled", "-enable a"]);
    server.get("/health?model=a").error(503, &["disabled"]);
    assert_eq!(list(&server.get("/v1/models").ok()["data"]).len(), 2);
    assert_contains(&server.cli("models").ok(), &["loaded (1)", "disabled"]);
    assert_eq!(server.stats_of("b")["budget_bytes"], weights / 2);
    server.cli("models -enable a").ok();
    server.generate(&ask("a"));
    server.stop();

    // A budget in the configuration that differs from the one that `place` replaced is the later
    // word.
    assert_eq!(
        sandbox.serve("-load b -state state -maxmem 1G").stats()["budget_bytes"],
        1 << 30
    );
    assert_eq!(sandbox.serve("-load b -state state").stats()["fits"], true);
    fs::write(sandbox.path("state/models.json"), "{").unwrap();
    sandbox
        .try_serve("-state state")
        .fails(1, &["models.json", "damaged"]);
    let server = sandbox.serve("-state a.gguf/state");
    server.cli("models -disable a").fails(1, &["-state"]);
    server.generate(&ask("a"));
}

/// Never rewrite this file: it stands for what users have stored.
#[test]
fn state_of_the_first_version_is_still_read() {
    let server = {
        let sandbox = Sandbox::with(&tiny());
        sandbox.add("off", &tiny());
        fs::write(
            sandbox.path("models.json"),
            include_str!("../../stored/models-1.json"),
        )
        .unwrap();
        sandbox.serve("-load tiny -state .")
    };
    assert_eq!(server.stats()["budget_bytes"], 5 << 20);
    server
        .post(&to("off", &greedy("The", 1)))
        .error(400, &["disabled"]);
}

#[test]
fn a_web_page_cannot_steer_the_server() {
    let server = Server::tiny("");
    let disable = |headers| {
        server.call(
            "POST /jitllm/v1/models/disable",
            headers,
            br#"{"id": "tiny"}"#,
        )
    };
    disable(&["Origin: http://page.example"]).error(403, &["Origin"]);
    server
        .call(
            "POST /jitllm/v1/place",
            &[],
            br#"{"rebalance": true, "dryrun": true}"#,
        )
        .error(400, &["dryrun"]);
    server.generate(&greedy("The", 1));
    disable(&[]).ok();
}

#[test]
fn a_frozen_worker_does_not_keep_the_cores_from_another() {
    let (sandbox, _) = three();
    let server = sandbox.serve("-load a -load b -threads 64");
    let _running = server.send_until("a", &to("a", &endless()), "decode");
    let _frozen = Frozen::new(number(&server.stats_of("a")["worker_pid"]) as i32);
    server.generate(&to("b", &greedy("The", 3)));
}
