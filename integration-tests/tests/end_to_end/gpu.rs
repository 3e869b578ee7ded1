//! Layers on a device compute what the CPU does, with the CPU's features.

use crate::harness::*;

pub fn model() -> TinyModel {
    TinyModel {
        layers: 4,
        context: 8192,
        ..tiny()
    }
}

/// Whole on a device, split with the host, over two devices, and over all three.
fn placements(layers: u64) -> [(String, (u64, u64)); 4] {
    let half = layers / 2;
    [
        ("-devices vulkan:0".into(), (layers, 0)),
        (
            format!("-devices vulkan:0 -gpu-layers {half}"),
            (half, layers - half),
        ),
        ("-devices vulkan:0,vulkan:1".into(), (layers, 0)),
        (
            format!("-devices vulkan:1,vulkan:0 -gpu-layers {}", layers - 1),
            (layers - 1, 1),
        ),
    ]
}

pub fn check_placements(sandbox: &Sandbox, bodies: &[Value], tolerance: f64) {
    let layers = sandbox.info("tiny", "blocks");
    let sandbox = sandbox.with_adapters(2);
    let on_cpu = sandbox.serve("-devices cpu");
    for (flags, expected) in placements(layers) {
        let server = sandbox.serve(&format!("-load tiny {flags}"));
        let differences = bodies
            .iter()
            .map(|body| server.difference_from(body, &on_cpu.generate(body)));
        let largest = differences.reduce(f64::max).unwrap();
        println!("{flags}: log-probabilities differ by at most {largest:.4}");
        assert!(largest <= tolerance, "{flags}: {largest}");
        assert_eq!(
            layer_split(&server.generate(&greedy("One", 1))["jitllm"]),
            expected
        );
        let stats = server.stats();
        assert_eq!(
            list(&stats["devices"]).len(),
            flags.matches("vulkan").count()
        );
        assert!(stats["device_fallbacks"] == 0 && number(&stats["device_read_backs"]) > 0.0);
    }
}

#[test]
fn a_dense_model_agrees_with_the_cpu_wherever_its_layers_are() {
    check_placements(
        &Sandbox::with(&model()),
        &[greedy(ids(1, 70), 12), greedy(ids(2, 300), 4)],
        0.02,
    );
}

#[test]
fn a_quantised_mixture_of_experts_does_too() {
    let moe = TinyModel {
        experts: Some((6, 2)),
        ffn_width: 96,
        weights: WeightType::Q8_0,
        tied: true,
        ..model()
    };
    check_placements(&Sandbox::with(&moe), &[greedy(ids(3, 40), 12)], 0.2);
}

#[test]
fn a_warm_step_has_one_submission_and_one_read_back_for_each_device_and_allocates_nothing() {
    let sandbox = Sandbox::with(&model()).with_adapters(2);
    for (flags, devices) in [
        ("-devices vulkan:0", 1.0),
        ("-devices vulkan:0,vulkan:1 -gpu-layers 3", 2.0),
    ] {
        let server = sandbox.serve(&format!("-load tiny -speculate off {flags}"));
        let before = server.idle_stats();
        // Prompt chunks, joint steps, a KV block copied for its prefix, and sampling.
        server.burst(&[
            greedy(ids(1, 300), 9),
            seeded(ids(2, 5), 20),
            greedy(ids(1, 50), 3),
        ]);
        assert_eq!(restored(&server.generate(&greedy(ids(1, 45), 2))), 44);
        let after = server.idle_stats();
        let added = |name: &str| number(&after[name]) - number(&before[name]);
        assert!(added("steps") >= 20.0 && added("joint_steps") > 0.0);
        assert_eq!(
            [added("device_submissions"), added("device_read_backs")],
            [devices * added("steps"); 2]
        );
        assert_eq!(added("device_allocations"), 0.0);
    }
}

#[test]
fn preemption_and_the_disk_cache_work_across_host_and_device() {
    let sandbox = Sandbox::with(&model()).with_adapters(1);
    let bodies = [greedy(ids(1, 60), 60), greedy(ids(2, 60), 60)];
    let on_cpu = sandbox.serve("-devices cpu -kv-cache cache");
    let expected = bodies.each_ref().map(|body| on_cpu.generate(body));
    on_cpu.stop();

    let flags = format!(
        "-load tiny -devices vulkan:0 -gpu-layers 3 -kv-cache cache -kv-mem {}",
        sandbox.kv_bytes(192)
    );
    let server = sandbox.serve(&flags);
    for (reply, expected) in server.burst(&bodies).iter().zip(&expected) {
        assert_eq!(
            restored(reply),
            0,
            "the CPU's KV blocks are from another arithmetic"
        );
        assert_eq!(text(reply), text(expected));
    }
    assert!(number(&server.stats()["preemptions"]) > 0.0);
    server.stop();
    let again = sandbox.serve(&flags).generate(&bodies[0]);
    assert_eq!((restored(&again), text(&again)), (59, text(&expected[0])));
}

#[test]
fn the_pool_grows_on_the_device_and_takes_room_from_layers_if_it_must() {
    let sandbox = Sandbox::with(&TinyModel {
        heads: 2,
        kv_heads: 2,
        head_size: 32,
        ..model()
    })
    .with_adapters(1);
    let body = greedy(ids(1, 4200), 3);
    let flags = "-load tiny -max-batch 1";
    let expected = sandbox.serve(flags).generate(&body);
    let roomy = sandbox.serve(&format!("{flags} -devices vulkan:0"));
    let held = || number(&roomy.stats()["devices"][0]["bytes"]);
    let at_first = held();
    assert!(roomy.difference_from(&body, &expected) < 0.02);
    assert!(held() > at_first && layer_split(&roomy.stats()) == (4, 0));

    let tight = sandbox.serve(&format!("{flags} -devices vulkan:0={at_first}"));
    assert_eq!(layer_split(&tight.stats()), (4, 0));
    assert!(tight.difference_from(&body, &expected) < 0.02);
    let stats = tight.stats();
    assert!(
        layer_split(&stats).1 > 0 && number(&stats["devices"][0]["bytes"]) <= at_first,
        "{stats}"
    );
    assert_contains(
        string(&stats["placement_note"]),
        &["KV for 8192 tokens", "-devices"],
    );
}

#[test]
fn weights_reach_the_device_through_a_small_budget_and_leave_the_frames() {
    let sandbox = Sandbox::with(&deep()).with_adapters(1);
    let body = greedy(ids(1, 20), 5);
    let weights = sandbox.info("tiny", "weight_bytes");
    let expected = sandbox.serve("").generate(&body);
    for flags in [String::new(), format!("-maxmem {}", weights / 4)] {
        let server = sandbox.serve(&format!("-load tiny -devices vulkan:0 {flags}"));
        assert!(server.difference_from(&body, &expected) < 0.02);
        wait_for(|| server.frame_bytes(), |bytes| *bytes < weights / 3);
        assert_eq!(server.stats()["fits"], true);
    }
}

#[test]
fn the_local_verbs_use_a_device_too() {
    let sandbox = Sandbox::with(&model()).with_adapters(1);
    let run = |flags: &str| {
        sandbox
            .run(&format!("jitllm run -json {flags} models/tiny.jlm One"))
            .json()
    };
    let on_device = run("-devices vulkan:0 -gpu-layers 3");
    assert_eq!(
        (layer_split(&on_device["jitllm"]), &on_device["tokens"]),
        ((3, 1), &run("")["tokens"])
    );

    let bench = sandbox
        .run("jitllm bench -json -devices vulkan:0 -p 40 -n 4 -r 1 models/tiny.jlm")
        .json();
    assert!(
        number(&bench["bandwidth_share"]) > 0.0
            && number(&bench["decode"]["kernel_ms"]["attention"]) > 0.0
    );
    assert_eq!(bench["adapters"][0]["kind"], "software");

    std::fs::write(
        sandbox.path("text"),
        "One day there was a little girl. ".repeat(40),
    )
    .unwrap();
    let perplexity = |flags: &str| {
        number(
            &sandbox
                .run(&format!(
                    "jitllm perplexity -json -context 160 {flags} models/tiny.jlm text"
                ))
                .json()["perplexity"],
        )
    };
    assert!((perplexity("-devices vulkan:0") / perplexity("") - 1.0).abs() < 0.005);
}
