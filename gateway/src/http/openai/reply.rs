//! Writes a generation as OpenAI's completion, or as its stream of chunks.

use std::ops::Range;

use jitllm_api::Timings;
use jitllm_proto::worker::Token;
use jitllm_text::Fragment;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::logprobs::Logprobs;
use super::schema::ToolCall;
use crate::error::ApiError;
use crate::generation::choice::Finish;
use crate::generation::{Delta, Generation};
use crate::http::common::reply::{ReplyFormat, content_bytes, data_event, new_id};
use crate::http::common::schema::TimingsSchema;
use crate::request::Request;

/// For a token or an alternative with its log-probability: as it came, and as JSON.
const LOGPROB_BYTES: usize = 256;
/// For a prompt's token that a choice repeats, as an id or as text.
const ECHO_BYTES: usize = 48;

/// These say what the client asked to be told, and how.
#[derive(Clone, Copy)]
pub struct ReplyOptions {
    pub chat: bool,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
    /// The reply has the prompt and no new token.
    pub only_echo: bool,
}

struct Call {
    /// This has the call's id and its tool's name, until they have been sent.
    head: Option<(String, String)>,
    arguments: String,
}

/// What a choice has produced and not yet sent.
#[derive(Default)]
struct UnsentOutput {
    text: String,
    reasoning: String,
    calls: Vec<Call>,
    /// Each has the number of characters before it.
    tokens: Vec<(Token, usize)>,
    /// This many of those are the prompt's.
    echoed: usize,
    characters: usize,
    finish: Option<Finish>,
    has_begun: bool,
    has_sent: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Completion<'a> {
    id: &'a str,
    #[schema(inline)]
    object: CompletionKind,
    created: i64,
    model: &'a str,
    #[schema(inline)]
    choices: Vec<CompletionChoice<'a>>,
    // A chunk may leave this out or have it as null, and clients can tell those apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Usage, required)]
    usage: Option<Option<Usage>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = TimingsSchema, required)]
    jitllm: Option<Timings>,
}

#[derive(Serialize, ToSchema)]
enum CompletionKind {
    #[serde(rename = "text_completion")]
    Text,
    #[serde(rename = "chat.completion")]
    Chat,
    #[serde(rename = "chat.completion.chunk")]
    ChatChunk,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    #[schema(value_type = Object)]
    prompt_tokens_details: Value,
    #[schema(value_type = Object)]
    completion_tokens_details: Value,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Serialize, ToSchema)]
struct AssistantMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = String, required)]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, required)]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<ToolCall>)]
    tool_calls: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<AssistantMessage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    delta: Option<AssistantMessage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[schema(value_type = Option<Object>)]
    logprobs: Option<Logprobs<'a>>,
    #[schema(inline, required)]
    finish_reason: Option<FinishReason>,
}

pub struct CompletionWriter {
    options: ReplyOptions,
    id: String,
    choices: Vec<UnsentOutput>,
    /// With `echo`, this has the text of each prompt that came as text.
    echoes: Option<Vec<Option<String>>>,
}

impl Completion<'_> {
    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("all keys are strings")
    }
}

impl UnsentOutput {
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
            Fragment::Arguments(text) => {
                if let Some(call) = self.calls.last_mut() {
                    call.arguments += &text;
                }
            }
        }
    }

    fn unsent_calls(&self, with_index: bool) -> Vec<Value> {
        let describe = |(index, Call { head, arguments }): (usize, &Call)| {
            let mut call = match head {
                Some((id, name)) => {
                    json!({
                        "id": id,
                        "type": "function",
                        "function": {"name": name, "arguments": arguments},
                    })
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

    fn message(&self, is_delta: bool) -> AssistantMessage {
        let tool_calls = self.unsent_calls(is_delta);
        let has_other_output = !tool_calls.is_empty() || is_delta && !self.reasoning.is_empty();
        let content = if !self.text.is_empty() || !has_other_output {
            Some(Some(self.text.clone()))
        } else if !self.has_sent {
            Some(None)
        } else {
            None
        };
        AssistantMessage {
            role: (!self.has_sent).then_some("assistant"),
            content,
            reasoning_content: self.reasoning.clone(),
            tool_calls,
        }
    }
}

impl ReplyFormat for CompletionWriter {
    fn is_stream(&self) -> bool {
        self.options.stream
    }

    /// OpenAI's SDK needs a chat's choices to appear in order, and would count the first token of a
    /// later one twice.
    fn open(&mut self, generation: &Generation) -> String {
        let count = if self.options.chat && self.choices.len() > 1 {
            self.choices.len()
        } else {
            0
        };
        (0..count)
            .map(|index| data_event(self.take_chunk(generation, index)))
            .collect()
    }

    fn kept_bytes(&self, generation: &Generation, delta: &Delta) -> usize {
        if self.options.stream {
            return 0;
        }
        let mut bytes = content_bytes(generation, &delta.token);
        if self.options.logprobs || self.options.token_ids {
            let tokens = delta.scores.iter().chain([&delta.token]);
            let entries: usize = tokens.map(|token| 1 + token.alternatives.len()).sum();
            bytes += entries * LOGPROB_BYTES;
        }
        let repeats_prompt = self.options.token_ids || self.echoes.is_some();
        if repeats_prompt && !self.choices[delta.choice].has_begun {
            bytes += generation.prompts[generation.prompt_of(delta.choice)].len() * ECHO_BYTES;
        }
        bytes
    }

    fn push(&mut self, generation: &Generation, delta: Delta) -> String {
        let Delta {
            choice: index,
            fragments,
            token,
            finish,
            scores,
        } = delta;
        if !self.choices[index].has_begun {
            self.choices[index].has_begun = true;
            self.echo(generation, index, scores);
        }
        let choice = &mut self.choices[index];
        if self.options.only_echo {
            choice.finish = Some(Finish::Length);
        } else {
            if self.options.logprobs || self.options.token_ids {
                choice.tokens.push((token, choice.characters));
            }
            choice.finish = finish;
            let is_silent =
                fragments.is_empty() && choice.text.is_empty() && choice.tokens.is_empty();
            for fragment in fragments {
                choice.add(fragment);
            }
            if is_silent && choice.finish.is_none() {
                return String::new();
            }
        }
        if self.options.stream {
            data_event(self.take_chunk(generation, index))
        } else {
            String::new()
        }
    }

    fn close(&mut self, generation: &Generation) -> String {
        let mut events = String::new();
        if self.options.include_usage {
            let mut chunk = self.completion(generation, 0..0);
            chunk.usage = Some(Some(self.usage(generation)));
            events = data_event(chunk.to_json());
        }
        events + &data_event("[DONE]")
    }

    fn fail(&mut self, _: Option<&Generation>, error: &ApiError) -> String {
        data_event(error.openai_body())
    }

    fn to_json(&self, generation: &Generation) -> String {
        let mut completion = self.completion(generation, 0..self.choices.len());
        completion.usage = Some(Some(self.usage(generation)));
        completion.jitllm = Some(generation.timings());
        completion.to_json()
    }
}

impl CompletionWriter {
    pub fn new(
        request: &Request,
        options: ReplyOptions,
        echoes: Option<Vec<Option<String>>>,
    ) -> Self {
        let choices = (0..request.prompts.len() * request.choices as usize)
            .map(|_| UnsentOutput::default())
            .collect();
        Self {
            id: new_id(if options.chat { "chatcmpl-" } else { "cmpl-" }),
            options,
            choices,
            echoes,
        }
    }

    fn echo(&mut self, generation: &Generation, index: usize, scores: Vec<Token>) {
        let Some(echoes) = &self.echoes else {
            return;
        };
        let prompt = generation.prompt_of(index);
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
        if self.options.logprobs {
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
        let mut chunk = self.completion(generation, index..index + 1);
        if self.options.include_usage {
            chunk.usage = Some(None);
        }
        if self.choices[index].finish.is_some() {
            chunk.jitllm = Some(generation.timings());
        }
        let chunk = chunk.to_json();
        let UnsentOutput {
            calls, characters, ..
        } = std::mem::take(&mut self.choices[index]);
        let calls = calls
            .iter()
            .map(|_| Call {
                head: None,
                arguments: String::new(),
            })
            .collect();
        self.choices[index] = UnsentOutput {
            calls,
            characters,
            has_begun: true,
            has_sent: true,
            ..UnsentOutput::default()
        };
        chunk
    }

    fn kind(&self) -> CompletionKind {
        if !self.options.chat {
            CompletionKind::Text
        } else if self.options.stream {
            CompletionKind::ChatChunk
        } else {
            CompletionKind::Chat
        }
    }

    /// Returns a reply or a chunk with these choices, and without usage or timings.
    fn completion<'a>(
        &'a self,
        generation: &'a Generation,
        choices: Range<usize>,
    ) -> Completion<'a> {
        Completion {
            id: &self.id,
            object: self.kind(),
            created: generation.arrival.time.as_second(),
            model: &generation.loaded.model.id,
            choices: choices
                .map(|index| self.describe(generation, index))
                .collect(),
            usage: None,
            jitllm: None,
        }
    }

    fn usage(&self, generation: &Generation) -> Usage {
        let prompt = generation.prompt_tokens();
        let generated = if self.options.only_echo {
            0
        } else {
            generation.generated_tokens
        };
        Usage {
            prompt_tokens: prompt,
            completion_tokens: generated,
            total_tokens: prompt + generated,
            prompt_tokens_details: json!({"cached_tokens": generation.restored_tokens}),
            completion_tokens_details: json!({"reasoning_tokens": generation.reasoning_tokens}),
        }
    }

    fn describe<'a>(&'a self, generation: &'a Generation, index: usize) -> CompletionChoice<'a> {
        let choice = &self.choices[index];
        let logprobs = Logprobs {
            tokenizer: &generation.loaded.model.tokenizer,
            tokens: &choice.tokens,
            chat: self.options.chat,
        };
        let mut written = CompletionChoice {
            index,
            text: None,
            message: None,
            delta: None,
            token_ids: None,
            prompt_token_ids: None,
            logprobs: self.options.logprobs.then_some(logprobs),
            finish_reason: choice.finish.as_ref().map(|finish| match finish {
                Finish::End | Finish::StopString(_) => FinishReason::Stop,
                Finish::Length => FinishReason::Length,
                Finish::ToolCalls => FinishReason::ToolCalls,
            }),
        };
        match self.kind() {
            CompletionKind::Text => written.text = Some(&choice.text),
            CompletionKind::Chat => written.message = Some(choice.message(false)),
            CompletionKind::ChatChunk => written.delta = Some(choice.message(true)),
        }
        if self.options.token_ids {
            let generated = &choice.tokens[choice.echoed..];
            written.token_ids = Some(generated.iter().map(|(token, _)| token.id).collect());
            if !choice.has_sent {
                let prompt = generation.prompt_of(index);
                written.prompt_token_ids = Some(generation.prompts[prompt].clone());
            }
        }
        written
    }
}
