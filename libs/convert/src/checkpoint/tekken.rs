//! Rewrites Mistral's `tekken.json` as a `tokenizer.json`.
//!
//! It lists tokens by rank and has no merges: any two neighbours may join, and the pair that makes
//! the token of the lowest rank goes first. The control tokens take the ids before all others.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jitllm_text::spell_bytes;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::json;
use crate::{Error, input};

/// Real files reserve 1,000.
const MAX_CONTROL_TOKENS: usize = 1 << 16;
/// Finding a token's merges takes time with the square of its length. Real ones are below 100.
const MAX_TOKEN_BYTES: usize = 1024;

/// The control tokens of files that are too old to list them.
const FIRST_CONTROL_TOKENS: [&str; 20] = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "[PREFIX]",
    "[MIDDLE]",
    "[SUFFIX]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
];

#[derive(Deserialize)]
struct Tekken {
    config: Config,
    vocab: Vec<Token>,
    special_tokens: Option<Vec<ControlToken>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// The file lists more tokens than the model has.
    default_vocab_size: Option<usize>,
    default_num_special_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct Token {
    token_bytes: String,
}

#[derive(Deserialize)]
struct ControlToken {
    rank: usize,
    token_str: String,
}

pub(super) fn tokenizer_json(path: &Path) -> Result<String, Error> {
    let file: Tekken = json::parse(path, input::read_text(path)?.as_bytes())?;
    let damaged = |cause: String| Error::damaged(path, cause);
    let controls = file.control_tokens().map_err(damaged)?;
    let tokens = file.plain_tokens(controls.len()).map_err(damaged)?;

    let spelled = tokens.iter().map(|bytes| spell_bytes(bytes));
    let ids = (0..).map(Value::from);
    let vocab: Map<_, _> = controls.iter().cloned().chain(spelled).zip(ids).collect();
    if vocab.len() != controls.len() + tokens.len() {
        return Err(damaged("it lists a token twice".into()));
    }
    let added = |(id, token)| {
        json!({
            "id": id,
            "content": token,
            "special": true,
            "normalized": false,
            "single_word": false,
            "lstrip": false,
            "rstrip": false,
        })
    };
    let split = json!({
        "type": "Split",
        "pattern": {"Regex": file.config.pattern},
        "behavior": "Isolated",
        "invert": false,
    });
    let bytes = json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": false,
        "use_regex": false,
    });
    let rewritten = json!({
        "added_tokens": controls.iter().enumerate().map(added).collect::<Value>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "model": {"type": "BPE", "ignore_merges": true, "vocab": vocab, "merges": merges(&tokens)},
    });
    Ok(rewritten.to_string())
}

impl Tekken {
    fn control_tokens(&self) -> Result<Vec<String>, String> {
        let named: Vec<(usize, &str)> = match &self.special_tokens {
            Some(listed) => listed
                .iter()
                .map(|token| (token.rank, &*token.token_str))
                .collect(),
            None => FIRST_CONTROL_TOKENS.into_iter().enumerate().collect(),
        };
        let count = self
            .config
            .default_num_special_tokens
            .unwrap_or(named.len());
        if count > MAX_CONTROL_TOKENS {
            return Err(format!("it claims {count} special tokens"));
        }
        let mut tokens: Vec<_> = (0..count).map(|id| format!("<SPECIAL_{id}>")).collect();
        for (rank, text) in named {
            let Some(token) = tokens.get_mut(rank) else {
                return Err(format!(
                    "the special token {text:?} is not among the first {count}"
                ));
            };
            *token = text.into();
        }
        Ok(tokens)
    }

    fn plain_tokens(&self, first_id: usize) -> Result<Vec<Vec<u8>>, String> {
        let size = self.config.default_vocab_size.unwrap_or(usize::MAX);
        let decode =
            |(rank, token): (usize, &Token)| match BASE64_STANDARD.decode(&token.token_bytes) {
                Ok(bytes) if (1..=MAX_TOKEN_BYTES).contains(&bytes.len()) => Ok(bytes),
                _ => Err(format!(
                    "token {rank} is not 1 to {MAX_TOKEN_BYTES} bytes in base64"
                )),
            };
        let used = self.vocab.iter().take(size.saturating_sub(first_id));
        used.enumerate().map(decode).collect()
    }
}

/// Every way to make a token from two others, in the order of the tokens that they make.
fn merges(tokens: &[Vec<u8>]) -> Vec<String> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    let mut merges = Vec::new();
    for token in tokens {
        let mut pairs: Vec<_> = (1..token.len())
            .filter_map(|cut| Some((*ranks.get(&token[..cut])?, *ranks.get(&token[cut..])?)))
            .collect();
        pairs.sort_unstable();
        for (left, right) in pairs {
            merges.push([spell_bytes(&tokens[left]), spell_bytes(&tokens[right])].join(" "));
        }
    }
    merges
}
