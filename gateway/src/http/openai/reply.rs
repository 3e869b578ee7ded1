//! A generation as OpenAI's replies and stream chunks.

use std::ops::Range;

use jitllm_proto::worker::Token;
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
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

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<WrittenChoice<'a>>,
    #[serde(flatten)]
    summary: Value,
}

#[derive(Serialize)]
struct WrittenChoice<'a> {
    index: usize,
    #[serde(flatten)]
    output: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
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

    pub async fn whole(mut self) -> Result<String, ApiError> {
        while self.pull().await?.is_some() {}
        // A large reply takes long to write out, and streams must go on meanwhile.
        let write = move || {
            let summary = json!({"usage": self.usage(), "jitllm": self.generation.timings()});
            self.write(0..self.choices.len(), summary)
        };
        tokio::task::spawn_blocking(write).await.map_err(|error| ApiError::engine(error.to_string()))
    }

    /// The next server-sent events, or `None` at the end.
    pub async fn next_events(&mut self) -> Option<String> {
        let event = |data: String| format!("data: {data}\n\n");
        while !self.closed {
            match self.pull().await {
                Ok(Some(index)) => {
                    if let Some(chunk) = self.take_chunk(index) {
                        return Some(event(chunk));
                    }
                }
                Ok(None) => {
                    self.closed = true;
                    let usage =
                        self.shape.include_usage.then(|| self.write(0..0, json!({"usage": self.usage()})));
                    return Some(usage.into_iter().chain(["[DONE]".into()]).map(event).collect());
                }
                Err(error) => {
                    self.closed = true;
                    return Some(event(error.body().to_string()));
                }
            }
        }
        None
    }

    /// What a choice has to send, if anything.
    fn take_chunk(&mut self, index: usize) -> Option<String> {
        let Choice { text, tokens, finish, .. } = &self.choices[index];
        if text.is_empty() && tokens.is_empty() && finish.is_none() {
            return None;
        }
        let mut summary = json!({});
        if self.shape.include_usage {
            summary["usage"] = Value::Null;
        }
        if finish.is_some() {
            summary["jitllm"] = json!(self.generation.timings());
        }
        let chunk = self.write(index..index + 1, summary);
        let choice = &mut self.choices[index];
        choice.text.clear();
        choice.tokens.clear();
        choice.has_sent = true;
        Some(chunk)
    }

    /// A reply or a chunk, with these choices and then the fields of `summary`.
    fn write(&self, choices: Range<usize>, summary: Value) -> String {
        let object = match self.shape {
            Shape { chat: false, .. } => "text_completion",
            Shape { stream: false, .. } => "chat.completion",
            Shape { stream: true, .. } => "chat.completion.chunk",
        };
        let (created, model) = (self.generation.arrival.time.as_second(), &self.generation.loaded.model.id);
        let choices = choices.map(|index| self.describe(index)).collect();
        let envelope = Envelope { id: &self.id, object, created, model, choices, summary };
        serde_json::to_string(&envelope).expect("all keys are strings")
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

    fn describe(&self, index: usize) -> WrittenChoice<'_> {
        let Choice { text, tokens, finish, has_sent, .. } = &self.choices[index];
        let mut output = match self.shape {
            Shape { chat: false, .. } => json!({"text": text}),
            Shape { stream: false, .. } => json!({"message": {"role": "assistant", "content": text}}),
            _ if *has_sent => json!({"delta": {"content": text}}),
            _ => json!({"delta": {"role": "assistant", "content": text}}),
        };
        if self.shape.token_ids {
            output["token_ids"] = tokens.iter().map(|(token, _)| token.id).collect();
            if !has_sent {
                output["prompt_token_ids"] = json!(self.generation.prompt);
            }
        }
        let tokenizer = &self.generation.loaded.model.tokenizer;
        let logprobs = self.shape.logprobs.then_some(Logprobs { tokenizer, tokens, chat: self.shape.chat });
        WrittenChoice { index, output, logprobs, finish_reason: *finish }
    }
}
