//! XLM-RoBERTa's tokenizer, which a GGUF calls `t5`, as the tokenizer.json that it came from.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jitllm_container::TokenKind;
use serde_json::json;

use crate::Error;
use crate::gguf_keys::metadata::Metadata;

pub(super) fn tokenizer_json(
    metadata: &Metadata,
    tokens: &[String],
    kinds: &[TokenKind],
    scores: &[f32],
) -> Result<String, Error> {
    let mut normalizers = Vec::new();
    if let Some(map) = metadata.get::<Vec<i64>>("tokenizer.ggml.precompiled_charsmap")? {
        let bytes = Vec::from_iter(map.into_iter().map(|byte| byte as u8));
        normalizers
            .push(json!({"type": "Precompiled", "precompiled_charsmap": STANDARD.encode(bytes)}));
    }
    if metadata.get("tokenizer.ggml.remove_extra_whitespaces")? == Some(true) {
        normalizers.push(json!({"type": "Strip", "strip_left": true, "strip_right": true}));
        normalizers.push(json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}));
    }
    let prepend = match metadata.get("tokenizer.ggml.add_space_prefix")? {
        Some(false) => "never",
        Some(true) | None => "always",
    };
    let spaces = json!({"type": "Metaspace", "replacement": "\u{2581}", "prepend_scheme": prepend});
    let is_control = |id: &usize| matches!(kinds[*id], TokenKind::Control | TokenKind::Unknown);
    let added = (0..tokens.len()).filter(is_control).map(|id| {
        json!({"id": id, "content": tokens[id], "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    let unknown = kinds.iter().position(|kind| *kind == TokenKind::Unknown);
    let vocab = Vec::from_iter(tokens.iter().zip(scores));
    let tokenizer = json!({
        "added_tokens": Vec::from_iter(added),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": vocab},
    });
    Ok(tokenizer.to_string())
}
