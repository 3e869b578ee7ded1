//! Checks that requests resume after a crash, and that a fault fails only the requests that it
//! touches.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::harness::*;

const NARROW: &str = "-max-batch 3 -max-batch-tokens 3";

/// Under [`NARROW`], the first two decode and the third is in prefill for thousands of steps, while
/// the last waits.
fn in_every_stage() -> [Value; 4] {
    let numbers = json!({
        "type": "array",
        "items": {"type": "integer", "maximum": 99, "minimum": 0},
        "minItems": 5000,
    });
    [
        with(
            &seeded(ids(1, 5), 3000),
            json!({"logprobs": null, "frequency_penalty": 0.01}),
        ),
        with(
            &with_schema(&seeded(ids(2, 5), 3000), numbers),
            json!({"logprobs": null}),
        ),
        with(&greedy(ids(3, 3000), 5), json!({"echo": true})),
        with(&seeded(ids(4, 40), 30), json!({"n": 2})),
    ]
}

/// Returns each reply's chunks, without what differs from run to run, and how often its worker was
/// replaced.
fn run_with(server: &Server, fault: impl FnOnce(i32)) -> Vec<(Vec<Value>, Value)> {
    let worker = server.worker_pid();
    let bodies = in_every_stage();
    let send =
        |index: usize| server.send_until(&index.to_string(), &streamed(&bodies[index]), "queued");
    let stages = |count| {
        (0..count)
            .map(|id| server.held(&format!("{id}"))["stage"].take())
            .collect::<Vec<_>>()
    };
    let frozen = Frozen::new(worker);
    let mut calls = Vec::from([0, 1, 2].map(send));
    drop(frozen);
    // The last would pass the second while its schema is compiled.
    wait_for(
        || stages(3),
        |stages| *stages == ["decode", "decode", "prefill"],
    );
    calls.push(send(3));
    assert_eq!(stages(4), ["decode", "decode", "prefill", "queued"]);
    fault(worker);
    let read = |call: Call| {
        let mut chunks = call.reply().chunks();
        let restarts = chunks.last().unwrap()["jitllm"]["worker_restarts"].clone();
        chunks.sort_by_key(|chunk| chunk["choices"][0]["index"].as_u64());
        (
            chunks
                .into_iter()
                .map(|mut chunk| chunk["choices"].take())
                .collect(),
            restarts,
        )
    };
    calls.into_iter().map(read).collect()
}

fn assert_only_a_pause(server: &Server, reason: &str, fault: impl FnOnce(i32)) {
    let undisturbed = run_with(&server.sandbox.serve(&format!("-load tiny {NARROW}")), drop);
    for ((chunks, restarts), (expected, none)) in run_with(server, fault).iter().zip(&undisturbed) {
        assert!(
            chunks == expected && *restarts == 1 && *none == 0,
            "{restarts} restarts"
        );
    }
    assert_eq!(server.idle_stats()["requests_failed"], 0);
    let count = format!("jitllm_worker_restarts_total{{model=\"tiny\",reason=\"{reason}\"}} 1");
    assert_contains(&server.get("/metrics").text(), &[&count]);
}

#[test]
fn a_killed_worker_is_only_a_pause_and_its_weights_stay_warm() {
    let server = Server::tiny(NARROW);
    let read = server.stats()["read_bytes"].take();
    assert_only_a_pause(&server, "died", |worker| signal(worker, Signal::SIGKILL));
    assert_eq!(server.stats()["read_bytes"], read);
}

#[test]
fn a_frozen_worker_is_only_a_pause_and_an_idle_one_is_left_alone() {
    let server = Server::tiny(&format!("{NARROW} -stall-timeout 2s"));
    // It is idle for longer than that while the undisturbed run is made.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_only_a_pause(&server, "stalled", |worker| signal(worker, Signal::SIGSTOP));
}

#[test]
fn a_killed_pager_is_only_a_pause() {
    let server = Server::tiny(NARROW);
    assert_only_a_pause(&server, "pager", |_| {
        signal(server.pager_pid(), Signal::SIGKILL)
    });
}

#[test]
fn a_frozen_pager_is_replaced_when_a_new_worker_needs_it() {
    let server = Server::tiny(NARROW);
    let pager = server.pager_pid();
    assert_only_a_pause(&server, "pager", |worker| {
        signal(pager, Signal::SIGSTOP);
        signal(worker, Signal::SIGKILL);
    });
    assert!(!is_running(pager));
}

#[test]
fn a_separate_pager_is_waited_for() {
    let sandbox = Sandbox::with(&tiny());
    let start = || sandbox.pager("-host-mem 1G");
    let mut pager = start();
    let server = sandbox.serve(&format!("-load tiny -pager pager.sock {NARROW}"));
    assert_only_a_pause(&server, "pager", |_| {
        signal(pager.pid(), Signal::SIGKILL);
        server.process.wait_for_log("lost its pager");
        pager = start();
    });
}

#[test]
fn without_its_pager_a_server_says_so_and_recovers_unasked() {
    let sandbox = Sandbox::with(&tiny());
    let start = || sandbox.pager("-host-mem 1G");
    let pager = start();
    let server = sandbox.serve("-load tiny -pager pager.sock -stall-timeout 2s");
    drop(pager);
    server
        .post(&greedy("The", 2))
        .error(503, &["jitllmd pager -socket"]);
    server.get("/health").error(503, &["pager"]);
    let _pager = start();
    wait_for(|| server.get("/health").status, |status| *status == 200);
    server.generate(&greedy("The", 2));
}

#[test]
fn a_new_pager_is_not_filled_while_a_frozen_worker_holds_the_old_frames() {
    let server = Server::tiny("");
    server.sandbox.add("other", &deep());
    let frozen = server.worker_pid();
    let pager = server.pager_pid();
    let _frozen = Frozen::new(frozen);
    signal(pager, Signal::SIGKILL);
    server.generate(&to("other", &greedy("The", 2)));
    assert!(!is_running(frozen));
}

/// Returns when the next worker is ready.
fn kill_worker(server: &Server) {
    let pid = server.worker_pid();
    signal(pid, Signal::SIGKILL);
    wait_for(
        || server.stats()["worker_pid"].take(),
        |now| !now.is_null() && *now != pid,
    );
}

#[test]
fn a_request_that_keeps_killing_workers_fails_alone() {
    let server = Server::tiny("-max-batch-tokens 4");
    let mates = [seeded(ids(1, 9), 2000), greedy(ids(2, 2000), 3)];
    let expected = mates
        .each_ref()
        .map(|body| bits(&server.sandbox.serve("").generate(body)));
    let frozen = Frozen::new(server.worker_pid());
    let poison = server.send_until("poison", &greedy(ids(3, 100_000), 1), "queued");
    let calls = [0, 1].map(|index| server.send_until(&index.to_string(), &mates[index], "queued"));
    drop(frozen);
    let mut deaths = 0;
    while !wait_for(
        || server.held("poison"),
        |held| held.is_null() || held["stage"] == "prefill",
    )
    .is_null()
    {
        kill_worker(&server);
        deaths += 1;
    }
    poison
        .reply()
        .error(500, &["this request", "alone", "SIGKILL"]);
    assert_eq!(
        (deaths, calls.map(|call| bits(&call.reply().ok()))),
        (4, expected)
    );
    server.get("/health?model=tiny").ok();
}

#[test]
fn a_crash_loop_backs_off_and_shows_until_a_request_succeeds() {
    let server = Server::tiny("");
    for _ in 0..5 {
        kill_worker(&server);
    }
    server
        .get("/health?model=tiny")
        .error(503, &["crash loop", "SIGKILL"]);
    assert_contains(&server.cli("models").ok(), &["crash loop"]);
    assert_contains(
        &server.process.stderr(),
        &["starts now", "in 125ms", "in 500ms"],
    );
    server.generate(&greedy("The", 2));
    wait_for(
        || server.get("/health?model=tiny").status,
        |status| *status == 200,
    );
}

#[test]
fn a_request_never_goes_on_with_other_weights() {
    let server = Server::tiny("");
    let before = bits(&server.generate(&greedy("The", 8)));
    let running = server.send_until("running", &endless(), "decode");
    server.sandbox.add("tiny", &TinyModel { seed: 1, ..tiny() });
    assert_eq!(bits(&server.generate(&greedy("The", 8))), before);
    signal(server.worker_pid(), Signal::SIGKILL);
    running.reply().error(500, &["tiny.jlm", "replaced"]);
    assert_ne!(bits(&server.generate(&greedy("The", 8))), before);
}

#[test]
fn a_damaged_expert_fails_only_the_requests_that_are_routed_to_it() {
    let sandbox = Sandbox::with(&TinyModel {
        experts: Some((16, 2)),
        ffn_width: 512,
        ..tiny()
    });
    let server = sandbox.serve(&format!(
        "-load tiny -no-prefix-cache -maxmem {}",
        sandbox.info("tiny", "least_bytes")
    ));
    let bodies: Vec<_> = (0..60).map(|seed| greedy(ids(seed, 1), 1)).collect();
    let expected = server.burst(&bodies);
    let worker = server.worker_pid();
    let file = fs::File::options()
        .write(true)
        .open(sandbox.path("models/tiny.jlm"))
        .unwrap();
    file.write_all_at(&[1; 64], file.metadata().unwrap().len() / 4)
        .unwrap();
    let frozen = Frozen::new(worker);
    let calls: Vec<_> = (0..)
        .zip(&bodies)
        .map(|(id, body)| server.send_until(&id.to_string(), body, "queued"))
        .collect();
    drop(frozen);
    for (reply, expected) in calls.into_iter().map(Call::reply).zip(&expected) {
        match reply.status {
            200 => assert_eq!(bits(&reply.ok()), bits(expected)),
            _ => _ = reply.error(500, &["tiny.jlm", "checksum"]),
        }
    }
    let stats = server.idle_stats();
    assert!(
        (1.0..30.0).contains(&number(&stats["requests_failed"])) && stats["worker_pid"] == worker,
        "{stats}"
    );
}

#[test]
fn logits_that_are_not_finite_spoil_neither_batch_mates_nor_later_users_of_the_pages() {
    let sandbox = Sandbox::new();
    let mut gguf = tiny().gguf();
    gguf.tensors[0].bytes[259 * 4 * tiny().width..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    gguf.write(&sandbox.path("tiny.gguf"));
    sandbox.run("jitllm convert tiny.gguf models/tiny.jlm").ok();
    let bodies = [3, 20, 45].map(|len| greedy(ids(1, len), 8));
    for flags in ["-devices cpu", "-devices vulkan:0"] {
        let serve = || {
            sandbox.with_adapters(1).serve(&format!(
                "-load tiny {flags} -kv-mem {}",
                sandbox.kv_bytes(160)
            ))
        };
        let server = serve();
        let clean = serve();
        for body in &bodies {
            let frozen = Frozen::new(server.worker_pid());
            let bad = server.send_until(
                "bad",
                &greedy([ids(1, 5), vec![259; 120]].concat(), 8),
                "queued",
            );
            let mate = server.send_until("mate", body, "queued");
            drop(frozen);
            bad.reply().error(500, &["NaN"]);
            for reply in [mate.reply().ok(), server.generate(body)] {
                assert_eq!(text(&reply), text(&clean.generate(body)), "{flags}");
            }
        }
    }
}

#[test]
fn a_short_soak_finds_nothing() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sandbox = Sandbox::with(&deep());
    let mut soak = sandbox.command("env PYTHONDONTWRITEBYTECODE=1");
    soak.arg(python_program("python"))
        .arg(root.join("../scripts/soak"));
    soak.arg("models/tiny.jlm")
        .arg(root.join("reference/granite-moe"));
    let output = soak
        .args(["--seconds", "25", "--seed", "1", "--ours"])
        .arg(programs_folder())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[test]
fn a_hung_pager_is_replaced_while_nothing_needs_it() {
    let server = Sandbox::with(&tiny()).serve("-stall-timeout 2s");
    let pager = server.pager_pid();
    let _frozen = Frozen::new(pager);
    server.process.wait_for_log("has not answered for 1.5s");
    wait_for(|| is_running(pager), |is_running| !is_running);
    server.generate(&greedy("The", 2));
    let metrics = server.get("/metrics").text();
    assert!(!metrics.contains("jitllm_pager_hangs_total 0"), "{metrics}");
}

#[test]
fn a_separate_pager_that_hangs_shows_until_it_answers() {
    let sandbox = Sandbox::with(&tiny());
    let pager = sandbox.pager("-host-mem 1G");
    let server = sandbox.serve("-load tiny -pager pager.sock -stall-timeout 2s");
    let frozen = Frozen::new(pager.pid());
    server.process.wait_for_log("has not answered for 1.5s");
    let health = server.get("/health?model=tiny");
    health.error(503, &["pager.sock hangs", "restart it"]);
    assert_contains(&server.get("/metrics").text(), &["jitllm_pager_up 0"]);
    drop(frozen);
    wait_for(|| server.get("/health").status, |status| *status == 200);
    assert_contains(&server.get("/metrics").text(), &["jitllm_pager_up 1"]);
}
