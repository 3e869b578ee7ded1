//! Tests GGUF vocabularies against the ids that llama.cpp's authors recorded:
//!
//!     LLAMA_CPP_SOURCE=FOLDER cargo test -p jitllm-convert --test published_vocabularies

use std::fs;

use jitllm_convert::read_gguf_text;
use jitllm_text::{EncodeOptions, Tokenizer};

const SEPARATOR: &str = "\n__ggml_vocab_test__\n";

#[test]
fn each_vocabulary_gives_the_recorded_ids() {
    let source =
        std::env::var("LLAMA_CPP_SOURCE").expect("LLAMA_CPP_SOURCE names llama.cpp's folder");
    for name in [
        "gemma-4",
        "qwen35",
        "qwen2",
        "llama-bpe",
        "llama-spm",
        "refact",
    ] {
        let path = format!("{source}/models/ggml-vocab-{name}.gguf");
        let tokenizer = Tokenizer::new(&read_gguf_text(path.as_ref()).unwrap()).unwrap();
        let [texts, ids] =
            ["inp", "out"].map(|kind| fs::read_to_string(format!("{path}.{kind}")).unwrap());
        let cases: Vec<_> = texts.split_terminator(SEPARATOR).zip(ids.lines()).collect();
        assert!(cases.len() > 20, "{name}");
        for (text, ids) in cases {
            // Qwen3.5's tokenizer composes accents in transformers, and did not for these records.
            if name == "qwen35" && text.contains(|c| ('\u{300}'..'\u{370}').contains(&c)) {
                continue;
            }
            let expected: Vec<u32> = ids
                .split_whitespace()
                .map(|id| id.parse().unwrap())
                .collect();
            let found = tokenizer.encode(text, EncodeOptions::default()).unwrap();
            assert_eq!(found, expected, "{name}: {text:?}");
        }
    }
}
