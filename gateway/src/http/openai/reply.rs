//! A generation as OpenAI's replies and stream chunks.

use std::fmt::Write;

use jitllm_proto::worker::Token;
use serde_json::{Map, Value, json};

use crate::{ApiError, Generation};

/// What the client asked to be told, and how.
#[derive(Clone, Copy)]
pub struct Shape {
    pub chat: bool,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
}

/// What a choice has produced and not yet sent.
#[derive(Default)]
struct Choice {
    text: String,
    /// Each with the number of characters before it.
    tokens: Vec<(Token, usize)>,
    characters: usize,
    finish: Option<&'static str>,
    has_sent: bool,
}

pub struct Reply {
    generation: Generation,
    shape: Shape,
    id: String,
    choices: Vec<Choice>,
    closed: bool,
}

impl Reply {
    pub fn new(generation: Generation, shape: Shape, choices: usize) -> Self {
        let id = format!("{}-{:016x}", if shape.chat { "chatcmpl" } else { "cmpl" }, fastrand::u64(..));
        Self {
            generation,
            shape,
            id,
            choices: (0..choices).map(|_| Choice::default()).collect(),
            closed: false,
        }
    }

    /// Takes in one token, and returns its choice.
    async fn pull(&mut self) -> Result<Option<usize>, ApiError> {
        let Some(delta) = self.generation.next().await? else { return Ok(None) };
        let choice = &mut self.choices[delta.choice];
        if self.shape.logprobs || self.shape.token_ids {
            choice.tokens.push((delta.token, choice.characters));
            choice.characters += delta.text.chars().count();
        }
        choice.text += &delta.text;
        choice.finish = delta.finish;
        Ok(Some(delta.choice))
    }

    pub async fn whole(mut self) -> Result<Value, ApiError> {
        while self.pull().await?.is_some() {}
        let choices = (0..self.choices.len()).map(|index| self.take_choice(index)).collect();
        let mut reply = self.envelope(choices);
        reply["usage"] = self.usage();
        reply["jitllm"] = json!(self.generation.timings());
        Ok(reply)
    }

    /// The next server-sent events, or `None` at the end.
    pub async fn next_events(&mut self) -> Option<String> {
        let mut events = String::new();
        while events.is_empty() && !self.closed {
            let mut send = |data: &dyn std::fmt::Display| _ = write!(events, "data: {data}\n\n");
            match self.pull().await {
                Ok(Some(index)) => {
                    let Choice { text, tokens, finish, .. } = &self.choices[index];
                    if text.is_empty() && tokens.is_empty() && finish.is_none() {
                        continue;
                    }
                    let (ends, choice) = (finish.is_some(), self.take_choice(index));
                    let mut chunk = self.envelope(vec![choice]);
                    if self.shape.include_usage {
                        chunk["usage"] = Value::Null;
                    }
                    if ends {
                        chunk["jitllm"] = json!(self.generation.timings());
                    }
                    send(&chunk.to_string());
                }
                Ok(None) => {
                    if self.shape.include_usage {
                        let mut chunk = self.envelope(Vec::new());
                        chunk["usage"] = self.usage();
                        send(&chunk);
                    }
                    send(&"[DONE]");
                    self.closed = true;
                }
                Err(error) => {
                    send(&error.body());
                    self.closed = true;
                }
            }
        }
        (!events.is_empty()).then_some(events)
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.shape {
            Shape { chat: false, .. } => "text_completion",
            Shape { stream: false, .. } => "chat.completion",
            Shape { stream: true, .. } => "chat.completion.chunk",
        };
        let (created, model) = (self.generation.arrival.time.as_second(), &self.generation.loaded.model.id);
        let mut envelope = json!({"id": self.id, "object": object, "created": created, "model": model});
        envelope["choices"] = choices.into();
        envelope
    }

    fn usage(&self) -> Value {
        let Generation { prompt, generated_tokens, restored_tokens, .. } = &self.generation;
        json!({
            "prompt_tokens": prompt.len(),
            "completion_tokens": generated_tokens,
            "total_tokens": prompt.len() + generated_tokens,
            "prompt_tokens_details": {"cached_tokens": restored_tokens},
        })
    }

    fn take_choice(&mut self, index: usize) -> Value {
        let choice = &mut self.choices[index];
        let (text, tokens) = (std::mem::take(&mut choice.text), std::mem::take(&mut choice.tokens));
        let (first, finish) = (!std::mem::replace(&mut choice.has_sent, true), choice.finish);
        let mut value = json!({"index": index});
        match self.shape {
            Shape { chat: false, .. } => value["text"] = text.into(),
            Shape { stream: false, .. } => value["message"] = json!({"role": "assistant", "content": text}),
            _ if first => value["delta"] = json!({"role": "assistant", "content": text}),
            _ => value["delta"] = json!({"content": text}),
        }
        value["logprobs"] = match self.shape {
            Shape { logprobs: false, .. } => Value::Null,
            Shape { chat: true, .. } => self.chat_logprobs(&tokens),
            Shape { chat: false, .. } => self.completion_logprobs(&tokens),
        };
        value["finish_reason"] = finish.into();
        if self.shape.token_ids {
            value["token_ids"] = tokens.iter().map(|(token, _)| token.id).collect();
            if first {
                value["prompt_token_ids"] = json!(self.generation.prompt);
            }
        }
        value
    }

    fn bytes(&self, id: u32) -> &[u8] {
        self.generation.loaded.model.tokenizer.token_bytes(id)
    }

    /// Part of a character is spelt out, as OpenAI does, so that different tokens keep different names.
    fn name(&self, id: u32) -> String {
        let escaped =
            |_| self.bytes(id).iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"));
        str::from_utf8(self.bytes(id)).map_or_else(escaped, str::to_owned)
    }

    fn chat_logprobs(&self, tokens: &[(Token, usize)]) -> Value {
        let entry =
            |id, logprob: f32| json!({"token": self.name(id), "logprob": logprob, "bytes": self.bytes(id)});
        let content = tokens.iter().map(|(token, _)| {
            let mut chosen = entry(token.id, token.logprob);
            chosen["top_logprobs"] =
                token.alternatives.iter().map(|other| entry(other.id, other.logprob)).collect();
            chosen
        });
        json!({"content": content.collect::<Value>(), "refusal": null})
    }

    fn completion_logprobs(&self, tokens: &[(Token, usize)]) -> Value {
        let top = |token: &Token| {
            let mut top = Map::new();
            // Where a byte token and a word piece read alike, the likelier one stands for both.
            for (id, logprob) in
                token.alternatives.iter().map(|a| (a.id, a.logprob)).chain([(token.id, token.logprob)])
            {
                top.entry(self.name(id)).or_insert(logprob.into());
            }
            top
        };
        json!({
            "tokens": tokens.iter().map(|(token, _)| self.name(token.id)).collect::<Value>(),
            "token_logprobs": tokens.iter().map(|(token, _)| token.logprob).collect::<Value>(),
            "top_logprobs": tokens.iter().map(|(token, _)| top(token)).collect::<Value>(),
            "text_offset": tokens.iter().map(|(_, offset)| *offset).collect::<Value>(),
        })
    }
}
