//! Checks outputs against those that were recorded from transformers.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::harness::*;

const TOLERANCE: f64 = 0.03;

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn references(wanted: fn(&Path) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("reference")).unwrap();
    let found: Vec<_> = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| wanted(path))
        .collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn every_tiny_checkpoint_gives_its_reference() {
    for folder in references(Path::is_dir) {
        check(
            folder.to_str().unwrap(),
            &read(&folder.join("expected.json")),
        );
    }
}

#[test]
#[ignore = "downloads 270 MB; run `scripts/test -- --ignored`"]
fn every_published_checkpoint_gives_its_reference() {
    for file in references(|path| {
        path.extension()
            .is_some_and(|extension| extension == "json")
    }) {
        let expected = read(&file);
        check(string(&expected["source"]), &expected);
    }
}

/// Never convert these files again: they stand for what users have stored.
#[test]
fn a_file_of_each_format_version_still_gives_its_reference() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let expected = read(&root.join("reference/llama-bpe/expected.json"));
    for name in ["version-1.jlm", "version-2.jlm"] {
        let sandbox = Sandbox::new();
        fs::copy(
            root.join("stored").join(name),
            sandbox.path("models/tiny.jlm"),
        )
        .unwrap();
        check_served(&sandbox, name, &expected);
    }
}

/// The answers were recorded from the release that wrote these files.
#[test]
fn files_of_version_1_give_the_bits_that_they_always_gave() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("stored");
    let sandbox = Sandbox::new();
    let cases = read(&stored.join("version-1-bits.json"));
    for case in list(&cases) {
        let name = format!("{}.jlm", string(&case["request"]["model"]));
        fs::copy(stored.join(&name), sandbox.path("models").join(&name)).unwrap();
    }
    for tier in sandbox.cpu_tiers() {
        let server = sandbox.env("JITLLM_CPU_TIER", &tier).serve("");
        for case in list(&cases) {
            let request = &case["request"];
            let reply = match case["route"] == "/v1/embeddings" {
                true => server.embed(request).ok(),
                false => server.generate(request),
            };
            let found = reply.pointer(string(&case["field"]));
            assert_eq!(
                found,
                Some(&case["value"]),
                "{} on {tier}",
                request["model"]
            );
        }
    }
}

#[test]
#[ignore = "downloads 270 MB; run `scripts/test -- --ignored`"]
fn a_published_checkpoint_agrees_with_the_cpu_wherever_its_layers_are() {
    let prompts = [
        "The capital of France is",
        "def fibonacci(n):\n    \"\"\"Return the nth Fibonacci number, counting from zero, \
         without recursion.\"\"\"\n",
    ];
    let sandbox = converted("HuggingFaceTB/SmolLM2-135M-Instruct");
    crate::gpu::check_placements(&sandbox, &prompts.map(|prompt| greedy(prompt, 8)), 0.2);
}

fn check(source: &str, expected: &Value) {
    check_served(&converted(source), source, expected);
}

pub fn converted(source: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    // The caller's whole environment, since a download needs its proxy and token, and no deadline.
    let mut convert = sandbox.command("jitllm convert");
    convert.envs(env::vars_os().filter(|(name, _)| name != "PATH"));
    let converted = convert.args([source, "models/tiny.jlm"]).output().unwrap();
    assert!(
        converted.status.success(),
        "{}",
        String::from_utf8_lossy(&converted.stderr)
    );
    sandbox
}

fn check_served(sandbox: &Sandbox, source: &str, expected: &Value) {
    let server = sandbox.serve("");
    let differences = list(&expected["cases"])
        .iter()
        .flat_map(|case| check_case(&server, case));
    let largest = differences.reduce(f64::max).expect("a reference has cases");
    println!("{source}: log-probabilities differ by at most {largest:.5}");
    assert!(largest <= TOLERANCE);
}

/// Returns the differences in log-probability, of the chosen tokens and of the best five by rank.
fn check_case(server: &Server, case: &Value) -> Vec<f64> {
    let is_chat = case["messages"].is_array();
    let max_tokens = list(&case["tokens"]).len();
    let body = if is_chat {
        with(
            &chat(case["messages"].clone()),
            json!({"logprobs": true, "top_logprobs": 5}),
        )
    } else {
        greedy(case["prompt"].clone(), max_tokens)
    };
    let reply = server.generate(&with(
        &body,
        json!({"max_tokens": max_tokens, "ignore_eos": false}),
    ));
    let choice = &reply["choices"][0];
    assert_eq!(choice["prompt_token_ids"], case["prompt_tokens"]);
    assert_eq!(choice["token_ids"], case["tokens"]);
    assert_eq!(text(&reply), case["text"]);

    let mut pairs = Vec::new();
    for (step, expected) in list(&case["logprobs"]).iter().enumerate() {
        if is_chat {
            let found = &choice["logprobs"]["content"][step];
            pairs.push((&found["logprob"], expected));
            let top = list(&case["top"][step]).iter().enumerate();
            pairs.extend(top.map(|(rank, top)| (&found["top_logprobs"][rank]["logprob"], &top[1])));
        } else {
            pairs.push((&choice["logprobs"]["token_logprobs"][step], expected));
        }
    }
    pairs
        .into_iter()
        .map(|(found, expected)| (number(found) - number(expected)).abs())
        .collect()
}
