//! The Arm programs, under QEMU, give the bits of this machine's. `scripts/test-arm` builds them.

use crate::harness::family::*;
use crate::harness::*;

/// Two of QEMU's CPUs, with the best tier of each.
const CPUS: [(&str, &str); 2] = [("neoverse-n1", "neon"), ("max", "i8mm")];

fn check(sandbox: &Sandbox, flags: &str, body: &Value, what: &str) {
    let programs = std::env::var("JITLLM_TEST_ARM_PROGRAMS").expect("a run by scripts/test-arm");
    let expected = bits(&sandbox.serve(flags).generate(body));
    for (cpu, tier) in CPUS {
        let emulated = sandbox
            .env("PATH", &programs)
            .env("QEMU_CPU", cpu)
            .env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu");
        let server = emulated.serve(&format!("-threads 2 -devices cpu {flags}"));
        assert!(bits(&server.generate(body)) == expected, "{what} on {tier}");
        let loaded = &server.get("/jitllm/v1/models").ok()["loaded"][0];
        assert_eq!(loaded["cpu_tier"], tier);
    }
}

#[test]
#[ignore = "scripts/test-arm runs it"]
fn for_every_weight_type() {
    for weights in WeightType::ALL {
        let sandbox = Sandbox::with(&TinyModel {
            weights,
            width: 256,
            ffn_width: 256,
            ..tiny()
        });
        check(&sandbox, "", &seeded(ids(1, 23), 8), &weights.to_string());
    }
}

#[test]
#[ignore = "scripts/test-arm runs it"]
fn for_every_kind_of_layer_with_paging_and_either_kv_type() {
    let families = [
        "qwen35-moe",
        "gemma4-edge",
        "gpt-oss",
        "deepseek-v3",
        "ministral3",
        "lfm2",
        "granite4",
    ];
    for (family, kv_type) in families
        .into_iter()
        .zip(["f16", "q8_0"].into_iter().cycle())
    {
        let sandbox = sandbox_of(family, json!({}));
        let least = sandbox.info("tiny", "least_bytes");
        let flags = format!("-kv-type {kv_type} -maxmem {least}");
        check(&sandbox, &flags, &seeded(tokens(1, 270), 8), family);
    }
}
