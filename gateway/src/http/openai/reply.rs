//! A generation as OpenAI's replies and stream chunks.

use std::ops::Range;

use jitllm_proto::worker::Token;
use jitllm_text::Fragment;
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use crate::http::reply::{Format, new_id};
use crate::{ApiError, Delta, Finish, Generation, Request};

/// What the client asked to be told, and how.
#[derive(Clone, Copy)]
pub struct Shape {
    pub chat: bool,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
    /// The prompt, and no new token.
    pub only_echo: bool,
}

struct Call {
    /// Its id and its tool's name, until they have been sent.
    head: Option<(String, String)>,
    arguments: String,
}

/// What a choice has produced and not yet sent.
#[derive(Default)]
struct Choice {
    text: String,
    reasoning: String,
    calls: Vec<Call>,
    /// Each with the number of characters before it.
    tokens: Vec<(Token, usize)>,
    /// How many of those are the prompt's.
    echoed: usize,
    characters: usize,
    finish: Option<Finish>,
    has_begun: bool,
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
    shape: Shape,
    id: String,
    choices: Vec<Choice>,
    /// With `echo`, the text of each prompt that came as text.
    echoes: Option<Vec<Option<String>>>,
}

fn event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

impl Choice {
    fn add(&mut self, fragment: Fragment) {
        match fragment {
            Fragment::Content(text) => {
                self.characters += text.chars().count();
                self.text += &text;
            }
            Fragment::Reasoning(text) => self.reasoning += &text,
            Fragment::Call(name) => self.calls.push(Call {
                head: Some((new_id("call_"), name)),
                arguments: String::new(),
            }),
            Fragment::Arguments(text) => self
                .calls
                .last_mut()
                .into_iter()
                .for_each(|call| call.arguments += &text),
        }
    }

    fn unsent_calls(&self, with_index: bool) -> Vec<Value> {
        let describe = |(index, Call { head, arguments }): (usize, &Call)| {
            let mut call = match head {
                Some((id, name)) => {
                    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
                }
                None if arguments.is_empty() => return None,
                None => json!({"function": {"arguments": arguments}}),
            };
            if with_index {
                call["index"] = index.into();
            }
            Some(call)
        };
        self.calls.iter().enumerate().filter_map(describe).collect()
    }

    fn message(&self, is_delta: bool) -> Value {
        let mut message = json!({});
        let calls = self.unsent_calls(is_delta);
        if !self.has_sent {
            message["role"] = "assistant".into();
        }
        if !self.text.is_empty() || calls.is_empty() && (self.reasoning.is_empty() || !is_delta) {
            message["content"] = self.text.as_str().into();
        } else if !self.has_sent {
            message["content"] = Value::Null;
        }
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }
}

impl Format for Reply {
    fn is_stream(&self) -> bool {
        self.shape.stream
    }

    /// OpenAI's SDK needs a chat's choices to appear in order, and would count the first token of a later one twice.
    fn open(&mut self, generation: &Generation) -> String {
        let count = if self.shape.chat && self.choices.len() > 1 {
            self.choices.len()
        } else {
            0
        };
        (0..count)
            .map(|index| event(self.take_chunk(generation, index)))
            .collect()
    }

    fn take(&mut self, generation: &Generation, delta: Delta) -> String {
        let Delta {
            choice: index,
            fragments,
            token,
            finish,
            scores,
        } = delta;
        if !std::mem::replace(&mut self.choices[index].has_begun, true) {
            self.echo(generation, index, scores);
        }
        let choice = &mut self.choices[index];
        if self.shape.only_echo {
            choice.finish = Some(Finish::Length);
        } else {
            choice.tokens.extend(
                (self.shape.logprobs || self.shape.token_ids).then_some((token, choice.characters)),
            );
            choice.finish = finish;
            let is_silent =
                fragments.is_empty() && choice.text.is_empty() && choice.tokens.is_empty();
            fragments
                .into_iter()
                .for_each(|fragment| choice.add(fragment));
            if is_silent && choice.finish.is_none() {
                return String::new();
            }
        }
        if self.shape.stream {
            event(self.take_chunk(generation, index))
        } else {
            String::new()
        }
    }

    fn close(&mut self, generation: &Generation) -> String {
        let usage = self
            .shape
            .include_usage
            .then(|| self.write(generation, 0..0, json!({"usage": self.usage(generation)})));
        usage
            .into_iter()
            .chain(["[DONE]".into()])
            .map(event)
            .collect()
    }

    fn fail(&mut self, _: Option<&Generation>, error: &ApiError) -> String {
        event(error.body())
    }

    fn whole(&self, generation: &Generation) -> String {
        let summary = json!({"usage": self.usage(generation), "jitllm": generation.timings()});
        self.write(generation, 0..self.choices.len(), summary)
    }
}

impl Reply {
    pub fn new(request: &Request, shape: Shape, echoes: Option<Vec<Option<String>>>) -> Self {
        let choices = (0..request.prompts.len() * request.choices as usize)
            .map(|_| Choice::default())
            .collect();
        Self {
            id: new_id(if shape.chat { "chatcmpl-" } else { "cmpl-" }),
            shape,
            choices,
            echoes,
        }
    }

    fn echo(&mut self, generation: &Generation, index: usize, scores: Vec<Token>) {
        let (Some(echoes), prompt) = (&self.echoes, generation.prompt_of(index)) else {
            return;
        };
        let choice = &mut self.choices[index];
        let ids = &generation.prompts[prompt];
        let mut starts = Vec::new();
        let tokenizer = &generation.loaded.model.tokenizer;
        // Text comes back as it was sent, so without the BOS that it was given.
        let spelt = |ids| tokenizer.detokenize(ids, true, |_| {});
        let skipped = usize::from(echoes[prompt].as_ref().is_some_and(|text| {
            tokenizer.is_control(ids[0]) && !text.starts_with(&spelt(&ids[..1]))
        }));
        starts.resize(skipped, 0);
        let text = tokenizer.detokenize(&ids[skipped..], true, |start| starts.push(start));
        choice.add(Fragment::Content(echoes[prompt].clone().unwrap_or(text)));
        if self.shape.logprobs {
            let first = Token {
                id: ids[0],
                logprob: f32::NAN,
                ..Token::default()
            };
            choice
                .tokens
                .extend([first].into_iter().chain(scores).zip(starts));
            choice.echoed = choice.tokens.len();
        }
    }

    fn take_chunk(&mut self, generation: &Generation, index: usize) -> String {
        let mut summary = json!({});
        if self.shape.include_usage {
            summary["usage"] = Value::Null;
        }
        if self.choices[index].finish.is_some() {
            summary["jitllm"] = json!(generation.timings());
        }
        let chunk = self.write(generation, index..index + 1, summary);
        let Choice {
            calls, characters, ..
        } = std::mem::take(&mut self.choices[index]);
        let calls = calls
            .iter()
            .map(|_| Call {
                head: None,
                arguments: String::new(),
            })
            .collect();
        self.choices[index] = Choice {
            calls,
            characters,
            has_begun: true,
            has_sent: true,
            ..Choice::default()
        };
        chunk
    }

    /// A reply or a chunk, with these choices and then the fields of `summary`.
    fn write(&self, generation: &Generation, choices: Range<usize>, summary: Value) -> String {
        let object = match self.shape {
            Shape { chat: false, .. } => "text_completion",
            Shape { stream: false, .. } => "chat.completion",
            Shape { stream: true, .. } => "chat.completion.chunk",
        };
        let created = generation.arrival.time.as_second();
        let model = &generation.loaded.model.id;
        let choices = choices
            .map(|index| self.describe(generation, index))
            .collect();
        let envelope = Envelope {
            id: &self.id,
            object,
            created,
            model,
            choices,
            summary,
        };
        serde_json::to_string(&envelope).expect("all keys are strings")
    }

    fn usage(&self, generation: &Generation) -> Value {
        let prompt = generation.prompt_tokens();
        let generated = if self.shape.only_echo {
            0
        } else {
            generation.generated_tokens
        };
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": generation.restored_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        })
    }

    fn describe<'a>(&'a self, generation: &'a Generation, index: usize) -> WrittenChoice<'a> {
        let choice @ Choice { tokens, .. } = &self.choices[index];
        let mut output = match self.shape {
            Shape { chat: false, .. } => json!({"text": choice.text}),
            Shape { stream: false, .. } => json!({"message": choice.message(false)}),
            Shape { stream: true, .. } => json!({"delta": choice.message(true)}),
        };
        if self.shape.token_ids {
            output["token_ids"] = tokens[choice.echoed..]
                .iter()
                .map(|(token, _)| token.id)
                .collect();
            if !choice.has_sent {
                output["prompt_token_ids"] = json!(generation.prompts[generation.prompt_of(index)]);
            }
        }
        let tokenizer = &generation.loaded.model.tokenizer;
        let logprobs = self.shape.logprobs.then_some(Logprobs {
            tokenizer,
            tokens,
            chat: self.shape.chat,
        });
        WrittenChoice {
            index,
            output,
            logprobs,
            finish_reason: choice.finish.as_ref().map(Finish::name),
        }
    }
}
