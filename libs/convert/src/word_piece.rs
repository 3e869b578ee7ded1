//! BERT's tokenizer, for sources that hold only its words.

use serde_json::{Map, json};

pub(crate) const MARKERS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];

/// Takes each token, and whether it is a control token.
pub(crate) fn tokenizer_json(
    tokens: impl Iterator<Item = (String, bool)>,
    lowercase: bool,
    strip_accents: Option<bool>,
) -> String {
    let mut vocab = Map::new();
    let mut added = Vec::new();
    for (id, (token, is_control)) in tokens.enumerate() {
        added.extend(is_control.then(|| {
            json!({"id": id, "content": token, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        }));
        vocab.insert(token, id.into());
    }
    json!({
        "added_tokens": added,
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": lowercase, "strip_accents": strip_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": vocab},
    })
    .to_string()
}
