//! Each family against transformers, from a checkpoint and from llama.cpp's GGUF of it, on the CPU
//! and on a GPU.

use std::fs;

use jitllm_testkit::{copy_family, families_folder};

use crate::harness::*;

const TOLERANCE: f64 = 0.01;

fn read(path: &std::path::Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn largest_difference(found: &[Value], expected: &Value) -> f64 {
    assert_eq!(found.len(), list(expected).len());
    found
        .iter()
        .zip(list(expected))
        .map(|(a, b)| (number(a) - number(b)).abs())
        .fold(0.0, f64::max)
}

pub fn scores(server: &Server, model: &str, tokens: &[Value]) -> Vec<Value> {
    let reply = server.generate(
        &json!({"model": model, "prompt": tokens, "max_tokens": 0, "echo": true, "logprobs": 0}),
    );
    list(&reply["choices"][0]["logprobs"]["token_logprobs"])[1..].to_vec()
}

fn reply_difference(server: &Server, model: &str, expected: &Value) -> f64 {
    let logprobs = &expected["reply_logprobs"];
    let settings = json!({"model": model, "max_tokens": list(logprobs).len(), "logprobs": true, "ignore_eos": true});
    let body = with(&chat(expected["messages"].clone()), settings);
    let reply = server.post_to("/v1/chat/completions", &body).ok();
    assert_eq!(reply["usage"]["prompt_tokens"], expected["prompt_tokens"]);
    let tokens = list(&reply["choices"][0]["logprobs"]["content"]);
    let found: Vec<_> = tokens.iter().map(|own| own["logprob"].clone()).collect();
    largest_difference(&found, logprobs)
}

fn score_difference(server: &Server, model: &str, expected: &Value) -> f64 {
    let body =
        json!({"model": model, "query": expected["query"], "documents": expected["documents"]});
    let reply = server.post_to("/v1/rerank", &body).ok();
    let mut found = vec![Value::Null; list(&reply["results"]).len()];
    for result in list(&reply["results"]) {
        found[number(&result["index"]) as usize] = result["relevance_score"].clone();
    }
    largest_difference(&found, &expected["scores"])
}

/// From the recorded log-probabilities, or ten times that from the recorded embeddings or scores.
pub fn difference(server: &Server, model: &str, expected: &Value) -> f64 {
    if !expected["messages"].is_null() {
        return reply_difference(server, model, expected);
    }
    if !expected["scores"].is_null() {
        return 10.0 * score_difference(server, model, expected);
    }
    if expected["texts"].is_null() {
        return largest_difference(
            &scores(server, model, list(&expected["tokens"])),
            &expected["logprobs"],
        );
    }
    let reply = server
        .embed(&json!({"model": model, "input": expected["texts"]}))
        .ok();
    assert_eq!(
        number(&reply["usage"]["prompt_tokens"]),
        list(&expected["counts"]).iter().map(number).sum::<f64>()
    );
    let pairs = list(&reply["data"]).iter().zip(list(&expected["vectors"]));
    pairs
        .map(|(found, vector)| 10.0 * largest_difference(list(&found["embedding"]), vector))
        .fold(0.0, f64::max)
}

/// Changes config.json, or fills with zeros the tensors whose names hold a string.
fn spoil(folder: &std::path::Path, change: &Value) {
    let config = folder.join("config.json");
    let weights = folder.join("model.safetensors");
    let Some(part) = change.as_str() else {
        return fs::write(&config, with(&read(&config), change.clone()).to_string()).unwrap();
    };
    let mut bytes = fs::read(&weights).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Map<String, Value> = serde_json::from_slice(&bytes[8..start]).unwrap();
    for (_, entry) in header.iter().filter(|(name, _)| name.contains(part)) {
        let [from, to] = [0, 1].map(|end| start + number(&entry["data_offsets"][end]) as usize);
        bytes[from..to].fill(0);
    }
    fs::write(weights, bytes).unwrap();
}

fn check(family: &str) {
    let sandbox = Sandbox::new();
    let expected = read(&families_folder().join(family).join("expected.json"));
    copy_family(family, &sandbox.path("whole"));
    sandbox
        .run("jitllm convert whole models/checkpoint.jlm")
        .ok();
    let mut models = vec!["checkpoint"];
    // llama.cpp's converter drops this one's pooler, so its GGUF is refused.
    if sandbox.path("whole/model.gguf").exists() && family != "bert-reranker" {
        let has_projector = sandbox.path("whole/mmproj.gguf").exists();
        let flags = if has_projector {
            "-mmproj whole/mmproj.gguf"
        } else {
            ""
        };
        sandbox
            .run(&format!(
                "jitllm convert whole/model.gguf models/gguf.jlm {flags}"
            ))
            .ok();
        models.push("gguf");
    }
    let server = sandbox.serve("-max-batch-tokens 100");
    let on_gpu = sandbox.with_adapters(1).env("JITLLM_GPU_FEATURES", "-f16");
    let gpu = on_gpu.serve("-devices vulkan:0 -require-gpu -max-batch-tokens 100");
    for (place, server, model) in models
        .iter()
        .flat_map(|model| [("CPU", &server, model), ("GPU", &gpu, model)])
    {
        let found = difference(server, model, &expected);
        println!("{family} from its {model} on the {place}: {found:.4}");
        assert!(found <= TOLERANCE);
    }
    if let Some(tokens) = expected["tokens"].as_array() {
        // Decoding has kernels of its own, and a small -max-seq chooses LongRoPE's other factors.
        let body = to("checkpoint", &greedy(&tokens[..250], 12));
        assert!(gpu.difference_from(&body, &server.generate(&body)) <= TOLERANCE);
        if sandbox
            .run("jitllm info -json models/checkpoint.jlm")
            .json()["experts"]
            .is_object()
        {
            let shared = on_gpu.serve("-devices vulkan:0 -require-gpu -cpu-experts all");
            assert!(difference(&shared, "checkpoint", &expected) <= TOLERANCE);
        }
        let early = scores(&sandbox.serve("-max-seq 64"), "checkpoint", &tokens[..63]);
        assert!(largest_difference(&early, &expected["early"]) <= TOLERANCE);
    }
    for (index, change) in list(&expected["breaks"]).iter().enumerate() {
        copy_family(family, &sandbox.path("broken"));
        spoil(&sandbox.path("broken"), change);
        sandbox
            .run(&format!("jitllm convert broken models/broken-{index}.jlm"))
            .ok();
        assert!(
            difference(&server, &format!("broken-{index}"), &expected) > 2.0 * TOLERANCE,
            "{change} goes unnoticed"
        );
    }
}

/// A test for each of these families, which calls the `check` beside it.
macro_rules! families {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            check(&stringify!($name).replace('_', "-"));
        }
    )*};
}

pub(crate) use families;

families!(llama2 llama3 mistral mixtral qwen2 qwen2_window qwen3 qwen3_moe qwen3_moe_unnormalised gemma3 phi3);
families!(qwen35 qwen35_moe qwen3_next gemma4_edge gemma4 gemma4_moe gpt_oss glm4_moe glm4_moe_lite);
families!(deepseek_v3 minimax_m2 ministral3 lfm2 lfm2_moe granite4 granite4_moe);
families!(granite granite_moe smollm3 olmo2 qwen3_embedding bert roberta distilbert);
families!(smolvlm smolvlm2 gemma3_vision gemma4_vision gemma4_edge_vision qwen3_vl qwen3_vl_moe qwen35_vision);
families!(modernbert nomic_bert embedding_gemma);
families!(bert_reranker xlm_roberta_reranker modernbert_reranker qwen3_reranker qwen3_classifier);

#[test]
#[ignore = "downloads 90 MB; run `scripts/test -- --ignored`"]
fn a_published_embedding_model_gives_its_reference() {
    let expected = read(&families_folder().join("published.json"));
    let server = crate::references::converted(string(&expected["source"])).serve("");
    assert!(difference(&server, "tiny", &expected) <= TOLERANCE);
}

#[test]
fn tokenizers_from_gguf_and_from_tokenizer_json_agree() {
    let text = "fn main() {\n\tlet x  = 1024;\r\n}   \n\n Ünï 你好，世界 Привет مرحبا 🦀 e\u{301} don't [SEP] <|im_end|> ";
    for family in ["qwen2", "bert"] {
        let sandbox = Sandbox::new();
        copy_family(family, &sandbox.path("whole"));
        sandbox.run("jitllm convert whole model.jlm").ok();
        let [a, b] = ["model.jlm", "whole/model.gguf"].map(|file| {
            Process::start(sandbox.command("jitllm tokenize").args([file, text])).json()
        });
        assert!(a == b && list(&a).len() > 30, "{family}: {a} and {b}");
    }
}
