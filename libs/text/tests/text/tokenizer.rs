//! Tests encoding and decoding with each kind of vocabulary.

use jitllm_container::{TextSpec, Vocabulary};
use jitllm_text::{EncodeOptions, Tokenizer};
use serde_json::json;

use crate::vocabularies::*;

const PLAIN: EncodeOptions = EncodeOptions {
    add_bos: false,
    parse_control: false,
};
const CONTROL: EncodeOptions = EncodeOptions {
    add_bos: false,
    parse_control: true,
};

fn pieces(spec: &TextSpec, text: &str, options: EncodeOptions) -> String {
    let tokenizer = Tokenizer::new(spec).unwrap();
    spell(&tokenizer, &tokenizer.encode(text, options).unwrap())
}

#[test]
fn the_pre_tokenizer_decides_what_merges() {
    assert_eq!(
        pieces(&byte_bpe("gpt-2"), "hi   hi12", PLAIN),
        "hi·  · hi·12"
    );
    assert_eq!(
        pieces(&byte_bpe("smollm"), "12\nwhole", PLAIN),
        "1·2·\n·w·h·o·l·e"
    );
    assert_eq!(
        pieces(&byte_bpe("llama-bpe"), "12\nwhole", PLAIN),
        "12·\n·whole"
    );
}

#[test]
fn control_text_is_parsed_on_request_and_user_defined_text_always() {
    let spec = byte_bpe("gpt-2");
    assert_eq!(pieces(&spec, "<s><think>", PLAIN), "<·s·>·<think>");
    assert_eq!(pieces(&spec, "<s><think>", CONTROL), "<s>·<think>");
}

#[test]
fn bos_is_added_once_and_only_if_the_model_wants_it() {
    let spec = byte_bpe("gpt-2");
    let both = EncodeOptions {
        add_bos: true,
        parse_control: true,
    };
    assert_eq!(pieces(&spec, "hi", both), "<s>·hi");
    assert_eq!(pieces(&spec, "<s>hi", both), "<s>·hi");
    assert_eq!(
        pieces(
            &TextSpec {
                add_bos: false,
                ..spec
            },
            "hi",
            both
        ),
        "hi"
    );
}

#[test]
fn sentence_piece_merges_by_score_then_from_the_left() {
    assert_eq!(
        pieces(&sentence_piece(false), "abc aaaa", PLAIN),
        "a·bc· a·aa·a"
    );
    assert_eq!(
        pieces(&sentence_piece(true), "a</s>a\n", CONTROL),
        " a·</s>· a·\n"
    );
    assert_eq!(pieces(&sentence_piece(true), "", PLAIN), "");
}

#[test]
fn merges_never_make_a_control_token() {
    assert_eq!(pieces(&sentence_piece(false), "<s>", PLAIN), "<s·>");
    assert_eq!(
        pieces(&json_spec(&tokenizer_json(json!({}))), "<s>", PLAIN),
        "<·s·>"
    );
}

#[test]
fn decode_inverts_encode_even_on_long_runs() {
    let long_runs = [" ", "a", "\n", "1", "中"]
        .map(|unit| unit.repeat(30_000))
        .concat();
    for spec in [
        byte_bpe("qwen2"),
        sentence_piece(true),
        sentence_piece(false),
    ] {
        let tokenizer = Tokenizer::new(&spec).unwrap();
        for text in ["", " ", "  a b\r\n", "é😀<think> <s>\0", &long_runs] {
            let ids = tokenizer
                .encode(
                    text,
                    EncodeOptions {
                        add_bos: true,
                        ..PLAIN
                    },
                )
                .unwrap();
            assert_eq!(tokenizer.decode(&ids), text);
        }
        assert_eq!(tokenizer.token_bytes(u32::MAX), b"");
    }
}

#[test]
fn tokenizer_json_gives_the_ids_of_the_tokenizers_crate() {
    let prepend = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    let metaspace = |scheme, split| {
        json!({
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme,
            "split": split,
        })
    };
    let flagged = json!([
        added(1, "<s>", &["special", "normalized"]),
        added(2, "</s>", &["special", "rstrip"]),
        added(272, "<m>", &["lstrip"]),
        added(273, "cc", &["single_word"]),
    ]);
    let files = [
        (json!({"normalizer": prepend}), true),
        (
            json!({"normalizer": prepend, "added_tokens": flagged}),
            true,
        ),
        (
            json!({"pre_tokenizer": metaspace("first", false), "added_tokens": flagged}),
            true,
        ),
        (json!({"pre_tokenizer": metaspace("always", true)}), true),
        (
            json!({"pre_tokenizer": metaspace("never", false), "normalizer": {"type": "NFC"}}),
            false,
        ),
    ];
    let atoms = [
        "a", "b", "c", " ", " ", "\n", "e\u{301}", " <s>", "</s>", "<m>",
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for (fields, adds_space) in files {
        let file = tokenizer_json(fields.clone());
        let reference: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        let tokenizer = Tokenizer::new(&json_spec(&file)).unwrap();
        assert_eq!(tokenizer.adds_space_prefix(), adds_space);
        for _ in 0..300 {
            let text: String = (0..rng.usize(..10))
                .map(|_| atoms[rng.usize(..atoms.len())])
                .collect();
            let expected = reference.encode(text.as_str(), false).unwrap();
            assert_eq!(
                tokenizer.encode(&text, CONTROL).unwrap(),
                expected.get_ids(),
                "{text:?} {fields}"
            );
        }
    }
}

#[test]
fn truncation_in_the_file_is_ignored() {
    let truncation =
        json!({"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0});
    assert_eq!(
        pieces(
            &json_spec(&tokenizer_json(json!({"truncation": truncation}))),
            "cba",
            PLAIN
        ),
        "c·b·a"
    );
}

#[test]
fn broken_vocabularies_are_refused_with_their_cause() {
    let refusal = |spec: &TextSpec| Tokenizer::new(spec).err().unwrap().to_string();
    assert!(refusal(&byte_bpe("novel")).contains("\"novel\""));
    assert!(
        refusal(&TextSpec {
            eos: Some(999),
            ..byte_bpe("gpt-2")
        })
        .contains("999")
    );
    assert!(refusal(&json_spec(&json!("<html>"))).contains("tokenizer.json"));
    let overlong = json!({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}});
    assert!(refusal(&json_spec(&tokenizer_json(overlong))).contains("tokenizer.json"));

    let mut bpe = byte_bpe("gpt-2");
    let mut spm = sentence_piece(true);
    if let Vocabulary::ByteBpe { merges, .. } = &mut bpe.vocabulary {
        merges.push("<|assistant|> whole".into());
    }
    if let Vocabulary::SentencePiece { scores, .. } = &mut spm.vocabulary {
        scores.pop();
    }
    assert!(refusal(&bpe).contains("<|assistant|> whole"));
    assert!(refusal(&spm).contains("271 scores"));
}

#[test]
fn gemmas_vocabulary_merges_characters_and_falls_back_to_bytes() {
    let Vocabulary::SentencePiece { tokens, kinds, .. } = sentence_piece(false).vocabulary else {
        unreachable!()
    };
    let merges = ["a b", "b c", "▁ ▁", "▁ a", "< s", "<s >"]
        .map(String::from)
        .into();
    let spec = TextSpec {
        vocabulary: Vocabulary::CharBpe {
            tokens,
            kinds,
            merges,
        },
        ..sentence_piece(false)
    };
    assert_eq!(pieces(&spec, "abc   a\n<s>", PLAIN), "ab·c·  · a·\n·<·s·>");
    let tokenizer = Tokenizer::new(&spec).unwrap();
    let ids = tokenizer.encode(" é😀</s>", CONTROL).unwrap();
    assert_eq!((ids.len(), tokenizer.decode(&ids).as_str()), (8, " é😀"));
}

#[test]
fn a_split_that_removes_loses_only_what_its_pattern_says() {
    let file = |pattern: &str, invert: bool| {
        let split = json!({
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": invert,
        });
        tokenizer_json(json!({"pre_tokenizer": split}))
    };
    // The second needs a backtracking engine.
    let patterns = [r"[abc]+|\s+(?!\S)|\s+", r"\s+(?!\S)|[abc]+|\s"];
    for (pattern, invert) in patterns
        .into_iter()
        .flat_map(|one| [(one, true), (one, false)])
    {
        let file = file(pattern, invert);
        let reference: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        let text = "s ab<  c>\n";
        let ids = Tokenizer::new(&json_spec(&file))
            .unwrap()
            .encode(text, PLAIN)
            .unwrap();
        assert_eq!(ids, reference.encode(text, false).unwrap().get_ids());
    }
    let text = format!("a{}bc", " ".repeat(1_000_001));
    for pattern in patterns {
        let tokenizer = Tokenizer::new(&json_spec(&file(pattern, true))).unwrap();
        let decoded = tokenizer.decode(&tokenizer.encode(&text, PLAIN).unwrap());
        assert!(decoded == text, "{pattern} kept {} bytes", decoded.len());
    }
}

#[test]
fn deepseeks_role_tokens_are_control_tokens_though_its_file_does_not_say_so() {
    let user = added(272, "<｜User｜>", &["normalized"]);
    let tokenizer =
        Tokenizer::new(&json_spec(&tokenizer_json(json!({"added_tokens": [user]})))).unwrap();
    assert_eq!(tokenizer.encode("<｜User｜>", CONTROL).unwrap(), [272]);
    assert!(
        !tokenizer
            .encode("<｜User｜>", PLAIN)
            .unwrap()
            .contains(&272)
    );
}

#[test]
fn text_is_composed_if_the_file_or_its_pre_tokenizer_says_so() {
    let composes = |spec: &TextSpec| {
        let tokenizer = Tokenizer::new(spec).unwrap();
        tokenizer.decode(&tokenizer.encode("e\u{301}", PLAIN).unwrap()) == "\u{e9}"
    };
    let mut spec = byte_bpe("minimax-m2");
    assert!(composes(&byte_bpe("qwen35")) && !composes(&spec));
    if let Vocabulary::ByteBpe { nfc, .. } = &mut spec.vocabulary {
        *nfc = true;
    }
    assert!(composes(&spec));
}
