//! Splits a reply into reasoning, content and tool calls as it streams. The result does not depend
//! on where the text was cut into pieces.
//!
//! This file reads the text around calls. Each of the others reads one syntax.

mod between_calls;
mod channels;
mod json_call;
mod json_scan;
mod literal_call;
mod search;
mod xml_call;

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use self::channels::Channel;
use self::json_scan::JsonScanner;
use self::literal_call::LiteralCall;
use self::search::{Mismatch, after_any, find};
use self::xml_call::XmlCall;
use super::format::{CallFormat, Tool};
use super::markers::{THINKING_MARKERS, gemma, granite};
use super::thinking::Thinking;

const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fragment {
    Reasoning(String),
    Content(String),
    /// A call begins, of the tool with this name.
    Call(String),
    /// More of the last call's JSON.
    Arguments(String),
}

#[derive(Clone)]
enum State {
    Start,
    /// In reasoning, which this marker ends.
    Thinking(&'static str),
    /// At the start of the content. Llama's calls can begin here without a marker.
    ContentStart,
    Text,
    /// In Granite's `<response>`.
    Response,
    /// In the header of one of Harmony's messages.
    Header,
    /// In the text of one of Harmony's messages.
    Message(Channel),
    /// After a marker or a call, where another may begin.
    BetweenCalls,
    /// In a call's object, while its name or its arguments are not known.
    CallStart(JsonScanner),
    /// In arguments that end at this depth.
    Arguments(JsonScanner, usize),
    /// In a call's object, after its arguments.
    CallEnd(JsonScanner),
    Xml(XmlCall),
    Literals(LiteralCall),
    /// After the only call that was allowed.
    Done,
}

#[derive(Clone)]
pub struct ReplyReader {
    format: Option<CallFormat>,
    tools: Arc<[Tool]>,
    one_call: bool,
    is_json: bool,
    thinking: Thinking,
    expects_response_tag: bool,
    state: State,
    unread: String,
    /// Whether the model has ended the reply, so that `unread` is all that is left of it.
    has_ended: bool,
    /// Text that looks like the start of a call. It becomes content if no call follows.
    call_prefix: String,
    /// Set at the start of a part, where white space is dropped.
    trims_next_text: bool,
    follows_call: bool,
    /// The channels that have had a message.
    used_channels: Vec<Channel>,
    calls_begun: usize,
    calls_ended: usize,
    out: Vec<Fragment>,
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

impl ReplyReader {
    /// Without a `format`, calls are not looked for.
    pub fn new(
        thinking: Thinking,
        format: Option<CallFormat>,
        tools: Arc<[Tool]>,
        one_call: bool,
    ) -> Self {
        let state = match thinking {
            Thinking::Open([_, close]) => State::Thinking(close),
            Thinking::Channels => State::Header,
            Thinking::FinalChannel => State::Message(Channel::Final),
            Thinking::Off | Thinking::May(_) | Thinking::ThenResponse { .. } => State::Start,
        };
        Self {
            format,
            tools,
            one_call,
            is_json: false,
            thinking,
            expects_response_tag: thinking == Thinking::ThenResponse { is_asked: true },
            trims_next_text: matches!(state, State::Thinking(_)),
            state,
            unread: String::new(),
            has_ended: false,
            call_prefix: String::new(),
            follows_call: false,
            used_channels: Vec::new(),
            calls_begun: 0,
            calls_ended: 0,
            out: Vec::new(),
        }
    }

    /// Says that the content is JSON, in which a marker is part of a string and does not begin a
    /// call.
    pub fn with_json(self, is_json: bool) -> Self {
        Self { is_json, ..self }
    }

    pub fn push(&mut self, text: &str) -> Vec<Fragment> {
        self.unread += text;
        while let Some(next) = self.advance() {
            self.state = next;
        }
        mem::take(&mut self.out)
    }

    /// Releases what was held back. If the reply `is_cut` off at the start of a call, that counts
    /// as an unfinished call and not as content.
    pub fn finish(&mut self, is_cut: bool) -> Vec<Fragment> {
        self.has_ended = !is_cut;
        self.out = self.push("");
        let is_marked = self.follows_opener();
        let rest = mem::take(&mut self.call_prefix) + &mem::take(&mut self.unread);
        match self.state {
            State::Thinking(_) => self.emit(Fragment::Reasoning, rest.trim_end()),
            State::Header => self.finish_header(&rest, is_cut),
            State::Message(channel) => self.emit(channel.fragment(), &rest),
            State::Response if rest.trim() == granite::RESPONSE_END => {}
            State::BetweenCalls | State::CallStart(_) if is_cut && is_marked => {
                self.calls_begun += 1
            }
            State::BetweenCalls | State::CallStart(_) if self.follows_call => {}
            State::Start
            | State::ContentStart
            | State::Text
            | State::Response
            | State::BetweenCalls
            | State::CallStart(_) => self.emit(Fragment::Content, &rest),
            _ => {}
        }
        mem::take(&mut self.out)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(
            self.state,
            State::Thinking(_) | State::Message(Channel::Analysis)
        )
    }

    /// Whether nothing more is wanted.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// How many calls have begun, and how many of those are whole.
    pub fn calls(&self) -> (usize, usize) {
        (self.calls_begun, self.calls_ended)
    }

    fn emit(&mut self, kind: fn(String) -> Fragment, text: &str) {
        let text = if self.trims_next_text {
            text.trim_start()
        } else {
            text
        };
        if !text.is_empty() {
            self.trims_next_text = false;
            self.out.push(kind(text.into()));
        }
    }

    fn take(&mut self, len: usize) -> String {
        self.unread.drain(..len).collect()
    }

    fn begin_call(&mut self, name: &str) {
        self.calls_begun += 1;
        self.follows_call = true;
        self.trims_next_text = false;
        self.call_prefix.clear();
        self.out.push(Fragment::Call(name.trim().into()));
    }

    fn end_call(&mut self, next: State) -> State {
        self.calls_ended += 1;
        if self.one_call { State::Done } else { next }
    }

    /// Gives up on what looked like a call, and emits it and the next `len` bytes as content.
    fn back_to_text(&mut self, len: usize) -> State {
        let call_prefix = mem::take(&mut self.call_prefix);
        let text = self.take(len);
        let follows_call = mem::take(&mut self.follows_call);
        self.trims_next_text |= follows_call;
        self.emit(
            Fragment::Content,
            &if follows_call {
                text
            } else {
                call_prefix + &text
            },
        );
        State::Text
    }

    /// Passes on text up to the first of `markers`, which it returns. The space before a mark is
    /// left unread.
    fn read_until(
        &mut self,
        markers: &[&'static str],
        kind: fn(String) -> Fragment,
    ) -> Option<&'static str> {
        let (end, marker) = find(&self.unread, markers);
        let text = self.take(if markers.is_empty() {
            end
        } else {
            self.unread[..end].trim_end().len()
        });
        self.emit(kind, &text);
        marker
    }

    /// Returns the next state, or `None` to wait for more text.
    fn advance(&mut self) -> Option<State> {
        let space = self.unread.len() - self.unread.trim_start().len();
        match self.state.clone() {
            State::Start => self.read_start(space),
            State::Thinking(close) => {
                self.read_until(&[close], Fragment::Reasoning)?;
                self.unread.drain(..self.unread.find(close)? + close.len());
                self.trims_next_text = true;
                self.expects_response_tag = matches!(self.thinking, Thinking::ThenResponse { .. });
                Some(State::ContentStart)
            }
            State::ContentStart => self.read_content_start(space),
            State::Text => {
                let openers = self.format.map_or(&[][..], CallFormat::openers);
                self.read_until(openers, Fragment::Content)?;
                Some(State::BetweenCalls)
            }
            State::Response => self.read_response(),
            State::Header => self.read_header(),
            State::Message(channel) => self.read_message(channel),
            State::BetweenCalls => self.read_between_calls(space),
            State::CallStart(scan) => self.read_call_start(scan),
            State::Arguments(scan, depth) => self.read_arguments(scan, depth),
            State::CallEnd(scan) => self.read_call_end(scan),
            State::Xml(call) => self.read_xml(call),
            State::Literals(call) => self.read_literals(call),
            State::Done => None,
        }
    }

    fn read_start(&mut self, space: usize) -> Option<State> {
        let next = &self.unread[space..];
        // After a turn with both text and calls, Gemma's template leaves it to the model to open
        // the next.
        let turn = [gemma::MODEL_TURN, ""];
        let mut pairs = THINKING_MARKERS.into_iter().chain([turn]);
        let Some([open, close]) =
            pairs.find(|[open, _]| next.starts_with(open) || open.starts_with(next))
        else {
            return Some(State::ContentStart);
        };
        if !next.starts_with(open) {
            return None;
        }
        self.unread.drain(..space + open.len());
        self.trims_next_text = true;
        Some(if close.is_empty() {
            State::Start
        } else {
            State::Thinking(close)
        })
    }

    fn read_content_start(&mut self, space: usize) -> Option<State> {
        let next = &self.unread[space..];
        if self.expects_response_tag {
            match after_any(next, &[granite::RESPONSE]) {
                Ok(_) => {
                    self.unread.drain(..space + granite::RESPONSE.len());
                    self.trims_next_text = true;
                    return Some(State::Response);
                }
                Err(Mismatch::SoFar) => return None,
                Err(Mismatch::ForGood) => {}
            }
        }
        let Some(format) = self.format else {
            return Some(State::Text);
        };
        let may_be_bare_call = match format {
            CallFormat::Llama => next.starts_with('{'),
            // Phi often leaves out its marker.
            CallFormat::Phi => !self.is_json && next.starts_with(['[', '{']),
            _ => false,
        };
        // A lone bracket may still become `[TOOL_CALLS]`.
        if next.is_empty() || self.is_json && next == "[" {
            return None;
        } else if may_be_bare_call {
            return Some(State::BetweenCalls);
        }
        let opens_call = next.starts_with('<') || next.starts_with("[T");
        if self.is_json && !opens_call {
            self.format = None;
        }
        Some(State::Text)
    }

    /// A `</response>` that more text follows is part of the answer.
    fn read_response(&mut self) -> Option<State> {
        self.read_until(&[granite::RESPONSE_END], Fragment::Content)?;
        let end = self.unread.find(granite::RESPONSE_END)? + granite::RESPONSE_END.len();
        if self.unread[end..].trim().is_empty() {
            return None;
        }
        let text = self.take(end);
        self.emit(Fragment::Content, &text);
        Some(State::Response)
    }
}
