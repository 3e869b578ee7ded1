//! What turns text into a model's tokens: vocabulary, special tokens and chat template.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextSpec {
    pub vocabulary: Vocabulary,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// Every token that ends generation, `eos` included.
    pub end_tokens: Vec<u32>,
    /// Whether a raw prompt starts with `bos`.
    pub add_bos: bool,
    /// Whether a chat has a BOS only if its template writes one, as in transformers. Checkpoints
    /// set this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub template_owns_bos: bool,
    /// The token that ends each text of an embedding model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub closing: Option<u32>,
    /// Added tokens that swallow the white space after them. A `tokenizer.json` says that itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub eat_spaces: Vec<u32>,
    /// Tokens that the model's authors forbid in replies, such as the markers of images and sound.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suppressed_tokens: Vec<u32>,
    pub chat_template: Option<String>,
    /// Further templates by name, such as `tool_use`.
    pub named_templates: BTreeMap<String, String>,
    /// The sampling settings that the model's authors recommend, under `generation_config.json`'s
    /// names.
    pub sampling_defaults: BTreeMap<String, f64>,
}

impl TextSpec {
    /// The token that a chat must start with, whatever its template writes. llama.cpp adds it by
    /// itself, so many GGUF files have it taken out of their template.
    pub fn chat_bos(&self) -> Option<u32> {
        // Files from before `template_owns_bos` show their source only by their vocabulary.
        let is_checkpoint =
            self.template_owns_bos || matches!(self.vocabulary, Vocabulary::TokenizerJson(_));
        self.bos.filter(|_| self.add_bos && !is_checkpoint)
    }
}

/// The vocabulary as its source stated it, so that a better tokenizer needs no new conversion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vocabulary {
    /// The text of a `tokenizer.json`.
    TokenizerJson(String),
    /// GGUF's `gpt2` model. A merge is two tokens joined by a space; `pre` is `tokenizer.ggml.pre`.
    ByteBpe {
        tokens: Vec<String>,
        kinds: Vec<TokenKind>,
        merges: Vec<String>,
        pre: String,
        /// Whether the file asks for Unicode's NFC. Some values of `pre` imply that too.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        nfc: bool,
    },
    /// GGUF's `gemma4` model. It merges characters, spells a space as `▁`, and has a token such as
    /// `<0x0A>` for each byte of a character that it lacks.
    CharBpe {
        tokens: Vec<String>,
        kinds: Vec<TokenKind>,
        merges: Vec<String>,
    },
    /// GGUF's `llama` model, or a `tokenizer.model`.
    SentencePiece {
        tokens: Vec<String>,
        kinds: Vec<TokenKind>,
        scores: Vec<f32>,
        add_space_prefix: bool,
    },
}

/// Stored as GGUF and SentencePiece number them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "i64", into = "i64")]
pub enum TokenKind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl From<TokenKind> for i64 {
    fn from(kind: TokenKind) -> Self {
        kind as Self
    }
}

impl TryFrom<i64> for TokenKind {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        [
            Self::Normal,
            Self::Unknown,
            Self::Control,
            Self::UserDefined,
            Self::Unused,
            Self::Byte,
        ]
        .into_iter()
        .find(|kind| *kind as i64 == number)
        .ok_or_else(|| format!("{number} is not a token type"))
    }
}
