//! Tests how vocabularies, end tokens and templates are read from each kind of source.

use std::fs;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jitllm_container::{TextSpec, Vocabulary};
use jitllm_convert::{Error, read_gguf_text};
use jitllm_testkit::GgufValue::{self, Bool, I32, List, Text, U32};
use jitllm_testkit::TinyModel;
use jitllm_text::{EncodeOptions, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Scratch, patch, small};

/// Reads a byte-level vocabulary of `tokens`, which all have the type "user-defined", with `keys`
/// under `tokenizer.ggml`.
fn read(
    architecture: &str,
    tokens: &[&str],
    keys: &[(&str, GgufValue)],
) -> Result<TextSpec, Error> {
    let mut gguf = small().gguf();
    gguf.tensors.clear();
    gguf.keys.retain(|key, _| !key.starts_with("tokenizer."));
    gguf.set("general.architecture", Text(architecture.into()));
    let usual = [
        ("model", Text("gpt2".into())),
        (
            "tokens",
            List(tokens.iter().map(|token| Text(token.to_string())).collect()),
        ),
        ("token_type", List(vec![I32(4); tokens.len()])),
        ("merges", List(Vec::new())),
    ];
    for (key, value) in usual.iter().chain(keys) {
        gguf.set(&format!("tokenizer.ggml.{key}"), value.clone());
    }
    read_gguf_text(&Scratch::new().gguf(&gguf))
}

#[test]
fn end_tokens_are_found_by_their_keys_and_by_their_text() {
    let ends = |tokens: &'static str, keys: &[(&str, GgufValue)]| {
        let tokens: Vec<_> = tokens.split(' ').collect();
        let ids = read("qwen3", &tokens, keys).unwrap().end_tokens;
        ids.iter()
            .map(|id| tokens[*id as usize])
            .collect::<Vec<_>>()
            .join(" ")
    };
    let listed = ("eos_token_ids", List(vec![I32(1), I32(-1), I32(99)]));
    assert_eq!(
        ends("a b c", &[listed, ("fim_sep_token_id", U32(2))]),
        "b c"
    );
    assert_eq!(
        ends(
            "</s> <eos> <|fim_prefix|> <|file_sep|> <|end|> <|user|>",
            &[]
        ),
        "</s> <eos> <|file_sep|> <|end|>"
    );
    assert_eq!(
        ends("<|end|> <|return|> <|call|>", &[("eot_token_id", U32(0))]),
        "<|return|> <|call|>"
    );
    assert_eq!(
        ends("<|assistant|> <|user|> <|observation|>", &[]),
        "<|user|> <|observation|>"
    );
    assert_eq!(
        ends("</s> <turn|> <|tool_response> <tool_call|>", &[]),
        "<turn|> <|tool_response>"
    );
}

#[test]
fn a_missing_pre_tokenizer_is_the_architectures_own_or_an_error() {
    let pre = |architecture, tokens: &[&str], stated: Option<&str>| {
        let keys = Vec::from_iter(stated.map(|name| ("pre", Text(name.into()))));
        read(architecture, tokens, &keys).map(|text| match text.vocabulary {
            Vocabulary::ByteBpe { pre, .. } => pre,
            _ => unreachable!(),
        })
    };
    assert_eq!(pre("qwen35moe", &["a"], None).unwrap(), "qwen35");
    assert_eq!(pre("gptoss", &["a"], Some("default")).unwrap(), "gpt-4o");
    assert_eq!(pre("deepseek2", &["[gMASK]"], None).unwrap(), "glm4");
    assert_eq!(pre("qwen2", &["a"], Some("megrez")).unwrap(), "megrez");
    assert_eq!(pre("llama", &["a"], Some("default")).unwrap(), "default");
    for architecture in ["llama", "deepseek2", "granite"] {
        let message = pre(architecture, &["a"], None).unwrap_err().to_string();
        assert!(message.contains("tokenizer.ggml.pre") && message.contains(architecture));
    }
}

#[test]
fn each_familys_pre_tokenizer_is_known() {
    for name in "qwen35 gpt-4o glm4 deepseek-v3 minimax-m2 tekken lfm2 dbrx refact".split(' ') {
        let text = read("llama", &["a"], &[("pre", Text(name.into()))]).unwrap();
        assert!(Tokenizer::new(&text).is_ok(), "{name}");
    }
}

#[test]
fn gemma_4_always_gets_its_bos_and_its_markers_are_control_tokens() {
    for model in ["gemma4", "llama"] {
        let keys = [
            ("model", Text(model.into())),
            ("bos_token_id", U32(0)),
            ("add_bos_token", Bool(false)),
        ];
        let text = read("gemma4", &["<bos>", "<|\"|>", "<b>"], &keys).unwrap();
        assert!(matches!(text.vocabulary, Vocabulary::CharBpe { .. }));
        assert_eq!(text.chat_bos(), Some(0));
        let tokenizer = Tokenizer::new(&text).unwrap();
        assert!(tokenizer.is_control(1) && !tokenizer.is_control(2));
    }
}

#[test]
fn a_checkpoint_also_ends_on_listed_ids_and_on_what_closes_its_templates_turns() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&TinyModel {
        chat: true,
        ..small()
    });
    let config = folder.join("tokenizer_config.json");
    patch(&config, json!({"eos_token": "</s>", "chat_template": null}));
    patch(&folder.join("config.json"), json!({"eos_token_id": null}));
    fs::write(
        folder.join("generation_config.json"),
        r#"{"eos_token_ids": [7]}"#,
    )
    .unwrap();
    assert_eq!(
        scratch.convert(&folder).read_text().unwrap().end_tokens,
        [2, 7]
    );

    patch(
        &folder.join("chat_template.json"),
        json!({"chat_template": "<|im_end|>"}),
    );
    let text = scratch.convert(&folder).read_text().unwrap();
    assert_eq!(text.end_tokens, [2, 7, 511]);
    assert_eq!((text.add_bos, text.chat_bos()), (true, None));
}

/// A byte's id is 30 more than its value. The last word is beyond the model's vocabulary.
fn tekken() -> Value {
    let words = ["bc", "ab", " a", "abc", "xyz", "cc"].map(|word| word.as_bytes().to_vec());
    let tokens = (0..=255).map(|byte| vec![byte]).chain(words);
    let entry = |bytes| json!({"token_bytes": BASE64_STANDARD.encode(bytes)});
    json!({
        "config": {
            "pattern": r" ?\S+|\s+(?!\S)|\s+",
            "default_vocab_size": 291,
            "default_num_special_tokens": 30,
        },
        "vocab": tokens.map(entry).collect::<Value>(),
    })
}

#[test]
fn tekken_json_joins_by_rank_and_numbers_its_control_tokens_first() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(folder.join(file)).unwrap();
    }
    let path = folder.join("tekken.json");
    let encode = |changes, prompt| {
        patch(&path, changes);
        let text = scratch.convert(&folder).read_text().unwrap();
        assert_eq!(text.end_tokens, [2]);
        let options = EncodeOptions {
            add_bos: true,
            parse_control: true,
        };
        Tokenizer::new(&text)
            .unwrap()
            .encode(prompt, options)
            .unwrap()
    };
    assert_eq!(
        encode(tekken(), "[INST]abcc abc<SPECIAL_29>xyz"),
        [1, 3, 289, 129, 288, 286, 29, 290]
    );
    let named = |rank, text| json!({"rank": rank, "token_str": text});
    let listed = [named(1, "<s>"), named(2, "</s>"), named(25, "[THINK]")];
    assert_eq!(
        encode(json!({"special_tokens": listed}), "[THINK]é"),
        [1, 25, 225, 199]
    );

    for (changes, cause) in [
        (
            json!({"special_tokens": [named(30, "<s>")]}),
            "not among the first 30",
        ),
        (
            json!({"special_tokens": null, "vocab": [{"token_bytes": "*"}]}),
            "base64",
        ),
    ] {
        patch(&path, changes);
        scratch.assert_refused(&folder, cause);
    }
}
