//! Routed experts on the host, while the rest of their layers runs on a device.

use crate::gpu::model;
use crate::harness::*;

/// Without f16, so that no rounding decides a router's near tie.
fn sandbox(model: &TinyModel) -> Sandbox {
    let sandbox = Sandbox::with(model).with_adapters(2);
    sandbox.env("JITLLM_GPU_FEATURES", "-f16")
}

fn mixture() -> TinyModel {
    TinyModel {
        experts: Some((16, 2)),
        ffn_width: 256,
        ..model()
    }
}

fn host_experts(place: &Value) -> u64 {
    number(&place["host_expert_blocks"]) as u64
}

#[test]
fn they_give_the_cpus_answer_whole_or_paged() {
    let sandbox = sandbox(&mixture());
    let body = greedy(ids(1, 70), 8);
    let expected = sandbox.serve("-devices cpu").generate(&body);
    let weights = sandbox.info("tiny", "weight_bytes");
    let mut held = Vec::new();
    for (flags, layers, experts) in [
        ("vulkan:0 -cpu-experts none".into(), (4, 0), 0),
        ("vulkan:0 -cpu-experts all -require-gpu".into(), (4, 0), 4),
        ("vulkan:0,vulkan:1 -cpu-experts 3".into(), (4, 0), 3),
        ("vulkan:0 -cpu-experts 2 -gpu-layers 3".into(), (3, 1), 1),
        (
            format!("vulkan:0 -cpu-experts all -maxmem {}", weights / 4),
            (4, 0),
            4,
        ),
    ] {
        let flags: String = flags;
        let server = sandbox.serve(&format!("-load tiny -devices {flags}"));
        let difference = server.difference_from(&body, &expected);
        assert!(difference < 0.02, "{flags}: {difference}");
        let stats = server.stats();
        assert_eq!(
            (layer_split(&stats), host_experts(&stats)),
            (layers, experts)
        );
        assert_eq!(
            host_experts(&server.generate(&greedy("One", 1))["jitllm"]),
            experts
        );
        assert_eq!(stats["fits"], !flags.contains("-maxmem"), "{flags}");
        held.push(number(&stats["devices"][0]["bytes"]) as u64);
    }
    assert!(held[0] - held[1] > weights * 3 / 4, "{held:?} of {weights}");
    // The first of two chunks ends with the host's experts, and has nothing more to time.
    let bench = "jitllm bench -devices vulkan:0 -cpu-experts all -p 520 -n 0 -r 1 models/tiny.jlm";
    sandbox.run(bench).ok();
}

#[test]
fn place_moves_them_under_a_running_stream_and_that_outlasts_a_restart() {
    let sandbox = sandbox(&mixture());
    let flags = "-load tiny -devices vulkan:0";
    let server = sandbox.serve(flags);
    let body = greedy(ids(1, 20), 8000);
    let mut stream = server.send("moving", &streamed(&body)).reply();
    let generated = || number(&server.held("moving")["generated_tokens"]);
    for (setting, expected) in [("all", 4), ("1", 1), ("none", 0), ("3", 3)] {
        let before = generated();
        wait_for(generated, |now| *now > before + 2.0);
        let place = server.cli(&format!("place -model tiny -cpu-experts {setting} -json"));
        assert_eq!(host_experts(&place.json()["models"][0]), expected);
    }
    let so_far = stream.completion_so_far(ids(1, 20), generated() as usize + 5);
    assert_eq!(server.stats()["tokens_prefilled"], 20);
    drop(stream);
    let on_cpu = sandbox.serve("-devices cpu -state other");
    assert!(on_cpu.difference_from(&body, &so_far) < 0.02);

    server
        .cli("place -model tiny -cpu-experts some")
        .fails(2, &["auto, all, none or a number"]);
    server.stop();
    let again = sandbox.serve(flags);
    assert_contains(
        &again.cli("models").ok(),
        &["the experts of 3 block(s) on cpu"],
    );
}

#[test]
fn auto_leaves_experts_on_the_host_when_the_device_is_too_small() {
    // The rest of a layer must be more than the host reads during a round trip.
    let sandbox = sandbox(&TinyModel {
        width: 512,
        heads: 8,
        kv_heads: 8,
        head_size: 64,
        context: 256,
        experts: Some((8, 1)),
        ffn_width: 512,
        ..model()
    });
    let fit = |flags: &str| {
        let doctor = format!("jitllm doctor -devices vulkan:0{flags} models/tiny.jlm");
        sandbox.run(&doctor).json()["model"].take()
    };
    let room = number(&fit(" -cpu-experts 3")["devices"][0]["bytes"]);
    let auto = fit(&format!("={room}"));
    assert_eq!((layer_split(&auto), host_experts(&auto)), ((4, 0), 3));
    let by_layers = fit(&format!("={room} -cpu-experts none"));
    assert_eq!(
        (layer_split(&by_layers), host_experts(&by_layers)),
        ((1, 3), 0)
    );

    let stats = sandbox
        .serve(&format!("-load tiny -devices vulkan:0={room}"))
        .stats();
    assert_eq!((layer_split(&stats), host_experts(&stats)), ((4, 0), 3));
}
