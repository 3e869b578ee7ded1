//! Turns one choice's tokens into text, and that into reasoning, content and tool calls.

use jitllm_proto::worker::{self, Token};
use jitllm_text::{Fragment, ReplyReader, StopFilter, TextStream, Tokenizer};

use super::lines::LineFilter;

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
    /// These see a chat's content, and neither its reasoning nor its calls.
    pub content_stops: StopFilter,
    pub lines: Option<LineFilter>,
    pub reasoning_tokens: usize,
}

/// Cuts the fragments at a stop string in their content, and returns that string.
fn filter_content(stops: &mut StopFilter, fragments: &mut Vec<Fragment>) -> Option<String> {
    for fragment in std::mem::take(fragments) {
        let Fragment::Content(text) = fragment else {
            push_content(fragments, stops.finish());
            fragments.push(fragment);
            continue;
        };
        let piece = stops.push(&text);
        push_content(fragments, piece.text);
        if piece.stopped_by.is_some() {
            return piece.stopped_by;
        }
    }
    None
}

fn push_content(fragments: &mut Vec<Fragment>, text: String) {
    if !text.is_empty() {
        fragments.push(Fragment::Content(text));
    }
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

    fn decode(&mut self, token: &Token, tokenizer: &Tokenizer) -> (String, Option<Finish>) {
        let mut text = String::new();
        let mut finish = Some(Finish::End);
        if token.finish != Some(worker::Finish::EndToken.into()) {
            let piece = self.text.push(tokenizer, token.id);
            let stopped = piece.stopped_by.map(Finish::StopString);
            text = piece.text;
            finish = stopped.or(token.finish.map(|_| Finish::Length));
        }
        if finish.is_some() {
            text += &self.text.finish();
        }
        if let Some(lines) = &mut self.lines
            && lines.cut(&mut text, finish.is_some())
        {
            finish = Some(Finish::Length);
        }
        (text, finish)
    }

    pub fn push(
        &mut self,
        token: &Token,
        tokenizer: &Tokenizer,
    ) -> (Vec<Fragment>, Option<Finish>) {
        let (text, mut finish) = self.decode(token, tokenizer);
        let Some(reader) = &mut self.reader else {
            let mut fragments = Vec::new();
            push_content(&mut fragments, text);
            return (fragments, finish);
        };
        let was_thinking = reader.is_thinking();
        let mut fragments = reader.push(&text);
        if finish.is_some() {
            fragments.extend(reader.finish(finish != Some(Finish::End)));
        }
        self.reasoning_tokens += usize::from(was_thinking || reader.is_thinking());
        if let Some(stop) = filter_content(&mut self.content_stops, &mut fragments) {
            finish = Some(Finish::StopString(stop));
        } else if finish.is_some() {
            push_content(&mut fragments, self.content_stops.finish());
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
