//! Small vocabularies of each kind.

use jitllm_container::TokenKind::{Byte, Control, Normal, Unknown, UserDefined};
use jitllm_container::{TextSpec, Vocabulary};
use jitllm_text::Tokenizer;
use serde_json::{Map, Value, json};

fn spec(vocabulary: Vocabulary, bos: u32) -> TextSpec {
    TextSpec {
        vocabulary,
        bos: Some(bos),
        eos: Some(bos + 1),
        end_tokens: vec![bos + 1],
        add_bos: true,
        template_owns_bos: false,
        closing: None,
        eat_spaces: Vec::new(),
        suppressed_tokens: Vec::new(),
        chat_template: None,
        named_templates: Default::default(),
        sampling_defaults: Default::default(),
    }
}

pub const BOS: u32 = 256;
pub const EOS: u32 = 257;

/// A byte's id is its value. No merge leads to "whole".
pub fn byte_bpe(pre: &str) -> TextSpec {
    let mut stand_ins = '\u{100}'..;
    let printable = |byte: u8| byte.is_ascii_graphic() || (byte > 0xa0 && byte != 0xad);
    let bytes = (0..=255).map(|byte| {
        if printable(byte) {
            byte.into()
        } else {
            stand_ins.next().unwrap()
        }
    });
    let merges = ["h i", "Ġ hi", "Ġ Ġ", "Ċ Ċ", "1 2"];
    let (tokens, kinds) = bytes
        .map(|character| (character.to_string(), Normal))
        .chain(
            ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|end|>"]
                .map(|text| (text.into(), Control)),
        )
        .chain([("<think>".into(), UserDefined), ("whole".into(), Normal)])
        .chain(merges.map(|merge| (merge.replace(' ', ""), Normal)))
        .unzip();
    spec(
        Vocabulary::ByteBpe {
            tokens,
            kinds,
            merges: merges.map(Into::into).into(),
            pre: pre.into(),
            nfc: false,
        },
        BOS,
    )
}

/// Bytes, and these further control tokens.
pub fn with_controls<S: AsRef<str>>(controls: &[S]) -> TextSpec {
    let mut spec = TextSpec {
        add_bos: false,
        ..byte_bpe("qwen2")
    };
    if let Vocabulary::ByteBpe { tokens, kinds, .. } = &mut spec.vocabulary {
        for control in controls.iter().map(AsRef::as_ref) {
            match tokens.iter().position(|token| token == control) {
                Some(id) => kinds[id] = Control,
                None => {
                    tokens.push(control.into());
                    kinds.push(Control);
                }
            }
        }
    }
    spec
}

/// Earlier pieces score higher. Merges could reach "<s>".
const PIECES: [&str; 13] = [
    "bc", "ab", "▁a", "aa", "<s", "▁▁", "▁", "a", "b", "c", "<", "s", ">",
];

pub fn sentence_piece(add_space_prefix: bool) -> TextSpec {
    let (tokens, kinds): (Vec<String>, _) =
        [("<unk>", Unknown), ("<s>", Control), ("</s>", Control)]
            .into_iter()
            .chain(PIECES.map(|piece| (piece, Normal)))
            .map(|(text, kind)| (text.to_owned(), kind))
            .chain((0..=255).map(|byte| (format!("<0x{byte:02X}>"), Byte)))
            .unzip();
    let scores = (0..tokens.len()).map(|id| -(id as f32)).collect();
    spec(
        Vocabulary::SentencePiece {
            tokens,
            kinds,
            scores,
            add_space_prefix,
        },
        1,
    )
}

/// `PIECES` as a tokenizer.json, with `fields` replacing its own.
pub fn tokenizer_json(fields: Value) -> Value {
    let Vocabulary::SentencePiece { tokens, .. } = sentence_piece(true).vocabulary else {
        unreachable!()
    };
    let vocab: Map<_, _> = tokens.into_iter().zip((0..).map(Value::from)).collect();
    let merges = ["b c", "a b", "▁ a", "a a", "< s", "<s >", "▁ ▁"];
    let mut file = json!({
        "added_tokens": [added(1, "<s>", &["special"]), added(2, "</s>", &["special"])],
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "byte_fallback": true,
            "unk_token": "<unk>",
        },
    });
    file.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    file
}

pub fn added(id: u32, content: &str, flags: &[&str]) -> Value {
    let mut token = json!({"id": id, "content": content});
    for flag in ["special", "normalized", "lstrip", "rstrip", "single_word"] {
        token[flag] = flags.contains(&flag).into();
    }
    token
}

pub fn json_spec(file: &Value) -> TextSpec {
    spec(Vocabulary::TokenizerJson(file.to_string()), 1)
}

/// The tokens' texts, with `·` between them.
pub fn spell(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    ids.iter()
        .map(|&id| String::from_utf8_lossy(tokenizer.token_bytes(id)))
        .collect::<Vec<_>>()
        .join("·")
}
