//! `-kv-type q8_0`: what it saves, what it changes, and what it must not.

use std::fs;

use crate::families::scores;
use crate::harness::family::*;
use crate::harness::*;

const QUANTISED: &str = "-kv-type q8_0";
const PROMPT: usize = 300;

/// The bytes of all entries in the disk cache.
fn cache_bytes(sandbox: &Sandbox, folder: &str) -> u64 {
    let inside = |path| fs::read_dir(path).into_iter().flatten().flatten();
    let entries = inside(sandbox.path(folder)).flat_map(|entry| inside(entry.path()));
    entries.map(|entry| entry.metadata().unwrap().len()).sum()
}

#[test]
fn it_gives_the_same_bits_cold_chunked_cached_and_from_the_disk() {
    // Plain, latent and sliding attention, the last beside a recurrent state.
    for family in ["qwen3", "deepseek-v3", "gemma4-edge", "qwen35"] {
        let sandbox = sandbox_of(family, json!({}));
        let body = seeded(tokens(1, PROMPT), 40);
        let serve = |flags: &str| sandbox.serve(&format!("{QUANTISED} {flags}"));
        let server = serve("-kv-cache cache");
        let expected = bits(&server.generate(&body));
        let check = |server: &Server, reused: usize| {
            let reply = server.generate(&body);
            assert!(bits(&reply) == expected, "{family}");
            assert_eq!(restored(&reply), reused, "{family}");
        };
        check(&server, PROMPT - 1);
        server.stop();
        check(&serve("-kv-cache cache"), PROMPT - 1);
        check(&serve("-threads 3 -max-batch-tokens 7"), 0);

        let plain = sandbox.serve("-kv-cache cache").generate(&body);
        assert_eq!(restored(&plain), 0);
        assert!(bits(&plain) != expected);
    }
}

#[test]
fn it_stays_close_to_f16_and_the_gpu_agrees() {
    for family in ["qwen3", "deepseek-v3", "gemma4-edge"] {
        let sandbox = sandbox_of(family, json!({}));
        let prompt: Vec<_> = tokens(1, PROMPT).into_iter().map(Value::from).collect();
        let score = |server: Server| scores(&server, "tiny", &prompt);
        let on_cpu = score(sandbox.serve(QUANTISED));
        let plain = score(sandbox.serve(""));
        let on_gpu = sandbox.with_adapters(1).env("JITLLM_GPU_FEATURES", "-f16");
        let on_gpu = score(on_gpu.serve(&format!("{QUANTISED} -devices vulkan:0 -require-gpu")));
        let rounding = mean_difference(&on_cpu, &plain);
        let of_device = mean_difference(&on_cpu, &on_gpu);
        println!("{family}: {rounding} {of_device}");
        assert!(rounding > 0.0 && rounding < 0.02, "{family}: {rounding}");
        assert!(of_device < rounding / 2.0, "{family}: {of_device}");
    }
}

fn mean_difference(a: &[Value], b: &[Value]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter()
        .zip(b)
        .map(|(a, b)| (number(a) - number(b)).abs())
        .sum::<f64>()
        / a.len() as f64
}

#[test]
fn it_takes_at_most_56_percent_in_memory_and_on_the_disk() {
    let sandbox = Sandbox::with(&TinyModel {
        head_size: 64,
        ..tiny()
    });
    let [plain, quantised] = ["f16", "Q8_0"].map(|kv_type| {
        let server = sandbox.serve(&format!("-kv-type {kv_type} -kv-cache {kv_type}"));
        server.generate(&greedy(ids(0, 10 * 32), 1));
        server.stop();
        let bench = format!("jitllm bench -json -p 8 -n 1 -kv-type {kv_type} models/tiny.jlm");
        let in_memory = number(&sandbox.run(&bench).json()["kv_bytes_per_token"]);
        [in_memory, cache_bytes(&sandbox, kv_type) as f64]
    });
    for (plain, quantised) in plain.into_iter().zip(quantised) {
        let share = quantised / plain;
        assert!((0.5..=0.56).contains(&share), "{quantised} of {plain}");
    }
}
