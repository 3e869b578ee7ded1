//! Turns one choice's tokens into text, and that into reasoning, content and tool calls.

use jitllm_proto::worker::{self, Token};
use jitllm_text::{Fragment, ReplyReader, TextStream, Tokenizer};

#[derive(Clone, PartialEq)]
pub enum Finish {
    End,
    StopString(String),
    Length,
    /// The reply ended by itself, after complete tool calls.
    ToolCalls,
}

impl Finish {
    /// Returns OpenAI's `finish_reason`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::End | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

#[derive(Clone)]
pub struct Detokenizer {
    pub text: TextStream,
    /// Only a chat's reply is parsed.
    pub reader: Option<ReplyReader>,
}

impl Detokenizer {
    pub fn is_thinking(&self) -> bool {
        self.reader.as_ref().is_some_and(ReplyReader::is_thinking)
    }

    pub fn has_broken_call(&self) -> bool {
        self.reader
            .as_ref()
            .map(ReplyReader::calls)
            .is_some_and(|(begun, whole)| whole < begun)
    }

    pub fn push(
        &mut self,
        token: &Token,
        tokenizer: &Tokenizer,
        stops: &[String],
    ) -> (Vec<Fragment>, Option<Finish>) {
        let mut text = String::new();
        let mut finish = Some(Finish::End);
        if token.finish != Some(worker::Finish::EndToken.into()) {
            let piece = self.text.push(tokenizer, token.id);
            let stopped = piece
                .stopped_by
                .map(|index| Finish::StopString(stops[index].clone()));
            text = piece.text;
            finish = stopped.or(token.finish.map(|_| Finish::Length));
        }
        if finish.is_some() {
            text += &self.text.finish();
        }
        let Some(reader) = &mut self.reader else {
            let mut fragments = Vec::new();
            if !text.is_empty() {
                fragments.push(Fragment::Content(text));
            }
            return (fragments, finish);
        };
        let mut fragments = reader.push(&text);
        if finish.is_some() {
            fragments.extend(reader.finish(finish != Some(Finish::End)));
        }
        let (begun, whole) = reader.calls();
        let has_called = reader.is_done()
            || begun > 0 && whole == begun && !matches!(finish, None | Some(Finish::Length));
        if has_called {
            finish = Some(Finish::ToolCalls);
        }
        (fragments, finish)
    }
}
