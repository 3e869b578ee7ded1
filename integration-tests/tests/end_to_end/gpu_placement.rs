//! Layers move between the host and devices: when asked, to make room, and after a failure.

use crate::gpu::model;
use crate::harness::*;

fn sandbox() -> Sandbox {
    Sandbox::with(&model()).with_adapters(2)
}

#[test]
fn a_stream_goes_on_with_its_kv_through_moves_each_way() {
    let sandbox = Sandbox::with(&TinyModel {
        layers: 4,
        ..tiny()
    })
    .with_adapters(2);
    let server = sandbox.serve("-load tiny -devices vulkan:0");
    let body = greedy(ids(1, 70), 200_000);
    let mut stream = server.send("moving", &streamed(&body)).reply();
    for (flags, expected) in [
        ("-devices vulkan:0 -gpu-layers 1", (1, 3)),
        ("-devices vulkan:1,vulkan:0", (4, 0)),
        ("-devices cpu", (0, 4)),
        ("-devices vulkan:0 -gpu-layers 2", (2, 2)),
        ("-devices cpu", (0, 4)),
    ] {
        let generated = || number(&server.held("moving")["generated_tokens"]);
        let before = generated();
        wait_for(generated, |now| *now > before + 2.0);
        assert_eq!(
            layer_split(
                &server
                    .cli(&format!("place -model tiny {flags} -json"))
                    .json()["models"][0]
            ),
            expected
        );
    }
    let generated = number(&server.held("moving")["generated_tokens"]) as usize;
    let so_far = stream.completion_so_far(ids(1, 70), generated + 5);
    let stats = server.stats();
    assert!(
        stats["preemptions"] == 0 && stats["tokens_prefilled"] == 70,
        "its KV must move, not be computed again"
    );
    drop(stream);

    // Wrong KV would give other log-probabilities from the move on.
    let on_cpu = server.sandbox.serve("-state other");
    assert!(on_cpu.difference_from(&body, &so_far) < 0.02);
    // Nothing that a device computed is reused on the CPU.
    let short = greedy(ids(1, 70), 10);
    assert_eq!(
        bits(&server.generate(&short)),
        bits(&on_cpu.generate(&short))
    );
}

#[test]
fn a_reply_says_that_its_layers_moved() {
    let server = Sandbox::with(&TinyModel {
        layers: 4,
        ..tiny()
    })
    .with_adapters(1)
    .serve("-load tiny -devices vulkan:0 -gpu-layers 1");
    let call = server.send_until("moving", &greedy("One", 600), "decode");
    let frozen = Frozen::new(server.worker_pid());
    let place = server.cli("place -model tiny -gpu-layers 2");
    server.wait_for_saved_placement();
    drop(frozen);
    assert_contains(
        &place.ok(),
        &["2 block(s) on cpu", "2 block(s) on vulkan:0"],
    );
    let timings = &call.reply().ok()["jitllm"];
    assert_eq!(layer_split(timings), (2, 2));
    assert_contains(string(&timings["warnings"][0]), &["blocks moved"]);
}

#[test]
fn what_place_sets_is_checked_and_outlasts_a_restart() {
    let sandbox = sandbox();
    let server = sandbox.serve("-load tiny");
    assert_contains(
        &server.cli("models").ok(),
        &[
            "4 block(s) on cpu",
            "software driver",
            "name it in -devices",
        ],
    );
    server
        .cli("place -model tiny -devices vulkan:7")
        .fails(1, &["no vulkan:7", "vulkan:1"]);
    server
        .cli("place -model tiny -devices cpu -gpu-layers 2")
        .fails(1, &["-gpu-layers is 2"]);
    server
        .cli("place -model tiny -devices cuda:0")
        .fails(2, &["vulkan:0"]);
    let tried = server
        .cli("place -model tiny -devices vulkan:1 -gpu-layers 3 -dry-run -json")
        .json();
    assert_eq!(
        (
            layer_split(&tried["predictions"][0]),
            layer_split(&server.stats())
        ),
        ((3, 1), (0, 4))
    );

    server
        .cli("place -model tiny -devices vulkan:1 -gpu-layers 3")
        .ok();
    let devices = server.cli("devices -json").json();
    assert_eq!(
        devices["devices"][2]["held_bytes"],
        server.stats()["devices"][0]["bytes"]
    );
    assert_eq!(devices["devices"][1]["held_bytes"], 0);
    server.stop();
    assert_eq!(layer_split(&sandbox.serve("-load tiny").stats()), (3, 1));
    assert_eq!(
        layer_split(&sandbox.serve("-load tiny -devices cpu").stats()),
        (0, 4),
        "the flags are the later word"
    );
}

/// With a second model, `other`, and a budget that holds one of the two.
fn crowded(flags: &str) -> Server {
    let sandbox = sandbox();
    sandbox.add("other", &TinyModel { seed: 1, ..model() });
    let bytes =
        sandbox.serve("-load tiny -devices vulkan:0").stats()["devices"][0]["bytes"].clone();
    sandbox.serve(&format!("-devices vulkan:0={bytes} {flags}"))
}

fn on_gpu(server: &Server) -> [u64; 2] {
    ["tiny", "other"].map(|id| layer_split(&server.stats_of(id)).0)
}

#[test]
fn an_idle_model_gives_way_to_a_busy_one_and_returns_when_there_is_room() {
    let server = crowded("-load tiny");
    let ask = |id| layer_split(&server.generate(&to(id, &greedy("One", 2)))["jitllm"]).0;
    for id in ["other", "tiny", "other"] {
        // Work lingers for a moment after it ends.
        wait_for(|| ask(id), |layers| *layers == 4);
        wait_for(
            || on_gpu(&server),
            |now| *now == if id == "tiny" { [4, 0] } else { [0, 4] },
        );
    }
    assert_contains(
        &server.cli("models").ok(),
        &["tiny: 4 blocks", "unload other models"],
    );

    let busy = server.send_until("busy", &to("other", &endless()), "decode");
    assert_eq!(ask("tiny"), 0, "a busy model keeps what it has");
    drop(busy);
    server.cli("models -unload other").ok();
    wait_for(
        || layer_split(&server.stats_of("tiny")),
        |now| *now == (4, 0),
    );
}

#[test]
fn a_pinned_model_stays_and_require_gpu_refuses_the_host() {
    let server = crowded("-require-gpu");
    server.cli("models -load tiny -pin").ok();
    server
        .post(&to("other", &greedy("One", 2)))
        .error(503, &["-require-gpu", "vulkan:0 has 0"]);
    server
        .cli("place -model tiny -devices cpu")
        .fails(1, &["-require-gpu"]);
    server
        .cli("models -load tiny -pin -devices vulkan:0=1M")
        .fails(1, &["-require-gpu"]);
    assert_eq!(layer_split(&server.stats_of("tiny")), (4, 0));

    server.cli("models -load tiny").ok();
    for id in ["other", "tiny", "other"] {
        assert_eq!(
            layer_split(&server.generate(&to(id, &greedy("One", 2)))["jitllm"]),
            (4, 0)
        );
    }
}

#[test]
fn rebalancing_gives_the_device_to_the_model_in_demand() {
    let server = crowded("-load tiny");
    server.generate(&greedy("One", 300));
    wait_for(
        || layer_split(&server.generate(&to("other", &greedy("One", 1)))["jitllm"]).0,
        |layers| *layers == 4,
    );
    let busy = server.send_until("busy", &to("other", &endless()), "decode");
    let demand = || {
        let places = server.get("/jitllm/v1/place").ok();
        let of = |index: usize| number(&places["models"][index]["recent_demand_seconds"]);
        of(1) - of(0)
    };
    let rivals = [(); 8].map(|()| server.send("rival", &endless()));
    wait_for(demand, |lead| *lead > 2.0);
    assert_eq!(on_gpu(&server), [0, 4]);
    server.cli("place -rebalance").ok();
    wait_for(|| on_gpu(&server), |now| *now == [4, 0]);
    drop((busy, rivals));
}

#[test]
fn auto_takes_a_card_and_requests_go_on_when_it_is_lost() {
    let sandbox = Sandbox::with(&model()).with_card();
    let body = greedy(ids(1, 40), 400);
    let expected = sandbox.serve("-devices cpu").generate(&body);
    let [server, strict] =
        ["", "-require-gpu"].map(|flags| sandbox.serve(&format!("-load tiny {flags}")));
    let call = server.send_until("running", &body, "decode");
    std::fs::write(sandbox.path("lost"), "").unwrap();
    let reply = call.reply().ok();
    assert_eq!(
        (&text(&reply)[..50], layer_split(&reply["jitllm"])),
        (&text(&expected)[..50], (0, 4))
    );
    assert_eq!(reply["usage"]["completion_tokens"], 400);
    assert_contains(
        string(&reply["jitllm"]["warnings"][0]),
        &["4 were on a GPU at its start"],
    );
    assert_eq!(server.stats()["device_fallbacks"], 1);
    assert_contains(
        &server.cli("models").ok(),
        &["vulkan:0 failed: it was lost", "place -rebalance"],
    );
    server.process.wait_for_log("vulkan:0 failed");
    strict
        .post(&body)
        .error(503, &["-require-gpu", "vulkan:0 failed"]);

    std::fs::remove_file(sandbox.path("lost")).unwrap();
    server.cli("place -rebalance").ok();
    assert_eq!(layer_split(&server.stats()), (4, 0));
}

#[test]
fn the_drill_loses_a_device_too() {
    let server = sandbox()
        .env("JITLLM_GPU_FAULT", "lose=12")
        .serve("-load tiny -devices vulkan:0");
    assert_eq!(
        layer_split(&server.generate(&greedy("One", 30))["jitllm"]),
        (0, 4)
    );
    assert_contains(string(&server.stats()["placement_note"]), &["it was lost"]);
}

#[test]
fn a_device_that_runs_out_of_memory_keeps_the_layers_that_fit() {
    let sandbox = Sandbox::with(&TinyModel {
        width: 256,
        ffn_width: 2048,
        ..deep()
    })
    .with_card();
    let body = greedy(ids(1, 20), 5);
    let flags = "-load tiny -max-batch 1 -max-batch-tokens 32";
    let expected = sandbox.serve("-devices cpu").generate(&body);
    let most = sandbox.info("tiny", "weight_bytes") / 4 * 3;
    for (variable, value) in [
        ("CARD_BYTES", most.to_string()),
        ("JITLLM_GPU_FAULT", format!("memory={most}")),
    ] {
        let server = sandbox.env(variable, &value).serve(flags);
        let stats = server.stats();
        assert!((1..12).contains(&layer_split(&stats).0), "{stats}");
        assert_contains(string(&stats["placement_note"]), &["ran out of memory"]);
        assert!(server.difference_from(&body, &expected) < 0.02);
    }
}

#[test]
fn an_idle_pinned_model_gives_up_the_room_that_its_cache_took() {
    let sandbox = Sandbox::with(&model()).with_card();
    sandbox.add("other", &TinyModel { seed: 1, ..model() });
    let held = |server: &Server| number(&server.stats_of("tiny")["devices"][0]["bytes"]);
    let least = held(&sandbox.serve("-load tiny"));
    let server = sandbox.serve(&format!("-devices vulkan:0={}", 2.0 * least));
    server.cli("models -load tiny -pin").ok();
    (0..40).for_each(|seed| _ = server.generate(&greedy(ids(seed, 100), 1)));
    assert!(held(&server) > least);
    wait_for(
        || layer_split(&server.generate(&to("other", &greedy("One", 1)))["jitllm"]).0,
        |layers| *layers == 4,
    );
    assert_eq!((on_gpu(&server), held(&server)), ([4, 4], least));
}

#[test]
fn a_missing_gpu_is_explained_and_with_require_gpu_is_an_error() {
    let sandbox = Sandbox::with(&model());
    let server = sandbox.serve("-load tiny -devices vulkan:0");
    assert_eq!(
        layer_split(&server.generate(&greedy("One", 1))["jitllm"]),
        (0, 4)
    );
    server.process.wait_for_log("there is no vulkan:0");
    sandbox
        .try_serve("-load tiny -require-gpu")
        .fails(1, &["-require-gpu is set", "GPU"]);
    sandbox
        .try_serve("-devices cpu -require-gpu")
        .fails(2, &["-require-gpu", "cpu"]);
    sandbox.run("jitllm doctor -require-gpu").fails(1, &["GPU"]);

    let doctor = sandbox
        .with_adapters(1)
        .run("jitllm doctor -devices vulkan:0=1M models/tiny.jlm")
        .json();
    assert_eq!(
        (&doctor["problems"][0]["code"], &doctor["devices"][1]["id"]),
        (&json!("blocks_on_host"), &json!("vulkan:0"))
    );
}
