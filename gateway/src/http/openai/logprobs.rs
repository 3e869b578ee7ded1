//! Writes log-probabilities in OpenAI's two shapes. They are written token by token, because as one
//! JSON tree a long reply's would take a hundred times their memory.

use jitllm_proto::worker::Token;
use jitllm_text::Tokenizer;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

pub struct Logprobs<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Each has the number of characters before it. A prompt's first has NaN, which is written as
    /// null.
    pub tokens: &'a [(Token, usize)],
    pub chat: bool,
}

/// This array's items are made as they are written.
struct Lazy<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Lazy<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        let tokens = self.tokens.iter().map(|(token, _)| token);
        if self.chat {
            map.serialize_entry(
                "content",
                &Lazy(tokens.map(|token| chat_entry(self.tokenizer, token))),
            )?;
            map.serialize_entry("refusal", &())?;
        } else {
            map.serialize_entry(
                "tokens",
                &Lazy(tokens.clone().map(|token| name(self.tokenizer, token.id))),
            )?;
            map.serialize_entry(
                "token_logprobs",
                &Lazy(tokens.clone().map(|token| f64::from(token.logprob))),
            )?;
            map.serialize_entry(
                "top_logprobs",
                &Lazy(tokens.map(|token| (!token.logprob.is_nan()).then(|| self.by_name(token)))),
            )?;
            map.serialize_entry(
                "text_offset",
                &Lazy(self.tokens.iter().map(|(_, offset)| offset)),
            )?;
        }
        map.end()
    }
}

/// Part of a character is spelt out, as OpenAI does, so that different tokens keep different
/// names.
fn name(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.token_bytes(id);
    let escaped = |_| {
        bytes.iter().fold("bytes:".to_owned(), |name, byte| {
            format!("{name}\\x{byte:02x}")
        })
    };
    str::from_utf8(bytes).map_or_else(escaped, str::to_owned)
}

pub fn chat_entry(tokenizer: &Tokenizer, token: &Token) -> Value {
    let entry = |id, logprob: f32| {
        json!({
            "token": name(tokenizer, id),
            "logprob": logprob,
            "bytes": tokenizer.token_bytes(id),
        })
    };
    let mut chosen = entry(token.id, token.logprob);
    chosen["top_logprobs"] = token
        .alternatives
        .iter()
        .map(|other| entry(other.id, other.logprob))
        .collect();
    chosen
}

impl Logprobs<'_> {
    fn by_name(&self, token: &Token) -> Map<String, Value> {
        let mut top = Map::new();
        // Where a byte token and a word piece read alike, the likelier one stands for both.
        for (id, logprob) in token
            .alternatives
            .iter()
            .map(|a| (a.id, a.logprob))
            .chain([(token.id, token.logprob)])
        {
            top.entry(name(self.tokenizer, id))
                .or_insert(logprob.into());
        }
        top
    }
}
