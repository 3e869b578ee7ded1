//! Files as each family's publishers and Ollama write them, beyond what the tiny references have.

use std::fs;

use jitllm_model::Mask;
use jitllm_testkit::GgufValue::{F32, I32, List, Text, U32};
use jitllm_testkit::{Gguf, Tensor, TinyModel};
use serde_json::{Value, json};

use crate::support::{Scratch, edit_header, patch, small, unpack};

fn as_architecture(mut gguf: Gguf, architecture: &str) -> Gguf {
    let keys = std::mem::take(&mut gguf.keys).into_iter();
    gguf.keys = keys
        .map(|(key, value)| (key.replace("llama.", &format!("{architecture}.")), value))
        .collect();
    gguf.set("general.architecture", Text(architecture.into()));
    gguf
}

fn with_norms(mut gguf: Gguf, parts: &[&str], len: usize) -> Gguf {
    for layer in 0..2 {
        for part in parts {
            let name = format!("blk.{layer}.{part}.weight");
            gguf.tensors.push(Tensor::vector(&name, &vec![1.0; len]));
        }
    }
    gguf
}

#[test]
fn sizes_may_differ_by_layer() {
    let scratch = Scratch::new();
    let other = TinyModel {
        kv_heads: 2,
        ffn_width: 96,
        ..small()
    };
    let mut gguf = small().gguf();
    let is_second = |tensor: &Tensor| tensor.name.starts_with("blk.1.");
    gguf.tensors.retain(|tensor| !is_second(tensor));
    gguf.tensors
        .extend(other.gguf().tensors.into_iter().filter(is_second));
    let both = |a: usize, b: usize| List(vec![I32(a as i32), I32(b as i32)]);
    gguf.set("llama.attention.head_count_kv", both(small().kv_heads, 2));
    gguf.set("llama.feed_forward_length", both(small().ffn_width, 96));
    let second = scratch.convert(&scratch.gguf(&gguf)).spec().layers[1];
    assert_eq!(
        [second.attention().unwrap().kv_heads, second.ffn.mlp().width],
        [2, 96]
    );

    gguf.set("llama.attention.head_count_kv", both(small().kv_heads, 0));
    scratch.assert_refused(&scratch.gguf(&gguf), "a layer without attention");
    gguf.set("llama.feed_forward_length", List(vec![U32(96)]));
    scratch.assert_refused(&scratch.gguf(&gguf), "fewer values than there are layers");
}

#[test]
fn an_ollama_blob_gets_its_own_architectures_defaults_or_is_refused() {
    let scratch = Scratch::new();
    let with_head_norms = with_norms(
        small().gguf(),
        &["attn_q_norm", "attn_k_norm"],
        small().head_size,
    );
    let gemma = with_norms(
        with_head_norms.clone(),
        &["post_attention_norm", "post_ffw_norm"],
        small().width,
    );
    let mut gemma = as_architecture(gemma, "gemma3");
    gemma.keys.remove("gemma3.attention.layer_norm_rms_epsilon");
    gemma.set("gemma3.context_length", U32(131_072));
    gemma.set("gemma3.attention.sliding_window", U32(1024));
    gemma
        .tensors
        .push(Tensor::vector("v.post_layernorm.weight", &[1.0; 8]));
    gemma
        .tensors
        .push(Tensor::vector("mm.mm_soft_emb_norm.weight", &[1.0; 8]));
    for (list, marker) in [
        ("tokens", Text("<image_soft_token>".into())),
        ("scores", F32(0.0)),
        ("token_type", I32(3)),
    ] {
        if let Some(List(items)) = gemma.keys.get_mut(&format!("tokenizer.ggml.{list}")) {
            items.push(marker);
        }
    }
    let blob = scratch.path("sha256-0a1b");
    gemma.write(&blob);
    let report = scratch.try_convert(&blob, None).unwrap();
    assert!(matches!(&report.warnings[..], [warning] if warning.contains("only its text model")));
    let spec = report.spec;
    assert_eq!(
        [
            spec.ropes[0].theta,
            spec.ropes[1].theta,
            spec.head.norm_epsilon
        ],
        [1e6, 1e4, 1e-6]
    );
    assert_eq!(spec.ropes[0].divisors[0], 8.0);
    assert_eq!(spec.layers[0].attention().unwrap().mask, Mask::Window(1024));

    gemma.set("gemma3.rope.local.freq_base", F32(500.0));
    assert_eq!(
        scratch.convert(&scratch.gguf(&gemma)).spec().ropes[1].theta,
        500.0
    );

    // Published Qwen3 models have three different bases.
    let qwen = as_architecture(with_head_norms, "qwen3");
    scratch.assert_refused(&scratch.gguf(&qwen), r#""qwen3.rope.freq_base" is missing"#);
    let mut llama3 = small().gguf();
    llama3.set("tokenizer.ggml.model", Text("gpt2".into()));
    scratch.assert_refused(
        &scratch.gguf(&llama3),
        r#""llama.rope.freq_base" is missing"#,
    );
}

#[test]
fn weights_with_a_rotation_folded_in_are_refused() {
    let scratch = Scratch::new();
    let mut gguf = small().gguf();
    gguf.set("prism.hadamard.version", U32(1));
    scratch.assert_refused(&scratch.gguf(&gguf), "Hadamard");
    let folder = scratch.checkpoint(&small());
    fs::write(folder.join("hadamard_packing.json"), "{}").unwrap();
    scratch.assert_refused(&folder, "Hadamard");
}

#[test]
fn a_gguf_keeps_its_suppressed_tokens() {
    let scratch = Scratch::new();
    let mut gguf = small().gguf();
    gguf.set(
        "tokenizer.ggml.suppress_tokens",
        List(vec![I32(7), I32(300)]),
    );
    let text = scratch.convert(&scratch.gguf(&gguf)).read_text().unwrap();
    assert_eq!(text.suppressed_tokens, [7, 300]);
}

#[test]
fn a_multimodal_checkpoint_converts_for_its_text_and_says_so() {
    for (family, model_type, prefix, other) in [
        (
            "qwen35-moe",
            "qwen3_5_moe",
            "model.language_model.",
            "model.visual.merger.norm.weight",
        ),
        (
            "gemma4-edge",
            "gemma4",
            "model.language_model.",
            "model.audio_tower.output_proj.bias",
        ),
        (
            "ministral3",
            "mistral3",
            "language_model.model.",
            "vision_tower.ln_pre.weight",
        ),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.family(family);
        let expected = scratch.convert(&folder).digest();
        let config = folder.join("config.json");
        let text: Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
        fs::write(
            config,
            json!({"model_type": model_type, "text_config": text}).to_string(),
        )
        .unwrap();
        let weights = folder.join("model.safetensors");
        edit_header(&weights, &weights, |header| {
            let tensors = std::mem::take(header).into_iter();
            header.extend(tensors.map(|(name, entry)| {
                (
                    name.replacen("model.", prefix, usize::from(name.starts_with("model."))),
                    entry,
                )
            }));
            header.insert(
                other.into(),
                json!({"dtype": "F16", "shape": [0], "data_offsets": [0, 0]}),
            );
        });
        let report = scratch.try_convert(&folder, None).unwrap();
        assert!(
            report.warnings[0].contains("only its text model"),
            "{family}"
        );
        assert_eq!(scratch.output().digest(), expected, "{family}");
    }
}

#[test]
fn layers_that_predict_ahead_are_left_out() {
    let scratch = Scratch::new();
    let folder = scratch.family("deepseek-v3");
    patch(
        &folder.join("config.json"),
        json!({"num_hidden_layers": 2, "num_nextn_predict_layers": 1}),
    );
    assert_eq!(scratch.convert(&folder).spec().layers.len(), 2);

    let mut gguf = small().gguf();
    gguf.set("llama.nextn_predict_layers", U32(1));
    let tensors = unpack(&scratch.convert(&scratch.gguf(&gguf)));
    assert!(tensors.keys().all(|name| !name.starts_with("blk.1.")));
}

#[test]
fn a_refusal_names_the_building_block_that_is_lacking() {
    let scratch = Scratch::new();
    let folder = scratch.family("qwen35");
    let config = folder.join("config.json");
    let original = fs::read(&config).unwrap();
    for (change, cause) in [
        (
            json!({"model_type": "deepseek_v32"}),
            "lacks sparse attention",
        ),
        (
            json!({"model_type": "gemma4", "text_config": {"model_type": "nemotron_h"}}),
            "lacks layers that have only a mixer",
        ),
        (
            json!({"layer_types": ["indexed_attention"]}),
            r#"a layer of the type "indexed_attention""#,
        ),
        (
            json!({"architectures": ["Qwen3_5ForSequenceClassification"]}),
            "classification head",
        ),
    ] {
        fs::write(&config, &original).unwrap();
        patch(&config, change);
        scratch.assert_refused(&folder, cause);
    }
    scratch.assert_refused(
        &scratch.gguf(&as_architecture(small().gguf(), "rwkv7")),
        "lacks RWKV's time mixing",
    );

    let mut olmo3 = as_architecture(small().gguf(), "olmo2");
    olmo3.set("olmo2.rope.freq_base", F32(5e5));
    olmo3.set("olmo2.attention.sliding_window", U32(4096));
    scratch.assert_refused(&scratch.gguf(&olmo3), "olmo2.attention.sliding_window");
}
