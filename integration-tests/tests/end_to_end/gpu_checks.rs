//! The first-use check of a device's kernels, and the report that `bench` writes.

use std::fs;

use crate::gpu::model;
use crate::harness::*;

const DOCTOR: &str = "jitllm doctor -devices vulkan:0";
/// A variant with this share of the best rate may be chosen in its place.
const TIE: f64 = 0.95;

fn trial<'a>(checks: &'a Value, kernel: &str, variant: &str) -> &'a Value {
    let mut trials = list(&checks["trials"]).iter();
    let found = trials.find(|trial| trial["kernel"] == kernel && trial["variant"] == variant);
    found.unwrap_or_else(|| panic!("no {kernel}:{variant} in {checks}"))
}

#[test]
fn the_fastest_right_variants_are_chosen_once_and_saved() {
    let sandbox = Sandbox::with(&model()).with_adapters(1);
    let sandbox = sandbox.env("XDG_CACHE_HOME", sandbox.path("cache").to_str().unwrap());
    let checks = || sandbox.run(DOCTOR).json()["gpu_kernels"]["vulkan:0"].take();
    let first = checks();
    for kernel in ["reduce", "matvec", "matmul", "attention"] {
        let rate = |trial: &Value| number(&trial["gflop_per_second"]);
        let chosen = rate(trial(&first, kernel, string(&first["chosen"][kernel])));
        for other in list(&first["trials"])
            .iter()
            .filter(|one| one["kernel"] == kernel)
        {
            assert!(
                other["problem"].is_null() && TIE * rate(other) <= chosen,
                "{first}"
            );
        }
    }
    assert_eq!(checks(), first, "times that are taken again would differ");

    // As a process leaves it that the driver has ended twice during the last matmul's trial.
    let mut files = fs::read_dir(sandbox.path("cache/jitllm/gpu")).unwrap();
    let file = files.next().unwrap().unwrap().path();
    let mut trials = list(&first["trials"]).to_vec();
    trials.retain(|trial| trial["variant"] != "f16");
    let interrupted = json!({"device": "", "trials": trials, "attempts": 2, "seconds": 1});
    fs::write(&file, interrupted.to_string()).unwrap();
    let after = checks();
    assert_contains(
        string(&trial(&after, "matmul", "f16")["problem"]),
        &["process ended"],
    );
    assert_eq!(after["chosen"]["matmul"], "plain");

    fs::write(&file, "{\"trials\": [").unwrap();
    assert!(trial(&checks(), "matmul", "f16")["problem"].is_null());
}

#[test]
fn a_variant_with_a_planted_error_is_dropped_and_the_answers_stay_right() {
    let sandbox = Sandbox::with(&TinyModel {
        weights: WeightType::F16,
        ..model()
    });
    let body = greedy(ids(1, 70), 4);
    let expected = sandbox.serve("").generate(&body);
    let sandbox = sandbox
        .with_adapters(1)
        .env("JITLLM_GPU_FEATURES", "+f16,+subgroups")
        .env(
            "JITLLM_GPU_FAULT",
            "wrong=matmul:f16,wrong=reduce:subgroups",
        );
    let report = sandbox.run(DOCTOR).json();
    let chosen = &report["gpu_kernels"]["vulkan:0"]["chosen"];
    assert!(
        chosen["matmul"] == "plain" && chosen["reduce"] == "plain",
        "{report}"
    );
    let problems = list(&report["problems"]).iter();
    assert_eq!(
        problems
            .filter(|one| one["code"] == "gpu_kernel_dropped")
            .count(),
        2
    );

    let server = sandbox.serve("-load tiny -devices vulkan:0 -require-gpu");
    assert!(server.difference_from(&body, &expected) < 0.02);
    server
        .process
        .wait_for_log("drops the f16 variant of its matmul kernel, as its results are off");
}

#[test]
fn a_device_without_a_right_variant_is_not_used_and_bench_reports_it() {
    let sandbox = Sandbox::with(&model())
        .with_adapters(1)
        .env("JITLLM_GPU_FEATURES", "-f16,-subgroups")
        .env("JITLLM_GPU_FAULT", "wrong=attention:plain");
    let stats = sandbox.serve("-load tiny -devices vulkan:0").stats();
    assert_eq!(layer_split(&stats), (0, 4));
    assert_contains(
        string(&stats["placement_note"]),
        &["its plain attention kernel does not pass"],
    );

    sandbox
        .run("jitllm bench -devices vulkan:0 -p 40 -n 2 -r 1 -report models/tiny.jlm")
        .ok();
    let report = fs::read(sandbox.path("jitllm-report.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_contains(string(&report["adapters"][0]["driver"]), &["Mesa"]);
    let checks = &report["gpu_kernels"]["vulkan:0"];
    assert!(number(&trial(checks, "attention", "plain")["error"]) > 0.1);
    assert_eq!(checks["chosen"]["matmul"], "plain");
    assert!(number(&report["prefill"]["kernel_ms"]["gate_up"]) > 0.0);
}

#[test]
fn a_report_never_overwrites_a_model_and_tells_of_a_failed_benchmark() {
    let sandbox = Sandbox::with(&model());
    sandbox
        .run("jitllm bench models/tiny.jlm -report models/tiny.jlm")
        .fails(2, &["would overwrite"]);
    sandbox
        .run("jitllm bench models/tiny.jlm -report absent/report.json")
        .fails(1, &["cannot write absent/report.json"]);
    sandbox
        .run("jitllm bench models/tiny.jlm -require-gpu -report report.json")
        .fails(1, &["no GPU was found"]);
    let report = fs::read_to_string(sandbox.path("report.json")).unwrap();
    assert_contains(&report, &["\"error\"", "\"cpu_tier\""]);
}

#[test]
fn cooperative_matrices_pass_the_check_and_agree_with_the_cpu() {
    let sandbox = Sandbox::with(&TinyModel {
        weights: WeightType::Q8_0,
        ffn_width: 96,
        ..model()
    });
    let Some(on_gpu) = sandbox.with_coop_adapter() else {
        return;
    };
    let chosen = &on_gpu.run(DOCTOR).json()["gpu_kernels"]["vulkan:0"]["chosen"];
    assert!(
        chosen["matmul"] == "coop" && chosen["attention"] == "coop",
        "{chosen}"
    );
    let body = greedy(ids(1, 300), 4);
    let expected = sandbox.serve("").generate(&body);
    let server = on_gpu.serve("-load tiny -devices vulkan:0 -require-gpu");
    let difference = server.difference_from(&body, &expected);
    assert!(difference < 0.2, "{difference}");
}
