//! One choice's tokens become text, and that becomes reasoning, content and calls.

use jitllm_proto::worker::{self, Token};
use jitllm_text::{Fragment, ReplyReader, TextStream, Tokenizer};

#[derive(Clone, PartialEq)]
pub enum Finish {
    End,
    StopString(String),
    Length,
    /// It ended of itself, after whole calls.
    ToolCalls,
}

impl Finish {
    /// As OpenAI names it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::End | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

#[derive(Clone)]
pub struct Choice {
    pub text: TextStream,
    /// For a chat.
    pub reader: Option<ReplyReader>,
}

impl Choice {
    pub fn is_thinking(&self) -> bool {
        self.reader.as_ref().is_some_and(ReplyReader::is_thinking)
    }

    pub fn has_broken_call(&self) -> bool {
        self.reader
            .as_ref()
            .map(ReplyReader::calls)
            .is_some_and(|(begun, whole)| whole < begun)
    }

    pub fn take(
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
            return (
                (!text.is_empty())
                    .then_some(Fragment::Content(text))
                    .into_iter()
                    .collect(),
                finish,
            );
        };
        let mut fragments = reader.push(&text);
        if finish.is_some() {
            fragments.extend(reader.finish(finish != Some(Finish::End)));
        }
        let (begun, whole) = reader.calls();
        let has_called = reader.is_done()
            || begun > 0 && whole == begun && !matches!(finish, None | Some(Finish::Length));
        (
            fragments,
            if has_called {
                Some(Finish::ToolCalls)
            } else {
                finish
            },
        )
    }
}
